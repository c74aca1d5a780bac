"""Attention with an online softmax, scaled by one over the root of the head's size."""

from __future__ import annotations

from typing import Any

import tilepipe as tp

_LOG2_E = 1.4426950408889634


def _softmax_step(scores: Any, scale: float, top: Any, total: Any) -> tuple[Any, Any, Any, Any]:
    """These scores' weights, the factor for all earlier ones, and the new maximum and sum."""
    new_top = tp.maximum(top, scores.max(axis=1) * scale)
    weights = tp.exp2(scores * scale - new_top[:, None])
    shrink = tp.exp2(top - new_top)
    return weights, shrink[:, None], new_top, total * shrink + weights.sum(axis=1)


def _start(rows: int, dim: int) -> tuple[Any, Any, Any]:
    top = tp.full(rows, -tp.inf, tp.float32)
    return tp.zeros((rows, dim), tp.float32), top, tp.zeros(rows, tp.float32)


@tp.kernel
def flash_attention(
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    *,
    dim: int = 64,
    bm: int = 128,
    bn: int = 64,
    depth: int = 3,
    num_warps: int = 8,
) -> None:
    """Causal attention on arrays of [batch, heads, length, size], with a size up to `dim`.

    `k` and `v` may have fewer heads, each serving a group of `q`'s. They may also be longer, and
    `q` is then the end of their sequence. The next tile's scores overlap this tile's softmax.
    """
    assert q.shape[3] <= dim and v.shape[3] <= dim, "the heads are larger than `dim`; raise it"
    assert k.shape[3] == q.shape[3] and out.shape[3] == v.shape[3]
    assert q.shape[1] % k.shape[1] == 0 and q.shape[2] <= k.shape[2] == v.shape[2]
    assert k.shape[0] == q.shape[0] == v.shape[0] and k.shape[1] == v.shape[1]
    blocks = tp.cdiv(q.shape[2], bm)
    scale = _LOG2_E * tp.rsqrt(1.0 * q.shape[3])
    last = depth - 1
    for block, head, batch in tp.grid(blocks, q.shape[1], q.shape[0]):
        row = max(blocks - 1 - block, 0) * bm  # The longest rows start first.
        shared_head = head // (q.shape[1] // k.shape[1])
        seen = row + k.shape[2] - q.shape[2] + 1
        queries = tp.load(q, (batch, head, row, 0), (bm, dim))
        acc, top, total = _start(bm, dim)
        # Every row sees the first tiles whole, so only the rest need the mask.
        whole, all_tiles = seen // bn, tp.cdiv(min(seen + bm - 1, k.shape[2]), bn)
        for first, stop, is_masked in ((0, whole, False), (whole, all_tiles, True)):
            for j in tp.pipeline(first, stop):
                with tp.step("keys", stage=0):
                    keys = tp.load(k, (batch, shared_head, j * bn, 0), (bn, dim))
                with tp.step("values", stage=last // 2 if last < 3 else 1):
                    values = tp.load(v, (batch, shared_head, j * bn, 0), (bn, dim))
                with tp.step("qk", stage=last - 1 if last > 1 else last):
                    scores = queries @ keys.T
                with tp.step("softmax", stage=last):
                    if is_masked:
                        ahead = tp.arange(bn)[None, :] - tp.arange(bm)[:, None]
                        scores = tp.where(ahead < seen - j * bn, scores, -tp.inf)
                    weights, shrink, top, total = _softmax_step(scores, scale, top, total)
                with tp.step("update", stage=last):
                    acc = acc * shrink + weights.astype(v.dtype) @ values
        tp.store(out, (batch, head, row, 0), acc * (1 / total)[:, None])


@tp.kernel
def paged_attention(
    q: Any,
    k: Any,
    v: Any,
    table: Any,
    lengths: Any,
    out: Any,
    *,
    dim: int = 64,
    page: int = 64,
    depth: int = 5,
) -> None:
    """Attention for one new token of each sequence, over a cache in pages.

    `q` and `out` are [batch, heads, group, size], with a size up to `dim`: a group shares a head
    of `k` and `v`, which are [pages, heads, page, size]. Sequence `b` has `lengths[b]` tokens, in
    the pages `table[b]`. The rest of its last page must be finite. An empty sequence gives zeros.
    """
    assert q.shape[3] <= dim and v.shape[3] <= dim, "the heads are larger than `dim`; raise it"
    assert k.shape[3] == q.shape[3] and out.shape[3] == v.shape[3]
    assert k.shape[2] == page and v.shape[2] == page, "set `page` to the pages' length"
    scale = _LOG2_E * tp.rsqrt(1.0 * q.shape[3])
    for part, head, batch in tp.grid(tp.cdiv(q.shape[2], 16), q.shape[1], q.shape[0]):
        queries = tp.load(q, (batch, head, part * 16, 0), (16, dim))
        acc, top, total = _start(16, dim)
        length = lengths[batch]
        for j in tp.pipeline(tp.cdiv(length, page), depth=depth):
            number = table[batch, j]
            keys = tp.load(k, (number, head, 0, 0), (page, dim))
            values = tp.load(v, (number, head, 0, 0), (page, dim))
            is_token = tp.arange(page) < length - j * page
            scores = tp.where(is_token[None, :], queries @ keys.T, -tp.inf)
            weights, shrink, top, total = _softmax_step(scores, scale, top, total)
            acc = acc * shrink + weights.astype(v.dtype) @ values
        tp.store(out, (batch, head, part * 16, 0), acc * (1 / tp.maximum(total, 1e-30))[:, None])
