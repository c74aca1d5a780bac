"""What a target's data paths allow."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from tilepipe.dialects import tile
from tilepipe.dialects.vdev import TargetAttr


def computes_in_registers(target: TargetAttr) -> bool:
    """Whether ops load their own operands, as against working in place in certain memories."""
    return target.role("value") in (tile.LOCAL, None)


@lru_cache(maxsize=1024)
def route(target: TargetAttr, source: str, destination: str) -> Sequence[str] | None:
    """The scopes that data passes through, both ends included, with the fewest copies."""
    if (paths := target.option("paths")) is None or source == destination:
        return source, destination
    routes: dict[str, tuple[str, ...]] = {source: (source,)}
    reached = [source]
    for scope in reached:
        for start, end in paths:
            if start == scope and end not in routes:
                routes[end] = (*routes[scope], end)
                reached.append(end)
    return routes.get(destination)


@lru_cache(maxsize=1024)
def usable_scopes(target: TargetAttr, role: str, *, reads: bool, writes: bool) -> Sequence[str]:
    """The scopes in which an operand with this role can be used without a copy, best first."""
    own = target.role(role) or target.role("value")
    if own is None:
        return target.scopes
    if not computes_in_registers(target):
        return [own, target.array_scope] if role == "element" else [own]

    def is_direct(source: str, destination: str) -> bool:
        return len(route(target, source, destination) or ()) == 2

    return [own] + [
        scope
        for scope in target.scopes
        if (not reads or is_direct(scope, tile.LOCAL))
        and (not writes or is_direct(tile.LOCAL, scope))
    ]
