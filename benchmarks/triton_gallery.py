"""The peers: each kernel of the gallery in plain Triton, which pipelines it with `num_stages`.

They handle ragged sizes. Unlike the gallery they assume contiguous arrays of under 2**31 elements,
and a head's size is a constant. That favours them.

`PEERS[name][form](constants, *arrays)` gives a `Launch`.
"""

from collections import namedtuple
from functools import partial

import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

LOG2_E = 1.4426950408889634


class Launch(namedtuple("Launch", "kernel grid arguments depth")):
    def options(self, warps):
        return {"num_warps": warps, "num_stages": self.depth, "enable_fp_fusion": True}

    def __call__(self, warps):
        self.kernel[self.grid](*self.arguments, **self.options(warps))

    def compile(self, arch, warps):
        """With no GPU, but with the hints that Triton's launcher finds in the arguments."""
        from triton.backends.compiler import GPUTarget
        from triton.compiler import ASTSource, make_backend
        from triton.runtime.jit import create_function_from_signature

        kernel, target, options = self.kernel, GPUTarget("cuda", arch, 32), self.options(warps)
        backend = make_backend(target)
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        _, *typed = kernel._pack_args(backend, options, *bind(*self.arguments, **options))
        return triton.compile(ASTSource(kernel, *typed), target, options)


# fmt: off
@triton.jit
def _tile_of(block, m, n, BM: tl.constexpr, BN: tl.constexpr):
    """Blocks go down 8 rows of tiles and then across, which keeps their factors in L2."""
    per_band = 8 * tl.cdiv(n, BN)
    top = block // per_band * 8
    height = tl.minimum(tl.cdiv(m, BM) - top, 8)
    return (top + block % per_band % height) * BM, block % per_band // height * BN


