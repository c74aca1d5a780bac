// RUN: tilepipe-opt %s -p software-pipeline --split-input-file --verify-diagnostics | filecheck %s

func.func @prefetch_past_a_store(%X: memref<8xf32>, %n: index, %v: f32) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  scf.for %i = %c0 to %n step %c1 {
    %j = arith.addi %i, %c1 : index
    %x = memref.load %X[%i] : memref<8xf32>
    memref.store %x, %X[%j] : memref<8xf32>
  } {software_pipeline_stage = [0, 1], software_pipeline_order = [0, 1]}
  func.return
}
// CHECK:      messages.mlir:6: the schedule (stage [0, 1], order [0, 1]) would change this loop's result
// CHECK-NEXT: scf.for %i
// CHECK-NEXT: ^
// CHECK-NEXT: read after write on `X`: component 0 (memref.load at {{.*}}messages.mlir:8) of iteration 1 must follow component 1 (memref.store at {{.*}}messages.mlir:9) of iteration 0,
// CHECK-NEXT: but the schedule runs them the other way round.
// CHECK-NEXT: The nearest legal schedule is stage [0, 1], order [1, 0].

// -----

func.func @wrong_length(%X: memref<8xf32>, %n: index, %v: f32) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  scf.for %i = %c0 to %n step %c1 {
    %j = arith.addi %i, %c1 : index
    %x = memref.load %X[%i] : memref<8xf32>
    memref.store %x, %X[%j] : memref<8xf32>
  } {software_pipeline_stage = [0, 0, 1], software_pipeline_order = [0, 1, 2]}
  func.return
}
// CHECK:      software_pipeline_stage has 3 entries; it needs 2
// CHECK:      The loop has 2 components (allocations, views and scalar arithmetic do not count):
// CHECK-NEXT: component 0 (memref.load at {{.*}}messages.mlir:
// CHECK-NEXT: component 1 (memref.store at {{.*}}messages.mlir:

// -----

func.func @repeated_order(%X: memref<8xf32>, %n: index, %v: f32) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  scf.for %i = %c0 to %n step %c1 {
    %j = arith.addi %i, %c1 : index
    %x = memref.load %X[%i] : memref<8xf32>
    memref.store %x, %X[%j] : memref<8xf32>
  } {software_pipeline_stage = [0, 0], software_pipeline_order = [1, 1]}
  func.return
}
// CHECK:      software_pipeline_order holds 1 twice; it must hold each of 0 to 1 once

// -----

func.func @negative_stage(%X: memref<8xf32>, %n: index, %v: f32) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  scf.for %i = %c0 to %n step %c1 {
    %j = arith.addi %i, %c1 : index
    %x = memref.load %X[%i] : memref<8xf32>
    memref.store %x, %X[%j] : memref<8xf32>
  } {software_pipeline_stage = [-1, 0], software_pipeline_order = [0, 1]}
  func.return
}
// CHECK:      software_pipeline_stage holds -1; use stages 0 to 64

// -----

func.func @huge_stage(%X: memref<8xf32>, %n: index, %v: f32) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  scf.for %i = %c0 to %n step %c1 {
    %j = arith.addi %i, %c1 : index
    %x = memref.load %X[%i] : memref<8xf32>
    memref.store %x, %X[%j] : memref<8xf32>
  } {software_pipeline_stage = [0, 1000000000], software_pipeline_order = [0, 1]}
  func.return
}
// CHECK:      software_pipeline_stage holds 1000000000; use stages 0 to 64

// -----

func.func @no_order(%X: memref<8xf32>, %n: index, %v: f32) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  scf.for %i = %c0 to %n step %c1 {
    %j = arith.addi %i, %c1 : index
    %x = memref.load %X[%i] : memref<8xf32>
    memref.store %x, %X[%j] : memref<8xf32>
  } {software_pipeline_stage = [0, 0]}
  func.return
}
// CHECK:      has software_pipeline_stage but no software_pipeline_order

// -----

