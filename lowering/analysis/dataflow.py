"""Evaluation over SSA definitions without recursion, which a long chain of ops would exhaust."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeVar

from xdsl.ir import SSAValue

T = TypeVar("T")


def evaluate(
    value: SSAValue,
    known: dict[SSAValue, T],
    inputs: Callable[[SSAValue], Iterable[SSAValue]],
    compute: Callable[[SSAValue], T],
) -> T:
    """`known[value]`, filling in `known` by calling `compute` on each value after its `inputs`."""
    pending = [value]
    while pending:
        current = pending[-1]
        if current in known:
            pending.pop()
        elif missing := [source for source in inputs(current) if source not in known]:
            pending.extend(reversed(missing))
        else:
            known[pending.pop()] = compute(current)
    return known[value]
