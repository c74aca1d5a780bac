"""Everything that follows from an array's dtype, shape and strides, worked out once for each."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache

from tilepipe import dtypes
from tilepipe.dialects.tile import ArrayFacts
from tilepipe.frontend.trace import ArrayType

VECTOR_BYTES = 16
REMEMBERED = 4096


@dataclass(frozen=True, slots=True, eq=False)
class Layout:
    type: ArrayType
    element_size: int
    longest: int
    """The size of the longest axis."""
    start: int
    end: int
    """The lowest byte and the one past the highest, from the array's address. Equal if empty."""
    repeats_elements: bool
    """Two indices may name one element."""
    aligned: ArrayFacts
    unaligned: ArrayFacts
    """What holds at an address that is a multiple of VECTOR_BYTES, and at any other."""


@lru_cache(REMEMBERED)
def layout_of(dtype: str, shape: tuple[int, ...], strides: tuple[int, ...]) -> Layout:
    size, is_empty = dtypes.SIZES[dtype], 0 in shape
    reaches = [stride * (n - 1) * size for stride, n in zip(strides, shape)]
    return Layout(
        type=_shared_type(dtype, len(shape)),
        element_size=size,
        longest=max(shape, default=0),
        start=0 if is_empty else sum(min(reach, 0) for reach in reaches),
        end=0 if is_empty else sum(max(reach, 0) for reach in reaches) + size,
        repeats_elements=not is_empty and _repeats_elements(shape, strides),
        aligned=_facts(shape, strides, size, VECTOR_BYTES),
        unaligned=_facts(shape, strides, size, 1),
    )


# Equal values are one object, so that comparing them on each launch takes no time.
_shared_type = lru_cache(None)(ArrayType)
_shared_facts = lru_cache(None)(ArrayFacts)


def _facts(
    shape: tuple[int, ...], strides: tuple[int, ...], size: int, address_multiple: int
) -> ArrayFacts:
    compact = sum(n * abs(stride) for n, stride in zip(shape, strides)) < 2**31
    units = [axis for axis, stride in enumerate(strides) if stride == 1]
    if not units:
        return _shared_facts(compact=compact)
    unit = max(units, key=lambda axis: (shape[axis] > 1, axis))
    others = strides[:unit] + strides[unit + 1 :]
    alignment = math.gcd(address_multiple, *(stride * size for stride in others))
    return _shared_facts(
        unit_axis=unit,
        alignment=1 if alignment == size else alignment,
        size_multiple=math.gcd(shape[unit], VECTOR_BYTES // size),
        regular=min(shape) > 0 and all(stride >= shape[unit] for stride in others),
        compact=compact,
    )


def _repeats_elements(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    reach = 0
    for stride, size in sorted((abs(s), n) for s, n in zip(strides, shape) if n > 1):
        if stride <= reach:
            return True
        reach += stride * (size - 1)
    return False
