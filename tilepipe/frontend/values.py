"""What a name in a kernel can stand for: an IR value, or any Python object known when compiling."""

from __future__ import annotations

import operator
from numbers import Integral, Real
from typing import Any

from xdsl.dialects.builtin import IndexType, MemRefType
from xdsl.ir import Attribute, SSAValue

from tilepipe import dtypes
from tilepipe.dialects import tile
from tilepipe.errors import Error


def is_array(value: object) -> bool:
    return isinstance(value, SSAValue) and isinstance(value.type, MemRefType)


def is_tile(value: object) -> bool:
    return isinstance(value, SSAValue) and tile.is_tile(value)


def is_integer(value: object) -> bool:
    return isinstance(value.type, IndexType) if isinstance(value, SSAValue) else _is_integral(value)


def _is_integral(value: object) -> bool:
    return isinstance(value, Integral)


def is_scalar(value: object) -> bool:
    if isinstance(value, SSAValue):
        return not is_array(value) and not is_tile(value)
    return isinstance(value, Real)


def is_run_time(value: object) -> bool:
    """Whether `value` is, or holds, something that is not known when compiling."""
    if isinstance(value, tuple | list):
        return any(map(is_run_time, value))
    return isinstance(value, SSAValue)


def dtype_name(value: SSAValue) -> str:
    return tile.dtype_of(value)


def describe(value: object) -> str:
    if not isinstance(value, SSAValue):
        if isinstance(value, tuple | list):
            return f"a {type(value).__name__} of {len(value)}"
        return repr(value) if isinstance(value, Real | str | None) else f"a {type(value).__name__}"
    if is_array(value):
        return "a whole array"
    if is_tile(value):
        return f"a {'x'.join(map(str, tile.shape_of(value)))} {dtype_name(value)} tile"
    return "a run-time integer" if is_integer(value) else "a run-time float"


def element_type(dtype: object) -> Attribute:
    if (name := dtypes.name_of(dtype)) not in tile.ELEMENTS:
        raise Error(f"{name} is not a supported dtype; use {', '.join(tile.ELEMENTS)}")
    return tile.ELEMENTS[name]


def constant_integer(value: Any, what: str) -> int:
    if not _is_integral(value) or isinstance(value, bool):
        way_out = (
            "; use a keyword-only parameter that no loop assigns" if is_run_time(value) else ""
        )
        raise Error(f"{what} must be a compile-time integer, not {describe(value)}{way_out}")
    return operator.index(value)


def as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value,)


def tile_shape(value: Any) -> tuple[int, ...]:
    shape = tuple(constant_integer(size, "a tile's size") for size in as_tuple(value))
    if len(shape) not in (1, 2) or min(shape) < 1:
        raise Error(f"a tile has one or two positive sizes, not {shape}")
    return shape


def give_name(value: object, name: str) -> None:
    """Carry the user's name into the IR, as far as the IR can spell it."""
    if isinstance(value, SSAValue) and value.name_hint is None:
        value.name_hint = name if SSAValue.is_valid_name(name) else f"_{name}"