func.func @not_integers(%X: memref<8xf32>, %n: index, %v: f32) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  scf.for %i = %c0 to %n step %c1 {
    %j = arith.addi %i, %c1 : index
    %x = memref.load %X[%i] : memref<8xf32>
    memref.store %x, %X[%j] : memref<8xf32>
  } {software_pipeline_stage = "0, 1", software_pipeline_order = [0, 1]}
  func.return
}
// CHECK:      software_pipeline_stage must be an array of integers

// -----

func.func @typo(%X: memref<8xf32>, %n: index, %v: f32) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  scf.for %i = %c0 to %n step %c1 {
    %j = arith.addi %i, %c1 : index
    %x = memref.load %X[%i] : memref<8xf32>
    memref.store %x, %X[%j] : memref<8xf32>
  } {software_pipeline_stages = [0, 0]}
  func.return
}
// CHECK:      unknown annotation software_pipeline_stages; did you mean 'software_pipeline_stage'?

// -----

func.func @asynchronous_value(%X: memref<8xf32>, %n: index, %v: f32) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  scf.for %i = %c0 to %n step %c1 {
    %j = arith.addi %i, %c1 : index
    %x = memref.load %X[%i] : memref<8xf32>
    memref.store %x, %X[%j] : memref<8xf32>
  } {software_pipeline_stage = [0, 0], software_pipeline_order = [0, 1], software_pipeline_async_stages = [0]}
  func.return
}
// CHECK:      gives a value, so it cannot be in the asynchronous stage 0

// -----

func.func @idle_asynchronous_stage(%X: memref<8xf32>, %n: index, %v: f32) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  scf.for %i = %c0 to %n step %c1 {
    %j = arith.addi %i, %c1 : index
    %x = memref.load %X[%i] : memref<8xf32>
    memref.store %x, %X[%j] : memref<8xf32>
  } {software_pipeline_stage = [0, 0], software_pipeline_order = [0, 1], software_pipeline_async_stages = [2]}
  func.return
}
// CHECK:      holds 2, but no component is in that stage

// -----

func.func @depth_disagrees(%X: memref<8xf32>, %n: index, %v: f32) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  scf.for %i = %c0 to %n step %c1 {
    %j = arith.addi %i, %c1 : index
    %x = memref.load %X[%i] : memref<8xf32>
    memref.store %x, %X[%j] : memref<8xf32>
  } {software_pipeline_stage = [0, 0], software_pipeline_order = [0, 1], num_stages = 3}
  func.return
}
// CHECK:      asks for depth 3, but the stages given make it 1

// -----

func.func @no_such_write(%X: memref<8xf32>, %n: index, %v: f32) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  scf.for %i = %c0 to %n step %c1 {
    scf.execute_region {
      memref.store %v, %X[%i] : memref<8xf32>
      scf.yield
    } {double_buffer_scope = 1}
  } {software_pipeline_stage = [0], software_pipeline_order = [0]}
  func.return
}
// CHECK:      double_buffer_scope is 1{{.*}}, but this component writes 1 buffers

// -----

func.func @escaping_buffer(%X: memref<8xf32>, %n: index, %v: f32) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %r = scf.for %i = %c0 to %n step %c1 iter_args(%last = %X) -> (memref<8xf32>) {
    %t = memref.alloc() : memref<8xf32>
    memref.store %v, %t[%i] : memref<8xf32>
    scf.yield %t : memref<8xf32>
  } {software_pipeline_stage = [0], software_pipeline_order = [0]}
  func.return
}
// CHECK:      `t` is allocated in a pipelined loop but outlives its iteration

// -----

func.func @use_before_definition(%X: memref<8xf32>, %n: index, %v: f32) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  scf.for %i = %c0 to %n step %c1 {
    memref.store %x, %X[%i] : memref<8xf32>
    %x = memref.load %X[%i] : memref<8xf32>
  } {software_pipeline_stage = [0, 0], software_pipeline_order = [0, 1]}
  func.return
}
// CHECK:      memref.store uses `x` before its definition
