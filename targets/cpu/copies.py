"""Packs a window of an array into a buffer: at once, or a few rows at a time during other work.

A CPU has no copy engine, but it runs ahead of a long product's arithmetic. Rows that are
prefetched during one patch of the product and copied during a later one cost almost nothing.
"""

from __future__ import annotations

from collections.abc import Iterator

from xdsl.ir import Operation

from tilepipe import dtypes
from tilepipe.dialects import pipe, tile
from tilepipe.dialects.queries import ops_of
from tilepipe.lowering.analysis.body import is_loose
from tilepipe.targets.cpu.fusion import last_long_axis, window_grain
from tilepipe.targets.cpu.llvm import Index, Value
from tilepipe.targets.cpu.nests import Nests
from tilepipe.targets.cpu.views import View, Window

QUEUE = 0
_LINE_BYTES = 64
_LEAD = 2
"""How many turns pass between the prefetch of a row and its copy."""


def queue_early_copies(root: Operation) -> None:
    """The pipeliner's waits then say how long each may be put off."""
    for block in ops_of(root, pipe.BlockOp):
        assert block.parent is not None
        work = [op for op in block.body.walk() if not (is_loose(op) or op.regions)]
        stages = [
            op.number("stage") or 0 for op in block.parent.ops if isinstance(op, pipe.BlockOp)
        ]
        is_early = (block.number("stage") or 0) < max(stages)
        if (
            is_early
            and work
            and not block.results
            and all(isinstance(op, tile.CopyOp) for op in work)
        ):
            block.set_number("queue", QUEUE)


class Transfer:
    """A copy that has been issued."""

    def __init__(
        self, op: tile.CopyOp, window: Window, target: View, condition: Value | None, nests: Nests
    ) -> None:
        grain = window_grain(op)
        if op.transposed is not None:
            window, grain = window.transposed(), grain if grain is None else 1 - grain
        self._window, self._target, self._nests = window, target, nests
        self._code, self._shape = target.start.code, window.shape
        self._grains = grain, last_long_axis(window.shape)
        self._condition = condition or self._code.constant(1, "i1")
        self._is_whole = window.is_inside()
        self._share = self._lead = 0

    @property
    def is_divisible(self) -> bool:
        return self._grains[0] == self._grains[1] and sum(size > 1 for size in self._shape) == 2

    def finish(self) -> None:
        with self._code.when(self._condition):
            for is_whole in self._code.either(self._is_whole):
                self._move(self._window.view if is_whole else self._window)

    def divide(self, turns: int) -> None:
        """Prepare for that many calls of `advance`. A window at an edge is copied now."""
        self._lead = min(_LEAD, turns - 1)
        self._share = -(-self._shape[self._row_axis] // (turns - self._lead))
        with self._code.when(self._condition & ~self._is_whole):
            self._move(self._window)

    def advance(self, turn: Value) -> None:
        source, axis = self._window.view, self._grains[1]
        per_line = _LINE_BYTES // dtypes.SIZES[source.dtype]
        with self._code.when(self._condition & self._is_whole):
            for point in self._rows(turn) if self._lead else ():
                row = source.part(point, len(point))
                size = self._shape[axis]
                # The last is for a row that does not start where a cache line does.
                for position in self._lines(size, per_line):
                    address = row.start.offset(position * dtypes.SIZES[source.dtype])
                    self._code.call("llvm.prefetch", [address, "i32 0", "i32 3", "i32 1"])
            for point in self._rows(turn - self._lead):
                for run in self._nests.along(point, axis, self._shape[axis]):
                    self._target.store(run, source.load(run))

    def _lines(self, size: int, per_line: int) -> Iterator[Index]:
        yield from self._code.range(0, size, per_line)
        yield size - 1

    @property
    def _row_axis(self) -> int:
        return next(axis for axis, size in enumerate(self._shape) if size > 1)

    def _rows(self, turn: Value) -> Iterator[tuple[Index, ...]]:
        first, rows = turn * self._share, self._shape[self._row_axis]
        for row in self._code.range(first.at_least(0), (first + self._share).at_most(rows)):
            yield tuple(row if axis == self._row_axis else 0 for axis in range(len(self._shape)))

    def _move(self, source: View | Window) -> None:
        self._nests.move(self._shape, source.load, self._target.store, self._grains)
