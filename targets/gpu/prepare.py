"""The first and last passes of both GPU back ends, and the limits that Triton sets."""

from __future__ import annotations

import math

from xdsl.dialects import func
from xdsl.dialects.builtin import IntegerAttr, ModuleOp, i64
from xdsl.transforms.common_subexpression_elimination import cse
from xdsl.transforms.dead_code_elimination import dce

from tilepipe.dialects import tile
from tilepipe.dialects.locations import place_of
from tilepipe.dialects.queries import chip_of, ops_of
from tilepipe.dialects.verification import verify
from tilepipe.errors import CapacityError, Error
from tilepipe.lowering.division import ExpandRoundingDivision
from tilepipe.lowering.folding import FoldIndexArithmetic
from tilepipe.lowering.pipeliner import outline_loops
from tilepipe.lowering.products import FuseAddIntoProduct
from tilepipe.lowering.rewriting import apply_pattern
from tilepipe.targets.gpu.options import NUM_WARPS, check_warps

MIN_PRODUCT_SIZE = 16


def prepare(module: ModuleOp) -> None:
    if next(ops_of(module, tile.StoreOp), None) is None:
        raise Error("this kernel writes nothing; give its result to tp.store", place_of(module))
    _check_tiles(module)
    apply_pattern(FuseAddIntoProduct(), module)
    dce(module)
    outline_loops(module)


def finish(module: ModuleOp) -> None:
    apply_pattern(FoldIndexArithmetic(), module)
    apply_pattern(ExpandRoundingDivision(), module)
    cse(module)
    dce(module)
    verify(module)


def _check_tiles(module: ModuleOp) -> None:
    registers = chip_of(module).option("scopes")[tile.LOCAL] // 4
    for op in module.walk():
        for shape in (tile.shape_of(result) for result in op.results if tile.is_tile(result)):
            shown = "x".join(map(str, shape))
            if any(size & (size - 1) for size in shape):
                raise Error(
                    f"a GPU needs tile sizes that are powers of two, and this tile is {shown}; "
                    "round them up (the arrays themselves may have any size)",
                    place_of(op),
                )
            if math.prod(shape) > registers:
                raise CapacityError(
                    f"this tile is {shown}, and a block has {registers:,} registers; "
                    "use a smaller tile",
                    place_of(op),
                )
        if isinstance(op, tile.DotOp):
            sizes = (*tile.shape_of(op.lhs), *tile.shape_of(op.rhs))
            if min(sizes) < MIN_PRODUCT_SIZE:
                raise Error(
                    f"a GPU multiplies tiles of at least {MIN_PRODUCT_SIZE} on each side, and one "
                    f"here is {min(sizes)}; use a larger tile (the arrays may be smaller)",
                    place_of(op),
                )


def choose_warps(module: ModuleOp) -> int:
    """Unless the function says, enough for each thread to hold 128 sums of a product on tensor
    cores, or 64 of any other. The choice is kept on the function."""
    (function,) = ops_of(module, func.FuncOp)
    if isinstance(given := function.attributes.get(NUM_WARPS), IntegerAttr):
        return check_warps(given.value.data, function)
    lanes: int = chip_of(module).option("warp_size")
    needs = [
        math.prod(tile.shape_of(op.operands[2])) * tile.element_bytes(op.lhs) // (256 * lanes)
        for op in ops_of(module, tile.ProductOp)
    ]
    warps = min(max([4, *needs]), 512 // lanes)
    function.attributes[NUM_WARPS] = IntegerAttr(warps, i64)
    return warps
