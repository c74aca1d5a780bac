"""Folds `total + x @ y` into the product, which is how matrix units compute it."""

from __future__ import annotations

from xdsl.dialects import arith
from xdsl.dialects.builtin import FloatAttr
from xdsl.ir import SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from tilepipe.dialects import tile


class FuseAddIntoProduct(RewritePattern):
    @op_type_rewrite_pattern
    def match_and_rewrite(self, add: arith.AddfOp, rewriter: PatternRewriter, /) -> None:
        for total, product in ((add.lhs, add.rhs), (add.rhs, add.lhs)):
            dot = product.owner
            if (
                isinstance(dot, tile.DotOp)
                and dot.parent is add.parent
                and product.has_one_use()
                and tile.is_tile(dot.lhs)
                and tile.is_tile(dot.rhs)
                and _is_zero(dot.addend)
            ):
                fused = tile.DotOp(dot.lhs, dot.rhs, total)
                fused.location = dot.location
                rewriter.replace(add, fused)
                rewriter.erase(dot)
                return


def _is_zero(value: SSAValue) -> bool:
    if not isinstance(broadcast := value.owner, tile.BroadcastOp):
        return False
    constant = broadcast.source.owner
    return (
        isinstance(constant, arith.ConstantOp)
        and isinstance(constant.value, FloatAttr)
        and constant.value.value.data == 0
    )
