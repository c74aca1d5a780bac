"""Builds the module for one kernel, given the types of its arguments and its constants."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from xdsl.dialects import func
from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    ArrayAttr,
    DictionaryAttr,
    MemRefType,
    ModuleOp,
    StridedLayoutAttr,
    StringAttr,
    f32,
)
from xdsl.ir import Attribute, Block, Operation, Region
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.transforms.dead_code_elimination import is_trivially_dead

from tilepipe.dialects import pipe, tile
from tilepipe.dialects.builder import INDEX, FoldingBuilder, enclose
from tilepipe.dialects.locations import location_at, place_of
from tilepipe.errors import Error
from tilepipe.frontend.observations import Observations
from tilepipe.frontend.operations import Operations
from tilepipe.frontend.source import FunctionSource
from tilepipe.frontend.statements import Tracer
from tilepipe.frontend.values import element_type, give_name


@dataclass(frozen=True)
class ArrayType:
    dtype: str
    rank: int


ParameterType = ArrayType | type[int] | type[float]


def trace_kernel(
    source: FunctionSource,
    parameters: Mapping[str, ParameterType],
    constants: Mapping[str, Any],
    observations: Observations,
) -> ModuleOp:
    """A module with one function: scalar code, and then one `tile.grid`."""
    place = source.place(source.definition)
    location = location_at(place)
    entry = Block(arg_types=[_ir_type(type_) for type_ in parameters.values()])
    function = func.FuncOp(
        source.function.__name__,
        (entry.arg_types, ()),
        Region(entry),
        arg_attrs=ArrayAttr(DictionaryAttr({tile.NAME: StringAttr(name)}) for name in parameters),
    )
    for name, argument in zip(parameters, entry.args):
        give_name(argument, name)

    builder = FoldingBuilder(InsertPoint.at_end(entry), location)
    names = {**dict(zip(parameters, entry.args)), **constants}
    try:
        Tracer(source, Operations(builder), observations, names).trace()
    except RecursionError:
        raise Error("this kernel nests too deeply; split its longest expression", place) from None
    for step in [op for op in function.walk() if isinstance(op, pipe.BlockOp)]:
        _close_step(step)
    for op in list(function.body.walk(reverse=True)):
        if not op.regions and is_trivially_dead(op):
            Rewriter.erase_op(op)
    _ensure_one_grid(entry, builder)
    builder.insert(func.ReturnOp())
    module = ModuleOp([function])
    module.location = function.location = location
    return module


def _ir_type(type_: ParameterType) -> Attribute:
    if not isinstance(type_, ArrayType):
        return INDEX if type_ is int else f32
    strides = [None] * type_.rank
    shape = [DYNAMIC_INDEX] * type_.rank
    return MemRefType(
        element_type(type_.dtype), shape, StridedLayoutAttr(strides), StringAttr(tile.GLOBAL)
    )


def _is_scalar_code(op: Operation) -> bool:
    return not op.regions and not any(map(tile.is_tile, (*op.operands, *op.results)))


def _close_step(step: pipe.BlockOp) -> None:
    """Give a step's block its results. Its scalar code moves out, where the pipeliner can
    compute it again in each stage that needs it."""
    kept: dict[Operation, None] = {}
    for op in list(step.body.block.ops):
        if _is_scalar_code(op) and not any(value.owner in kept for value in op.operands):
            op.detach()
            Rewriter.insert_op(op, InsertPoint.before(step))
        else:
            kept[op] = None
    block = enclose(list(kept), InsertPoint.before(step))
    block.properties, block.location = step.properties, step.location
    block.terminator.location = step.location
    Rewriter.erase_op(step)


def _ensure_one_grid(entry: Block, builder: FoldingBuilder) -> None:
    ops = list(entry.ops)
    grid = next((op for op in ops if isinstance(op, tile.GridOp)), None)
    if grid is None:
        for op in ops:
            op.detach()
        builder.insert(tile.GridOp([builder.value(1)], Region(Block(ops, arg_types=[INDEX]))))
        return
    for op in ops:
        if op is not grid and not _is_scalar_code(op):
            raise Error(
                "a kernel has one tp.grid, and only scalar code outside it; move this into it",
                place_of(op),
            )
