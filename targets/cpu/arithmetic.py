"""The elementwise ops, on scalars and vectors alike. None of them can trap.

Floats are never contracted or reordered, so what is fused with what cannot change a result.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial

from xdsl.dialects import arith
from xdsl.dialects.builtin import FloatAttr, IntegerAttr
from xdsl.ir import Operation

from tilepipe.dialects import tile
from tilepipe.dialects.locations import op_name, place_of
from tilepipe.errors import Error
from tilepipe.targets.cpu import casts, functions, toolchain
from tilepipe.targets.cpu.llvm import BOOL, FLOAT, INT, Function, Value
from tilepipe.targets.cpu.processors import Processor


def maximum(a: Value, b: Value) -> Value:
    return a.intrinsic("maximum", b, flags="nsz") if a.element == FLOAT else a.intrinsic("smax", b)


def minimum(a: Value, b: Value) -> Value:
    return a.intrinsic("minimum", b, flags="nsz") if a.element == FLOAT else a.intrinsic("smin", b)


def _divide(rounding: int, a: Value, b: Value) -> Value:
    """Rounded down (-1), towards zero (0) or up (1). As in NumPy, division by zero gives 0."""
    could_trap = (b + 1).compare("ult", 2)
    divisor = b.unless(could_trap, 1)
    quotient = a.apply("sdiv", divisor)
    if rounding:
        rest = a - quotient * divisor
        is_beyond = rest.compare("ne", 0) & (rest ^ b).compare("lt" if rounding < 0 else "ge", 0)
        quotient = quotient.unless(is_beyond, quotient + rounding)
    return quotient.unless(could_trap, a * b)


def _unsigned(instruction: str, a: Value, b: Value) -> Value:
    return a.apply(instruction, b.intrinsic("umax", 1)).unless(b.compare("eq", 0), 0)


_SPELLINGS: dict[str, Callable[..., Value]] = {
    "arith.addf": operator.add,
    "arith.addi": operator.add,
    "arith.subf": operator.sub,
    "arith.subi": operator.sub,
    "arith.mulf": operator.mul,
    "arith.muli": operator.mul,
    "arith.divf": operator.truediv,
    "arith.negf": lambda x: x.code.emit(f"fneg {x}", FLOAT, x.lanes),
    "arith.maximumf": maximum,
    "arith.maxsi": maximum,
    "arith.minimumf": minimum,
    "arith.minsi": minimum,
    "arith.floordivsi": partial(_divide, -1),
    "arith.divsi": partial(_divide, 0),
    "arith.ceildivsi": partial(_divide, 1),
    "arith.remsi": lambda a, b: a - _divide(0, a, b) * b,
    "arith.divui": partial(_unsigned, "udiv"),
    "arith.remui": partial(_unsigned, "urem"),
    "arith.andi": operator.and_,
    "arith.ori": operator.or_,
    "arith.xori": operator.xor,
    "arith.shli": lambda a, b: (a << (b & 31)).unless(b.compare("ugt", 31), 0),
    "arith.shrsi": lambda a, b: a >> b.intrinsic("umin", 31),
    "arith.select": lambda condition, yes, no: no.unless(condition, yes),
    "tile.select": lambda condition, yes, no: no.unless(condition, yes),
    "math.absf": lambda x: x.intrinsic("fabs"),
    "math.absi": lambda x: x.code.call("llvm.abs", [x, "i1 false"], INT, x.lanes),
    "math.floor": lambda x: x.intrinsic("floor"),
    "math.sqrt": lambda x: x.intrinsic("sqrt"),
    "math.rsqrt": lambda x: 1 / x.intrinsic("sqrt"),
    "math.log": functions.log,
}
_EXPONENTIALS = {
    "math.exp": functions.exp,
    "math.exp2": functions.exp2,
    "math.tanh": functions.tanh,
}


def compute(
    op: Operation, operands: Sequence[Value], code: Function, processor: Processor
) -> Value:
    match op:
        case arith.ConstantOp(value=FloatAttr() | IntegerAttr() as number):
            return casts.constant(code, number.value.data, tile.dtype_of(op.result))
        case tile.CastOp() | arith.IndexCastOp():
            source, wanted = tile.dtype_of(op.operands[0]), tile.dtype_of(op.results[0])
            return casts.cast(operands[0], source, wanted, processor)
        case tile.CmpOp():
            return operands[0].compare(op.predicate.data, operands[1])
        case arith.CmpiOp() | arith.CmpfOp():
            is_float = operands[0].element == FLOAT
            names = (
                arith.CMPF_COMPARISON_OPERATIONS if is_float else arith.CMPI_COMPARISON_OPERATIONS
            )
            return operands[0].compare(names[op.predicate.value.data], operands[1])
    if op.name == "ub.poison":
        return casts.constant(code, 0, tile.dtype_of(op.results[0]))
    if op.name in _EXPONENTIALS:
        # Elsewhere LLVM's ldexp is a call for each lane.
        has_ldexp = processor.has_masks and toolchain.llvm_version() >= 22
        return _EXPONENTIALS[op.name](operands[0], has_ldexp and operands[0].lanes > 1)
    is_computable = op.name.endswith("select") or all(
        operand.element in (FLOAT, INT, BOOL) for operand in operands
    )
    if op.name not in _SPELLINGS or not is_computable:
        raise Error(
            f"the CPU back end has no code for this {op_name(op)}; write it with the ops of "
            "the kernel language, on f32, i32 or i1",
            place_of(op),
        )
    return _SPELLINGS[op.name](*operands)
