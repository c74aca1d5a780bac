"""What every back end produces."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp

from tilepipe.errors import ScheduleError
from tilepipe.lowering.memory_plan import MemoryPlan


@dataclass(frozen=True, kw_only=True)
class Program:
    backend: str
    module: ModuleOp
    source: str
    entry: str
    """The name of the device function in `source`."""
    schedule: Sequence[str]
    """The lines of the report that describe the loops."""
    losses: Sequence[ScheduleError] = ()
    """Each way in which the code falls short of the schedule that was asked for."""
    memory_plan: MemoryPlan | None = None
    """None where another compiler places the buffers."""
