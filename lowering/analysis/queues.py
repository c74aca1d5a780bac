"""Where to commit and wait, and how many groups each wait may leave in flight.

A wait's count is the number of groups committed after the one that it needs. For a load in
stage 0, ordered before its consumer in stage 3, that is 3 in the body, and 2, 1 and 0 in the
epilogue, which commits nothing. A wait that an earlier one implies is left out.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from tilepipe.lowering.analysis.plan import LoopPlan


@dataclass
class StepSync:
    waits: dict[int | None, dict[int, int]] = field(default_factory=dict)
    """Before a component: the count to wait for on each queue."""
    commits: dict[int | None, int] = field(default_factory=dict)
    """After a component: the queue to commit."""


class Queues:
    """Follows a loop's queues through consecutive steps."""

    def __init__(self, plan: LoopPlan) -> None:
        self._plan = plan
        schedule = plan.schedule
        self._sequence = sorted(range(len(schedule.orders)), key=schedule.orders.__getitem__)
        self._needs: dict[int, set[tuple[int, int]]] = defaultdict(set)
        """For a component: the asynchronous ones that it follows, each with its age in steps."""
        for edge in plan.edges:
            queue = plan.queues.get(edge.source)
            in_order = edge.accesses is not None and all(a.in_order for a in edge.accesses)
            if queue is not None and not (in_order and plan.queues.get(edge.target) == queue):
                self._needs[edge.target].add((edge.source, schedule.age(edge)))
        self._closer = self._group()
        self._rank: dict[int, int] = {}
        self._groups_per_step: Counter[int] = Counter()
        self._first_stage: dict[int, int] = {}
        for component in self._sequence:
            if self._closer.get(component) == component:
                queue, stage = plan.queues[component], schedule.stages[component]
                self._rank[component] = self._groups_per_step[queue]
                self._groups_per_step[queue] += 1
                self._first_stage[queue] = min(stage, self._first_stage.get(queue, stage))
        self._restart(None)

    def _group(self) -> dict[int, int]:
        """For each asynchronous component, the last one of its group. Neighbours in one stage
        and on one queue share a group, unless one must wait for the other."""
        queues, stages = self._plan.queues, self._plan.schedule.stages
        groups: list[dict[int, None]] = []
        previous: tuple[int | None, int] | None = None
        for component in self._sequence:
            kind = (queues.get(component), stages[component])
            if component in queues:
                if kind != previous or any(
                    age == 0 and source in groups[-1] for source, age in self._needs[component]
                ):
                    groups.append({})
                groups[-1][component] = None
            previous = kind
        return {member: next(reversed(group)) for group in groups for member in group}

    def _restart(self, in_flight: Mapping[int, float] | None) -> None:
        """Start at step 0: of the loop, or after full steps that left `in_flight` groups."""
        self._is_steady = in_flight is not None
        self._step = 0
        self._positions: dict[tuple[int, int], int] = {}
        self._committed = dict.fromkeys(self._groups_per_step, 0)
        self._retired = {queue: -in_flight[queue] if in_flight else 0 for queue in self._committed}

    def in_flight(self) -> dict[int, float]:
        """For each queue, the most groups that can be in flight now."""
        return {queue: count - self._retired[queue] for queue, count in self._committed.items()}

    def step(self, is_live: Callable[[int], bool], *, keep_counts: bool = False) -> StepSync:
        """The next step, in which the stages that are `is_live` run.

        With `keep_counts` idle stages commit empty groups, as the body's counts assume.
        """
        sync = StepSync()
        for component in self._sequence:
            live = is_live(self._plan.schedule.stages[component])
            if live and (waits := self._waits(component)):
                sync.waits[component] = waits
            if component in self._rank:
                queue = self._plan.queues[component]
                if live:
                    self._positions[component, self._step] = self._committed[queue]
                if live or (keep_counts and self._step >= self._first_stage[queue]):
                    sync.commits[component] = queue
                    self._committed[queue] += 1
        self._step += 1
        return sync

    def steady_step(self) -> StepSync:
        """The body's step, right on the first trip and on every later one."""
        at_entry = self.in_flight()
        self._restart(dict.fromkeys(at_entry, math.inf))
        self.step(lambda stage: True)
        bound = {queue: max(count, at_entry[queue]) for queue, count in self.in_flight().items()}
        self._restart(bound)
        sync = self.step(lambda stage: True)
        self._restart(bound)
        return sync

    def _waits(self, component: int) -> dict[int, int]:
        waits: dict[int, int] = {}
        for source, age in self._needs[component]:
            queue, closer, step = self._plan.queues[source], self._closer[source], self._step - age
            position = self._positions.get((closer, step))
            if self._is_steady and step < 0:
                position = step * self._groups_per_step[queue] + self._rank[closer]
            if position is not None and position >= self._retired[queue]:
                self._retired[queue] = position + 1
                waits[queue] = self._committed[queue] - position - 1
        return dict(sorted(waits.items()))
