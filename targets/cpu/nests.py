"""The loop nests that move, reduce and scan a tile, a vector at a time."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Collection, Iterator

from tilepipe.targets.cpu.arithmetic import maximum, minimum
from tilepipe.targets.cpu.fusion import last_long_axis
from tilepipe.targets.cpu.llvm import FLOAT, Function, Index, Value, Variable
from tilepipe.targets.cpu.views import Run, View

Source = Callable[[Run], Value]
Sink = Callable[[Run, Value], None]
Shape = tuple[int, ...]

_COMBINE = {"sum": operator.add, "max": maximum, "min": minimum}
_INDEPENDENT_SUMS = 4
"""So many vectors are reduced side by side, which hides the latency of each step."""


def pieces(size: int, *widths: int) -> Iterator[tuple[int, int, int]]:
    """The start, stop and width of the stretches that cover an axis, ending with the rest."""
    start = 0
    for width in (*widths, size % widths[-1]):
        if width and (stop := start + (size - start) // width * width) > start:
            yield start, stop, width
            start = stop


class Nests:
    """Its generators give their values once for each copy of a loop's body that is written."""

    def __init__(self, code: Function, lanes: int) -> None:
        self._code, self._lanes = code, lanes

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

    def runs(self, shape: Shape, axis: int, without: Collection[int] = ()) -> Iterator[Run]:
        for point in self.points(shape, {axis, *without}):
            yield from self.along(point, axis, shape[axis])

    def move(
        self, shape: Shape, source: Source, sink: Sink, grains: tuple[int | None, int | None]
    ) -> None:
        """`grains` are the axes along which the source and the sink have neighbouring elements."""
        read, written = grains
        if read is None or written is None or read == written:
            axis = next((a for a in (written, read) if a is not None), last_long_axis(shape))
            for run in self.runs(shape, axis):
                sink(run, source(run))
            return
        for point in self.points(shape, {read, written}):
            for rows in self.along(point, read, shape[read]):
                for columns in self.along(rows.index, written, shape[written]):
                    self._turn(source, sink, rows._replace(index=columns.index), columns)

    def _turn(self, source: Source, sink: Sink, read: Run, written: Run) -> None:
        """Move a square that is read along one axis and written along another."""
        code, side = self._code, self._lanes
        square = code.allocate(f"[{side} x <{side} x i32>]")
        element = ""
        for n in code.range(0, written.lanes):
            row = source(read.at(written.axis, written.index[written.axis] + n))
            element, held = row.element, row.to("zext", "i8") if row.element == "i1" else row
            square.offset(n * side, held.element).store(held)
        rows = [square.offset(n * side, held.element).load(held.element, side) for n in range(side)]
        for n, column in enumerate(_transposed(rows)[: read.lanes]):
            square.offset(n * side, held.element).store(column)
        for n in code.range(0, read.lanes):
            column = square.offset(n * side, held.element).load(held.element, written.lanes)
            column = column if element == held.element else column.to("trunc", element)
            sink(written.at(read.axis, read.index[read.axis] + n), column)

    def reduce(self, kind: str, shape: Shape, axis: int, source: Source, sink: Sink) -> None:
        def put(run: Run, value: Value) -> None:
            index = run.index[:axis] + run.index[axis + 1 :]
            sink(Run(index, max(run.axis - (axis <= run.axis), 0), value.lanes), value)

        combine, grain = _COMBINE[kind], last_long_axis(shape)
        if axis != grain:
            for run in self.runs(shape, grain, {axis}):
                runs = (run.at(axis, n) for n in self._code.range(1, shape[axis]))
                put(run, _fold(combine, source(run), map(source, runs)))
            return
        for point in self.points(shape, {axis}):
            totals = []
            for start, stop, lanes in pieces(
                shape[axis], _INDEPENDENT_SUMS * self._lanes, self._lanes
            ):
                run = Run(point, axis, lanes)
                runs = (run.at(axis, n) for n in self._code.range(start + lanes, stop, lanes))
                vector = _fold(combine, source(run.at(axis, start)), map(source, runs))
                totals.append(_across_lanes(combine, vector))
            put(Run(point, axis, 1), _fold(combine, totals[0], iter(totals[1:])))

    def scan(self, shape: Shape, axis: int, source: Source, target: View) -> None:
        code, grain = self._code, last_long_axis(shape)
        element = FLOAT if target.dtype == "float32" else "i32"
        if axis != grain:
            for run in self.runs(shape, grain, {axis}):
                total = Variable(code.constant(-0.0, element, run.lanes))
                for n in code.range(0, shape[axis]):
                    total.set(total.get() + source(run.at(axis, n)))
                    target.store(run.at(axis, n), total.get())
            return
        for point in self.points(shape, {axis}):
            total = Variable(code.constant(-0.0, element))
            for run in self.along(point, axis, shape[axis]):
                sums = _running_sums(source(run))
                target.store(run, sums + total.get())
                total.set(total.get() + sums.shuffle([run.lanes - 1]))


def _fold(combine: Callable[[Value, Value], Value], first: Value, rest: Iterator[Value]) -> Value:
    total = Variable(first)
    for value in rest:
        total.set(combine(total.get(), value))
    return total.get()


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
