// C = A @ B in four steps. Only %b says where it lives.
func.func @matmul(%A: memref<16x64xf16>, %B: memref<64x16xf16>, %C: memref<16x16xf32>) {
  %c0 = arith.constant 0 : index
  %c16 = arith.constant 16 : index
  %c64 = arith.constant 64 : index
  %zero = arith.constant 0.0 : f32
  %sum = memref.alloc() : memref<16x16xf32>
  linalg.fill ins(%zero : f32) outs(%sum : memref<16x16xf32>)
  scf.for %k = %c0 to %c64 step %c16 {
    %a = memref.alloc() : memref<16x16xf16>
    %b = memref.alloc() {vdev.device = #vdev.device<scope = "L0B">} : memref<16x16xf16>
    %left = memref.subview %A[0, %k] [16, 16] [1, 1]
      : memref<16x64xf16> to memref<16x16xf16, strided<[64, 1], offset: ?>>
    %right = memref.subview %B[%k, 0] [16, 16] [1, 1]
      : memref<64x16xf16> to memref<16x16xf16, strided<[16, 1], offset: ?>>
    "memref.copy"(%left, %a)
      : (memref<16x16xf16, strided<[64, 1], offset: ?>>, memref<16x16xf16>) -> ()
    "memref.copy"(%right, %b)
      : (memref<16x16xf16, strided<[16, 1], offset: ?>>, memref<16x16xf16>) -> ()
    linalg.matmul ins(%a, %b : memref<16x16xf16>, memref<16x16xf16>) outs(%sum : memref<16x16xf32>)
  } {software_pipeline_stage = [0, 0, 2], software_pipeline_order = [0, 1, 2]}
  "memref.copy"(%sum, %C) : (memref<16x16xf32>, memref<16x16xf32>) -> ()
  func.return
}
