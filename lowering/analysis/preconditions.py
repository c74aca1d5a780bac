"""What a kernel's assertions, which every launch checks, say about its arrays."""

from __future__ import annotations

from xdsl.dialects import arith, cf, func, memref
from xdsl.ir import SSAValue

from tilepipe.dialects.builder import constant_of


def asserted_sizes(function: func.FuncOp) -> dict[tuple[SSAValue, int | None], int]:
    """The size of each array and axis that is asserted to equal a number."""
    sizes = {}
    pending = [op.arg for op in function.body.ops if isinstance(op, cf.AssertOp)]
    while pending:
        op = pending.pop().owner
        if isinstance(op, arith.AndIOp):
            pending += op.operands
        elif (
            isinstance(op, arith.CmpiOp)
            and arith.CMPI_COMPARISON_OPERATIONS[op.predicate.value.data] == "eq"
        ):
            for size, number in ((op.lhs.owner, op.rhs), (op.rhs.owner, op.lhs)):
                if isinstance(size, memref.DimOp) and (known := constant_of(number)) is not None:
                    sizes[size.source, constant_of(size.index)] = known
    return sizes
