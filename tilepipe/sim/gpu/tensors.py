"""Gluon's register values on NumPy: 32-bit integers that wrap and divide as a GPU's do."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilepipe.errors import RaceError
from tilepipe.sim.gpu.memory import GlobalArray, Offsets


def data_of(value: Any) -> Any:
    return value.data if isinstance(value, Tensor) else value


def _remainder(a: Any, b: Any) -> Any:
    if not np.all(b):
        raise ZeroDivisionError("integer division by zero")
    return np.fmod(a, b)


def _quotient(a: Any, b: Any) -> Any:
    return (a - _remainder(a, b)) // b


def _operators(function: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    def forward(self: Tensor, other: Any) -> Any:
        return (
            NotImplemented
            if isinstance(other, Pointer)
            else Tensor(function(self.data, data_of(other)))
        )

    return forward, lambda self, other: Tensor(function(other, self.data))


class Tensor:
    """A scalar or a tile. Layouts are left to Triton's compiler, which checks them."""

    __array_ufunc__ = None

    def __init__(self, data: Any) -> None:
        self._data = np.asarray(data)

    @property
    def data(self) -> NDArray[Any]:
        return self._data

    __add__, __radd__ = _operators(operator.add)
    __sub__, __rsub__ = _operators(operator.sub)
    __mul__, __rmul__ = _operators(operator.mul)
    __truediv__, __rtruediv__ = _operators(operator.truediv)
    __floordiv__, __rfloordiv__ = _operators(_quotient)
    __mod__, __rmod__ = _operators(_remainder)
    __and__, __rand__ = _operators(operator.and_)
    __or__, __ror__ = _operators(operator.or_)
    __xor__, __rxor__ = _operators(operator.xor)
    __lt__, __gt__ = _operators(operator.lt)
    __le__, __ge__ = _operators(operator.le)
    __eq__, __ne__ = _operators(operator.eq)[0], _operators(operator.ne)[0]

    def __getitem__(self, index: Any) -> Tensor:
        return Tensor(self.data[index])

    def __index__(self) -> int:
        return operator.index(self.data)

    def __bool__(self) -> bool:
        return bool(self.data)

    def to(self, dtype: Any) -> Tensor:
        return Tensor(self.data.astype(dtype))


class PendingSum(Tensor):
    """The result of an asynchronous wgmma. Until a wait retires it, only a wgmma may use it."""

    is_done = False

    @property
    def data(self) -> NDArray[Any]:
        if not self.is_done:
            raise RaceError("use of a sum that a wgmma in flight is still adding to")
        return self._data

    @property
    def eventual(self) -> NDArray[Any]:
        return self._data


@dataclass(frozen=True)
class Pointer:
    array: GlobalArray
    offsets: Offsets

    def __add__(self, step: Any) -> Pointer:
        return Pointer(self.array, self.offsets + np.asarray(data_of(step), np.int64))

    __radd__ = __add__
