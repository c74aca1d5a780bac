"""A memory-effect trait that names the buffers an op touches."""

from __future__ import annotations

from xdsl.dialects.builtin import MemRefType
from xdsl.ir import Operation
from xdsl.traits import EffectInstance, MemoryEffect, MemoryEffectKind


def touches(*, reads: tuple[str, ...] = (), writes: tuple[str, ...] = ()) -> MemoryEffect:
    """The trait of an op that reads and writes the named operands, where they are buffers."""

    class Touches(MemoryEffect):
        @classmethod
        def get_effects(cls, op: Operation) -> set[EffectInstance]:
            kinds = ((MemoryEffectKind.READ, reads), (MemoryEffectKind.WRITE, writes))
            return {
                EffectInstance(kind, value)
                for kind, names in kinds
                for value in (getattr(op, name) for name in names)
                if isinstance(value.type, MemRefType)
            }

    return Touches()
