"""Copies a block with only what some of its ops need: their operands, loops and branches."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from xdsl.dialects import scf
from xdsl.ir import Block, BlockArgument, Operation, OpResult, Region, SSAValue


class Slice:
    def __init__(self, block: Block, roots: Iterable[Operation]) -> None:
        self._block = block
        self.needed: set[Operation | SSAValue] = set()
        pending: list[Operation | SSAValue] = list(roots)
        while pending:
            item = pending.pop()
            node = item if isinstance(item, Operation) else item.owner
            if item not in self.needed and node is not block and block.is_ancestor(node):
                self.needed.add(item)
                pending += self._needs(item)

    def _needs(self, item: Operation | SSAValue) -> Iterator[Operation | SSAValue]:
        if isinstance(item, Operation):
            yield from item.operands[:3] if isinstance(item, scf.ForOp) else item.operands
            yield from filter(None, [item.parent_op()])
            return
        op = item.block.parent_op() if isinstance(item, BlockArgument) else item.owner
        assert isinstance(op, Operation) and isinstance(item, BlockArgument | OpResult)
        yield op
        if (position := item.index - isinstance(item, BlockArgument)) < 0:
            return
        if isinstance(op, scf.ForOp):
            yield from (
                op.iter_args[position],
                op.body.block.args[position + 1],
                op.results[position],
            )
        for terminator in filter(None, (region.block.last_op for region in op.regions)):
            yield terminator.operands[position]

    def copy(self) -> Block:
        return self._copy_block(self._block, Block(), {})

    def _copy_block(self, block: Block, copy: Block, values: dict[SSAValue, SSAValue]) -> Block:
        for op in block.ops:
            if op in self.needed:
                copy.add_op(self._copy_op(op, values) if op.regions else op.clone(values))
        return copy

    def _copy_op(self, op: Operation, values: dict[SSAValue, SSAValue]) -> Operation:
        kept = [result.index for result in op.results if result in self.needed]
        operands = list(op.operands)
        if isinstance(op, scf.ForOp):
            operands[3:] = [op.iter_args[index] for index in kept]
        regions = [Region([self._copy_body(b, kept, values) for b in r.blocks]) for r in op.regions]
        copy = type(op).create(
            operands=[values.get(value, value) for value in operands],
            result_types=[op.result_types[index] for index in kept],
            properties=dict(op.properties),
            attributes=dict(op.attributes),
            regions=regions,
            location=op.location,
        )
        values.update(zip((op.results[index] for index in kept), copy.results))
        return copy

    def _copy_body(self, block: Block, kept: list[int], values: dict[SSAValue, SSAValue]) -> Block:
        arguments = [value for value in block.args if value.index == 0 or value.index - 1 in kept]
        copy = Block(arg_types=[value.type for value in arguments])
        for old, new in zip(arguments, copy.args):
            values[old], new.name_hint = new, old.name_hint
        self._copy_block(block, copy, values)
        if (terminator := block.last_op) is not None and terminator.name.endswith(".yield"):
            yielded = (terminator.operands[index] for index in kept)
            copy.add_op(type(terminator).create(operands=[values.get(v, v) for v in yielded]))
        return copy
