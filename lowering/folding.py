"""Folds the index arithmetic that peeling leaves with constant operands."""

from __future__ import annotations

from xdsl.dialects import arith
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern
from xdsl.rewriter import InsertPoint

from tilepipe.dialects.builder import INDEX, FoldingBuilder, constant_of


class FoldIndexArithmetic(RewritePattern):
    """xDSL's `canonicalize` would do this too, but it drops locations as it goes."""

    @op_type_rewrite_pattern
    def match_and_rewrite(
        self, op: arith.AddiOp | arith.SubiOp | arith.MuliOp, rewriter: PatternRewriter, /
    ) -> None:
        constants = (constant_of(op.lhs), constant_of(op.rhs))
        if op.result.type == INDEX and (None not in constants or 0 in constants):
            builder = FoldingBuilder(InsertPoint.before(op), op.location)
            fold = {arith.AddiOp: builder.add, arith.SubiOp: builder.subtract}
            folded = fold.get(type(op), builder.multiply)(op.lhs, op.rhs)
            rewriter.replace(op, [], [builder.value(folded)])
