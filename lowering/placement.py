"""`place-memory`: gives loaded tiles a buffer in the target's scratch memory, where that pays.

A tile is staged there if it feeds a matrix product or is used in a later stage than it is
loaded, unless its load names another scope. Every other tile stays a value, in registers.
"""

from __future__ import annotations

from xdsl.dialects import scf
from xdsl.ir import Operation

from tilepipe.dialects import pipe, tile
from tilepipe.dialects.locations import place_of
from tilepipe.dialects.vdev import DeviceAttr, TargetAttr, target_of
from tilepipe.errors import Error
from tilepipe.lowering.staging import final_uses, is_factor, stage_loads


def place_memory(root: Operation) -> None:
    # Decide first: a refusal must leave the IR as it was.
    loads = [op for op in root.walk() if isinstance(op, tile.LoadOp)]
    stage_loads(root, {load: tile.SHARED for load in loads if _is_staged(load)})


def requested_scope(load: tile.LoadOp, target: TargetAttr) -> str | None:
    """The scope that a load asks for, checked against the target."""
    device = (load.device or DeviceAttr.constraining()).join(DeviceAttr.constraining(target))
    if device is None:
        raise Error(
            "this load asks for another target than its kernel is compiled for; "
            "give it only a scope",
            place_of(load),
        )
    scopes = [scope for scope in target.option("scopes", {}) if scope != tile.GLOBAL]
    if device.scope_name not in (None, *scopes):
        raise Error(
            f"a tile cannot be placed in {device.scope_name!r} on this target; "
            f"choose from {', '.join(map(repr, scopes))}",
            place_of(load),
        )
    return device.scope_name


def _is_staged(load: tile.LoadOp) -> bool:
    if (target := target_of(load)) is None:
        raise Error("place-memory needs a #vdev.target on the function", place_of(load))
    scope = requested_scope(load, target)
    uses = [use for use, _ in final_uses(load.tile)]
    if any(isinstance(use.operation, scf.YieldOp) for use in uses):
        if scope == tile.SHARED:
            raise Error(
                "this tile is carried into the next iteration, so it cannot stay in shared "
                "memory; leave out its scope",
                place_of(load),
            )
        return False
    if scope is not None or tile.SHARED not in target.option("scopes", {}):
        return scope == tile.SHARED
    return any(is_factor(use) or _crosses_stages(load, use.operation) for use in uses)


def _crosses_stages(load: tile.LoadOp, user: Operation) -> bool:
    if not isinstance(block := load.parent_op(), pipe.BlockOp) or block.parent is None:
        return False
    other = block.parent.find_ancestor_op_in_block(user)
    return isinstance(other, pipe.BlockOp) and other.stage != block.stage
