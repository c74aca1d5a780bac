"""The asynchronous engines of one block. Work lands only when a wait forces it to."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilepipe.errors import RaceError
from tilepipe.sim.gpu.memory import Clock, GlobalArray, masked_read
from tilepipe.sim.gpu.shared import RELEASED, Shared
from tilepipe.sim.gpu.tensors import PendingSum, Pointer, Tensor, data_of

Landing = Callable[[], None]


@dataclass(frozen=True)
class Descriptor:
    """A TMA descriptor, with the demands that the hardware makes of one."""

    base: GlobalArray
    shape: Sequence[int]
    strides: Sequence[int]
    block_shape: Sequence[int]
    layout: object

    def __post_init__(self) -> None:
        size = self.base.element_size()
        aligned = [self.base.data_ptr(), *(stride * size for stride in self.strides[:-1])]
        if (
            any(n % 16 for n in aligned)
            or self.strides[-1] != 1
            or min(*self.shape, *self.strides) < 1
        ):
            raise ValueError(f"TMA cannot describe `{self.base.name}`")


@dataclass
class _Barrier:
    count: int
    arrivals: int = 0
    expected_bytes: int = 0
    phase: int = 0
    copies: list[tuple[int, Landing]] = field(default_factory=list)


def product(a: NDArray[Any], b: NDArray[Any], total: NDArray[Any]) -> Any:
    return total + a.astype(np.float32) @ b.astype(np.float32)


class Engines:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._allocations: list[Shared] = []
        self._open: list[Landing] = []
        self._groups: list[list[Landing]] = []
        self._products: list[Landing] = []
        self._barriers: dict[int, _Barrier] = {}

    def finish_block(self) -> None:
        in_flight = {
            "cp.async": self._open or any(self._groups),
            "wgmma": self._products,
            "TMA": any(barrier.copies for barrier in self._barriers.values()),
        }
        for engine, work in in_flight.items():
            if work:
                raise RaceError(f"the kernel ends with {engine} work still in flight")
        self._allocations.clear()
        self._groups.clear()
        self._barriers.clear()

    def allocate(self, dtype: Any, shape: Sequence[int], layout: object) -> Shared:
        self._allocations.append(Shared.allocate(dtype, shape))
        return self._allocations[-1]

    def fence(self) -> None:
        for allocation in self._allocations:
            allocation.fence()

    def barrier(self) -> None:
        self._clock.barrier()
        for allocation in self._allocations:
            allocation.barrier()

    # cp.async

    def cp_async(self, slot: Shared, pointer: Pointer, mask: Any = True) -> None:
        array, offsets = pointer.array, pointer.offsets
        values = masked_read(array, offsets, data_of(mask), 0)
        source = offsets[np.broadcast_to(data_of(mask), offsets.shape)]
        slot.start_write()
        array.hold(source, 1)

        def land() -> None:
            array.hold(source, -1)
            slot.finish_write(values, by_threads=True)

        self._open.append(land)

    def commit_group(self) -> None:
        self._groups.append(self._open)
        self._open = []

    def wait_group(self, num_outstanding: int = 0) -> None:
        while len(self._groups) > num_outstanding:
            for land in self._groups.pop(0):
                land()

    # TMA and its barriers

    def _barrier(self, cell: Shared) -> _Barrier:
        if (barrier := self._barriers.get(cell.data.ctypes.data)) is None:
            raise RaceError("use of an mbarrier that is not initialised")
        return barrier

    def barrier_init(self, cell: Shared, count: int) -> None:
        cell.store(Tensor(0))
        self._barriers[cell.data.ctypes.data] = _Barrier(count)

    def barrier_invalidate(self, cell: Shared) -> None:
        if (barrier := self._barrier(cell)).copies or barrier.arrivals:
            raise RaceError("an mbarrier is invalidated with a phase still in flight")
        del self._barriers[cell.data.ctypes.data]

    def barrier_expect(self, cell: Shared, size: int, pred: Any = True) -> None:
        if pred:
            barrier = self._barrier(cell)
            if barrier.arrivals == barrier.count:
                raise RaceError("an mbarrier is armed again before its last phase was waited for")
            barrier.arrivals += 1
            barrier.expected_bytes += size

    def tma_load(
        self,
        descriptor: Descriptor,
        corner: Sequence[Any],
        cell: Shared,
        slot: Shared,
        pred: Any = True,
    ) -> None:
        if not pred:
            return
        starts = [operator.index(start) for start in corner]
        if starts[-1] * slot.data.itemsize % 16 or list(slot.data.shape) != list(
            descriptor.block_shape
        ):
            raise RaceError("a TMA copy must start at a multiple of 16 bytes, and fill its slot")
        offsets, inside = np.zeros(slot.data.shape, np.int64), np.ones(slot.data.shape, bool)
        axes = np.ix_(*(np.arange(start, start + n) for start, n in zip(starts, slot.data.shape)))
        for index, size, stride in zip(axes, descriptor.shape, descriptor.strides):
            offsets, inside = offsets + index * stride, inside & (index >= 0) & (index < size)
        values = masked_read(descriptor.base, offsets, inside, 0)
        barrier = self._barrier(cell)
        for memory in (cell, slot):
            memory.check_fenced("TMA", writes=True)
        slot.start_write()
        barrier.copies.append((values.nbytes, lambda: slot.finish_write(values, by_threads=False)))

    def barrier_wait(self, cell: Shared, phase: Any, pred: Any = True) -> None:
        barrier = self._barrier(cell)
        if not pred or operator.index(phase) != barrier.phase:
            return  # That phase is already over, as far as the hardware can tell.
        copied = sum(size for size, _ in barrier.copies)
        if barrier.arrivals < barrier.count or copied < barrier.expected_bytes:
            raise RaceError("deadlock: nothing will complete the phase that this waits for")
        if copied > barrier.expected_bytes:
            raise RaceError(f"an mbarrier expects {barrier.expected_bytes} bytes and gets {copied}")
        for _, land in barrier.copies:
            land()
        self._barriers[cell.data.ctypes.data] = _Barrier(barrier.count, phase=barrier.phase ^ 1)

    # wgmma

    def warpgroup_mma(self, a: Shared, b: Shared, total: Tensor, is_async: bool = False) -> Tensor:
        factors = [a.read(), b.read()]
        for factor in (a, b):
            factor.check_fenced("wgmma", writes=False)
        start = total.eventual if isinstance(total, PendingSum) else total.data
        result = PendingSum(product(factors[0], factors[1], start))
        result.is_done = not is_async
        if not is_async:
            self.warpgroup_mma_wait(0, [result])
            return result

        def land() -> None:
            result.is_done = True
            for factor in (a, b):
                factor.readers[...] -= 1
                factor.state[...] |= RELEASED

        for factor in (a, b):
            factor.readers[...] += 1
        self._products.append(land)
        return result

    def warpgroup_mma_wait(self, num_outstanding: int, deps: Sequence[Any]) -> Any:
        while len(self._products) > num_outstanding:
            self._products.pop(0)()
        return deps[0] if len(deps) == 1 else tuple(deps)
