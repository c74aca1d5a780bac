"""Finds things in a kernel's IR."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypeVar

from xdsl.ir import Operation, OpResult, SSAValue

from tilepipe.dialects.vdev import TargetAttr, target_of

OpT = TypeVar("OpT")


def ops_of(root: Operation, kind: type[OpT]) -> Iterator[OpT]:
    """Found beforehand, so the IR may be changed on the way."""
    return iter([op for op in root.walk() if isinstance(op, kind)])


def ancestors(op: Operation) -> Iterator[Operation]:
    """The ops around `op`, innermost first."""
    while (parent := op.parent_op()) is not None:
        yield (op := parent)


def yielded_for(result: SSAValue) -> SSAValue:
    """The value inside a block, or inside an `if`'s first branch, that becomes this result."""
    assert isinstance(result, OpResult)
    terminator = result.op.regions[0].block.last_op
    assert terminator is not None
    return terminator.operands[result.index]


def chip_of(root: Operation) -> TargetAttr:
    """The target of the kernel that is in, or around, `root`."""
    target = next(filter(None, map(target_of, root.walk())), None)
    assert target is not None
    return target
