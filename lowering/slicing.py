"""Copies a block with only what some of its ops need: their operands, loops and branches."""

from __future__ import annotations

from collections.abc import Iterable

from xdsl.dialects import scf
from xdsl.ir import Block, Operation, Region, SSAValue

from tilepipe.dialects.pruning import needed_by


class Slice:
    def __init__(self, block: Block, roots: Iterable[Operation]) -> None:
        self._block = block
        self._needed = needed_by(roots)

    def copy(self) -> Block:
        return self._copy_block(self._block, Block(), {})

    def _copy_block(self, block: Block, copy: Block, values: dict[SSAValue, SSAValue]) -> Block:
        for op in block.ops:
            if op in self._needed:
                copy.add_op(self._copy_op(op, values) if op.regions else op.clone(values))
        return copy

    def _copy_op(self, op: Operation, values: dict[SSAValue, SSAValue]) -> Operation:
        kept = [result.index for result in op.results if result in self._needed]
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
