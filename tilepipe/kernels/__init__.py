"""A gallery of kernels. They use only the public language, so each is also an example."""

from tilepipe.kernels.attention import flash_attention, paged_attention
from tilepipe.kernels.matmuls import (
    block_sparse_matmul,
    gelu,
    grouped_matmul,
    linear,
    matmul,
    relu,
    two_level_matmul,
)
from tilepipe.kernels.quantized import int4_matmul, pack_int4
from tilepipe.kernels.rows import layer_norm, scan, softmax

__all__ = [
    "block_sparse_matmul",
    "flash_attention",
    "gelu",
    "grouped_matmul",
    "int4_matmul",
    "layer_norm",
    "linear",
    "matmul",
    "pack_int4",
    "paged_attention",
    "relu",
    "scan",
    "softmax",
    "two_level_matmul",
]
