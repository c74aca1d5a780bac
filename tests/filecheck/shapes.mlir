// RUN: tilepipe-opt %s -p software-pipeline --split-input-file | filecheck %s

func.func @three_parts(%A: memref<8xf32>, %C: memref<8xf32>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c8 = arith.constant 8 : index
  scf.for %i = %c0 to %c8 step %c1 {
    %a = memref.load %A[%i] : memref<8xf32>
    memref.store %a, %C[%i] : memref<8xf32>
  } {software_pipeline_stage = array<i64: 0, 1>, software_pipeline_order = array<i32: 0, 1>}
  func.return
}
// CHECK-LABEL: @three_parts
// CHECK:       %[[FIRST:.*]] = memref.load %A[%c0{{.*}}]
// CHECK-NEXT:  %[[LAST:.*]] = scf.for %i = %c0{{.*}} to %c7 step %c1{{.*}} iter_args(%[[HELD:.*]] = %[[FIRST]])
// CHECK-NEXT:    %i_ahead = arith.addi %i, %c1
// CHECK-NEXT:    %[[NEXT:.*]] = memref.load %A[%i_ahead]
// CHECK-NEXT:    memref.store %[[HELD]], %C[%i]
// CHECK-NEXT:    scf.yield %[[NEXT]]
// CHECK-NEXT:  }
// CHECK-NEXT:  memref.store %[[LAST]], %C[%c7]

// -----

func.func @no_trips(%A: memref<8xf32>, %C: memref<8xf32>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  scf.for %i = %c0 to %c0 step %c1 {
    %a = memref.load %A[%i] : memref<8xf32>
    memref.store %a, %C[%i] : memref<8xf32>
  } {num_stages = 3}
  func.return
}
// CHECK-LABEL: @no_trips
// CHECK-NOT:   memref.
// CHECK:       func.return

// -----

func.func @guarded_and_asynchronous(%A: memref<4xf32>, %C: memref<4xf32>, %n: index) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  scf.for %i = %c0 to %n step %c1 {
    %t = memref.alloc() : memref<4xf32>
    memref.copy %A, %t : memref<4xf32> to memref<4xf32>
    memref.copy %t, %C : memref<4xf32> to memref<4xf32>
    memref.dealloc %t : memref<4xf32>
  } {num_stages = 2, software_pipeline_async_stages = [0]}
  func.return
}
// CHECK-LABEL: @guarded_and_asynchronous
// CHECK:       %t_ring = memref.alloc() : memref<2x4xf32>
// CHECK:       scf.if
// CHECK:         pipe.async 0 {
// CHECK:       pipe.commit 0
// CHECK:       scf.for
// CHECK-NOT:     scf.if
// CHECK:         pipe.commit 0
// CHECK-NEXT:    pipe.wait 0, 1
// CHECK-NOT:     scf.if
// CHECK:       pipe.wait 0, 0
// CHECK-NEXT:  scf.if
// CHECK:       memref.dealloc %t_ring
