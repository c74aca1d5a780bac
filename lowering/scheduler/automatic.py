"""Chooses a whole schedule by the timing model, and says how good it is."""

from __future__ import annotations

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Operation

from tilepipe.dialects import pipe
from tilepipe.lowering.analysis.schedule import Schedule
from tilepipe.lowering.analysis.spans import trip_count
from tilepipe.lowering.analysis.timing import Machine, Timing
from tilepipe.lowering.analysis.timing.reading import read_model
from tilepipe.lowering.scheduler.early_loads import EarlyLoads, HeldBack
from tilepipe.lowering.scheduler.groups import coarsened, groups_of, spread
from tilepipe.lowering.scheduler.search import cost_of, search

MAX_GROUPS = 16
"""Beyond these, a loop gets its best depth and no search."""
MAX_COMPONENTS = 400
_HEADLINE = "scheduled automatically"


def is_automatic(loop: Operation) -> bool:
    """Whether the model chose this loop's schedule, which a back end should then leave alone."""
    note = loop.attributes.get(pipe.NOTE)
    return isinstance(note, StringAttr) and _HEADLINE in note.data


def schedule_automatically(
    early: EarlyLoads, machine: Machine, max_depth: int, depth_only: bool
) -> tuple[Schedule, HeldBack, str]:
    """The schedule, the loads that its dependences hold back, and a note for the report."""
    if (trips := trip_count(early.body.loop)) is not None:
        max_depth = max(min(max_depth, trips), 1)
    model = read_model(early.body, early.accesses, early.edges, machine)
    consumers_first = early.consumers_first_from > 0
    by_depth = [early.schedule(d + 1, {}, {}) for d in range(max_depth)]
    candidates = [schedule for schedule, _ in by_depth]
    is_optimal = False
    if not depth_only and len(model.components) <= MAX_COMPONENTS:
        groups = groups_of(model, machine.engines["vector"])
        if len(groups) <= MAX_GROUPS:
            found, is_optimal = search(coarsened(model, groups), max_depth, consumers_first)
            candidates += [spread(found, groups)] if found else []

    legal = (c for c in dict.fromkeys(candidates) if all(map(c.respects, early.edges)))
    costs = {c: cost for c in legal if (cost := cost_of(model, c, consumers_first))}
    best = min(costs, key=costs.__getitem__)
    timing = Timing(model, best)
    among = "as the best in the model" if is_optimal else "as the best of those tried"
    note = (
        f"{_HEADLINE}, {among}: modelled interval {timing.interval:,.0f} ns, lower "
        f"bound {timing.lower_bound:,.0f} ns, bound by {timing.bottleneck}"
    )
    held = by_depth[-1][1]
    return best, {i: edge for i, edge in held.items() if best.stages[i] == best.last_stage}, note
