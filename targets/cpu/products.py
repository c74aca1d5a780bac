"""`addend + lhs @ rhs`, as a loop over patches of the result that fit in registers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tilepipe.targets.cpu.casts import IN_MEMORY
from tilepipe.targets.cpu.functions import multiply_add
from tilepipe.targets.cpu.llvm import Index, Variable
from tilepipe.targets.cpu.nests import Source, pieces
from tilepipe.targets.cpu.processors import Processor
from tilepipe.targets.cpu.views import Run, View

_MOST_ROWS = 12
"""More than enough sums to hide the latency of each."""
_MULTIPLIES_PER_PIECE = 128
"""A piece is moved after at least so many vector multiplies: about as fast as memory can follow."""


def patch_shape(columns: int, processor: Processor) -> tuple[int, int]:
    """The most rows, and the columns. Beside the sums, registers hold a row of the right factor
    and two elements of the left."""
    width = min(columns, processor.registers // 8 * processor.lanes)
    vectors = -(-width // processor.lanes)
    return min((processor.registers - vectors - 2) // vectors, _MOST_ROWS), width


def _even_pieces(size: int, most: int) -> Iterator[tuple[int, int, int]]:
    """As few stretches as `most` allows, whose widths differ by at most one."""
    width, longer = divmod(size, -(-size // most))
    middle = longer * (width + 1)
    yield from ((0, middle, width + 1),) if longer else ()
    yield middle, size, width


@dataclass
class Product:
    lhs: View
    rhs: View
    addend: Source | None
    target: View
    sizes: tuple[int, int, int]
    """The rows, the columns, and the length of each sum."""
    processor: Processor
    advance: Callable[[], None]
    """Moves a piece of the copies in flight."""

    def write(self) -> None:
        """Rows are the inner loop, so one panel of the right factor stays in the nearest cache."""
        code, (rows, columns, _) = self.target.start.code, self.sizes
        for *span, width in pieces(columns, patch_shape(columns, self.processor)[1]):
            for column in code.range(span[0], span[1], width):
                for band in _even_pieces(rows, patch_shape(width, self.processor)[0]):
                    for row in code.range(*band):
                        self._patch(row, band[2], column, width)

    def _terms(self, sums: int) -> Iterator[Index]:
        code, length = self.target.start.code, self.sizes[2]
        stretch = 1 << (_MULTIPLIES_PER_PIECE // sums - 1).bit_length()
        for first in code.range(0, length, stretch):
            self.advance()
            for k in code.range(
                0,
                stretch if length % stretch == 0 else (length - code.wide(first)).at_most(stretch),
            ):
                yield first + k

    def _patch(self, row: Index, height: int, column: Index, width: int) -> None:
        code, lanes = self.target.start.code, self.processor.lanes
        lhs, rhs = self.lhs.part((row, 0), 2), self.rhs.part((0, column), 2)
        vectors = [(start, min(lanes, width - start)) for start in range(0, width, lanes)]
        element = IN_MEMORY[self.target.dtype]
        sums = [
            [Variable(code.constant(0, element, lanes)) for _, lanes in vectors]
            for _ in range(height)
        ]
        for k in self._terms(height * len(vectors)):
            lefts, rights = lhs.part((0, k), 2), rhs.part((k, 0), 2)
            right = [rights.load(Run((0, start), 1, lanes)) for start, lanes in vectors]
            for n, totals in enumerate(sums):
                left = lefts.load(Run((n, 0), 1, 1))
                for total, vector in zip(totals, right):
                    total.set(multiply_add(vector, left, total.get()))
        for n, totals in enumerate(sums):
            for total, (start, lanes) in zip(totals, vectors):
                run = Run((row + n, column + start), 1, lanes)
                value = total.get() if self.addend is None else self.addend.load(run) + total.get()
                self.target.store(run, value)
