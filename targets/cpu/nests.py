"""The loop nests that move, reduce and scan a tile, a vector at a time."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Collection, Iterator
from itertools import chain
from typing import Protocol

from tilepipe.targets.cpu.arithmetic import maximum, minimum
from tilepipe.targets.cpu.fusion import last_long_axis
from tilepipe.targets.cpu.llvm import FLOAT, INT, Function, Index, Value, Variable
from tilepipe.targets.cpu.views import Run, View, Window

Shape = tuple[int, ...]

VECTORS_PER_TURN = 4
"""So many vectors are worked on side by side, which hides the latency of each."""
_COMBINE = {"sum": operator.add, "max": maximum, "min": minimum}


class Source(Protocol):
    def load(self, run: Run) -> Value: ...

    def reach(self, run: Run) -> Value | None: ...


def pieces(size: int, *widths: int) -> Iterator[tuple[int, int, int]]:
    """The start, stop and width of the stretches that cover an axis, ending with the rest."""
    start = 0
    for width in (*widths, size % widths[-1]):
        if width and (stop := start + (size - start) // width * width) > start:
            yield start, stop, width
            start = stop


class Nests:
    """Its generators give their values once for each copy of a loop's body that is written."""

    def __init__(self, code: Function, lanes: int, advance: Callable[[], None]) -> None:
        """`advance` moves a piece of the copies in flight."""
        self._code, self._lanes, self._advance = code, lanes, advance

    def points(self, shape: Shape, without: Collection[int]) -> Iterator[tuple[Index, ...]]:
        if not shape:
            yield ()
            return
        for outer in self.points(shape[:-1], without):
            for position in self._code.range(0, 1 if len(outer) in without else shape[-1]):
                yield (*outer, position)

    def along(self, point: tuple[Index, ...], axis: int, size: int) -> Iterator[Run]:
        for start, stop, lanes in pieces(size, self._lanes):
            for position in self._code.range(start, stop, lanes):
                yield Run(point, axis, lanes).at(axis, position)

    def _turns(self, run: Run, start: Index, stop: Index) -> Iterator[Run]:
        for position in self._code.range(start, stop, run.lanes):
            if run.lanes > self._lanes:
                self._advance()
            yield run.at(run.axis, position)

    def _inside(self, run: Run, stop: int, sides: Collection[Source]) -> Index:
        """Up to where, from a row's start, runs like this need no bounds checks."""
        if run.lanes == 1:
            return 0
        limit: Index = stop
        for reach in (side.reach(run) for side in sides):
            if reach is not None:
                limit = (reach - reach.apply("urem", run.lanes)).at_most(limit)
        return limit

    def move(
        self,
        shape: Shape,
        source: Source,
        target: View | Window,
        grains: tuple[int | None, int | None],
    ) -> None:
        """`grains` are the axes along which the source and the target are contiguous."""
        read, written = grains
        if read is not None and written is not None and read != written:
            for point in self.points(shape, {read, written}):
                for rows in self.along(point, read, shape[read]):
                    for columns in self.along(rows.start, written, shape[written]):
                        self._turn(source, target, rows._replace(start=columns.start), columns)
            return
        axis = next((a for a in (written, read) if a is not None), last_long_axis(shape))
        size = shape[axis]
        _, stop, lanes = next(self._wide_pieces(size))
        for point in self.points(shape, {axis}):
            first = Run(point, axis, lanes, is_inside=True)
            inside = self._inside(first, stop, (source, target))
            for run in self._turns(first, 0, inside):
                target.store(run, source.load(run))
            self._move_rest(first, inside, size, source, target)

    def move_edges(self, shape: Shape, axis: int, source: Window, target: View, piece: int) -> None:
        """Only what is not in the pieces that lie wholly inside, from each row's start on."""
        for point in self.points(shape, {axis}):
            first = Run(point, axis, piece)
            inside = self._inside(first, shape[axis] // piece * piece, [source])
            for is_outside in self._code.either(source.room(first) < 1):
                if is_outside:
                    for run in self.along(point, axis, shape[axis]):
                        target.store(run, source.fill.splat(run.lanes))
                else:
                    self._move_rest(first, inside, shape[axis], source, target)

    def _move_rest(
        self, first: Run, start: Index, size: int, source: Source, target: View | Window
    ) -> None:
        point, axis, whole = first.start, first.axis, size - size % self._lanes
        end = target.room(first).at_most(whole) if isinstance(target, Window) else whole
        for run in self._turns(Run(point, axis, self._lanes), start, end) if whole else ():
            target.store(run, source.load(run))
        if whole < size:
            with self._code.when(self._code.wide(start) < size):
                run = Run(point, axis, size - whole).at(axis, whole)
                target.store(run, source.load(run))

    def _turn(self, source: Source, target: View | Window, read: Run, written: Run) -> None:
        """Move a square that is read along one axis and written along another."""
        code, side = self._code, self._lanes
        square = code.allocate(f"[{side} x <{side} x i32>]")
        element = ""
        for n in code.range(0, written.lanes):
            row = source.load(read.at(written.axis, written.start[written.axis] + n))
            element, held = row.element, row.to("zext", "i8") if row.element == "i1" else row
            square.offset(n * side, held.element).store(held)
        rows = [square.offset(n * side, held.element).load(held.element, side) for n in range(side)]
        for n, column in enumerate(_transposed(rows)[: read.lanes]):
            square.offset(n * side, held.element).store(column)
        for n in code.range(0, read.lanes):
            column = square.offset(n * side, held.element).load(held.element, written.lanes)
            column = column if element == held.element else column.to("trunc", element)
            target.store(written.at(read.axis, read.start[read.axis] + n), column)

    def reduce(
        self,
        kind: str,
        element: str,
        shape: Shape,
        axis: int,
        source: Source,
        store: Callable[[Run, Value], None],
    ) -> None:
        """The order of a sum depends only on the shape."""

        def put(run: Run, value: Value) -> None:
            index = run.start[:axis] + run.start[axis + 1 :]
            store(Run(index, max(run.axis - (axis <= run.axis), 0), value.lanes), value)

        def total_of(lanes: int, runs: Iterator[Run]) -> Value:
            total = Variable(_identity(self._code, kind, element).splat(lanes))
            for run in runs:
                total.set(combine(total.get(), source.load(run)))
            return total.get()

        combine, grain = _COMBINE[kind], last_long_axis(shape)
        if axis != grain:
            for run in self._wide_runs(shape, grain, axis):
                put(run, total_of(run.lanes, self._across(run, axis, shape[axis])))
            return
        for point in self.points(shape, {axis}):
            totals = []
            for start, stop, lanes in self._wide_pieces(shape[axis]):
                run = Run(point, axis, lanes)
                inside = self._inside(run, stop, [source]) if start == 0 else start
                plain = self._turns(run._replace(is_inside=True), start, inside)
                vector = total_of(lanes, chain(plain, self._turns(run, inside, stop)))
                totals.append(_across_lanes(combine, vector))
            put(Run(point, axis, 1), functools.reduce(combine, totals))

    def _wide_pieces(self, size: int) -> Iterator[tuple[int, int, int]]:
        return pieces(size, VECTORS_PER_TURN * self._lanes, self._lanes)

    def _wide_runs(self, shape: Shape, axis: int, without: int) -> Iterator[Run]:
        for point in self.points(shape, {axis, without}):
            for start, stop, lanes in self._wide_pieces(shape[axis]):
                for position in self._code.range(start, stop, lanes):
                    yield Run(point, axis, lanes).at(axis, position)

    def _across(self, run: Run, axis: int, size: int) -> Iterator[Run]:
        for position in self._code.range(0, size):
            if run.lanes > self._lanes:
                self._advance()
            yield run.at(axis, position)

    def scan(self, shape: Shape, axis: int, source: Source, target: View) -> None:
        code, grain = self._code, last_long_axis(shape)
        element = FLOAT if target.dtype == "float32" else INT
        if axis != grain:
            for first in self._wide_runs(shape, grain, axis):
                total = Variable(code.constant(-0.0, element, first.lanes))
                for run in self._across(first, axis, shape[axis]):
                    total.set(total.get() + source.load(run))
                    target.store(run, total.get())
            return
        for point in self.points(shape, {axis}):
            total = Variable(code.constant(-0.0, element))
            for run in self.along(point, axis, shape[axis]):
                sums = _running_sums(source.load(run))
                target.store(run, sums + total.get())
                total.set(total.get() + sums.shuffle([run.lanes - 1]))


def _identity(code: Function, kind: str, element: str) -> Value:
    lowest, highest = (-math.inf, math.inf) if element == FLOAT else (-(2**31), 2**31 - 1)
    return code.constant({"sum": -0.0, "max": lowest, "min": highest}[kind], element)


def _across_lanes(combine: Callable[[Value, Value], Value], vector: Value) -> Value:
    if vector.lanes == 1:
        return vector
    half = vector.lanes // 2
    halves = (vector.shuffle(range(start, start + half)) for start in (0, half))
    total = _across_lanes(combine, combine(*halves))
    return combine(total, vector.shuffle([2 * half])) if vector.lanes % 2 else total


def _running_sums(vector: Value) -> Value:
    lanes, zeros = vector.lanes, vector.like(-0.0)
    for step in range(math.ceil(math.log2(lanes))):
        shift = 2**step
        vector += zeros.shuffle(range(lanes - shift, 2 * lanes - shift), vector)
    return vector


def _transposed(rows: list[Value]) -> list[Value]:
    """Interleaving the first half of the rows with the second, log2(n) times, transposes them."""
    side = len(rows)
    half = side // 2
    for _ in range(int(math.log2(side))):
        rows = [
            rows[n].shuffle(
                [start + lane // 2 + lane % 2 * side for lane in range(side)], rows[n + half]
            )
            for n in range(half)
            for start in (0, half)
        ]
    return rows
