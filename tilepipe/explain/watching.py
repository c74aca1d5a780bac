"""Lowers a kernel again, to see what a compile does not keep."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

from xdsl.ir import Operation

from tilepipe.compiler import Request
from tilepipe.dialects.tile import ArrayFacts
from tilepipe.explain.loops import Loop, timed_loops
from tilepipe.lowering.history import Watcher, watched_by
from tilepipe.lowering.memory_plan import build_to_fit
from tilepipe.targets.program import Program
from tilepipe.variants import Variant

Facts = tuple[ArrayFacts, ...]
WatcherT = TypeVar("WatcherT", bound=Watcher)


def watch(
    request: Request, facts: Facts, new_watcher: Callable[[], WatcherT]
) -> tuple[Variant[Any], WatcherT]:
    """A compile may try several depths. This gives the watcher of the one that it kept."""
    seen: list[tuple[Variant[Any], WatcherT]] = []

    class Watched(Request):
        def _build(self, *args: Any, **named: Any) -> Variant[Any]:
            with watched_by(watcher := new_watcher()):
                seen.append((super()._build(*args, **named), watcher))
            return seen[-1][0]

    kept, _ = Watched(**vars(replace(request, strict=False))).build_quietly(facts)
    return next(pair for pair in seen if pair[0] is kept)


@dataclass
class ScheduleWatcher:
    copies: list[Operation] = field(default_factory=list)

    def before(self, name: str, root: Operation) -> None:
        pass

    def after(self, name: str, root: Operation) -> None:
        pass

    def scheduled(self, root: Operation) -> None:
        self.copies.append(root.clone())


def loops_of(request: Request, facts: Facts) -> tuple[Operation, list[Loop]]:
    """A compiled kernel's IR just before expansion, and the pipelines in that."""
    variant, watcher = watch(request, facts, ScheduleWatcher)
    (root,) = watcher.copies
    return root, timed_loops(root, [loss.place for loss in variant.losses()])


def lower_only(request: Request, facts: Facts) -> Program:
    """Without a binary, which would take seconds."""
    return build_to_fit(request.module, partial(request.lower, facts))


class _Scheduled(Exception):
    pass


class _Interrupter(ScheduleWatcher):
    def scheduled(self, root: Operation) -> None:
        raise _Scheduled(root)


def first_schedule(request: Request, facts: Facts) -> Operation:
    """The kernel as its back end first schedules it. That is quick, but it may yet fail to fit."""
    try:
        watch(request, facts, _Interrupter)
    except _Scheduled as stop:
        root: Operation = stop.args[0]
        return root
    raise AssertionError(f"the {request.backend} back end never calls summarize")
