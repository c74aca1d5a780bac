"""How tiles are spread over threads and laid out in shared memory, as Gluon expressions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.ir import SSAValue

from tilepipe.dialects import tile

LANES = 32


@dataclass(frozen=True)
class Layout:
    name: str
    """What to call it in the emitted code."""
    text: str


def blocked(shape: Sequence[int], axis: int, run: int, warps: int) -> Layout:
    """Each thread takes `run` neighbours along `axis`; lanes continue along it, warps go across."""
    order = [axis, *(other for other in range(len(shape)) if other != axis)]
    per_thread, lanes, split = ([1] * len(shape) for _ in range(3))
    per_thread[axis] = min(run, shape[axis])
    lanes[axis] = min(LANES, shape[axis] // per_thread[axis])
    lanes[order[-1]] *= LANES // lanes[axis]
    split[order[-1]] = min(warps, max(1, shape[order[-1]] // lanes[order[-1]]))
    split[axis] *= warps // split[order[-1]]
    return Layout("BLOCKED", f"gl.BlockedLayout({per_thread}, {lanes}, {split}, {order})")


def for_fma(rows: int, columns: int, warps: int) -> Layout:
    """Squares of sums for each thread, so that each factor that it reads is used several times."""
    side = next((n for n in (4, 2) if rows * columns >= n * n * LANES * warps), 1)
    across = min(8, columns // side)
    down = LANES // across
    split = _split_warps(rows // (side * down), columns // (side * across), warps, rows, columns)
    return Layout("FMA", f"gl.BlockedLayout([{side}, {side}], [{down}, {across}], {split}, [1, 0])")


def for_mma(rows: int, columns: int, warps: int) -> Layout:
    split = _split_warps(rows // 16, columns // 8, warps, rows, columns)
    return Layout("MMA", f"gl.NVMMADistributedLayout([2, 0], {split}, [16, 8])")


def _split_warps(
    most_down: int, most_across: int, warps: int, rows: int, columns: int
) -> list[int]:
    """Keep each warp's share near a square, which needs the fewest reads of the factors."""
    down = across = 1
    while down * across < warps:
        taller = rows // down >= columns // across
        if across >= most_across or (taller and down < most_down):
            down *= 2
        else:
            across *= 2
    return [down, across]


def for_wgmma(rows: int, columns: int, warps: int) -> Layout | None:
    """None if groups of 4 warps cannot each take 64 rows and whole swizzled runs of columns."""
    if warps < 4 or rows < 64:
        return None
    down = min(warps, rows // 16)
    across = warps // down
    if across > 1 and columns // across < 64:
        return None
    shape = [16, min(256, columns // across), 16]
    return Layout("WGMMA", f"gl.NVMMADistributedLayout([3, 0], {[down, across]}, {shape})")


def is_swizzled(slot: SSAValue) -> bool:
    """Whether a tile is large enough for the layout that TMA and wgmma need."""
    shape = tile.shape_of(slot)
    return len(shape) == 2 and shape[0] >= 8 and shape[1] * tile.element_bytes(slot) >= 32


def shared(slot: SSAValue) -> Layout:
    shape, element = tile.shape_of(slot), tile.element_bytes(slot)
    if is_swizzled(slot):
        return Layout(
            "SHARED", f"gl.NVMMASharedLayout({min(128, shape[1] * element)}, {8 * element}, 2)"
        )
    order = list(reversed(range(len(shape))))
    return Layout("SHARED", f"gl.SwizzledSharedLayout(1, 1, 1, {order})")
