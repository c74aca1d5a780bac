"""The peer: a matmul that Triton pipelines itself, through `num_stages`.

It has no masks, so it needs sizes that are multiples of the tile. That favours it.
"""

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


@triton.jit
def gemm(A, B, C, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    rows = (tl.program_id(0) * BM + tl.arange(0, BM))[:, None]
    columns = (tl.program_id(1) * BN + tl.arange(0, BN))[None, :]
    left = A + rows * K + tl.arange(0, BK)[None, :]
    right = B + tl.arange(0, BK)[:, None] * N + columns
    total = tl.zeros((BM, BN), tl.float32)
    for _ in range(K // BK):
        total = tl.dot(tl.load(left), tl.load(right), total)
        left += BK
        right += BK * N
    tl.store(C + rows * N + columns, total.to(C.dtype.element_ty))


@triton.jit
def gemm_desc(A, B, C, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    """The same with TMA descriptors for A and B."""
    top, left = tl.program_id(0) * BM, tl.program_id(1) * BN
    total = tl.zeros((BM, BN), tl.float32)
    for step in range(K // BK):
        total = tl.dot(A.load([top, step * BK]), B.load([step * BK, left]), total)
    offsets = (top + tl.arange(0, BM))[:, None] * N + (left + tl.arange(0, BN))[None, :]
    tl.store(C + offsets, total.to(C.dtype.element_ty))


def compile_offline(function, arch, config):
    """With every hint that Triton's launcher would give for aligned f16 matrices."""
    bm, bn, bk = config.tile
    types = ["*fp16"] * 3 + ["i32"] * 3 + ["constexpr"] * 3
    if function.__name__.endswith("_desc"):
        types[:2] = f"tensordesc<fp16[{bm},{bk}]>", f"tensordesc<fp16[{bk},{bn}]>"
    hints = {(i,): [["tt.divisibility", 16]] for i, t in enumerate(types) if t in ("*fp16", "i32")}
    constants = dict(zip(function.arg_names[6:], config.tile))
    options = {"num_warps": config.warps, "num_stages": config.depth, "enable_fp_fusion": True}
    source = ASTSource(function, dict(zip(function.arg_names, types)), constants, hints)
    return triton.compile(source, target=GPUTarget("cuda", arch, 32), options=options)
