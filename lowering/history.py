"""Lets a report watch a back end's passes. While nobody watches, it costs nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Concatenate, ParamSpec, Protocol, TypeVar

from xdsl.ir import Operation

P = ParamSpec("P")
T = TypeVar("T")
OpT = TypeVar("OpT", bound=Operation)


class Watcher(Protocol):
    def before(self, name: str, root: Operation) -> None: ...

    def after(self, name: str, root: Operation) -> None: ...

    def scheduled(self, root: Operation) -> None:
        """Every loop has its schedule and every load its engine, and nothing is expanded yet."""


_WATCHER: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


@contextmanager
def watched_by(watcher: Watcher | None) -> Iterator[None]:
    token = _WATCHER.set(watcher)
    try:
        yield
    finally:
        _WATCHER.reset(token)


@contextmanager
def as_pass(name: str, root: Operation) -> Iterator[None]:
    """The passes inside this one count as part of it."""
    if (watcher := _WATCHER.get()) is None:
        yield
        return
    watcher.before(name, root)
    with watched_by(None):
        yield
    watcher.after(name, root)


def run(step: Callable[Concatenate[OpT, P], T], root: OpT, *args: P.args, **named: P.kwargs) -> T:
    """Call `step`, as a pass of its name. `apply_pattern` does this by itself."""
    with as_pass(step.__name__, root):
        return step(root, *args, **named)


def show_scheduled(root: Operation) -> None:
    if (watcher := _WATCHER.get()) is not None:
        with watched_by(None):
            watcher.scheduled(root)
