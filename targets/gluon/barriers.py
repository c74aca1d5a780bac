"""Gives TMA copies their barriers. TMA keeps no queue: each transfer signals an mbarrier.

This runs on the still sequential loop, where a barrier is one more ring: the copies of an
iteration signal its slot, and the first block that needs them waits for it.
"""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects import arith, memref, scf
from xdsl.ir import Block, Operation, Region
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern
from xdsl.rewriter import InsertPoint, Rewriter

from tilepipe.dialects import pipe, tile
from tilepipe.dialects.builder import FoldingBuilder
from tilepipe.dialects.queries import ops_of
from tilepipe.lowering.analysis.plan import LoopPlan
from tilepipe.lowering.rewriting import is_pipelined
from tilepipe.lowering.rings import loop_trip
from tilepipe.targets.gluon.queues import TMA


class SignalTmaCopies(RewritePattern):
    @op_type_rewrite_pattern
    def match_and_rewrite(self, loop: scf.ForOp, rewriter: PatternRewriter, /) -> None:
        if not is_pipelined(loop) or not any(
            block.number("queue") == TMA.number for block in ops_of(loop, pipe.BlockOp)
        ):
            return
        plan = LoopPlan.of(loop)
        blocks, stages, orders = plan.body.blocks, plan.schedule.stages, plan.schedule.orders
        sequence = sorted(blocks, key=lambda block: block.number("order") or 0)
        for group in _groups(plan):
            readers = [e.target for e in plan.edges if e.source in group and e.distance == 0]
            first = blocks[min(readers, key=lambda index: (stages[index], orders[index]))]
            waiter = _signal_and_await(plan, [blocks[index] for index in group])
            waiter.set_number("stage", first.number("stage") or 0)
            sequence.insert(sequence.index(first), waiter)
        for order, block in enumerate(block for block in sequence if block.parent is not None):
            block.set_number("order", order)


def _groups(plan: LoopPlan) -> list[list[int]]:
    """TMA blocks of one stage that are neighbours in the source and in a step share a barrier."""
    stages, orders = plan.schedule.stages, plan.schedule.orders
    rank = {order: position for position, order in enumerate(sorted(orders))}
    groups: list[list[int]] = []
    for index in sorted(index for index, queue in plan.queues.items() if queue == TMA.number):
        previous = index - 1
        if (
            groups
            and groups[-1][-1] == previous
            and (stages[index], rank[orders[index]])
            == (stages[previous], rank[orders[previous]] + 1)
        ):
            groups[-1].append(index)
        else:
            groups.append([index])
    return groups


def _signal_and_await(plan: LoopPlan, group: Sequence[pipe.BlockOp]) -> pipe.BlockOp:
    """Merge the group into its last block, and give a new block that waits for its copies."""
    loop, last = plan.body.loop, group[-1]
    copies = [copy for block in group for copy in ops_of(block, tile.CopyOp)]
    count = max(plan.versions[copy.buffer] for copy in copies)
    builder = FoldingBuilder(InsertPoint.before(loop), last.location)
    barriers = builder.result(pipe.BarriersOp(count, tile.SHARED), "full")
    with builder.at(InsertPoint.after(loop)):
        builder.insert(memref.DeallocOp.get(barriers))

    trip = loop_trip(loop)
    with builder.at(InsertPoint.before(last)):
        barrier = builder.result(pipe.SlotOp(barriers, trip))
    contents: list[Operation] = [op for block in group for op in block.contents]
    for op in contents:
        op.detach()
    for block in group[:-1]:
        Rewriter.erase_op(block)
    last.queue = None
    with builder.at(InsertPoint.before(last.terminator)):
        builder.insert(pipe.SignalOp(barrier, Region(Block(contents))))

    waiting = Block()
    with builder.at(waiting):
        round_ = builder.result(arith.DivSIOp(trip, builder.value(count))) if count > 1 else trip
        builder.insert(
            pipe.AwaitOp(barrier, builder.result(arith.AndIOp(round_, builder.value(1))))
        )
        builder.insert(pipe.YieldOp())
    with builder.at(InsertPoint.after(last)):
        return builder.insert(pipe.BlockOp(Region(waiting)))
