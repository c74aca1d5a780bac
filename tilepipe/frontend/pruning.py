"""Removes what a trace made and nothing needs, such as the names that an `if` or a loop set."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects import cf, memref, scf
from xdsl.ir import Block, Operation, OpResult, SSAValue
from xdsl.rewriter import Rewriter

from tilepipe.dialects import pipe, tile

WRITES = (tile.UpdateOp, memref.StoreOp)


def prune(root: Operation) -> None:
    _forget_abandoned(root)
    for loop in root.walk():
        if isinstance(loop, scf.ForOp):
            _forward_invariants(loop)
    ops, values = _needed(root)
    everything = list(root.walk(region_first=True))[:-1]
    for op in everything:
        if op not in ops and not isinstance(op, scf.YieldOp):
            op.operands = []
    for op in everything:
        if isinstance(op, scf.IfOp | scf.ForOp):
            _cut_operands(op, values)
    for op in everything:
        if op not in ops and not isinstance(op, scf.YieldOp):
            Rewriter.erase_op(op)
        elif isinstance(op, scf.IfOp | scf.ForOp):
            _cut_results(op, values)


def _forget_abandoned(root: Operation) -> None:
    """A loop's body that was traced again still uses values from around it."""
    ops = set(root.walk())
    arguments = (x for op in ops for region in op.regions for x in region.block.args)
    for value in (*arguments, *(result for op in ops for result in op.results)):
        for user in {use.operation for use in value.uses} - ops:
            user.operands = []


def _terminators(op: Operation) -> list[Operation]:
    return [last for region in op.regions if (last := region.block.last_op) is not None]


def _forward_invariants(loop: scf.ForOp) -> None:
    (terminator,) = _terminators(loop)
    carried = zip(loop.iter_args, loop.body.block.args[1:], terminator.operands, loop.results)
    for first, argument, last, result in list(carried):
        if last is argument:
            argument.replace_all_uses_with(first)
            result.replace_all_uses_with(first)


def _needed(root: Operation) -> tuple[set[Operation], set[SSAValue]]:
    """A pipeline and its steps stay as they were written, even if they do nothing."""
    kept = (*WRITES, cf.AssertOp, tile.GridOp, pipe.BlockOp)
    work: list[Operation | SSAValue] = [
        op for op in root.walk() if isinstance(op, kept) or pipe.PIPELINE in op.attributes
    ]
    ops: set[Operation] = {root}
    values: set[SSAValue] = set()
    while work:
        item = work.pop()
        if isinstance(item, Operation) and item not in ops:
            ops.add(item)
            work += item.operands[:3] if isinstance(item, scf.ForOp) else item.operands
            work += filter(None, [item.parent_op()])
        elif isinstance(item, SSAValue) and item not in values:
            values.add(item)
            work += _sources(item)
    return ops, values


def _sources(value: SSAValue) -> Sequence[Operation | SSAValue]:
    op = value.owner.parent_op() if isinstance(value.owner, Block) else value.owner
    assert op is not None
    position = value.index - (not isinstance(value, OpResult))  # type: ignore[attr-defined]
    if not isinstance(op, scf.IfOp | scf.ForOp) or position < 0:
        return [op]
    sources = [op, op.results[position], *(last.operands[position] for last in _terminators(op))]
    return [*sources, op.iter_args[position]] if isinstance(op, scf.ForOp) else sources


def _cut_operands(op: scf.IfOp | scf.ForOp, values: set[SSAValue]) -> None:
    kept = [result.index for result in op.results if result in values]
    for last in _terminators(op):
        last.operands = [last.operands[position] for position in kept]
    if isinstance(op, scf.ForOp) and op.operands:
        op.operands = [*op.operands[:3], *(op.operands[3 + position] for position in kept)]


def _cut_results(op: scf.IfOp | scf.ForOp, values: set[SSAValue]) -> None:
    kept = [result for result in op.results if result in values]
    if len(kept) == len(op.results):
        return
    if isinstance(op, scf.ForOp):
        for argument, result in zip(op.body.block.args[1:], op.results):
            if result not in values:
                op.body.block.erase_arg(argument)
    new = type(op).create(
        operands=op.operands,
        result_types=[result.type for result in kept],
        attributes=op.attributes,
        regions=[op.detach_region(region) for region in op.regions],
    )
    new.location = op.location
    results = dict(zip(kept, new.results))
    Rewriter.replace_op(op, new, [results.get(result) for result in op.results])
