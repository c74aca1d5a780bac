"""Global memory in simulation: every access is checked for bounds, and for races."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from tilepipe.errors import RaceError

Offsets = NDArray[np.int64]

ADDRESS_BITS = 48
"""Each array gets this much address space, so a stray pointer still names its array."""


class Clock:
    """Counts the stretches between barriers. Threads and blocks are ordered only by those."""

    def __init__(self) -> None:
        self.block = -1
        self.now = self.block_start = 0

    def start_block(self, block: int) -> None:
        self.block = block
        self.now = self.block_start = self.now + 1

    def barrier(self) -> None:
        self.now += 1


class GlobalArray:
    """An argument. It has the methods of a torch tensor that `launch` calls."""

    def __init__(
        self, name: str, array: NDArray[Any], clock: Clock, position: int, *, is_written: bool
    ) -> None:
        self.name, self.shape, self.dtype = name, array.shape, array.dtype
        self._clock, self._is_written = clock, is_written
        self._strides = tuple(stride // array.itemsize for stride in array.strides)
        self._address = ((2 * position + 3) << (ADDRESS_BITS - 1)) + array.ctypes.data % 256
        reaches = [s * (n - 1) for s, n in zip(self._strides, array.shape)] if array.size else []
        self._origin = -sum(min(reach, 0) for reach in reaches)
        span = sum(map(abs, reaches)) + 1 if array.size else 0

        forwards = array[tuple(slice(None, None, -1 if s < 0 else 1) for s in self._strides)]
        bits = forwards.view(f"u{array.itemsize}")
        self._cells = as_strided(bits, (span,), (array.itemsize,)).view(array.dtype)
        # Zeroed pages cost nothing until they are touched, so gaps in a view stay cheap.
        self._is_element = np.zeros(span, bool)
        as_strided(self._is_element, array.shape, tuple(map(abs, self._strides)))[...] = True
        self._first_read, self._last_read, self._last_write, self._reads_in_flight = (
            np.zeros(span if is_written else 0, np.int32) for _ in range(4)
        )

    def data_ptr(self) -> int:
        return self._address

    def stride(self, axis: int | None = None) -> Any:
        return self._strides if axis is None else self._strides[axis]

    def element_size(self) -> int:
        return self.dtype.itemsize

    def _locate(self, offsets: Offsets, action: str) -> Offsets:
        cells = offsets + self._origin
        inside = (cells >= 0) & (cells < self._is_element.size)
        if not inside.all() or not self._is_element[cells].all():
            inside[inside] = self._is_element[cells[inside]]
            raise RaceError(
                f"{action} out of bounds: no element of `{self.name}`, of shape {self.shape}, "
                f"is at offset {offsets[~inside][0]}"
            )
        return cells

    def _check_order(self, stamps: NDArray[np.int32], action: str, earlier: str) -> None:
        if ((stamps > 0) & (stamps < self._clock.block_start)).any():
            raise RaceError(
                f"{action} of an element of `{self.name}` that another block has {earlier}; "
                "blocks run in any order, so give each its own elements"
            )
        if (stamps == self._clock.now).any():
            raise RaceError(
                f"{action} of an element of `{self.name}` that this block has {earlier}, with no "
                "barrier in between"
            )

    def read(self, offsets: Offsets) -> NDArray[Any]:
        cells = self._locate(offsets, "read")
        if self._is_written:
            self._check_order(self._last_write[cells], "read", "written")
            self._first_read[cells[self._first_read[cells] == 0]] = self._clock.now
            self._last_read[cells] = self._clock.now
        values: NDArray[Any] = self._cells[cells]
        return values

    def hold(self, offsets: Offsets, change: int) -> None:
        """Count an asynchronous read of these elements in (1) or out (-1)."""
        if self._is_written:
            self._reads_in_flight[offsets + self._origin] += change
            self._last_read[offsets + self._origin] = self._clock.now

    def write(self, offsets: Offsets, values: NDArray[Any]) -> None:
        cells = self._locate(offsets, "write")
        if not self._is_written:
            raise RaceError(f"write to `{self.name}`, which the kernel only reads")
        if self._reads_in_flight[cells].any():
            raise RaceError(
                f"write to an element of `{self.name}` that a copy may still be reading"
            )
        self._check_order(self._last_write[cells], "write", "written")
        for reads in (self._first_read, self._last_read):
            self._check_order(reads[cells], "write", "read")
        self._last_write[cells] = self._clock.now
        self._cells[cells] = values


def masked_read(array: GlobalArray, offsets: Offsets, mask: Any, other: Any) -> NDArray[Any]:
    offsets, mask = np.broadcast_arrays(offsets, np.asarray(mask, bool))
    values = np.empty(offsets.shape, array.dtype)
    values[...] = other
    values[mask] = array.read(offsets[mask])
    return values


def masked_write(array: GlobalArray, offsets: Offsets, values: NDArray[Any], mask: Any) -> None:
    offsets, values, mask = np.broadcast_arrays(offsets, values, np.asarray(mask, bool))
    array.write(offsets[mask], values[mask])
