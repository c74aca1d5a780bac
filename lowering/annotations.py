"""Edits the lists of numbers in which a loop's schedule may be written."""

from __future__ import annotations

from collections.abc import Iterable

from xdsl.dialects.builtin import ArrayAttr, DenseArrayBase, IntegerAttr, i64
from xdsl.ir import Operation

from tilepipe.lowering.tvm import _integers


def numbers_of(op: Operation, name: str) -> list[int]:
    """Empty if the list is missing or malformed, which `pipe-outline` reports."""
    attribute = op.attributes.get(name)
    return [] if attribute is None else _integers(attribute) or []


def set_numbers(op: Operation, name: str, numbers: Iterable[int]) -> None:
    """Replace a list, in the notation that it has."""
    if isinstance(op.attributes[name], ArrayAttr):
        op.attributes[name] = ArrayAttr([IntegerAttr(number, i64) for number in numbers])
    else:
        op.attributes[name] = DenseArrayBase.from_list(i64, list(numbers))
