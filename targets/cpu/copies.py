"""A copy engine in software: it makes an early load asynchronous on a CPU.

Issuing a copy only lists its *pieces*, which are runs of a few cache lines, in a circular table.
The loops that compute then move one piece every hundred cycles or so, and prefetch a later one.
The core runs that beside its arithmetic, so the time spent waiting for memory is hidden. A wait
moves whatever is left of the groups that it retires.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from xdsl.ir import Operation

from tilepipe import dtypes
from tilepipe.dialects import pipe, tile
from tilepipe.dialects.queries import ops_of
from tilepipe.lowering.analysis.body import is_loose
from tilepipe.targets.cpu.fusion import last_long_axis, window_grain
from tilepipe.targets.cpu.llvm import INT, POINTER, WIDE, Value, Variable
from tilepipe.targets.cpu.processors import Processor
from tilepipe.targets.cpu.views import View
from tilepipe.targets.summary import note, size_in_bytes

LINE_BYTES = 64
_QUEUE = 0
_LONGEST_PIECE = 4 * LINE_BYTES
_LEAD = 8
"""How many pieces lie between the one that is moved and the one that is prefetched. It is also
how many are listed at a time."""


def grains_of(copy: tile.CopyOp) -> tuple[int | None, int]:
    """The buffer's axes along which the array, and the buffer itself, are contiguous."""
    grain = window_grain(copy)
    if grain is not None and copy.transposed is not None:
        grain = 1 - grain
    return grain, last_long_axis(tile.shape_of(copy.buffer))


def _row_bytes(copy: tile.CopyOp) -> int:
    """The length of the runs that are contiguous on both sides."""
    read, written = grains_of(copy)
    elements = tile.shape_of(copy.buffer)[written] if read == written else 1
    return elements * tile.element_bytes(copy.buffer)


def queue_early_copies(root: Operation) -> int:
    """Put each early step of loads on the queue, and give the size of a piece in bytes."""
    early = {block: list(ops_of(block, tile.CopyOp)) for block in _early_steps_of_copies(root)}
    suited = [c for copies in early.values() for c in copies if _row_bytes(c) >= LINE_BYTES]
    largest = max((size_in_bytes(copy.buffer) for copy in suited), default=0)
    rows = [_row_bytes(copy) for copy in suited if 4 * size_in_bytes(copy.buffer) >= largest]
    piece = 1 << min([_LONGEST_PIECE, *rows]).bit_length() - 1
    for copy in ops_of(root, tile.CopyOp):
        note(copy, "packed at once")
    for block, copies in early.items():
        for copy in copies:
            if _row_bytes(copy) < piece:
                note(copy, f"packed at once, because its contiguous runs are under {piece} bytes")
            else:
                note(copy, f"async, prefetched and packed {piece} bytes at a time during compute")
                block.set_number("queue", _QUEUE)
    return piece


def _early_steps_of_copies(root: Operation) -> list[pipe.BlockOp]:
    found = []
    for block in ops_of(root, pipe.BlockOp):
        assert block.parent is not None
        others = [op for op in block.parent.ops if isinstance(op, pipe.BlockOp)]
        work = [op for op in block.body.walk() if not (is_loose(op) or op.regions)]
        if (
            any((other.number("stage") or 0) > (block.number("stage") or 0) for other in others)
            and all(isinstance(op, tile.CopyOp) for op in work)
            and not block.results
        ):
            found.append(block)
    return found


@dataclass(frozen=True)
class EnginePlan:
    piece_bytes: int
    pieces: dict[tile.CopyOp, int]
    """For each copy that the engine takes: its entries in the table, in whole batches."""
    groups: int
    """How many of the newest groups the waits tell apart."""

    @staticmethod
    def of(root: Operation, piece_bytes: int) -> EnginePlan:
        pieces = {}
        for copy in (c for op in ops_of(root, pipe.AsyncOp) for c in ops_of(op, tile.CopyOp)):
            if (row := _row_bytes(copy)) >= piece_bytes:
                count = size_in_bytes(copy.buffer) // row * -(-row // piece_bytes)
                pieces[copy] = count + -count % _LEAD
        counts = (wait.count.value.data for wait in ops_of(root, pipe.WaitOp))
        return EnginePlan(piece_bytes, pieces, max(counts, default=0) + 1)

    @property
    def capacity(self) -> int:
        return 1 << (sum(self.pieces.values()) - 1).bit_length() if self.pieces else 0

    @property
    def table_bytes(self) -> int:
        """Each entry is where a piece comes from, and where it goes."""
        return self.capacity * 16


