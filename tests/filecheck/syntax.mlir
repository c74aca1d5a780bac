// Every op of ours, through its own syntax and the generic one. This is also the format that users
// store, so a line may be added here but not changed.
// RUN: xdsl-opt %s | xdsl-opt --print-op-generic | xdsl-opt | filecheck %s

func.func @all(%a: memref<?x?xf16>, %n: index, %p: i1) attributes {vdev.target = #vdev.target<"cuda", {arch = "sm_90", scopes = {shared = 1024 : i64}}>} {
  // CHECK: #vdev.target<"cuda", {arch = "sm_90", scopes = {shared = 1024 : i64}}>
  tile.grid (%i, %j) in (%n, %n) {
  // CHECK: tile.grid (%i, %j) in (%n, %n) {
    %x = tile.load %a[%i, %j] fill -1.0 : f16 on #vdev.device<id = 0, scope = "shared"> : memref<?x?xf16> -> tensor<16x16xf16>
    // CHECK: tile.load %a[%i, %j] fill -1.000000e+00 : f16 on #vdev.device<id = 0, scope = "shared"> :
    %y = tile.transpose %x : tensor<16x16xf16> -> tensor<16x16xf16>
    %s = tile.cast %n : index -> f32
    %z = tile.broadcast %s : f32 -> tensor<16x16xf32>
    %d = tile.dot %x, %y, %z on "mma" : tensor<16x16xf16>, tensor<16x16xf16>, tensor<16x16xf32> -> tensor<16x16xf32>
    // CHECK: tile.dot %x, %y, %z on "mma" :
    %ring = memref.alloc() : memref<3x16x16xf16, "shared">
    %sum = memref.alloc() : memref<16x16xf32, "local">
    %full = pipe.barriers : memref<3x1xi64, "shared">
    tile.write %d, %sum : tensor<16x16xf32>, memref<16x16xf32, "local">
    scf.for %k = %i to %n step %j {
      %trip = pipe.trip %k : index
      %slot = pipe.slot %ring[%trip] : memref<3x16x16xf16, "shared">
      %bar = pipe.slot %full[%trip] in_range : memref<3x1xi64, "shared">
      // CHECK: pipe.slot %full[%trip] in_range : memref<3x1xi64, "shared">
      pipe.block "load" stage 0 order 1 queue 2 {
      // CHECK: pipe.block "load" stage 0 order 1 queue 2 {
        tile.copy %a[%i, %k] to %slot transposed if %p : memref<?x?xf16>, memref<16x16xf16, "shared">
        // CHECK: tile.copy %a[%i, %k] to %slot transposed if %p :
      }
      %r = pipe.block resumes -> (tensor<16x16xf16>) {
      // CHECK: %r = pipe.block resumes -> (tensor<16x16xf16>) {
        %v = tile.read %slot : memref<16x16xf16, "shared"> -> tensor<16x16xf16>
        pipe.yield %v : tensor<16x16xf16>
      }
      pipe.signal %bar : memref<1xi64, "shared"> {
        tile.copy %a[%i, %k] to %slot : memref<?x?xf16>, memref<16x16xf16, "shared">
      }
      pipe.await %bar, %i : memref<1xi64, "shared">
      pipe.sync engines
      pipe.async 1 {
        tile.accumulate %slot, %r into %sum : memref<16x16xf16, "shared">, tensor<16x16xf16>, memref<16x16xf32, "local">
      }
      pipe.commit 1
      pipe.wait 1, 2
      // CHECK:      pipe.await %bar, %i
      // CHECK-NEXT: pipe.sync engines
      // CHECK-NEXT: pipe.async 1 {
      // CHECK-NEXT:   tile.accumulate %slot, %r into %sum
      // CHECK:      pipe.commit 1
      // CHECK-NEXT: pipe.wait 1, 2
    }
    tile.store %x, %a[%i, %j] : tensor<16x16xf16>, memref<?x?xf16>
    // CHECK: tile.store %x, %a[%i, %j] :
  }
  func.return
}

func.func @computing(%a: memref<?x?xi32>, %i: index) {
  %x = tile.load %a[%i, %i] fill -1 : i32 : memref<?x?xi32> -> tensor<4x8xi32>
  // CHECK: tile.load %a[%i, %i] fill -1 : i32 :
  %r = tile.iota : tensor<8xi32>
  %e = tile.expand %r axis 0 : tensor<8xi32> -> tensor<1x8xi32>
  %b = tile.broadcast %e : tensor<1x8xi32> -> tensor<4x8xi32>
  %c = tile.cmp "lt" %x, %b : tensor<4x8xi32>, tensor<4x8xi32> -> tensor<4x8xi1>
  %w = tile.select %c, %x, %b : tensor<4x8xi1>, tensor<4x8xi32>, tensor<4x8xi32> -> tensor<4x8xi32>
  %s = tile.scan %w axis 1 : tensor<4x8xi32> -> tensor<4x8xi32>
  %m = tile.reduce "max" %s axis 0 : tensor<4x8xi32> -> tensor<8xi32>
  %p = tile.slice %m[%i] : tensor<8xi32> -> tensor<2xi32>
  tile.atomic_add %p, %a[%i, %i] : tensor<2xi32>, memref<?x?xi32>
  // CHECK-NEXT: tile.iota : tensor<8xi32>
  // CHECK-NEXT: tile.expand %r axis 0 :
  // CHECK:      tile.cmp "lt" %x, %b :
  // CHECK-NEXT: tile.select %c, %x, %b :
  // CHECK-NEXT: tile.scan %w axis 1 :
  // CHECK-NEXT: tile.reduce "max" %s axis 0 :
  // CHECK-NEXT: tile.slice %m[%i] :
  // CHECK-NEXT: tile.atomic_add %p, %a[%i, %i] :
  func.return
}
