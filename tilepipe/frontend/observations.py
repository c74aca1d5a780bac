"""What a trace read from the Python around it, so that a change there is noticed."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from numbers import Number
from typing import Any

import numpy as np


def snapshot(value: Any) -> Hashable:
    """A key that tells 1 from 1.0, and that changes when a container's contents do."""
    if isinstance(value, Number):
        return repr(value)
    if isinstance(value, list | tuple):
        return tuple(map(snapshot, value))
    if isinstance(value, dict):
        return snapshot(list(value.items()))
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, value.tobytes()
    return value if isinstance(value, Hashable) else id(value)


class Observations:
    def __init__(self) -> None:
        self._made: list[tuple[Callable[[], Any], Hashable]] = []

    def observe(self, read: Callable[[], Any]) -> Any:
        value = read()
        self._made.append((read, snapshot(value)))
        return value

    def still_hold(self) -> bool:
        try:
            return all(snapshot(read()) == seen for read, seen in self._made)
        except Exception:
            return False  # Tracing again reports it, with its place.
