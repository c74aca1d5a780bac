"""Which back ends each kind of target has."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp

from tilepipe.dialects import vdev
from tilepipe.errors import Error, suggestion
from tilepipe.targets.program import Program
from tilepipe.targets.target import Target, hardware

Backend = Callable[[ModuleOp, int], Program]
"""Lowers a module in place, given the depth for loops that leave theirs open."""

# For each kind, its back ends and their folders. The best comes first.
_BACKENDS = {
    "cuda": {"gluon": "gluon", "triton": "tl"},
    "rocm": {"triton": "tl"},
    "cce": {"cce": "cce"},
    "llvm": {"cpu": "cpu"},
}


def set_target(function: func.FuncOp, target: Target) -> None:
    options = hardware(target)
    function.attributes[vdev.TARGET] = vdev.TargetAttr.from_options(target.kind.name, options)


def backend_for(function: func.FuncOp, name: str | None) -> tuple[str, Backend]:
    target = vdev.target_of(function)
    assert target is not None
    backends = _BACKENDS[target.kind.data]
    chosen = next(iter(backends)) if name is None else str(name)
    if chosen not in backends:
        raise Error(
            f"{target.kind.data} targets have no back end {name!r}; {suggestion(chosen, backends)}"
        )
    return chosen, pkgutil.resolve_name(f"tilepipe.targets.{backends[chosen]}.backend:lower")
