"""Shared memory in simulation: it knows who may still be touching each element."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilepipe.errors import RaceError
from tilepipe.sim.gpu.tensors import Tensor

UNWRITTEN, FILLING = 1, 2
# Threads touched it. Before an engine may, they must each fence, and then meet at a barrier.
THREADS_WROTE, THREADS_READ = 4, 8
FENCED_WRITE, FENCED_READ = 16, 32
RELEASED = 64
"""One group of warps knows that its wgmma is done with it; the others do after a barrier."""


@dataclass(frozen=True)
class Shared:
    """A view of an allocation. The three arrays are always indexed alike."""

    data: NDArray[Any]
    state: NDArray[np.uint8]
    readers: NDArray[np.uint8]
    """How many wgmmas in flight read each element."""

    @staticmethod
    def allocate(dtype: Any, shape: Sequence[int]) -> Shared:
        state = np.full(shape, UNWRITTEN, np.uint8)
        return Shared(np.zeros(shape, dtype), state, np.zeros_like(state))

    def _view(self, view: Callable[[NDArray[Any]], NDArray[Any]]) -> Shared:
        return Shared(view(self.data), view(self.state), view(self.readers))

    def index(self, position: Any) -> Shared:
        if not 0 <= (slot := operator.index(position)) < len(self.data):
            raise RaceError(f"slot {slot} is out of bounds in a ring of {len(self.data)}")
        return self._view(lambda array: array[slot])

    def slice(self, start: int, length: int, dim: int = 0) -> Shared:
        if not 0 <= start <= start + length <= self.data.shape[dim]:
            raise RaceError("this slice of shared memory is out of bounds")
        return self._view(
            lambda array: array[(slice(None),) * dim + (slice(start, start + length),)]
        )

    def permute(self, order: Sequence[int]) -> Shared:
        return self._view(lambda array: array.transpose(order))

    def _refuse(self, flags: int, message: str) -> None:
        if (self.state & flags).any():
            raise RaceError(message)

    def check_fenced(self, engine: str, *, writes: bool) -> None:
        unfenced = THREADS_WROTE | (THREADS_READ if writes else 0)
        touched = f"{engine} uses shared memory that threads touched"
        self._refuse(unfenced, f"{touched}, with no fence_async_shared in between")
        self._refuse(unfenced << 2, f"{touched}, with no barrier after their fence")

    def read(self) -> NDArray[Any]:
        self._refuse(FILLING, "read of shared memory that a copy in flight has not yet filled")
        self._refuse(UNWRITTEN, "read of shared memory that nothing has written")
        return self.data.copy()

    def start_write(self) -> None:
        self._refuse(FILLING, "write to shared memory that a copy in flight is also filling")
        if self.readers.any():
            raise RaceError("write to shared memory that a wgmma in flight is still reading")
        self._refuse(
            RELEASED, "write to shared memory that other warps' wgmmas may still be reading"
        )
        self.state[...] = FILLING

    def finish_write(self, values: NDArray[Any], *, by_threads: bool) -> None:
        self.data[...] = values
        self.state[...] = THREADS_WROTE if by_threads else 0

    def load(self, layout: object = None) -> Tensor:
        values = self.read()
        self.state[...] |= THREADS_READ
        return Tensor(values)

    def store(self, tile: Tensor) -> None:
        self.start_write()
        self.finish_write(tile.data, by_threads=True)

    def fence(self) -> None:
        touched = self.state & (THREADS_WROTE | THREADS_READ)
        self.state[...] = self.state ^ touched | touched << 2

    def barrier(self) -> None:
        self.state[...] &= 0xFF ^ (FENCED_WRITE | FENCED_READ | RELEASED)
