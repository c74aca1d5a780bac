"""A runtime's allocations, and the count of their bytes."""

from __future__ import annotations

from collections import deque

from tilepipe.devices.drivers import Driver
from tilepipe.devices.engine import LOCK
from tilepipe.devices.hazards import History
from tilepipe.errors import CapacityError


class Memory:
    def __init__(self, driver: Driver, limit: int) -> None:
        self._driver, self.limit = driver, limit
        self._used = self.peak = 0
        self.freed: deque[int] = deque()
        """Sizes still to take off. A finalizer may run in any thread, so it takes no lock."""

    @property
    def used(self) -> int:
        with LOCK:
            while self.freed:
                self._used -= self.freed[0]  # With no call between these, Ctrl-C loses nothing.
                del self.freed[0]
            return self._used

    def allocate(self, size: int) -> Allocation:
        with LOCK:
            if size > self.limit - self.used:
                raise self._full(size, f"of the {self.limit:,} bytes that it may use")
            allocation = Allocation(self, size)
            self._used += size
        try:
            allocation.address, allocation.keeper = self._driver.allocate(size)
        except MemoryError:
            del allocation
            raise self._full(size, "bytes, and the device has no more") from None
        with LOCK:
            self.peak = max(self.peak, self.used)
        return allocation

    def _full(self, size: int, reason: str) -> CapacityError:
        return CapacityError(
            f"there is no room for {size:,} bytes on {self._driver}: the runtime holds "
            f"{self.used:,} {reason}; free some arrays, or pass the data through tp.stream"
        )


class Allocation:
    """It is freed with the last array, export or command that uses it."""

    address: int
    keeper: object

    def __init__(self, memory: Memory, size: int) -> None:
        self._memory, self._size = memory, size
        self.history = History()

    def __del__(self) -> None:
        self._memory.freed.append(self._size)
