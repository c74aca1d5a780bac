"""Strength reduction for an expanded loop: what it derives from its counter, it carries instead."""

from __future__ import annotations

from xdsl.dialects import arith, scf
from xdsl.dialects.builtin import UnitAttr
from xdsl.ir import SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern
from xdsl.rewriter import InsertPoint, Rewriter

from tilepipe.dialects import pipe
from tilepipe.dialects.builder import INDEX, FoldingBuilder, Index, constant_of


class CarryPositions(RewritePattern):
    """For a ring of 3, `pipe.slot %ring[%i + 2]` and `%i / 3` become values that step and wrap.
    Left to itself, LLVM folds the division into every address that uses the slot."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, loop: scf.ForOp, rewriter: PatternRewriter, /) -> None:
        if (constant_of(loop.lb), constant_of(loop.step)) != (0, 1):
            return
        carrier = _Carrier(loop)
        positions = carrier.carry_slots()
        carrier.carry_laps(positions)
        if not any(isinstance(op, pipe.SignalOp) for op in loop.body.block.ops):
            carrier.carry_trips_left()
        if carrier.initial:
            initial = [*loop.iter_args, *carrier.initial]
            longer = scf.ForOp(loop.lb, loop.ub, loop.step, initial, loop.detach_region(0))
            longer.attributes, longer.location = loop.attributes, loop.location
            rewriter.replace(loop, longer, longer.results[: len(loop.results)])


class _Carrier:
    def __init__(self, loop: scf.ForOp) -> None:
        self._loop, self._body = loop, loop.body.block
        self._counter = self._body.args[0]
        assert self._body.last_op is not None
        self._terminator = self._body.last_op
        end = InsertPoint.before(self._terminator)
        self._builder = FoldingBuilder(end, loop.location, InsertPoint.before(loop))
        self.initial: list[SSAValue] = []

    def _carry(self, name: str, initial: Index) -> SSAValue:
        """A new carried value. Their next values must be given in the same order."""
        value = self._body.insert_arg(INDEX, len(self._body.args))
        value.name_hint = name
        self.initial.append(self._builder.value(initial))
        return value

    def _give_next(self, value: Index) -> None:
        self._terminator.operands = [*self._terminator.operands, self._builder.value(value)]

    def _unless_last(self, position: SSAValue, size: int, usual: Index, last: Index) -> SSAValue:
        builder = self._builder
        is_early = builder.result(arith.CmpiOp(position, builder.value(size - 1), "slt"))
        return builder.result(arith.SelectOp(is_early, builder.value(usual), builder.value(last)))

    def carry_slots(self) -> dict[tuple[int, int], SSAValue]:
        """Gives the carried position for each ring size and starting position."""
        positions: dict[tuple[int, int], SSAValue] = {}
        for slot in self._loop.walk():
            # For a size that is a power of two, masking the counter is cheaper.
            if isinstance(slot, pipe.SlotOp) and slot.versions & (slot.versions - 1):
                if (ahead := _ahead_of(self._counter, slot.trip)) is None:
                    continue
                size, start = slot.versions, ahead % slot.versions
                if (size, start) not in positions:
                    positions[size, start] = self._carry("slot_ahead" if start else "slot", start)
                slot.operands[1], slot.in_range = positions[size, start], UnitAttr()
        for (size, start), position in positions.items():
            self._give_next(
                positions.get((size, (start + 1) % size))
                or self._unless_last(position, size, self._builder.add(position, 1), 0)
            )
        return positions

    def carry_laps(self, positions: dict[tuple[int, int], SSAValue]) -> None:
        for op in [use.operation for use in self._counter.uses]:
            if isinstance(op, arith.DivSIOp) and op.lhs is self._counter:
                size = constant_of(op.rhs) or 0
                if (position := positions.get((size, 0))) is not None:
                    lap = self._carry("lap", 0)
                    self._give_next(
                        self._unless_last(position, size, lap, self._builder.add(lap, 1))
                    )
                    Rewriter.replace_op(op, [], [lap])

    def carry_trips_left(self) -> None:
        """`%i < %n - 2` becomes `2 < %left`. Beside pointers, LLVM would compare in 64 bits."""
        left = None
        for op in [use.operation for use in self._counter.uses]:
            if isinstance(op, arith.CmpiOp) and op.lhs is self._counter:
                limit = op.rhs.owner
                if isinstance(limit, arith.SubiOp) and limit.lhs is self._loop.ub:
                    if left is None:
                        left = self._carry("trips_left", self._loop.ub)
                        self._give_next(self._builder.subtract(left, 1))
                    op.operands = [limit.rhs, left]


def _ahead_of(counter: SSAValue, trip: SSAValue) -> int | None:
    if trip is counter:
        return 0
    op = trip.owner
    return constant_of(op.rhs) if isinstance(op, arith.AddiOp) and op.lhs is counter else None
