"""Chooses the unit for each matrix product, and leaves wgmmas in flight where a loop allows it."""

from __future__ import annotations

from xdsl.dialects import memref, scf
from xdsl.dialects.builtin import IntegerAttr, StringAttr, f32, i64
from xdsl.ir import BlockArgument, Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern, op_type_rewrite_pattern
from xdsl.rewriter import InsertPoint, Rewriter

from tilepipe.dialects import pipe, tile
from tilepipe.dialects.builder import FoldingBuilder
from tilepipe.dialects.pruning import keep_results
from tilepipe.dialects.queries import ops_of, yielded_for
from tilepipe.lowering.analysis.body import is_loose
from tilepipe.lowering.analysis.effects import written_buffers
from tilepipe.targets.gluon import layouts
from tilepipe.targets.gluon.queues import WGMMA, has_queue
from tilepipe.targets.gpu.prepare import BLOCK_REGISTERS
from tilepipe.targets.summary import note

MMA, FMA = "mma", "fma"
FMA_DEPTH = 16
_SMALL_FACTOR_BYTES = 4096
"""That is 32 registers, if every warp needs all of it."""


def unit_of(op: tile.ProductOp) -> str:
    assert op.unit is not None
    return op.unit.data


def suits_wgmma(dot: tile.DotOp, warps: int) -> bool:
    rows, columns = tile.shape_of(dot.result)
    return (
        has_queue(dot, WGMMA)
        and tile.dtype_of(dot.lhs) in ("float16", "bfloat16")
        and layouts.for_wgmma(rows, columns, warps) is not None
        and rows * columns < BLOCK_REGISTERS  # Its sums cannot spill.
    )


def choose_units(root: Operation, warps: int) -> None:
    for dot in ops_of(root, tile.DotOp):
        if tile.element_of(dot.lhs) == f32:
            unit, text = FMA, "f32 multiply-adds, since tensor cores would round to tf32"
            for index in (0, 1) if tile.shape_of(dot.rhs)[0] > FMA_DEPTH else ():
                if tile.is_tile(dot.operands[index]):
                    _share_factor(dot, index)  # It is read back a few columns at a time.
        elif not has_queue(dot, WGMMA):
            unit, text = MMA, "mma"
        elif not tile.is_float(dot.lhs):
            unit, text = MMA, "mma, since wgmma is used for floats only"
        elif not suits_wgmma(dot, warps):
            unit, text = MMA, f"mma, since the tile does not suit wgmma on {warps} warps"
        elif tile.is_tile(dot.rhs) and not _is_computed(dot.rhs):
            unit, text = MMA, "mma, since its right factor is kept in registers"
        else:
            unit, text = WGMMA.name, "wgmma, waited for by the first work that needs it"
            if tile.is_tile(dot.rhs):
                _share_factor(dot, 1)  # A wgmma reads it only from shared memory.
        if unit == MMA and tile.shape_of(dot.lhs)[0] < 16 * warps and _follows_a_product(dot.lhs):
            _share_factor(dot, 0)  # Its rows are split between warps, and each needs them whole.
        dot.unit = StringAttr(unit)
        note(dot, text)


def _is_computed(value: SSAValue) -> bool:
    """As against loaded into registers, or carried in them."""
    while isinstance(op := value.owner, pipe.BlockOp | scf.IfOp | tile.TransposeOp):
        value = op.source if isinstance(op, tile.TransposeOp) else yielded_for(value)
    return isinstance(op, Operation) and not isinstance(
        op, tile.LoadOp | tile.ReadOp | tile.SliceOp | scf.ForOp
    )


def _follows_a_product(value: SSAValue) -> bool:
    shape, seen, pending = tile.shape_of(value), set[SSAValue](), [value]
    while pending:
        if isinstance(op := (value := pending.pop()).owner, tile.DotOp):
            return True
        if isinstance(op, Operation) and value not in seen:
            seen.add(value)
            sources = [yielded_for(value)] if op.regions else op.operands
            pending += [v for v in sources if tile.is_tile(v) and tile.shape_of(v) == shape]
    return False


def _share_factor(dot: tile.DotOp, index: int) -> None:
    builder, factor = FoldingBuilder(InsertPoint.before(dot), dot.location), dot.operands[index]
    dot.operands[index] = buffer_holding(builder, factor, tile.SHARED, factor.name_hint or "factor")


def keep_small_factors(root: Operation, warps: int) -> None:
    """Read a short left factor once, before a loop that leaves it alone."""
    for dot in ops_of(root, tile.DotOp):
        loop, buffer = dot.parent_op(), dot.lhs.owner
        if (
            unit_of(dot) == MMA
            and isinstance(loop, scf.ForOp)
            and isinstance(buffer, memref.AllocOp)
            and not loop.is_ancestor(buffer)
            and dot.lhs not in written_buffers(loop)
            and tile.shape_of(dot.lhs)[0] < 16 * warps
            and tile.size_in_bytes(dot.lhs) <= _SMALL_FACTOR_BYTES
        ):
            builder = FoldingBuilder(InsertPoint.before(loop), dot.location)
            dot.operands[0] = builder.result(tile.ReadOp(dot.lhs), dot.lhs.name_hint)


