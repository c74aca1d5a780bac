"""Orders a block's own accesses to an array. Its threads need not touch the same elements in
two of them, so one thread's program order is not enough."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import InsertPoint

from tilepipe.dialects import pipe, tile
from tilepipe.dialects.builder import FoldingBuilder
from tilepipe.dialects.queries import ops_of
from tilepipe.lowering.analysis.accesses import indices_of
from tilepipe.lowering.analysis.effects import touches_of
from tilepipe.lowering.analysis.overlap import Overlap
from tilepipe.lowering.analysis.spans import SpanAnalysis


def revisited_arrays(root: Operation) -> set[SSAValue]:
    """The arrays in which a block may touch an element that it also writes at another time."""
    accesses: dict[SSAValue, list[tile.WindowOp]] = defaultdict(list)
    for op in ops_of(root, tile.WindowOp):
        accesses[op.array].append(op)
    return {
        op.array
        for op in ops_of(root, tile.StoreOp)
        if len(accesses[op.array]) > 1 or _may_repeat(op)
    }


def _may_repeat(store: tile.StoreOp) -> bool:
    parent = store.parent_op()
    while parent is not None:
        if isinstance(parent, scf.ForOp):
            footprint = indices_of(touches_of(store)[0], SpanAnalysis(parent))
            if Overlap.of(parent).carried_distance(footprint, footprint):
                return True
        parent = parent.parent_op()
    return False


def sync_before(op: Operation, *, engines: bool = False) -> None:
    """Make the block's threads meet before `op`, or before the asynchronous work that it is in."""
    while isinstance(parent := op.parent_op(), pipe.AsyncOp | pipe.SignalOp):
        op = parent
    syncs = [near for near in (op.prev_op, op) if isinstance(near, pipe.SyncOp)]
    if not any(sync.engines is not None or not engines for sync in syncs):
        FoldingBuilder(InsertPoint.before(op), op.location).insert(pipe.SyncOp(engines=engines))


def order_accesses(root: Operation, arrays: Collection[SSAValue]) -> None:
    for op in ops_of(root, tile.WindowOp):
        if op.array in arrays:
            sync_before(op)
