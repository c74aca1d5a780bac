"""The functions of the kernel language. The front end reads calls to them; it never makes them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from tilepipe.errors import Error


class OutsideKernelError(Error):
    def __init__(self, name: str) -> None:
        super().__init__(f"tp.{name} works only inside a function marked with @tp.kernel")


def grid(*extents: int) -> Iterable[Any]:
    """Independent blocks in 1 to 3 dimensions. With one it yields a plain index."""
    raise OutsideKernelError("grid")


def pipeline(*bounds: int, depth: int | None = None) -> Iterable[int]:
    """A `range` to pipeline, in `depth` stages. A schedule changes speed, never the result."""
    raise OutsideKernelError("pipeline")


def step(
    name: str, stage: int | None = None, order: int | None = None
) -> AbstractContextManager[None]:
    """A named component of the enclosing pipeline. Names bound inside it stay visible."""
    raise OutsideKernelError("step")


def load(
    array: Any,
    offsets: Sequence[int] | int,
    shape: Sequence[int] | int,
    fill: float = 0,
    scope: str | None = None,
) -> Any:
    """The tile at `offsets`, one per axis; `shape` covers the last axes.

    Elements outside the array read as `fill`. `scope` is "shared" or "local" (registers).
    """
    raise OutsideKernelError("load")


def store(array: Any, offsets: Sequence[int] | int, tile: Any) -> None:
    """Write a tile, cast to the array's dtype. Elements outside the array are dropped."""
    raise OutsideKernelError("store")


def zeros(shape: Sequence[int] | int, dtype: Any) -> Any:
    """A tile of zeros."""
    raise OutsideKernelError("zeros")


def full(shape: Sequence[int] | int, value: float, dtype: Any) -> Any:
    """A tile in which every element is `value`."""
    raise OutsideKernelError("full")


def maximum(a: Any, b: Any) -> Any:
    """As `numpy.maximum`."""
    raise OutsideKernelError("maximum")


def minimum(a: Any, b: Any) -> Any:
    """As `numpy.minimum`."""
    raise OutsideKernelError("minimum")


def cdiv(a: int, b: int) -> int:
    """`a / b`, rounded up. This one works outside kernels too."""
    return -(-a // b)
