"""What a call's arguments are, what a kernel may assume about them, and what it must refuse."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from tilepipe import dtypes
from tilepipe.dialects.tile import ArrayFacts
from tilepipe.errors import Error
from tilepipe.frontend.trace import ArrayType, ParameterType
from tilepipe.runtime.arrays import Array, byte_extent, describe_array

Argument = Array | int | float

_VECTOR_BYTES = 16
_OVERLAP_EFFORT: Any = 100_000


def describe_argument(name: str, value: object) -> Argument:
    if isinstance(value, Integral):
        if abs(int(value)) > dtypes.INDEX_LIMIT:
            raise Error(f"`{name}` is {value}; run-time integers go up to {dtypes.INDEX_LIMIT}")
        return int(value)
    if isinstance(value, Real):
        return float(value)
    if (array := describe_array(name, value)) is None:
        raise Error(
            f"`{name}` is a {type(value).__name__}; a kernel takes arrays, ints and floats by "
            "position, and anything else as a keyword-only constant"
        )
    if not array.shape:
        raise Error(f"`{name}` has no axes; pass it as a number, or reshape it to one element")
    if max(array.shape) > dtypes.INDEX_LIMIT:
        raise Error(f"`{name}` has an axis longer than {dtypes.INDEX_LIMIT}; reshape it")
    if array.address % array.element_size():
        raise Error(f"`{name}` does not start at a multiple of its element's size; pass a copy")
    return array


def arrays_among(arguments: Mapping[str, Argument]) -> dict[str, Array]:
    return {name: value for name, value in arguments.items() if isinstance(value, Array)}


def type_of(argument: Argument) -> ParameterType:
    if not isinstance(argument, Array):
        return type(argument)
    return ArrayType(argument.dtype, len(argument.shape))


def facts_of(array: Argument) -> ArrayFacts:
    if not isinstance(array, Array):
        return ArrayFacts()
    shape, strides, size = array.shape, array.strides, array.element_size()
    compact = sum(n * abs(stride) for n, stride in zip(shape, strides)) < 2**31
    units = [axis for axis, stride in enumerate(strides) if stride == 1]
    if not units:
        return ArrayFacts(compact=compact)
    unit = max(units, key=lambda axis: (shape[axis] > 1, axis))
    others = strides[:unit] + strides[unit + 1 :]
    alignment = math.gcd(_VECTOR_BYTES, *(stride * size for stride in others))
    return ArrayFacts(
        unit_axis=unit,
        alignment=1 if array.address % _VECTOR_BYTES or alignment == size else alignment,
        size_multiple=math.gcd(shape[unit], _VECTOR_BYTES // size),
        regular=min(shape) > 0 and all(stride >= shape[unit] for stride in others),
        compact=compact,
    )


def accept(
    types: Mapping[str, ParameterType],
    written: Collection[str],
    args: Sequence[object],
    named: Mapping[str, object],
) -> dict[str, Argument]:
    """The arguments for a kernel with these parameters, checked before anything is written."""
    rest = list(types)[len(args) :]
    for name in named.keys() - set(rest):
        raise Error(
            f"`{name}` is not one of the arguments left to give ({', '.join(rest) or 'none'}); "
            "constants are fixed by compile()"
        )
    args = [*args, *(named[name] for name in rest if name in named)]
    if len(args) != len(types):
        raise Error(
            f"this kernel takes {len(types)} arguments ({', '.join(types)}), not {len(args)}"
        )
    arguments = {}
    for (name, wanted), value in zip(types.items(), args):
        argument = describe_argument(name, value)
        if wanted is float and isinstance(argument, int):
            argument = float(argument)
        if (given := type_of(argument)) != wanted:
            raise Error(
                f"`{name}` is {_describe_type(given)}, but this kernel was compiled for "
                f"{_describe_type(wanted)}; convert it, or compile again with it"
            )
        arguments[name] = argument
    _check_writes(arguments, written)
    return arguments


def _describe_type(type_: ParameterType) -> str:
    if isinstance(type_, ArrayType):
        return f"a {type_.dtype} array with {type_.rank} axes"
    return "an int" if type_ is int else "a float"


def _check_writes(arguments: Mapping[str, Argument], written: Collection[str]) -> None:
    """Schedules take different arguments not to overlap, so hold the real ones to that."""
    arrays = arrays_among(arguments)
    for name in written:
        array = arrays[name]
        if not array.writable:
            raise Error(f"the kernel writes `{name}`, which is read-only; pass a writable array")
        if _repeats_elements(array):
            raise Error(f"the kernel writes `{name}`, whose elements overlap; pass a plain array")
        for other_name, other in arrays.items():
            if other_name != name and _may_overlap(array, other):
                raise Error(
                    f"the kernel writes `{name}`, which overlaps `{other_name}`; pass separate "
                    "arrays, or load and store through one parameter"
                )


def _repeats_elements(array: Array) -> bool:
    reach = 0
    for stride, size in sorted((abs(s), n) for s, n in zip(array.strides, array.shape) if n > 1):
        if stride <= reach:
            return 0 not in array.shape
        reach += stride * (size - 1)
    return False


def _may_overlap(a: Array, b: Array) -> bool:
    (a_start, a_end), (b_start, b_end) = byte_extent(a), byte_extent(b)
    if 0 in a.shape + b.shape or a_end <= b_start or b_end <= a_start:
        return False
    try:
        return bool(np.shares_memory(a.as_numpy(), b.as_numpy(), _OVERLAP_EFFORT))
    except np.exceptions.TooHardError:
        return True
