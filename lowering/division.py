"""Rewrites Python's rounding divisions into ones that mean the same in Python and on a GPU."""

from __future__ import annotations

from xdsl.dialects import arith
from xdsl.ir import SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern
from xdsl.rewriter import InsertPoint

from tilepipe.dialects.builder import FoldingBuilder
from tilepipe.lowering.analysis.integers import IndexAnalysis


class ExpandRoundingDivision(RewritePattern):
    """What is left divides only naturals or exact multiples, and corrects each remainder's sign,
    so it does not matter which way `divsi` and `remsi` round."""

    def __init__(self) -> None:
        self._facts = IndexAnalysis()

    @op_type_rewrite_pattern
    def match_and_rewrite(
        self, op: arith.FloorDivSIOp | arith.CeilDivSIOp, rewriter: PatternRewriter, /
    ) -> None:
        builder = FoldingBuilder(InsertPoint.before(op), op.location)
        a, b = op.lhs, op.rhs
        rounds_up = isinstance(op, arith.CeilDivSIOp)
        if self._facts(a).is_natural and self._facts(b).is_natural:
            dividend = builder.add(a, builder.subtract(b, 1)) if rounds_up else a
        elif rounds_up:
            dividend = builder.add(a, _modulo(builder, builder.value(builder.subtract(0, a)), b))
        else:
            dividend = builder.subtract(a, _modulo(builder, a, b))
        quotient = builder.result(arith.DivSIOp(builder.value(dividend), b))
        rewriter.replace(op, [], [quotient])


def _modulo(builder: FoldingBuilder, a: SSAValue, b: SSAValue) -> SSAValue:
    shifted = builder.add(builder.result(arith.RemSIOp(a, b)), b)
    return builder.result(arith.RemSIOp(builder.value(shifted), b))