class CopyEngine:
    def __init__(self, plan: EnginePlan, table: Value, processor: Processor) -> None:
        self._plan, self._processor, self._code = plan, processor, table.code
        self._sources, self._targets = table, table.offset(plan.capacity, WIDE)
        zero = self._code.wide(0)
        self._moved, self._listed = Variable(zero), Variable(zero)
        self._group_ends = [Variable(zero) for _ in range(plan.groups)]

    def takes(self, copy: tile.CopyOp) -> bool:
        return copy in self._plan.pieces

    def has_room(self, copy: tile.CopyOp) -> Value:
        waiting = self._listed.get() - self._moved.get()
        return waiting.compare("le", self._plan.capacity - self._plan.pieces[copy])

    def issue(self, copy: tile.CopyOp, source: View, target: View) -> None:
        """A row's last piece may overlap the one before, and so may the last entries."""
        code, shape, axis = self._code, tile.shape_of(copy.buffer), grains_of(copy)[1]
        piece = self._plan.piece_bytes // dtypes.SIZES[source.dtype]
        counts = [*shape[:axis], -(-shape[axis] // piece)]
        for first in code.range(0, self._plan.pieces[copy], _LEAD):
            numbers = code.numbers(range(_LEAD), INT) + code.wide(first).to("trunc", INT)
            numbers, index = numbers.at_most(math.prod(counts) - 1), []
            for count in reversed(counts):
                index.insert(0, numbers.apply("urem", count))
                numbers = numbers.apply("udiv", count)
            index[-1] = (index[-1] * piece).at_most(shape[axis] - piece)
            positions = [position.to("zext", WIDE) for position in index]
            for view, column in ((source, self._sources), (target, self._targets)):
                entries = self._entry(column, self._listed.get() + first)
                entries.store(view.address(positions).to("ptrtoint", WIDE))
        self._listed.set(self._listed.get() + self._plan.pieces[copy])

    def commit(self) -> None:
        ends = [self._listed, *self._group_ends]
        for older, newer in zip(ends[:0:-1], ends[-2::-1]):
            older.set(newer.get())

    def wait(self, newest: int) -> None:
        with self._code.repeat() as loop:
            loop.only_while(self._moved.get() < self._group_ends[newest].get())
            self._move_one((self._moved.get() + _LEAD).at_most(self._listed.get() - 1))

    def advance(self) -> None:
        """The last few pieces are left, so that the next copy's first ones get prefetched."""
        if self._plan.pieces:
            ahead = self._moved.get() + _LEAD
            with self._code.when(ahead < self._listed.get()):
                self._move_one(ahead)

    def _entry(self, column: Value, number: Value) -> Value:
        return column.offset(number & self._plan.capacity - 1, WIDE)

    def _move_one(self, ahead: Value) -> None:
        size, lanes, moved = self._plan.piece_bytes, self._processor.lanes, self._moved.get()
        later, source, target = (
            self._entry(column, number).load(WIDE).to("inttoptr", POINTER)
            for column, number in (
                (self._sources, ahead),
                (self._sources, moved),
                (self._targets, moved),
            )
        )
        # A piece need not start where a cache line does, so its last byte may be in one more.
        for offset in (*range(0, size, LINE_BYTES), size - 1):
            self._code.call("llvm.prefetch", [later.offset(offset), "i32 0", "i32 3", "i32 1"])
        for offset in range(0, size, 4 * lanes):
            target.offset(offset).store(source.offset(offset).load(INT, lanes))
        self._moved.set(moved + 1)
