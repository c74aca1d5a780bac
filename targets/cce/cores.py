"""Splits a function that uses both units into a cube program and a vector program.

Each gets its own work, and a copy of the scalar code that this needs.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from xdsl.dialects import func, memref, scf
from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Block, BlockArgument, Operation, Region, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from tilepipe.dialects import cce, tile
from tilepipe.dialects.builder import FoldingBuilder
from tilepipe.dialects.locations import place_of
from tilepipe.dialects.pruning import needed_by
from tilepipe.dialects.queries import ops_of
from tilepipe.errors import Error

_SUFFIXES = {cce.CUBE: "_mix_aic", cce.VECTOR: "_mix_aiv"}


def _core_of(op: Operation) -> str | None:
    """The core that must run `op` for its effect."""
    if isinstance(op, cce.WorkOp):
        return op.engine.core
    if isinstance(op, cce.SyncOp):
        return op.on_core
    if isinstance(op, memref.StoreOp):
        return cce.VECTOR
    return cce.CUBE if isinstance(op, tile.AccumulateOp) else None


def cores_of(function: Operation) -> list[str]:
    used = {_core_of(op) for op in function.walk()}
    return [core for core in cce.CORES if core in used] or [cce.VECTOR]


def _needed(function: Operation, core: str) -> set[Operation | SSAValue]:
    return needed_by(op for op in function.walk() if _core_of(op) == core)


def engines_in(function: Operation) -> dict[Operation, Sequence[cce.Engine]]:
    """The pipes that run each op that touches memory. Both cores may read a scalar from GM."""
    needed = {core: _needed(function, core) for core in cores_of(function)}
    found: dict[Operation, Sequence[cce.Engine]] = {}
    for op in function.walk():
        if isinstance(op, cce.WorkOp):
            found[op] = [op.engine]
        elif isinstance(op, memref.LoadOp | memref.StoreOp):
            found[op] = [cce.Engine(core, "S") for core, ops in needed.items() if op in ops]
    return found


def hand_over_scalars(function: Operation) -> None:
    """A scalar that the vector unit computes reaches the cube core through GM."""
    while loads := [
        op
        for op in _needed(function, cce.CUBE)
        if isinstance(op, memref.LoadOp) and cce.scope_of(op.memref) == cce.UB
    ]:
        for load in loads:
            builder = FoldingBuilder(InsertPoint.before(load), load.location)
            element, shape = tile.element_of(load.memref), tile.shape_of(load.memref)
            padded = cce.padded(shape, tile.element_bytes(load.memref), cce.GM)
            type_ = tile.buffer_type(element, padded, cce.GM)
            handed = builder.result(memref.AllocOp([], [], type_), "scalar_handed")
            builder.insert(cce.StoreOp(handed, [builder.value(0)] * len(shape), load.memref))
            load.operands[0] = handed


def split_cores(module: Operation) -> None:
    """Replace each function by one for each core that it uses."""
    for function in ops_of(module, func.FuncOp):
        cores = cores_of(function)
        Rewriter.replace_op(function, [_half(function, core, len(cores) > 1) for core in cores])


def whole_name(function: func.FuncOp) -> str:
    """Its name before it was split."""
    core = function.attributes.get(cce.CORE)
    return function.sym_name.data.removesuffix(_SUFFIXES.get(getattr(core, "data", ""), ""))


def bystander(half: func.FuncOp, written: Collection[int]) -> func.FuncOp | None:
    """What a cube core's second vector core runs: only the flags between cores, since the cube
    waits for both. None if which flags run depends on data that the kernel computes."""
    idle = half.clone()
    for op in list(idle.walk(region_first=True)):
        if _core_of(op) is not None and not isinstance(op, cce.CrossOp):
            Rewriter.erase_op(op)
        elif isinstance(op, scf.IfOp) and all(region.blocks for region in op.regions):
            _take_out_common_flags(op)
    idle = _half(idle, cce.VECTOR, is_mixed=False)
    reads = (load.memref for load in ops_of(idle, memref.LoadOp))
    return (
        idle
        if all(isinstance(v, BlockArgument) and v.index not in written for v in reads)
        else None
    )


def _take_out_common_flags(branch: scf.IfOp) -> None:
    then, otherwise = (
        [op for op in r.walk() if isinstance(op, cce.CrossOp)] for r in branch.regions
    )
    if len(then) == len(otherwise) and all(
        a.parent_op() is b.parent_op() is branch
        and (a.name, a.properties) == (b.name, b.properties)
        for a, b in zip(then, otherwise)
    ):
        for op in (*then, *otherwise):
            op.detach()
        Rewriter.insert_op(then, InsertPoint.before(branch))


def _half(function: func.FuncOp, core: str, is_mixed: bool) -> func.FuncOp:
    needed = _needed(function, core) | set(function.args)
    half = function.clone_without_regions()
    half.regions[0].add_block(_clone(function.body.block, needed, {}, core))
    half.attributes |= {cce.CORE: StringAttr(core)} if is_mixed else {}
    half.sym_name = StringAttr(function.sym_name.data + _SUFFIXES[core] * is_mixed)
    return half


def _clone(
    block: Block, needed: set[Operation | SSAValue], copies: dict[SSAValue, SSAValue], core: str
) -> Block:
    def adopt(old: Sequence[SSAValue], new: Sequence[SSAValue]) -> None:
        for value, copy in zip(old, new):
            copies[value], copy.name_hint = copy, value.name_hint

    arguments = list(block.args)
    if isinstance(loop := block.parent_op(), scf.ForOp):  # A result may not use its argument.
        arguments[1:] = [a for a, result in zip(block.args[1:], loop.results) if result in needed]
    new = Block(arg_types=[value.type for value in arguments])
    adopt(arguments, new.args)
    for op in block.ops:
        if isinstance(op, scf.YieldOp) and (parent := op.parent_op()):
            kept = (value for value, result in zip(op.operands, parent.results) if result in needed)
            new.add_op(scf.YieldOp(*(copies[value] for value in kept)))
        elif op in needed and op.regions:
            results = [result for result in op.results if result in needed]
            operands = list(op.operands[:3])
            operands += [op.operands[3 + r.index] for r in results if isinstance(op, scf.ForOp)]
            copy = type(op).create(
                operands=[copies[value] for value in operands],
                result_types=[result.type for result in results],
                attributes=dict(op.attributes),
                regions=[
                    Region([_clone(b, needed, copies, core) for b in r.blocks]) for r in op.regions
                ],
                location=op.location,
            )
            adopt(results, copy.results)
            new.add_op(copy)
        elif op in needed or op is block.last_op:
            if (
                core == cce.CUBE
                and isinstance(op, memref.LoadOp)
                and cce.scope_of(op.memref) == cce.UB
            ):
                raise Error(
                    "the cube core cannot read UB; store this scalar to GM first", place_of(op)
                )
            new.add_op(op.clone(copies))
    return new
