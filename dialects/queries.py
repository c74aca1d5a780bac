"""Finds things in a kernel's IR."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TypeVar

from xdsl.ir import Block, Operation, OpResult, SSAValue

from tilepipe.dialects import pipe
from tilepipe.dialects.vdev import TargetAttr, target_of

OpT = TypeVar("OpT")


def ops_of(root: Operation, kind: type[OpT]) -> Iterator[OpT]:
    """Found beforehand, so the IR may be changed on the way."""
    return iter([op for op in root.walk() if isinstance(op, kind)])


def children(op: Operation) -> Iterator[Operation]:
    """The ops directly inside `op`."""
    return (child for region in op.regions for block in region.blocks for child in block.ops)


def ancestors(op: Operation) -> Iterator[Operation]:
    """The ops around `op`, innermost first."""
    while (parent := op.parent_op()) is not None:
        yield (op := parent)


def enclosing(op: Operation, kind: type[OpT]) -> OpT | None:
    """The innermost op of this kind around `op`."""
    return next((outer for outer in ancestors(op) if isinstance(outer, kind)), None)


def issuer_of(op: Operation) -> pipe.AsyncOp | pipe.SignalOp | None:
    """The op that starts `op` asynchronously, if one does."""
    return next((o for o in ancestors(op) if isinstance(o, pipe.AsyncOp | pipe.SignalOp)), None)


def exits_of(op: Operation) -> list[Operation]:
    """The terminators that leave the regions of `op`."""
    ends = (block.last_op for region in op.regions for block in region.blocks)
    return [end for end in ends if end is not None and not end.successors]


def yielded_by(block: Block) -> Sequence[SSAValue]:
    assert block.last_op is not None
    return block.last_op.operands


def yielded_for(result: SSAValue) -> SSAValue:
    """The value inside a block, or inside an `if`'s first branch, that becomes this result."""
    assert isinstance(result, OpResult)
    return yielded_by(result.op.regions[0].block)[result.index]


def chip_of(root: Operation) -> TargetAttr:
    """The target of the kernel that is in, or around, `root`."""
    target = next(filter(None, map(target_of, root.walk())), None)
    assert target is not None
    return target
