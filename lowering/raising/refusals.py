"""The error for an op that has no exact counterpart in a kernel."""

from __future__ import annotations

from xdsl.ir import Operation

from tilepipe.dialects.locations import op_name, place_of
from tilepipe.errors import Error


def refusal(op: Operation, reason: str, way_out: str) -> Error:
    return Error(f"cannot compile {op_name(op)}: {reason}; {way_out}", place_of(op))
