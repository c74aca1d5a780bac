"""Affine maps as index arithmetic."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir.affine import (
    AffineBinaryOpExpr,
    AffineBinaryOpKind,
    AffineConstantExpr,
    AffineDimExpr,
    AffineExpr,
    AffineMap,
    AffineSymExpr,
)

from tilepipe.dialects.builder import Index
from tilepipe.lowering.raising.values import Values


def apply_map(values: Values, affine_map: AffineMap, operands: Sequence[Index]) -> list[Index]:
    def visit(expression: AffineExpr) -> Index:
        match expression:
            case AffineConstantExpr():
                return expression.value
            case AffineDimExpr():
                return operands[expression.position]
            case AffineSymExpr():
                return operands[affine_map.num_dims + expression.position]
        assert isinstance(expression, AffineBinaryOpExpr)
        a, b = visit(expression.lhs), visit(expression.rhs)
        match expression.kind:
            case AffineBinaryOpKind.Add:
                return values.add(a, b)
            case AffineBinaryOpKind.Mul:
                return values.multiply(a, b)
            case AffineBinaryOpKind.Mod:
                return values.modulo(a, b)
        return values.divide(a, b, up=expression.kind == AffineBinaryOpKind.CeilDiv)

    return [visit(result) for result in affine_map.results]
