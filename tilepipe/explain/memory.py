"""The memory map: where each buffer lies, against its memory's capacity."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tilepipe.explain import svg
from tilepipe.explain.markup import one_line
from tilepipe.explain.svg import FAINT, INK, MARGIN, PANEL, PAPER, RULE, WIDTH, Canvas
from tilepipe.lowering.memory_plan import MemoryPlan, ScopePlan

_LEFT, _HEIGHT, _COLUMNS = 132, 22, 48
_MAX_ROWS = 6
_LEAST_SHARE = 1 / 8
"""A memory that is emptier than this is drawn to the scale of what it holds."""


@dataclass(frozen=True)
class Block:
    name: str
    offset: int
    size: int
    slots: int = 1

    def __str__(self) -> str:
        return f"{self.name}: {self.slots} x {self.size // self.slots:,} bytes at {self.offset:,}"


@dataclass(frozen=True)
class Memory:
    name: str
    used: int
    capacity: int
    blocks: Sequence[Block]
    basis: str = "planned"

    def __str__(self) -> str:
        share = f"{self.used / self.capacity:.0%}"
        return f"{self.used:,} of {self.capacity:,} bytes ({share}), {self.basis}"


def memories_in(plan: MemoryPlan) -> list[Memory]:
    return [Memory(s.scope, s.peak, s.capacity, _blocks(s)) for s in plan.scopes if s.capacity]


def _blocks(scope: ScopePlan) -> list[Block]:
    if any(buffer.offset is None for buffer in scope.buffers):
        names = ", ".join(dict.fromkeys(buffer.name for buffer in scope.buffers))
        return [Block(f"{names} (in registers)", 0, scope.peak)]
    blocks = (Block(b.name, b.offset or 0, b.size, b.versions) for b in scope.buffers if b.size)
    return list(dict.fromkeys(blocks))


def _rows(blocks: Sequence[Block]) -> list[list[Block]]:
    """Buffers that share bytes, at different times, lie in different rows."""
    rows: list[list[Block]] = [[]]
    for block in sorted(blocks, key=lambda block: (-block.slots, -block.size)):
        for row in rows:
            if all(
                b.offset + b.size <= block.offset or block.offset + block.size <= b.offset
                for b in row
            ):
                row.append(block)
                break
        else:
            rows.append([block])
    return rows


def draw(canvas: Canvas, memory: Memory) -> None:
    room, rows = WIDTH - MARGIN - _LEFT, _rows(memory.blocks)
    is_whole = memory.used >= _LEAST_SHARE * memory.capacity
    scale = room / (memory.capacity if is_whole else max(2 * memory.used, 1))
    canvas.y += 6
    name = svg.shortened(memory.name, _LEFT - MARGIN)
    canvas.text(_LEFT - 8, canvas.y + _HEIGHT / 2, name, text_anchor="end")
    height = (_HEIGHT + 2) * len(rows[:_MAX_ROWS]) + 2
    canvas.box(_LEFT - 2, canvas.y - 2, room + 4, height, fill=PANEL, stroke=RULE)
    if not is_whole:
        rest = f"and so on, to {memory.capacity:,}"
        canvas.text(
            _LEFT + room - 6, canvas.y + _HEIGHT / 2, rest, 11, text_anchor="end", fill=FAINT
        )
    for row in rows[:_MAX_ROWS]:
        for block in row:
            _draw_block(canvas, block, _LEFT + block.offset * scale, max(block.size * scale - 1, 1))
        canvas.y += _HEIGHT + 2
    remarks = [
        str(memory),
        *["buffers above one another take turns with the same bytes"] * (len(rows) > 1),
        *[f"{len(rows) - _MAX_ROWS} more rows"] * (len(rows) > _MAX_ROWS),
    ]
    canvas.text(_LEFT, canvas.y + 9, "; ".join(remarks), 11, fill=FAINT)
    canvas.y += 20


def _draw_block(canvas: Canvas, block: Block, x: float, width: float) -> None:
    y, slot = canvas.y, width / block.slots
    canvas.box(x, y, width, _HEIGHT, str(block), fill="#7f95b3", fill_opacity=0.5)
    names = [f"{block.name}[{n}]" for n in range(block.slots)] if block.slots > 1 else [block.name]
    if svg.text_width(names[-1], 10) > slot:
        names, slot = [svg.shortened(block.name, width, 11)], width
    for number, name in enumerate(names):
        if number:
            canvas.line(x + number * slot, y, x + number * slot, y + _HEIGHT, stroke=PAPER)
        middle = x + (number + 0.5) * slot
        canvas.text(
            middle, y + _HEIGHT / 2, name, 11, text_anchor="middle", fill=INK, pointer_events="none"
        )


def in_letters(memories: Sequence[Memory]) -> Iterator[str]:
    width = max(len(memory.name) for memory in memories)
    for memory in memories:
        full = min(-(-memory.used * _COLUMNS // memory.capacity), _COLUMNS)
        yield f"{one_line(memory.name):{width}} [{'#' * full:.<{_COLUMNS}}] {memory}"