def buffer_holding(
    builder: FoldingBuilder, value: SSAValue, scope: str, name: str | None
) -> SSAValue:
    type_ = tile.buffer_type(tile.element_of(value), tile.shape_of(value), scope)
    buffer = builder.result(memref.AllocOp([], [], type_), name)
    builder.insert(tile.WriteOp(value, buffer))
    return buffer


def buffer_under(view: SSAValue) -> SSAValue:
    """The allocation that a slot or a view belongs to."""
    while isinstance(op := view.owner, pipe.SlotOp | tile.TransposeOp | tile.SliceOp):
        view = op.operands[0]
    return view


class LeaveProductsInFlight(RewritePattern):
    """A wgmma that only adds to a carried sum need not finish before the next is issued. Its sum
    moves to a buffer and its block to a queue, and the pipeliner derives the waits.

    The wait then comes before the copy that refills a factor's slot, so that copy must follow
    the product in each step; and one more slot lets the newest product stay in flight.
    """

    @op_type_rewrite_pattern
    def match_and_rewrite(self, loop: scf.ForOp, rewriter: PatternRewriter, /) -> None:
        blocks = [op for op in loop.body.block.ops if isinstance(op, pipe.BlockOp)]
        sums = [dot for block in blocks if (dot := _carried_sum(block, loop)) is not None]
        refills = {dot: [_filler(factor, loop) for factor in (dot.lhs, dot.rhs)] for dot in sums}
        fillers = [block for pair in refills.values() for block in pair if block is not None]
        if not sums or len(fillers) < 2 * len(sums):
            return
        last = max(_number(block, "stage") for block in blocks)
        first_refill = min(_number(block, "order") for block in fillers)
        if any(_number(block, "stage") == last for block in fillers) or any(
            _number(dot.parent_op(), "stage") < last
            or _number(dot.parent_op(), "order") > first_refill
            for dot in sums
        ):
            return
        for dot, pair in refills.items():
            for factor, filler in zip((dot.lhs, dot.rhs), pair):
                versions = IntegerAttr(last - _number(filler, "stage") + 1, i64)
                allocation = buffer_under(factor).owner
                assert isinstance(allocation, Operation)
                allocation.attributes[pipe.MIN_VERSIONS] = versions
        for dot in sums:
            loop = _accumulate_in_buffer(dot, loop)


def _number(block: Operation | None, name: str) -> int:
    assert isinstance(block, pipe.BlockOp)
    return block.number(name) or 0


def _carried_sum(block: pipe.BlockOp, loop: scf.ForOp) -> tile.DotOp | None:
    """The block's product, if it does nothing else and its sum is read only after the loop."""
    work = [op for op in block.contents if not is_loose(op)]
    if len(work) != 1 or not isinstance(dot := work[0], tile.DotOp) or len(block.results) != 1:
        return None
    total, result = dot.addend, block.results[0]
    is_sum = (
        dot.unit == StringAttr(WGMMA.name)
        and isinstance(total, BlockArgument)
        and total.block is loop.body.block
        and total.has_one_use()
        and block.terminator.operands[0] is dot.result
        and [(use.operation, use.index + 1) for use in result.uses]
        == [(total.block.last_op, total.index)]
    )
    return dot if is_sum else None


def _filler(factor: SSAValue, loop: scf.ForOp) -> pipe.BlockOp | None:
    """The block of this loop that copies a factor into its buffer."""
    users = (use.operation for use in buffer_under(factor).uses)
    copy = next((user for user in users if isinstance(user, tile.CopyOp)), None)
    block = copy and copy.parent_op()
    return block if isinstance(block, pipe.BlockOp) and block.parent_op() is loop else None


def _accumulate_in_buffer(dot: tile.DotOp, loop: scf.ForOp) -> scf.ForOp:
    block, total = dot.parent_op(), dot.addend
    assert isinstance(block, pipe.BlockOp) and isinstance(total, BlockArgument)
    position = total.index - 1
    builder = FoldingBuilder(InsertPoint.before(loop), dot.location)
    buffer = buffer_holding(builder, loop.iter_args[position], tile.LOCAL, total.name_hint)

    with builder.at(InsertPoint.after(loop)):
        final = loop.results[position]
        final.replace_all_uses_with(builder.result(tile.ReadOp(buffer)))

    block.terminator.operands = []
    accumulate = tile.AccumulateOp(dot.lhs, dot.rhs, buffer)
    accumulate.unit, accumulate.location = dot.unit, dot.location
    note(accumulate, "async, by wgmma, with one left in flight")
    Rewriter.replace_op(dot, accumulate, [None])
    shorter = keep_results(loop, [result for result in loop.results if result is not final])
    assert isinstance(shorter, scf.ForOp)
    queued = pipe.BlockOp.create(
        properties=block.properties, regions=[block.detach_region(0)], location=block.location
    )
    queued.set_number("queue", WGMMA.number)
    Rewriter.replace_op(block, queued, [None])
    return shorter
