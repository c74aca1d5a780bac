"""Chooses the engine for each copy into shared memory: TMA, cp.async, or plain loads."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from xdsl.ir import Operation, SSAValue

from tilepipe.dialects import pipe, tile
from tilepipe.dialects.queries import ops_of
from tilepipe.lowering.analysis.body import is_loose
from tilepipe.lowering.analysis.integers import IndexAnalysis
from tilepipe.targets.gluon.layouts import is_swizzled
from tilepipe.targets.gluon.queues import CP_ASYNC, TMA, has_queue
from tilepipe.targets.gpu.summary import note

FULL_WIDTH = 16
_NARROWEST_ASYNC = 4


@dataclass(frozen=True)
class Width:
    """The widest aligned run that one thread can move, and what keeps it from being wider."""

    bytes: int
    cause: str


def contiguous_axis(op: tile.WindowOp) -> int | None:
    """The axis of the window along which the array's elements are neighbours."""
    axis = tile.ArrayFacts.of(op.array).unit_axis - (len(op.offsets) - len(op.window))
    return axis if axis >= 0 else None


def access_width(op: tile.WindowOp, indices: IndexAnalysis, *, masked: bool = True) -> Width:
    facts, element = tile.ArrayFacts.of(op.array), tile.element_bytes(op.array)
    name = tile.name_of(op.array)
    if (axis := contiguous_axis(op)) is None:
        return Width(element, f"no axis of the tile has stride 1 in {name}")
    limits = [
        (FULL_WIDTH, ""),
        (facts.alignment, f"{name}'s address or strides are not multiples of 16 bytes"),
        (
            facts.size_multiple * element if masked else FULL_WIDTH,
            f"{name}'s rows are not multiples of 16 bytes",
        ),
        (
            indices(op.offsets[facts.unit_axis]).multiple * element,
            "its offset may not be a multiple of 16 bytes",
        ),
        (op.window[axis] * element, "the tile's rows are under 16 bytes"),
    ]
    width, cause = min(limits, key=lambda limit: limit[0])
    return Width(max(width, element), cause)


def choose_copy_engines(root: Operation) -> None:
    """Put each block that only copies on the best queue that all its copies can use."""
    indices = IndexAnalysis()
    written = {store.array for store in ops_of(root, tile.StoreOp)}
    for load in ops_of(root, tile.LoadOp):
        note(load, "synchronous, into registers")
    for copy in ops_of(root, tile.CopyOp):
        if pipe.NOTE not in copy.attributes:
            note(
                copy,
                "synchronous, because it is not a pipeline's own load or a step of loads alone",
            )
    for block in ops_of(root, pipe.BlockOp):
        copies = [op for op in block.contents if not is_loose(op)]
        if block.results or not copies or not all(isinstance(op, tile.CopyOp) for op in copies):
            continue
        _choose(block, list(ops_of(block, tile.CopyOp)), written, indices)


def _choose(
    block: pipe.BlockOp,
    copies: list[tile.CopyOp],
    written: Collection[SSAValue],
    indices: IndexAnalysis,
) -> None:
    not_tma = {copy: _why_not_tma(copy, written, indices) for copy in copies}
    if has_queue(block, TMA) and not any(not_tma.values()):
        block.set_number("queue", TMA.number)
        for copy in copies:
            note(copy, "async, by TMA")
        return
    not_async = {copy: _why_not_async(copy, indices) for copy in copies}
    if any(not_async.values()):
        for copy, cause in not_async.items():
            note(copy, f"synchronous, because {cause or 'another load in its step is'}")
        return
    block.set_number("queue", CP_ASYNC.number)
    for copy in copies:
        width = access_width(copy, indices)
        text = f"async, by cp.async of {width.bytes} bytes"
        if width.bytes < FULL_WIDTH:
            text += f"; narrower because {width.cause}"
        elif has_queue(block, TMA):
            text += f"; not by TMA because {not_tma[copy] or 'another load in its step cannot be'}"
        note(copy, text)


def _why_not_async(copy: tile.CopyOp, indices: IndexAnalysis) -> str | None:
    if not has_queue(copy, CP_ASYNC):
        return "the target has no cp.async queue"
    if copy.fill is not None:
        return "copy engines fill only with zero"
    width = access_width(copy, indices)
    return width.cause if width.bytes < _NARROWEST_ASYNC else None


def _why_not_tma(
    copy: tile.CopyOp, written: Collection[SSAValue], indices: IndexAnalysis
) -> str | None:
    name = tile.name_of(copy.array)
    width = access_width(copy, indices, masked=False)
    causes = [
        (copy.fill is not None, "copy engines fill only with zero"),
        (width.bytes < FULL_WIDTH, width.cause),
        (len(copy.offsets) != 2 or len(copy.window) != 2, "it is used for tiles of matrices only"),
        (
            not tile.ArrayFacts.of(copy.array).regular,
            f"{name} is empty, or its rows overlap or run backwards",
        ),
        (not is_swizzled(copy.buffer), "the tile is under 8 rows of 32 bytes"),
        (copy.array in written, f"the kernel also writes {name}"),
    ]
    return next((cause for applies, cause in causes if applies), None)
