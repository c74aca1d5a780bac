"""Removes what a kernel computes and never uses, including the values that it only carries."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from xdsl.dialects import func, scf
from xdsl.ir import BlockArgument, Operation, OpResult, SSAValue
from xdsl.rewriter import Rewriter

from tilepipe.dialects import pipe, tile
from tilepipe.lowering.analysis.effects import touches_of


def prune(function: func.FuncOp) -> None:
    """The blocks of a loop that stays are kept, even if they end up empty."""
    live: set[Operation | SSAValue] = set()
    pending: list[Operation | SSAValue] = [op for op in function.body.walk() if _has_effect(op)]
    while pending:
        if (item := pending.pop()) not in live:
            live.add(item)
            pending += _needs(item)

    ops = list(function.body.walk(reverse=True, region_first=True))
    dead = [
        op
        for op in ops
        if op not in live
        and not (isinstance(op, scf.YieldOp | pipe.BlockOp) and op.parent_op() in live)
    ]
    for op in dead:
        op.operands = ()
    for op in ops:
        if op in live and isinstance(op, scf.ForOp | scf.IfOp):
            _drop_operands(op, live)
    for op in dead:
        Rewriter.erase_op(op, safe_erase=False)
    for op in ops:
        if op in live and isinstance(op, scf.ForOp | scf.IfOp):
            _drop_results(op, live)


def keep_results(op: Operation, kept: Collection[SSAValue]) -> None:
    """Replace a loop, a branch or a block by one with fewer results. Nothing uses the others."""
    _drop_operands(op, kept)
    _drop_results(op, kept)


def _has_effect(op: Operation) -> bool:
    if isinstance(op, tile.GridOp | func.ReturnOp):
        return True
    return not op.regions and any(touch.writes for touch in touches_of(op))


def _yields(op: Operation) -> list[Operation]:
    return [region.block.last_op for region in op.regions if region.block.last_op is not None]


def _needs(item: Operation | SSAValue) -> Iterator[Operation | SSAValue]:
    if isinstance(item, Operation):
        yield from filter(None, [item.parent_op()])
        yield from item.operands[:3] if isinstance(item, scf.ForOp) else item.operands
    elif isinstance(item, OpResult):
        yield item.op
        yield from (end.operands[item.index] for end in _yields(item.op))
        if isinstance(item.op, scf.ForOp):
            yield item.op.iter_args[item.index]
    elif isinstance(item, BlockArgument) and isinstance(loop := item.block.parent_op(), scf.ForOp):
        yield loop.results[item.index - 1] if item.index else loop


def _drop_operands(op: Operation, live: Collection[Operation | SSAValue]) -> None:
    for user in (*_yields(op), *([op] if isinstance(op, scf.ForOp) else [])):
        fixed = len(user.operands) - len(op.results)
        carried = zip(user.operands[fixed:], op.results)
        user.operands = [*user.operands[:fixed], *(v for v, result in carried if result in live)]


def _drop_results(op: Operation, live: Collection[Operation | SSAValue]) -> None:
    if isinstance(op, scf.ForOp):
        body = op.body.block
        for argument, result in zip(body.args[1:], op.results):
            if result not in live:
                body.erase_arg(argument)
    kept = [result for result in op.results if result in live]
    smaller = type(op).create(
        operands=op.operands,
        result_types=[result.type for result in kept],
        properties=op.properties,
        attributes=op.attributes,
        regions=[op.detach_region(0) for _ in op.regions],
        location=op.location,
    )
    new = dict(zip(kept, smaller.results))
    Rewriter.replace_op(op, smaller, [new.get(result) for result in op.results])
