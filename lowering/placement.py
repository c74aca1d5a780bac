"""`place-memory`: gives loaded tiles a buffer in the target's scratch memory, where that pays.

A tile is staged there if it feeds a matrix product or is used in a later stage than it is
loaded, unless its load names another scope. Every other tile stays a value, in registers.
"""

from __future__ import annotations

from collections.abc import Iterator

from xdsl.dialects import memref, scf
from xdsl.dialects.builtin import MemRefType, StringAttr
from xdsl.ir import Operation, SSAValue, Use
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern
from xdsl.rewriter import InsertPoint, Rewriter

from tilepipe.dialects import pipe, tile
from tilepipe.dialects.builder import FoldingBuilder
from tilepipe.dialects.locations import place_of
from tilepipe.dialects.vdev import DeviceAttr, TargetAttr, target_of
from tilepipe.errors import Error
from tilepipe.lowering.rewriting import apply_pattern


def place_memory(root: Operation) -> None:
    # Decide first: a refusal must leave the IR as it was.
    loads = [op for op in root.walk() if isinstance(op, tile.LoadOp)]
    apply_pattern(_StageLoad({load for load in loads if _is_staged(load)}), root)
    apply_pattern(_DropUnusedResults(), root)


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
    uses = [use for use, _ in _final_uses(load.tile)]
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
    return any(_is_factor(use) or _crosses_stages(load, use.operation) for use in uses)


def _final_uses(value: SSAValue, transposed: bool = False) -> Iterator[tuple[Use, bool]]:
    """The uses of a tile, past blocks' results and transposes; and whether each is transposed."""
    for use in list(value.uses):
        user = use.operation
        if isinstance(user, pipe.YieldOp) and (block := user.parent_op()):
            yield from _final_uses(block.results[use.index], transposed)
        elif isinstance(user, tile.TransposeOp):
            yield from _final_uses(user.result, not transposed)
        else:
            yield use, transposed


def _is_factor(use: Use) -> bool:
    return isinstance(use.operation, tile.ProductOp) and use.index < 2


def _crosses_stages(load: tile.LoadOp, user: Operation) -> bool:
    if not isinstance(block := load.parent_op(), pipe.BlockOp) or block.parent is None:
        return False
    other = block.parent.find_ancestor_op_in_block(user)
    return isinstance(other, pipe.BlockOp) and other.stage != block.stage


class _StageLoad(RewritePattern):
    def __init__(self, staged: set[tile.LoadOp]) -> None:
        self._staged = staged

    @op_type_rewrite_pattern
    def match_and_rewrite(self, load: tile.LoadOp, rewriter: PatternRewriter, /) -> None:
        if load not in self._staged:
            return
        # The buffer keeps the array's order in memory, so that copies move contiguous runs.
        rank = len(load.offsets)
        flipped = len(load.window) == 2 and tile.ArrayFacts.of(load.array).unit_axis == rank - 2
        shape = load.window[::-1] if flipped else load.window
        type_ = MemRefType(tile.element_of(load.tile), shape, memory_space=StringAttr(tile.SHARED))
        block = load.parent_op()
        outermost = block if isinstance(block, pipe.BlockOp) else load
        builder = FoldingBuilder(InsertPoint.before(outermost), load.location)
        name = load.tile.name_hint or f"{load.array.name_hint or 'array'}_tile"
        buffer = builder.result(memref.AllocOp([], [], type_), name)
        with builder.at(InsertPoint.before(load)):
            copy = tile.CopyOp(load.array, load.offsets, buffer, load.fill, transposed=flipped)
            builder.insert(copy)

        for use, transposed in list(_final_uses(load.tile)):
            with builder.at(InsertPoint.before(use.operation)):
                builder.location = use.operation.location
                view = builder.result(tile.TransposeOp(buffer)) if transposed != flipped else buffer
                source = view if _is_factor(use) else builder.result(tile.ReadOp(view), name)
            use.operation.operands[use.index] = source


class _DropUnusedResults(RewritePattern):
    """Removes the loads and transposes that staging left unused, and blocks that had no more."""

    @op_type_rewrite_pattern
    def match_and_rewrite(
        self, op: tile.LoadOp | tile.TransposeOp, rewriter: PatternRewriter, /
    ) -> None:
        if next(_final_uses(op.results[0]), None) is None:
            _erase_with_users(op)


def _erase_with_users(op: Operation) -> None:
    _drop_uses(op.results[0])
    block = op.parent_op()
    Rewriter.erase_op(op)
    if isinstance(block, pipe.BlockOp) and not (block.contents or block.results or block.label):
        Rewriter.erase_op(block)


def _drop_uses(value: SSAValue) -> None:
    while (use := value.first_use) is not None:
        if not isinstance(block := use.operation.parent_op(), pipe.BlockOp) or not isinstance(
            use.operation, pipe.YieldOp
        ):
            _erase_with_users(use.operation)
            continue
        _drop_uses(block.results[use.index])
        kept = [i for i in range(len(block.results)) if i != use.index]
        block.terminator.operands = [block.terminator.operands[i] for i in kept]
        smaller = pipe.BlockOp.create(
            result_types=[block.result_types[i] for i in kept],
            properties=block.properties,
            attributes=block.attributes,
            regions=[block.detach_region(0)],
            location=block.location,
        )
        results: list[SSAValue | None] = list(smaller.results)
        results.insert(use.index, None)
        Rewriter.replace_op(block, smaller, results)
