"""At which distances in iterations two accesses to one buffer can touch the same element."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from xdsl.dialects import scf

from tilepipe.dialects.builder import constant_of
from tilepipe.lowering.analysis.spans import Span, trip_count
from tilepipe.lowering.limits import MAX_STAGE

Footprint = tuple[Span | None, ...]
"""The indices of an access on each axis of its buffer. Empty where nothing is known."""


@dataclass(frozen=True)
class Overlap:
    trips: int | None
    """The loop's trip count, if it is a constant."""
    step_is_known: bool

    @staticmethod
    def of(loop: scf.ForOp) -> Overlap:
        # An empty loop is judged as its first iteration would be.
        trips = trip_count(loop)
        return Overlap(1 if trips == 0 else trips, constant_of(loop.step) is not None)

    def first_trip(self, a: Footprint, b: Footprint, distance: int) -> int | None:
        """The first trip `i` in which `a` may touch what `b` touches in trip `i + distance`."""
        if self.step_is_known or distance == 0:
            return self._solve(a, b, distance)
        return None if self._search(a, b) is None else 0

    def carried_distance(self, a: Footprint, b: Footprint) -> int | None:
        """The fewest trips, from 1, after which `b` may touch what `a` did."""
        distance = self._search(a, b)
        return distance if distance is None or self.step_is_known else 1

    def _solve(self, a: Footprint, b: Footprint, distance: int) -> int | None:
        first, last = 0, math.inf if self.trips is None else self.trips - 1 - distance
        for x, y in _comparable(a, b):
            # Solve slope * i = gap, for a gap between `low` and `high` in steps of `stride`.
            slope, shift = x.slope - y.slope, y.slope * distance
            low, high = y.low - x.high + shift, y.high - x.low + shift
            divisor = math.gcd(x.stride, y.stride, x.modulus, slope)
            if divisor and low % divisor:
                return None
            if x.modulus:
                continue
            if slope:
                lowest, highest = _quotients(low, high, slope)
                first, last = max(first, lowest), min(last, highest)
            elif not low <= 0 <= high:
                return None
        return first if first <= last else None

    def _search(self, a: Footprint, b: Footprint) -> int | None:
        first, last = 1, math.inf if self.trips is None else self.trips - 1
        for x, y in _comparable(a, b):
            low, high = x.low - y.high, x.high - y.low
            divisor = math.gcd(x.stride, y.stride, x.modulus, x.slope, y.slope)
            if divisor and low % divisor:
                return None
            if x.modulus:
                continue
            if x.slope == y.slope != 0 or (x.slope == 0 != y.slope):
                lowest, highest = _quotients(low, high, y.slope)
                first, last = max(first, lowest) if x.slope else first, min(last, highest)
            elif y.slope == 0 and self._solve((x,), (y,), 1) is None:
                return None
        # No schedule reorders accesses this far apart, so past the horizon assume that they meet.
        horizon = first + MAX_STAGE + 1
        distance = first
        while distance < horizon and distance <= last and self._solve(a, b, distance) is None:
            distance += 1
        return distance if distance <= last else None


def _comparable(a: Footprint, b: Footprint) -> Iterator[tuple[Span, Span]]:
    for x, y in zip(a, b):
        if x is None or y is None:
            continue
        if x.modulus != y.modulus:
            x, y = x.without_modulus(), y.without_modulus()
        if x.symbols == y.symbols:
            yield x, y


def _quotients(low: int, high: int, divisor: int) -> tuple[int, int]:
    """The bounds of the integers `q` with `low <= divisor * q <= high`."""
    if divisor < 0:
        low, high, divisor = -high, -low, -divisor
    return -(-low // divisor), high // divisor


def clusters(footprints: Sequence[Footprint]) -> list[list[Footprint]]:
    """Split footprints into groups that never touch each other, to avoid comparing all pairs."""
    groups = [list(footprints)]
    for axis in range(max(map(len, footprints), default=0)):
        groups = [part for group in groups for part in _split(group, axis)]
    return groups


def _split(group: list[Footprint], axis: int) -> list[list[Footprint]]:
    spans = [span for footprint in group if footprint and (span := footprint[axis]) is not None]
    kinds = {(span.slope, span.symbols, span.modulus) for span in spans}
    if len(group) < 2 or len(spans) < len(group) or len(kinds) > 1 or spans[0].modulus:
        return [group]
    parts: dict[int, list[Footprint]] = defaultdict(list)
    if slope := spans[0].slope:
        divisor = math.gcd(slope, *(span.stride for span in spans))
        for span, footprint in zip(spans, group):
            parts[span.low % divisor].append(footprint)
        return list(parts.values())
    start, reach = 0, -math.inf
    for span, footprint in sorted(zip(spans, group), key=lambda pair: pair[0].low):
        start = span.low if span.low > reach else start
        reach = max(reach, span.high)
        parts[start].append(footprint)
    return list(parts.values())
