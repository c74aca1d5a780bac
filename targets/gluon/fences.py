"""Orders shared memory between a block's threads and its TMA and wgmma engines.

The engines reach it by a path of their own, the async proxy. A barrier among threads does not
order that path; it takes a fence in each thread first.
"""

from __future__ import annotations

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Operation, SSAValue

from tilepipe.dialects import pipe, tile
from tilepipe.lowering.analysis.effects import touches_of
from tilepipe.targets.gluon.products import buffer_under
from tilepipe.targets.gluon.queues import WGMMA
from tilepipe.targets.gpu.hazards import sync_before


def insert_fences(root: Operation) -> None:
    ops = list(root.walk())
    by_threads = {buffer for op in ops if not _is_engine(op) for buffer in _tile_buffers(op)}
    for op in ops:
        if _is_engine(op) and by_threads.intersection(_tile_buffers(op)):
            sync_before(op, engines=True)
        elif isinstance(op, pipe.BarriersOp) and op.next_op:
            sync_before(op.next_op, engines=True)
        elif isinstance(op, pipe.WaitOp) and op.queue.value.data == WGMMA.number and op.next_op:
            # Each group of warps waits only for its own products, and all of them read the slot.
            sync_before(op.next_op)


def _is_engine(op: Operation) -> bool:
    if isinstance(op, tile.ProductOp):
        return op.unit == StringAttr(WGMMA.name)
    return isinstance(op, tile.CopyOp) and isinstance(op.parent_op(), pipe.SignalOp)


def _tile_buffers(op: Operation) -> list[SSAValue]:
    if not isinstance(op, tile.CopyOp | tile.ReadOp | tile.ProductOp):
        return []
    buffers = [touch.buffer for touch in touches_of(op) if touch.buffer is not None]
    return [buffer_under(buffer) for buffer in buffers if tile.scope_of(buffer) == tile.SHARED]
