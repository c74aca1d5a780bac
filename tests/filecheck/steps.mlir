// RUN: xdsl-opt %s -p pipe-outline | filecheck %s --check-prefix OUTLINED
// RUN: xdsl-opt %s -p pipe-outline,canonicalize,cse,pipe-schedule,pipe-ring | filecheck %s --check-prefix RING
// RUN: xdsl-opt %s -p 'pipe-outline,pipe-schedule,pipe-ring,pipe-expand{merge_epilogue=true}' | filecheck %s --check-prefix MERGED

func.func @main(%A: memref<4xf32>, %C: memref<4xf32>, %n: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  scf.for %i = %c0 to %n step %c1 {
    %t = memref.alloc() : memref<4xf32>
    "memref.copy"(%A, %t) : (memref<4xf32>, memref<4xf32>) -> ()
    "memref.copy"(%t, %C) : (memref<4xf32>, memref<4xf32>) -> ()
  } {num_stages = 3}
  func.return
}

// OUTLINED:      %t = memref.alloc()
// OUTLINED-NEXT: pipe.block {
// OUTLINED:      pipe.block {
// OUTLINED:      {num_stages = 3 : i64, pipe.pipeline}

// RING:      %t_ring = memref.alloc() : memref<3x4xf32>
// RING-NEXT: scf.for %i
// RING-NEXT:   %trip = pipe.trip %i : index
// RING-NEXT:   %t = pipe.slot %t_ring[%trip] : memref<3x4xf32>
// RING-NEXT:   pipe.block stage 0 order 0 {
// RING:        pipe.block stage 2 order 1 {

// MERGED:      scf.for %i = %c0{{.*}} to %trips
// MERGED:        scf.if %exists
// MERGED:        "memref.copy"(%{{.*}}, %C)
// MERGED-NEXT: }
// MERGED-NEXT: func.return
