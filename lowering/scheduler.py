"""`pipe-schedule`: chooses the stages and orders that a loop leaves open.

Loads go as early as the dependences allow and everything else goes last. All of the pipeliner's
heuristics are here.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count

from xdsl.dialects import scf
from xdsl.dialects.builtin import StringAttr
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern

from tilepipe.dialects import pipe, tile
from tilepipe.dialects.locations import place_of
from tilepipe.errors import ScheduleError
from tilepipe.lowering import tvm
from tilepipe.lowering.analysis.accesses import Accesses
from tilepipe.lowering.analysis.body import LoopBody
from tilepipe.lowering.analysis.edges import Edge, dependences
from tilepipe.lowering.analysis.legality import explain_edge
from tilepipe.lowering.analysis.plan import check_numbers
from tilepipe.lowering.analysis.schedule import ranks, settle
from tilepipe.lowering.rewriting import is_pipelined

DEFAULT_DEPTH = 3


@dataclass
class ScheduleLoop(RewritePattern):
    default_depth: int = DEFAULT_DEPTH
    """The most stages to use where a loop asks for no depth."""
    consumers_first_from: int = 0
    """From this depth, later stages run first in a step, so that a load can refill the slot that
    was just read. That saves a slot, but needs asynchronous loads to overlap anything. 0: never."""

    @op_type_rewrite_pattern
    def match_and_rewrite(self, loop: scf.ForOp, rewriter: PatternRewriter, /) -> None:
        if not is_pipelined(loop):
            return
        body = LoopBody.of(loop)
        stages, orders = (_given(body, name) for name in ("stage", "order"))
        check_numbers(body, stages, orders)
        depth = tvm.read_depth(loop)
        deepest = max(stages.values(), default=0)
        complete = len(stages) == len(body.blocks)
        if (
            depth is not None
            and stages
            and (deepest >= depth or (complete and deepest < depth - 1))
        ):
            raise ScheduleError(
                f"this loop asks for depth {depth}, but the stages given make it {deepest + 1}; "
                "leave the depth out, or make them agree",
                place_of(loop),
            )

        taken = set(orders.values())
        free_numbers = (number for number in count() if number not in taken)
        order = [orders[i] if i in orders else next(free_numbers) for i in range(len(body.blocks))]
        if not complete:
            wanted = depth or (deepest + 1 if deepest else self.default_depth)
            reorder = not stages and not orders and 0 < self.consumers_first_from <= wanted
            chosen = _choose_stages(body, stages, None if reorder else order, wanted, depth)
            # Behind an index load, the tiles' own loads have fewer stages than the loop.
            lead = max(chosen) - max((stage for stage in chosen if stage < max(chosen)), default=0)
            if reorder and 0 < lead < self.consumers_first_from - 1:
                reorder, chosen = False, _choose_stages(body, stages, order, wanted, depth)
            stages = dict(enumerate(chosen))
            if reorder:
                order = list(ranks(sorted(stages, key=lambda index: -stages[index])))
        for index, block in enumerate(body.blocks):
            block.set_number("stage", stages[index])
            block.set_number("order", order[index])
        _assign_queues(body, stages)


def _given(body: LoopBody, name: str) -> dict[int, int]:
    numbers = (block.number(name) for block in body.blocks)
    return {index: number for index, number in enumerate(numbers) if number is not None}


def _choose_stages(
    body: LoopBody,
    fixed: Mapping[int, int],
    orders: Sequence[int] | None,
    depth: int,
    demanded: int | None,
) -> Sequence[int]:
    accesses = Accesses.of(body)
    edges = dependences(body, accesses)
    if body.is_unsafe:
        edges = [
            e for e in edges if not (e.accesses and e.distance and e.subject not in accesses.fresh)
        ]
    levels = _load_levels(body, accesses, edges)
    steps = max(levels.values(), default=0) + 1
    last = depth - 1
    wishes = [
        fixed.get(index, levels[index] * last // steps if index in levels else last)
        for index in range(len(body.blocks))
    ]
    # What a fixed stage depends on has to precede it; then what cannot be early moves later.
    bounds, _ = settle(
        [fixed.get(index, last) for index in range(len(wishes))],
        orders,
        edges,
        later=False,
        fixed=fixed,
    )
    stages, causes = settle(list(map(min, wishes, bounds)), orders, edges, later=True, fixed=fixed)

    for index in levels.keys() & causes.keys():
        reason = explain_edge(body, causes[index])
        body.blocks[index].attributes[pipe.NOTE] = StringAttr(f"held back: {reason}")
    reached = max(stages) - min(stages) + 1
    if fixed or reached == depth:
        return stages
    if demanded is None:
        return [stage - min(stages) for stage in stages]
    if not levels:
        reason = "it has no load that could run ahead"
    elif held := sorted(levels.keys() & causes.keys()):
        reason = f"no load can run that far ahead\n{explain_edge(body, causes[held[0]])}"
    else:
        reason = "it has nothing but loads and what they depend on, so they have nothing to overlap"
    raise ScheduleError(
        f"this loop cannot have depth {depth}: {reason}.\nAsk for depth {reached}, or for none.",
        place_of(body.loop),
    )


def _load_levels(body: LoopBody, accesses: Accesses, edges: Sequence[Edge]) -> dict[int, int]:
    """The components that should run early, each with the count of loads that it waits for.

    They are the loads, which read outer buffers or slice outer tiles but write nothing outside
    and accumulate nothing, and what computes their inputs.
    """
    outer = [
        a for root, found in accesses.by_root.items() if root not in accesses.fresh for a in found
    ]
    writers = {access.component for access in outer if access.writes}
    slicers = {
        index
        for index, block in enumerate(body.blocks)
        for op in block.contents
        if isinstance(op, tile.SliceOp) and not body.loop.is_ancestor(op.source.owner)
    }
    loads = ({access.component for access in outer} | slicers) - writers
    feeding: dict[int, list[Edge]] = {}
    for edge in edges:
        through_buffer = (
            edge.accesses and edge.subject in accesses.fresh and edge.accesses[0].writes
        )
        if (edge.accesses is None or through_buffer) and edge.source not in writers:
            feeding.setdefault(edge.target, []).append(edge)

    def upstream(targets: Iterable[int]) -> set[int]:
        found, pending = set[int](), list(targets)
        while pending:
            sources = {edge.source for edge in feeding.get(pending.pop(), ())} - found
            found |= sources
            pending += sources
        return found

    takes_carried = {edge.target for edge in edges if edge.accesses is None and edge.distance}
    loads -= {index for index in loads & takes_carried if index in upstream([index])}
    early = loads | upstream(loads)
    levels: dict[int, int] = {}
    for index in sorted(early):
        inputs = [edge.source for edge in feeding.get(index, ()) if edge.distance == 0]
        levels[index] = max((levels[source] + (source in loads) for source in inputs), default=0)
    return levels


def _assign_queues(body: LoopBody, stages: Mapping[int, int]) -> None:
    """As in TVM, each asynchronous stage has a queue, numbered as the stage."""
    asynchronous = tvm.take_async_stages(body.loop)
    if unused := asynchronous - set(stages.values()):
        raise ScheduleError(
            f"{tvm.ASYNC_STAGES} holds {min(unused)}, but no component is in that stage; "
            f"choose from {sorted(set(stages.values()))}",
            place_of(body.loop),
        )
    for index, block in enumerate(body.blocks):
        if stages[index] in asynchronous:
            if block.results:
                raise ScheduleError(
                    f"{body.describe(index)} gives a value, so it cannot be in the asynchronous "
                    f"stage {stages[index]}; make it write to a buffer, or change its stage",
                    place_of(block),
                )
            block.set_number("queue", stages[index])
