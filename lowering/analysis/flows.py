"""Which values stand for the same buffer: views, and what loops, branches and calls pass on."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from xdsl.dialects import func
from xdsl.ir import Operation, SSAValue
from xdsl.traits import SymbolTable

from tilepipe.dialects.queries import exits_of
from tilepipe.lowering.analysis.effects import is_buffer
from tilepipe.lowering.analysis.views import VIEWS

_VIEWS = (*VIEWS, "pipe.slot", "memref.transpose", "memref.reshape")
_LOOPS = ("scf.for", "affine.for")
BRANCHES = ("scf.if", "affine.if", "scf.index_switch")
WRAPPERS = ("scf.execute_region", "memref.alloca_scope", "pipe.block")
EXITS = ("scf.yield", "scf.condition", "affine.yield", "pipe.yield", "func.return")
"""The terminators that only hand values to their parent, whose flows include them."""


class Flow(NamedTuple):
    """`result` may be `source`, or a view of it."""

    source: SSAValue
    result: SSAValue
    at: Operation
    is_carried: bool = False
    """It is so in the next iteration of the loop around `at`."""


def flows_of(op: Operation) -> list[Flow] | None:
    """What `op` passes on, its regions' terminators included. None if it is not known to pass
    anything on, which is so for calls too."""
    if op.name in _VIEWS:
        return list(_pairs(op.operands[:1], op.results[:1], op))
    if op.name == "arith.select":
        return list(_pairs(op.operands[1:], [*op.results] * 2, op))
    if op.name in ("cf.br", "cf.cond_br", "cf.switch"):
        parameters = [argument for block in op.successors for argument in block.args]
        return list(_pairs(op.operands[op.name != "cf.br" :], parameters, op, carried=True))
    if op.name in (*BRANCHES, *WRAPPERS):
        return [flow for end in exits_of(op) for flow in _pairs(end.operands, op.results, end)]
    if op.name in _LOOPS:
        initial = op.operands[len(op.operands) - len(op.results) :]
        inner, (end,) = op.regions[0].block.args[1:], exits_of(op)
        return [
            *_pairs(initial, inner, op),
            *_pairs(end.operands, inner, end, carried=True),
            *_pairs(inner, op.results, op),
        ]
    if op.name == "scf.while":
        (before, after), (test, end) = (region.block for region in op.regions), exits_of(op)
        return [
            *_pairs(op.operands, before.args, op),
            *_pairs(test.operands[1:], after.args, test),
            *_pairs(test.operands[1:], op.results, test),
            *_pairs(end.operands, before.args, end, carried=True),
        ]
    return None


def call_flows(call: Operation, callee: func.FuncOp) -> tuple[list[Flow], list[Flow]]:
    """What goes into a function that has a body, and what comes out of it."""
    returned = (_pairs(end.operands, call.results, call) for end in exits_of(callee))
    inward = list(_pairs(call.operands, callee.args, call))
    return inward, [flow for flows in returned for flow in flows]


def callees_in(root: Operation) -> dict[Operation, func.FuncOp]:
    """The function that each call inside `root` names."""
    found: dict[tuple[Any, ...], Operation | None] = {}
    callees: dict[Operation, func.FuncOp] = {}
    for op in root.walk():
        if isinstance(op, func.CallOp):
            table: Operation = op
            while not table.has_trait(SymbolTable) and (parent := table.parent_op()):
                table = parent
            if (key := (table, op.callee)) not in found:
                found[key] = SymbolTable.lookup_symbol(op, op.callee)
            if isinstance(callee := found[key], func.FuncOp):
                callees[op] = callee
    return callees


def _pairs(
    sources: Iterable[SSAValue], results: Iterable[SSAValue], at: Operation, carried: bool = False
) -> Iterator[Flow]:
    for source, result in zip(sources, results):
        if is_buffer(source) and is_buffer(result):
            yield Flow(source, result, at, carried)
