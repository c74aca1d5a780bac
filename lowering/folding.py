"""Folds the index arithmetic that peeling leaves with constant operands."""

from __future__ import annotations

from xdsl.dialects import arith, scf
from xdsl.ir import BlockArgument, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern
from xdsl.rewriter import InsertPoint, Rewriter

from tilepipe.dialects.builder import INDEX, FoldingBuilder, constant_of
from tilepipe.lowering.unrolling import constant_range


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


class DropDeadGuards(RewritePattern):
    """In a short loop a stage may have no iteration left. Triton 3.6 crashes on such dead code."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, guard: scf.IfOp, rewriter: PatternRewriter, /) -> None:
        test = guard.cond.owner
        if (
            isinstance(test, arith.CmpiOp)
            and arith.CMPI_COMPARISON_OPERATIONS[test.predicate.value.data] == "slt"
            and (least := _least(test.lhs)) is not None
            and (limit := constant_of(test.rhs)) is not None
            and least >= limit
        ):
            otherwise = list(guard.false_region.ops) if guard.false_region.blocks else []
            results = list(otherwise.pop().operands) if otherwise else []
            for op in otherwise:
                op.detach()
            Rewriter.replace_op(guard, otherwise, results)


class DropEmptyLoops(RewritePattern):
    @op_type_rewrite_pattern
    def match_and_rewrite(self, loop: scf.ForOp, rewriter: PatternRewriter, /) -> None:
        if constant_range(loop) == range(0):
            Rewriter.replace_op(loop, [], loop.iter_args)


def _least(value: SSAValue) -> int | None:
    is_counter = isinstance(value, BlockArgument) and value.index == 0
    if is_counter and isinstance(loop := value.owner.parent_op(), scf.ForOp):
        return constant_of(loop.lb)
    return constant_of(value)
