"""Reads and writes through views: of arguments as loads and stores, of local buffers as values.

The tile of a view has an axis for each of the view's that may be longer than 1. Where a size is
known only at run time the tile is as large as it can get, and what lies past the size is junk.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects import memref
from xdsl.dialects.builtin import AnyFloat, FloatAttr, IntegerAttr, IntegerType
from xdsl.ir import SSAValue
from xdsl.rewriter import InsertPoint

from tilepipe.dialects import tile
from tilepipe.dialects.builder import Index, constant_of
from tilepipe.lowering.raising.buffers import Buffer, Cell
from tilepipe.lowering.raising.control import Control
from tilepipe.lowering.raising.ranges import combine
from tilepipe.lowering.raising.scopes import scope_of
from tilepipe.lowering.raising.values import NoTileFormError, Values, check_shape, number_in
from tilepipe.lowering.raising.views import Axis, View


@dataclass(frozen=True)
class _Padded:
    """A tile that is `inner` up to `sizes`, and a constant beyond."""

    inner: SSAValue
    sizes: Sequence[Index]
    rest: SSAValue


class Memory:
    def __init__(self, values: Values, control: Control) -> None:
        self._values, self._control = values, control
        self.arrays: dict[SSAValue, tuple[SSAValue, Sequence[Index]]] = {}
        """For each argument: the kernel's own, and its sizes."""
        self.buffers: dict[SSAValue, Buffer] = {}
        self.writes: dict[SSAValue, list[SSAValue]] = {}
        """Everything but constants that was put in each allocation."""
        self._scopes: dict[SSAValue, str | None] = {}
        """Of the first buffer that held each value."""
        self._padded: dict[SSAValue, _Padded] = {}

    def limits(self, view: View) -> list[int]:
        """The most that each size of a view can be."""
        ranges = self._values.ranges
        buffer = self.buffers.get(view.root)
        wholes = self.arrays[view.root][1] if buffer is None else buffer.extents
        return [min(ranges.highest(view.axes[n].size), ranges(wholes[n])[1]) for n in view.kept]

    def read(self, view: View, shape: Sequence[int] = ()) -> SSAValue:
        """A wide tile, or a scalar."""
        check_shape(shape)
        if view.root in self.buffers:
            return self._values.widen(self._read_buffer(self.buffers[view.root], view, shape))
        return self._values.widen(self._load(view, shape))

    def pad(self, value: SSAValue, sizes: Sequence[Index], number: float) -> SSAValue:
        """Put `number` in place of the junk past `sizes`."""
        shape, rest = tile.shape_of(value), self._values.number(number, tile.element_of(value))
        ends = [
            shape[axis] if self._ends_in(value, axis, size, number) else size
            for axis, size in enumerate(sizes)
        ]
        return self._within(value, ends, rest)

    def check_writable(self, view: View, shape: Sequence[int]) -> None:
        check_shape(shape)
        if shape and view.root in self.arrays:
            self._window(view, shape)

    def write(self, view: View, value: SSAValue) -> None:
        if view.root in self.buffers:
            self._write_buffer(self.buffers[view.root], view, value)
        else:
            self._store(view, value)

    def add_atomically(self, view: View, value: SSAValue) -> None:
        values, array = self._values, self.arrays[view.root][0]
        term = values.broadcast(values.cast(value, tile.element_of(array)), [1])
        values.insert(tile.AtomicAddOp(term, array, self._offsets(view)))

    def _within(self, value: SSAValue, sizes: Sequence[Index], rest: SSAValue) -> SSAValue:
        values, shape = self._values, tile.shape_of(value)
        inside = [
            values.compare("lt", values.positions(shape[axis], axis, len(shape)), size)
            for axis, size in enumerate(sizes)
            if constant_of(size) != shape[axis]
        ]
        if not inside:
            return value
        return values.cast(values.merge(values.both(inside), value, rest), tile.element_of(value))

    def _offsets(self, view: View) -> list[SSAValue]:
        return [self._values.value(axis.offset) for axis in view.axes]

    def _window(self, view: View, shape: Sequence[int]) -> tuple[list[int], list[int]]:
        """The window of an array that holds a view's tile, and the axes that it adds."""
        if any(constant_of(view.axes[number].step) != 1 for number in view.spread):
            raise NoTileFormError("it takes a view of an argument in steps other than 1")
        sizes, covered = dict(zip(view.spread, shape)), range(view.spread[0], len(view.axes))
        window = [sizes.get(number, 1) for number in covered]
        check_shape(window)
        return window, [place for place, number in enumerate(covered) if number not in sizes]

    def _is_clipped(
        self, array: SSAValue, axis: int, offset: Index, size: Index, most: int
    ) -> bool:
        """Whether a size falls short of `most` only at the array's edge."""
        ranges = self._values.ranges
        whole = next(sizes for own, sizes in self.arrays.values() if own is array)[axis]
        room = combine(ranges.form(whole), ranges.form(offset), -1)
        return ranges.reaches_one_of(size, [ranges.form(most), room])

    def _ends_in(self, value: SSAValue, axis: int, size: Index, number: float | None) -> bool:
        """Whether a tile has only its fill past `size`; and that is `number`, if given."""
        shape = tile.shape_of(value)
        if constant_of(size) == shape[axis]:
            return True
        if not isinstance(load := value.owner, tile.LoadOp):
            return False
        own = len(load.offsets) - len(shape) + axis
        fill = 0 if load.fill is None else load.fill.value.data
        return number in (None, fill) and self._is_clipped(
            load.array, own, load.offsets[own], size, shape[axis]
        )

    def _load(self, view: View, shape: Sequence[int]) -> SSAValue:
        values, array = self._values, self.arrays[view.root][0]
        if not shape:
            return values.result(memref.LoadOp.get(array, self._offsets(view)))
        window, added = self._window(view, shape)
        value = values.result(tile.LoadOp(array, self._offsets(view), window))
        for axis in reversed(added):
            value = values.pick(value, axis, 0)
        return value

    def _store(self, view: View, value: SSAValue) -> None:
        values, array = self._values, self.arrays[view.root][0]
        value, shape = values.cast(value, tile.element_of(array)), tile.shape_of(value)
        if not shape:
            values.insert(memref.StoreOp.get(value, array, self._offsets(view)))
            return
        _, added = self._window(view, shape)
        spread = [view.axes[number] for number in view.spread]

        def store_whole() -> None:
            values.insert(tile.StoreOp(values.expand(value, added), array, self._offsets(view)))

        def store_one(indices: Sequence[SSAValue]) -> None:
            element, own = value, dict(zip(view.spread, indices))
            for index in indices:
                element = values.pick(element, 0, index)
            self._store(view.element(values, [own.get(n, 0) for n in view.kept]), element)

        # A store stops only at the array's edge. A view that stops sooner is stored by elements.
        is_whole = []
        for number, axis, most in zip(view.spread, spread, shape):
            if not self._is_clipped(array, number, axis.offset, axis.size, most):
                room = values.subtract(self.arrays[view.root][1][number], axis.offset)
                is_whole.append(values.compare("ge", axis.size, values.minimum(most, room)))
        if not is_whole:
            store_whole()
            return
        self._control.branch(
            values.both(is_whole),
            store_whole,
            lambda: self._control.each_point([axis.size for axis in spread], [], store_one),
        )

    def _candidates(self, buffer: Buffer, view: View) -> list[tuple[Cell, SSAValue | None]]:
        """The cells that a view may be in, each with the condition for that unless it is alone."""
        values = self._values
        indices = [view.axes[axis].offset for axis in buffer.split]
        spans = [values.ranges(index) for index in indices]
        cells = [c for c in buffer.cells if all(a <= n <= b for n, (a, b) in zip(c[1], spans))]
        if len(cells) == 1:
            return [(cells[0], None)]
        return [
            (cell, values.both([values.compare("eq", i, n) for i, n in zip(indices, cell[1])]))
            for cell in cells
        ]

    def _contents(self, cell: Cell, sizes: Sequence[Index] = ()) -> SSAValue | None:
        """A tile is padded where it is read, so that it can wait in a buffer until then."""
        value = self._control.state.get(cell)
        if value is None or (padded := self._padded.get(value)) is None:
            return value
        if sizes and all(map(self._values.ranges.are_equal, sizes, padded.sizes)):
            return padded.inner
        return self._within(padded.inner, padded.sizes, padded.rest)

    def _read_buffer(self, buffer: Buffer, view: View, shape: Sequence[int]) -> SSAValue:
        values, value = self._values, None
        box = [view.axes[axis] for axis in buffer.tiled]
        sizes = [axis.size for axis in box] if all(map(_is_from_start, box)) else ()
        for cell, condition in self._candidates(buffer, view):
            if (contents := self._contents(cell, sizes)) is not None:
                is_first = value is None or condition is None
                value = contents if is_first else values.merge(condition, contents, value)  # type: ignore[arg-type]
        if value is None:
            value = values.zero(buffer.cell_type)  # Nothing was written, so anything will do.

        wanted = dict(zip(view.spread, shape))
        part = [wanted.get(number, 1) for number in buffer.tiled]
        if shape and self._can_slice(value, box, part):
            offsets = [values.value(axis.offset) for axis in box]
            return values.result(tile.SliceOp(value, offsets, part))
        for place, axis in reversed(list(enumerate(box))):
            if not axis.is_spread:
                value = values.pick(value, place, axis.offset)
        for place, axis in enumerate(axis for axis in box if axis.is_spread):
            if not _is_from_start(axis) or shape[place] != tile.shape_of(value)[place]:
                steps = values.apply("muli", values.positions(shape[place], 0, 1), axis.step)
                value = values.gather(value, place, values.apply("addi", steps, axis.offset))
        return value

    def _can_slice(self, value: SSAValue, box: Sequence[Axis], part: Sequence[int]) -> bool:
        """A slice is one of the equal parts of a loaded tile."""
        ranges, whole = self._values.ranges, tile.shape_of(value)
        return (
            isinstance(value.owner, tile.LoadOp)
            and tuple(part) != whole
            and all(
                constant_of(axis.size) == size > 1
                and constant_of(axis.step) == 1
                and not extent % size
                and not size & (size - 1)
                and (size == extent or ranges.is_multiple(axis.offset, size))
                for axis, size, extent in zip(box, part, whole)
            )
        )

    def _write_buffer(self, buffer: Buffer, view: View, value: SSAValue) -> None:
        values, state = self._values, self._control.state
        value = values.cast(value, getattr(buffer.cell_type, "element_type", buffer.cell_type))
        box = [view.axes[axis] for axis in buffer.tiled]
        if self._scopes.setdefault(value, scope := scope_of(buffer.allocation)) != scope and (
            scope is not None and isinstance(value.owner, tile.LoadOp)
        ):
            # A move from one scope to another is work, which has its place in the schedule.
            shape = tile.shape_of(value)
            value = values.result(tile.SliceOp(value, [values.value(0)] * len(shape), shape))
        placed = self._place(value, box, buffer.shape)
        for cell, condition in self._candidates(buffer, view):
            new = placed if cell not in state else self._overlay(placed, box, cell)
            if condition is not None and (old := self._contents(cell)) is not None:
                new = values.merge(condition, new, old)
            state[cell] = new
            written = self._padded[new].inner if new in self._padded else new
            if number_in(written) is None:
                written.name_hint = written.name_hint or buffer.allocation.name_hint
                self.writes.setdefault(buffer.allocation, []).append(written)

    def _place(self, value: SSAValue, box: Sequence[Axis], shape: Sequence[int]) -> SSAValue:
        """A tile of a cell's shape, with `value` in `box` and junk around it."""
        values = self._values
        if (number := number_in(value)) is not None:
            return values.broadcast(values.number(number, tile.element_of(value)), shape)
        if tile.is_tile(value):
            spread = [(axis, extent) for axis, extent in zip(box, shape) if axis.is_spread]
            if isinstance(load := value.owner, tile.LoadOp) and all(map(_is_from_start, box)):
                value = self._reload(load, [extent for _, extent in spread], load.fill)
            for place, (axis, extent) in enumerate(spread):
                if not _is_from_start(axis) or extent != tile.shape_of(value)[place]:
                    shifted = values.apply("subi", values.positions(extent, 0, 1), axis.offset)
                    value = values.gather(value, place, values.divide(shifted, axis.step))
            value = values.expand(value, [n for n, axis in enumerate(box) if not axis.is_spread])
        return values.broadcast(value, shape)

    def _reload(self, load: tile.LoadOp, shape: Sequence[int], fill: tile.Fill | None) -> SSAValue:
        """A load like `load`, at the same point of the program."""
        if (tuple(shape), fill) == (load.window, load.fill):
            return load.tile
        with self._values.at(InsertPoint.after(load)):
            again = self._values.insert(tile.LoadOp(load.array, load.offsets, shape, fill))
        again.location = load.location
        return again.tile

    def _overlay(self, placed: SSAValue, box: Sequence[Axis], cell: Cell) -> SSAValue:
        """`placed` inside `box`, and what the cell holds outside."""
        values, shape = self._values, tile.shape_of(placed)
        wholes = [cell[0].sizes[axis] for axis in cell[0].tiled]
        if all(values.ranges.are_equal(axis.size, whole) for axis, whole in zip(box, wholes)):
            return placed
        old = self._contents(cell)
        assert old is not None
        if all(map(_is_from_start, box)) and (number := number_in(old)) is not None:
            sizes, element = [axis.size for axis in box], tile.element_of(placed)
            if isinstance(load := placed.owner, tile.LoadOp) and all(
                self._ends_in(placed, axis, size, None) for axis, size in enumerate(sizes)
            ):
                return self._reload(load, shape, _fill(number, element))
            rest = values.number(number, element)
            result = self._within(placed, sizes, rest)
            self._padded[result] = _Padded(placed, sizes, rest)
            return result
        inside = []
        for place, axis in enumerate(box):
            if constant_of(axis.size) == shape[place]:
                continue
            positions = values.positions(shape[place], place, len(shape))
            if not axis.is_spread:
                inside.append(values.compare("eq", positions, axis.offset))
                continue
            distance = values.apply("subi", positions, axis.offset)
            if constant_of(axis.step) != 1:
                inside.append(values.compare("eq", values.modulo(distance, axis.step), 0))
                distance = values.divide(distance, axis.step)
            inside += [values.compare("ge", distance, 0), values.compare("lt", distance, axis.size)]
        return values.merge(values.both(inside), placed, old)


def _is_from_start(axis: Axis) -> bool:
    return (constant_of(axis.offset), constant_of(axis.step)) == (0, 1)


def _fill(number: float, element: object) -> tile.Fill | None:
    if repr(number) in ("0", "0.0"):
        return None
    if isinstance(element, AnyFloat):
        return FloatAttr(float(number), element)
    assert isinstance(element, IntegerType)
    return IntegerAttr(int(number), element, truncate_bits=True)