@triton.jit
def _factors(a, b, row, column, m, n, k, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    """Rows and columns past the edge wrap around, so that only the inner axis needs a mask."""
    rows, columns = (row + tl.arange(0, BM)) % m, (column + tl.arange(0, BN)) % n
    inner = tl.arange(0, BK)
    return a + rows[:, None] * k + inner[None, :], b + inner[:, None] * n + columns[None, :]


@triton.jit
def _product(a, b, row, column, m, n, k, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    left, right = _factors(a, b, row, column, m, n, k, BM, BN, BK)
    acc = tl.zeros((BM, BN), tl.float32)
    for step in range(tl.cdiv(k, BK)):
        inside = tl.arange(0, BK) < k - step * BK
        acc = tl.dot(tl.load(left, inside[None, :], 0.0), tl.load(right, inside[:, None], 0.0), acc)
        left += BK
        right += BK * n
    return acc


@triton.jit
def _store(c, tile, row, column, m, n):
    rows = row + tl.arange(0, tile.shape[0])[:, None]
    columns = column + tl.arange(0, tile.shape[1])[None, :]
    tl.store(c + rows * n + columns, tile.to(c.dtype.element_ty), (rows < m) & (columns < n))


@triton.jit
def _linear(a, b, bias, c, m, n, k,
            BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, TMA: tl.constexpr):
    row, column = _tile_of(tl.program_id(0), m, n, BM, BN)
    if TMA:
        acc = tl.zeros((BM, BN), tl.float32)
        for step in range(tl.cdiv(k, BK)):
            acc = tl.dot(a.load([row, step * BK]), b.load([step * BK, column]), acc)
    else:
        acc = _product(a, b, row, column, m, n, k, BM, BN, BK)
    if bias is not None:
        columns = column + tl.arange(0, BN)
        acc = tl.maximum(acc + tl.load(bias + columns, columns < n)[None, :], 0.0)
    _store(c, acc, row, column, m, n)


@triton.jit
def _grouped(a, b, rows, c, groups, m, n, k, WORKERS: tl.constexpr,
             BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, TMA: tl.constexpr):
    columns, first = tl.cdiv(n, BN), tl.program_id(0)
    for g in range(groups):
        tiles = tl.cdiv(tl.load(rows + g), BM) * columns
        for t in range(first, tiles, WORKERS):
            row, column = t // columns * BM, t % columns * BN
            if TMA:
                acc = tl.zeros((BM, BN), tl.float32)
                for step in range(tl.cdiv(k, BK)):
                    x = a.load([g, row, step * BK]).reshape(BM, BK)
                    acc = tl.dot(x, b.load([g, step * BK, column]).reshape(BK, BN), acc)
                c.store([g, row, column], acc.to(c.dtype).reshape(1, BM, BN))
            else:
                acc = _product(a + g * m * k, b + g * k * n, row, column, m, n, k, BM, BN, BK)
                _store(c + g * m * n, acc, row, column, m, n)
        first = (first + WORKERS - tiles % WORKERS) % WORKERS


@triton.jit
def _block_sparse(a, b, present, c, m, n, k, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
                  TMA: tl.constexpr, BRANCH: tl.constexpr):
    """Triton pipelines no load under a branch, so the other forms multiply zeros instead."""
    row, column = _tile_of(tl.program_id(0), m, n, BM, BN)
    if not TMA:
        left, right = _factors(a, b, row, column, m, n, k, BM, BN, BK)
    trips = tl.cdiv(k, BK)
    acc = tl.zeros((BM, BN), tl.float32)
    for step in range(trips):
        is_present = tl.load(present + row // BM * trips + step) != 0
        if TMA:
            at = tl.where(is_present, step, trips) * BK
            acc = tl.dot(a.load([row, at]), b.load([at, column]), acc)
        else:
            inside = tl.arange(0, BK) < tl.where(is_present, k - step * BK, 0)
            if not BRANCH or is_present:
                x = tl.load(left, inside[None, :], 0.0)
                acc = tl.dot(x, tl.load(right, inside[:, None], 0.0), acc)
            left += BK
            right += BK * n
    _store(c, acc, row, column, m, n)


@triton.jit
def _int4(x, packed, scales, out, m, n, k, groups,
          BM: tl.constexpr, BN: tl.constexpr, TMA: tl.constexpr):
    """The product is taken transposed, as in the gallery."""
    row, column = _tile_of(tl.program_id(0), m, n, BM, BN)
    columns, half = (column + tl.arange(0, BN)) % n, tl.arange(0, 64)[None, :]
    if not TMA:
        inputs = x + (row + tl.arange(0, BM)[:, None]) % m * k + half
        weights = packed + columns[:, None] * (groups * 64) + half
    acc = tl.zeros((BN, BM), tl.float32)
    for g in range(groups):
        scale = tl.load(scales + g * n + columns)[:, None]
        if TMA:
            both = packed.load([column, g * 64])
            first, second = x.load([row, g * 128]), x.load([row, g * 128 + 64])
        else:
            both = tl.load(weights)
            first = tl.load(inputs, half < k - g * 128, 0.0)
            second = tl.load(inputs + 64, half < k - g * 128 - 64, 0.0)
            inputs += 128
            weights += 64
        acc = tl.dot(((both & 15).to(scale.dtype) - 8) * scale, tl.trans(first), acc)
        acc = tl.dot(((both >> 4).to(scale.dtype) - 8) * scale, tl.trans(second), acc)
    _store(out, tl.trans(acc), row, column, m, n)


@triton.jit
def _load_heads(base, rows, count, SIZE: tl.constexpr, DIM: tl.constexpr):
    """Rows of a matrix of `count` by SIZE. A count of None says that they all exist."""
    columns = tl.arange(0, DIM)[None, :]
    pointers = base + rows[:, None] * SIZE + columns
    if count is not None:
        tile = tl.load(pointers, (rows[:, None] < count) & (columns < SIZE), 0.0)
    elif SIZE < DIM:
        tile = tl.load(pointers, columns < SIZE, 0.0)
    else:
        tile = tl.load(pointers)
    return tile


@triton.jit
def _attend(scores, values, scale, acc, top, total):
    new_top = tl.maximum(top, tl.max(scores, 1) * scale)
    weights, shrink = tl.exp2(scores * scale - new_top[:, None]), tl.exp2(top - new_top)
    total = total * shrink + tl.sum(weights, 1)
    return tl.dot(weights.to(values.dtype), values, acc * shrink[:, None]), new_top, total


@triton.jit
def _flash(q, k, v, out, queries, keys, group, scale,
           SIZE: tl.constexpr, DIM: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    row, head = (tl.num_programs(0) - 1 - tl.program_id(0)) * BM, tl.program_id(1)
    k += head // group * keys * SIZE
    v += head // group * keys * SIZE
    seen = row + keys - queries + 1
    query = _load_heads(q + head * queries * SIZE, row + tl.arange(0, BM), queries, SIZE, DIM)
    acc, total = tl.zeros((BM, DIM), tl.float32), tl.zeros((BM,), tl.float32)
    top = tl.full((BM,), float("-inf"), tl.float32)
    tokens = tl.arange(0, BN)
    for j in range(seen // BN):
        scores = tl.dot(query, tl.trans(_load_heads(k + j * BN * SIZE, tokens, None, SIZE, DIM)))
        values = _load_heads(v + j * BN * SIZE, tokens, None, SIZE, DIM)
        acc, top, total = _attend(scores, values, scale, acc, top, total)
    for j in range(seen // BN, tl.cdiv(tl.minimum(seen + BM - 1, keys), BN)):
        scores = tl.dot(query, tl.trans(_load_heads(k, j * BN + tokens, keys, SIZE, DIM)))
        is_seen = tokens[None, :] - tl.arange(0, BM)[:, None] < seen - j * BN
        scores = tl.where(is_seen, scores, float("-inf"))
        values = _load_heads(v, j * BN + tokens, keys, SIZE, DIM)
        acc, top, total = _attend(scores, values, scale, acc, top, total)
    _store(out + head * queries * SIZE, acc * (1 / total)[:, None], row, 0, queries, SIZE)


@triton.jit
def _paged(q, k, v, table, lengths, out, group, width, scale,
           SIZE: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr):
    row, head, batch = tl.program_id(0) * 16, tl.program_id(1), tl.program_id(2)
    heads, length = tl.num_programs(1), tl.load(lengths + batch)
    mine = (batch * heads + head) * group * SIZE
    query = _load_heads(q + mine, row + tl.arange(0, 16), group, SIZE, DIM)
    acc, total = tl.zeros((16, DIM), tl.float32), tl.zeros((16,), tl.float32)
    top = tl.full((16,), float("-inf"), tl.float32)
    tokens = tl.arange(0, PAGE)
    for j in range(tl.cdiv(length, PAGE)):
        page = (tl.load(table + batch * width + j) * heads + head) * PAGE * SIZE
        scores = tl.dot(query, tl.trans(_load_heads(k + page, tokens, None, SIZE, DIM)))
        scores = tl.where(tokens[None, :] < length - j * PAGE, scores, float("-inf"))
        values = _load_heads(v + page, tokens, None, SIZE, DIM)
        acc, top, total = _attend(scores, values, scale, acc, top, total)
    _store(out + mine, acc * (1 / tl.maximum(total, 1e-30))[:, None], row, 0, group, SIZE)


@triton.jit
def _chunk(x, column, m, n, fill, ROWS: tl.constexpr, CHUNK: tl.constexpr):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = column + tl.arange(0, CHUNK)[None, :]
    return tl.load(x + rows * n + columns, (rows < m) & (columns < n), fill).to(tl.float32)


@triton.jit
def _scan(x, out, m, n, ROWS: tl.constexpr, CHUNK: tl.constexpr, DEPTH: tl.constexpr):
    total = tl.zeros((ROWS, 1), tl.float32)
    for k in tl.range(0, n, CHUNK, num_stages=DEPTH):
        part = _chunk(x, k, m, n, 0.0, ROWS, CHUNK)
        _store(out, total + tl.cumsum(part, 1), tl.program_id(0) * ROWS, k, m, n)
        total += tl.sum(part, 1, keep_dims=True)


@triton.jit
def _softmax(x, out, m, n, ROWS: tl.constexpr, CHUNK: tl.constexpr, DEPTH: tl.constexpr):
    top, total = tl.full((ROWS,), -3.0e38, tl.float32), tl.zeros((ROWS,), tl.float32)
    for k in tl.range(0, n, CHUNK, num_stages=DEPTH):
        part = _chunk(x, k, m, n, float("-inf"), ROWS, CHUNK)
        new_top = tl.maximum(top, tl.max(part, 1))
        total = total * tl.exp(top - new_top) + tl.sum(tl.exp(part - new_top[:, None]), 1)
        top = new_top
    factor = (1 / total)[:, None]
    for k in tl.range(0, n, CHUNK, num_stages=DEPTH):
        part = _chunk(x, k, m, n, 0.0, ROWS, CHUNK)
        _store(out, tl.exp(part - top[:, None]) * factor, tl.program_id(0) * ROWS, k, m, n)


@triton.jit
def _layer_norm(x, weight, bias, out, m, n, eps,
                ROWS: tl.constexpr, CHUNK: tl.constexpr, DEPTH: tl.constexpr):
    mean, squares = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS,), tl.float32)
    columns = tl.arange(0, CHUNK)[None, :]
    for k in tl.range(0, n, CHUNK, num_stages=DEPTH):
        part, count = _chunk(x, k, m, n, 0.0, ROWS, CHUNK), tl.minimum(CHUNK, n - k)
        own_mean = tl.sum(part, 1) * (1 / count)
        centred = tl.where(columns < count, part - own_mean[:, None], 0.0)
        shift, share = own_mean - mean, count / (k + count)
        squares += tl.sum(centred * centred, 1) + shift * shift * (k * share)
        mean += shift * share
    factor = tl.rsqrt(squares / tl.maximum(n, 1) + eps)[:, None]
    for k in tl.range(0, n, CHUNK, num_stages=DEPTH):
        part, inside = _chunk(x, k, m, n, 0.0, ROWS, CHUNK), k + columns < n
        scaled = (part - mean[:, None]) * factor * tl.load(weight + k + columns, inside)
        _store(out, scaled + tl.load(bias + k + columns, inside), tl.program_id(0) * ROWS, k, m, n)
# fmt: on


def _source(array, block, tma):
    return TensorDescriptor.from_tensor(array, block) if tma else array


def _tiles(c, out):
    return (triton.cdiv(out.shape[0], c.bm) * triton.cdiv(out.shape[1], c.bn),)


def _product_launch(kernel, c, a, b, extra, out, *flags):
    factors = _source(a, [c.bm, c.bk], flags[0]), _source(b, [c.bk, c.bn], flags[0])
    arguments = *factors, extra, out, *out.shape, a.shape[1], c.bm, c.bn, c.bk, *flags
    return Launch(kernel, _tiles(c, out), arguments, c.depth)


def matmul(c, a, b, out, tma=False):
    return _product_launch(_linear, c, a, b, None, out, tma)


def linear(c, a, b, bias, out, tma=False):
    return _product_launch(_linear, c, a, b, bias, out, tma)


def block_sparse_matmul(c, a, b, present, out, tma=False, branch=False):
    return _product_launch(_block_sparse, c, a, b, present, out, tma, branch)


def grouped_matmul(c, a, b, rows, out, tma=False):
    factors = _source(a, [1, c.bm, c.bk], tma), _source(b, [1, c.bk, c.bn], tma)
    arrays = *factors, rows, _source(out, [1, c.bm, c.bn], tma)
    arguments = *arrays, *out.shape, a.shape[2], c.workers, c.bm, c.bn, c.bk, tma
    return Launch(_grouped, (c.workers,), arguments, c.depth)


def int4_matmul(c, x, packed, scales, out, tma=False):
    arrays = _source(x, [c.bm, 64], tma), _source(packed, [c.bn, 64], tma), scales, out
    arguments = *arrays, *out.shape, x.shape[1], scales.shape[0], c.bm, c.bn, tma
    return Launch(_int4, _tiles(c, out), arguments, c.depth)


def flash_attention(c, q, k, v, out):
    batch, heads, queries, size = q.shape
    sizes = queries, k.shape[2], heads // k.shape[1]
    arguments = q, k, v, out, *sizes, LOG2_E / size**0.5, size, c.dim, c.bm, c.bn
    return Launch(_flash, (triton.cdiv(queries, c.bm), batch * heads), arguments, c.depth)


def paged_attention(c, q, k, v, table, lengths, out):
    batch, heads, group, size = q.shape
    scalars = group, table.shape[1], LOG2_E / size**0.5, size, c.dim, c.page
    arguments = q, k, v, table, lengths, out, *scalars
    return Launch(_paged, (triton.cdiv(group, 16), heads, batch), arguments, c.depth)


def _rows_launch(kernel, c, arrays, *scalars):
    m, n = arrays[0].shape
    arguments = *arrays, m, n, *scalars, c.rows, c.chunk, c.depth
    return Launch(kernel, (triton.cdiv(m, c.rows),), arguments, c.depth)


def scan(c, x, out=None):
    return _rows_launch(_scan, c, [x, x if out is None else out])


def softmax(c, *arrays):
    return _rows_launch(_softmax, c, arrays)


def layer_norm(c, *arrays):
    return _rows_launch(_layer_norm, c, arrays, c.eps)


def _with_tma(function):
    return {"pointers": function, "TMA": partial(function, tma=True)}


PEERS = {
    "matmul": _with_tma(matmul),
    "linear": _with_tma(linear),
    "two_level_matmul": _with_tma(matmul),  # Triton has one level, and splits it as it likes.
    "grouped_matmul": _with_tma(grouped_matmul),
    "block_sparse_matmul": _with_tma(block_sparse_matmul)
    | {"branch": partial(block_sparse_matmul, branch=True)},
    "int4_matmul": _with_tma(int4_matmul),
    "flash_attention": {"pointers": flash_attention},
    "paged_attention": {"pointers": paged_attention},
    "scan": {"pointers": scan},
    "softmax": {"pointers": softmax},
    "layer_norm": {"pointers": layer_norm},
}
