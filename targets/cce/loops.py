"""Small questions about the loops of a cce function."""

from __future__ import annotations

from xdsl.dialects import scf
from xdsl.ir import Operation

from tilepipe.dialects.builder import FoldingBuilder, Index


def trip_of(builder: FoldingBuilder, loop: scf.ForOp) -> Index:
    """The number of the iteration, from 0."""
    counter, start, step = map(builder.to_index, (loop.body.block.args[0], loop.lb, loop.step))
    return builder.floor_divide(builder.subtract(counter, start), step)


def loop_around(op: Operation) -> scf.ForOp | None:
    parent = op.parent_op()
    while parent is not None and not isinstance(parent, scf.ForOp):
        parent = parent.parent_op()
    return parent
