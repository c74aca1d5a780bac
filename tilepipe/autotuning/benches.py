"""Times launches on the device that the arrays are on, and keeps their contents safe."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilepipe.runtime import devices
from tilepipe.runtime.arrays import Array, byte_extent
from tilepipe.targets import cuda

_FEWEST_RUNS, _MOST_RUNS, _ENOUGH_SECONDS = 3, 50, 0.05


class Bench:
    """For a CPU."""

    def __init__(self, arrays: Mapping[str, Array], written: Sequence[str]) -> None:
        self._arrays = arrays
        self._written = [arrays[name] for name in written]
        self._saved = self.outputs()

    def outputs(self) -> list[NDArray[Any]]:
        """Copies of the arrays that the kernel writes."""
        return [array.as_numpy().copy() for array in self._written]

    def restore(self) -> None:
        for array, saved in zip(self._written, self._saved):
            array.as_numpy()[...] = saved

    def time_once(self, launch: Callable[[], None]) -> float:
        start = time.perf_counter()
        launch()
        return time.perf_counter() - start

    def run(self, launch: Callable[[], None]) -> list[NDArray[Any]]:
        """What one launch writes. It also loads the code and warms the caches."""
        try:
            launch()
            return self.outputs()
        finally:
            self.restore()

    def measure(self, launch: Callable[[], None]) -> float:
        """The least of several runs, each on the arrays as they were given."""
        times: list[float] = []
        while len(times) < (_MOST_RUNS if sum(times) < _ENOUGH_SECONDS else _FEWEST_RUNS):
            try:
                times.append(self.time_once(launch))
            finally:
                self.restore()
        return min(times)


class CudaBench(Bench):
    """It times by events on the arrays' stream. It has run only against a mock of the driver."""

    def __init__(self, arrays: Mapping[str, Array], written: Sequence[str]) -> None:
        self._device = devices.device_of(arrays, "move it to the others' device")
        self._arrays, self._written = arrays, [arrays[name] for name in written]
        self._bytes = list(map(self._download, self._written))

    @contextmanager
    def _stream(self) -> Iterator[ctypes.c_void_p]:
        with self._device.activate():
            stream = devices.launch_stream(self._device, self._arrays)
            yield ctypes.c_void_p(stream)
            cuda.synchronize(stream)

    def _copy(self, target: int, source: int, size: int) -> None:
        if size:
            with self._stream() as stream:
                ends = map(ctypes.c_uint64, (target, source))
                cuda.call("cuMemcpyAsync", *ends, ctypes.c_size_t(size), stream)

    def _download(self, array: Array) -> NDArray[np.uint8]:
        start, end = byte_extent(array)
        data = np.empty(end - start, np.uint8)
        self._copy(data.ctypes.data, start, data.size)
        return data

    def outputs(self) -> list[NDArray[Any]]:
        downloads = [(array, self._download(array)) for array in self._written]
        return [
            replace(array, address=data.ctypes.data - array.layout.start, owner=data).as_numpy()
            for array, data in downloads
        ]

    def restore(self) -> None:
        for array, data in zip(self._written, self._bytes):
            self._copy(byte_extent(array)[0], data.ctypes.data, data.size)

    def time_once(self, launch: Callable[[], None]) -> float:
        events, milliseconds = (ctypes.c_void_p(), ctypes.c_void_p()), ctypes.c_float()
        with self._device.activate():
            try:
                with self._stream() as stream:
                    for event in events:
                        cuda.call("cuEventCreate", ctypes.byref(event), 0)
                    cuda.call("cuEventRecord", events[0], stream)
                    launch()
                    cuda.call("cuEventRecord", events[1], stream)
                cuda.call("cuEventElapsedTime", ctypes.byref(milliseconds), *events)
            finally:
                for event in filter(None, events):
                    cuda.call("cuEventDestroy_v2", event)
        return milliseconds.value / 1000


def difference(
    names: Sequence[str], results: Sequence[Any], expected: Sequence[Any], tolerance: float
) -> str | None:
    """Other tiles round in other places, so floats may differ by a share of the largest."""
    for name, result, wanted in zip(names, results, expected):
        if wanted.dtype.kind in "biu":
            is_wrong = result != wanted
        else:
            result, wanted = result.astype(np.float32), wanted.astype(np.float32)
            margin = tolerance * np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
            is_wrong = ~np.isclose(result, wanted, 0, margin, equal_nan=True)
        if is_wrong.any():
            at = tuple(map(int, np.unravel_index(is_wrong.argmax(), is_wrong.shape)))
            return f"it gives {name}{list(at)} = {result[at]:g} in place of {wanted[at]:g}"
    return None
