"""Kernels along the rows of a matrix, which may be far longer than a tile."""

from __future__ import annotations

from typing import Any

import tilepipe as tp

_LOWEST = -3.0e38
"""A maximum that starts here, and not at -inf, can be subtracted from -inf."""


@tp.kernel
def scan(x: Any, *, rows: int = 4, chunk: int = 1024, depth: int = 3) -> None:
    """`x = cumsum(x, axis=1)`, in place. Chunks are fetched early, and the running sum is not."""
    for i in tp.grid(tp.cdiv(x.shape[0], rows)):
        total = tp.zeros((rows, 1), tp.float32)
        for k in tp.pipeline(0, x.shape[1], chunk, depth=depth):
            part = tp.load(x, (i * rows, k), (rows, chunk)).astype(tp.float32)
            tp.store(x, (i * rows, k), total + tp.cumsum(part, axis=1))
            total += part.sum(axis=1, keepdims=True)


@tp.kernel
def softmax(x: Any, out: Any, *, rows: int = 4, chunk: int = 1024, depth: int = 3) -> None:
    """`out = softmax(x, axis=1)`, in two passes."""
    for i in tp.grid(tp.cdiv(x.shape[0], rows)):
        top = tp.full((rows, 1), _LOWEST, tp.float32)
        total = tp.zeros((rows, 1), tp.float32)
        for k in tp.pipeline(0, x.shape[1], chunk, depth=depth):
            part = tp.load(x, (i * rows, k), (rows, chunk), fill=-tp.inf).astype(tp.float32)
            new_top = tp.maximum(top, part.max(axis=1, keepdims=True))
            total = total * tp.exp(top - new_top) + tp.exp(part - new_top).sum(
                axis=1, keepdims=True
            )
            top = new_top
        factor = 1 / total
        for k in tp.pipeline(0, x.shape[1], chunk, depth=depth):
            part = tp.load(x, (i * rows, k), (rows, chunk)).astype(tp.float32)
            tp.store(out, (i * rows, k), tp.exp(part - top) * factor)


@tp.kernel
def layer_norm(
    x: Any,
    weight: Any,
    bias: Any,
    out: Any,
    *,
    eps: float = 1e-5,
    rows: int = 4,
    chunk: int = 1024,
    depth: int = 3,
) -> None:
    """`out = (x - mean) / sqrt(variance + eps) * weight + bias` along each row, in two passes.

    Chunks are merged by their own means, so a large mean costs the variance no precision.
    """
    n = x.shape[1]
    assert weight.shape[0] == n and bias.shape[0] == n
    for i in tp.grid(tp.cdiv(x.shape[0], rows)):
        mean = tp.zeros((rows, 1), tp.float32)
        squares = tp.zeros((rows, 1), tp.float32)
        for k in tp.pipeline(0, n, chunk, depth=depth):
            part = tp.load(x, (i * rows, k), (rows, chunk)).astype(tp.float32)
            count = min(chunk, n - k)
            own_mean = part.sum(axis=1, keepdims=True) * (1 / count)
            centred = tp.where(tp.arange(chunk) < count, part - own_mean, 0)
            shift, share = own_mean - mean, count / (k + count)
            squares += (centred * centred).sum(axis=1, keepdims=True) + shift * shift * (k * share)
            mean += shift * share
        factor = tp.rsqrt(squares * (1 / max(n, 1)) + eps)
        for k in tp.pipeline(0, n, chunk, depth=depth):
            part = tp.load(x, (i * rows, k), (rows, chunk)).astype(tp.float32)
            scaled = (part - mean) * factor * tp.load(weight, k, chunk)
            tp.store(out, (i * rows, k), scaled + tp.load(bias, k, chunk))
