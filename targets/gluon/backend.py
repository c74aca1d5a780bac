"""The passes of the Gluon back end."""

from __future__ import annotations

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from tilepipe.dialects import tile
from tilepipe.dialects.locations import place_of
from tilepipe.dialects.queries import chip_of, ops_of
from tilepipe.errors import CapacityError
from tilepipe.lowering.pipeliner import expand_loops, ring_loops
from tilepipe.lowering.placement import place_memory
from tilepipe.lowering.positions import CarryPositions
from tilepipe.lowering.rewriting import apply_pattern, pipelined_loops
from tilepipe.lowering.scheduler import ScheduleLoop
from tilepipe.targets.gluon.barriers import SignalTmaCopies
from tilepipe.targets.gluon.copies import choose_copy_engines
from tilepipe.targets.gluon.fences import insert_fences
from tilepipe.targets.gluon.predicates import PredicateCopies
from tilepipe.targets.gluon.products import LeaveProductsInFlight, choose_units, suits_wgmma
from tilepipe.targets.gluon.writer import GluonWriter
from tilepipe.targets.gpu import hazards
from tilepipe.targets.gpu.file import assemble
from tilepipe.targets.gpu.prepare import choose_warps, finish, prepare
from tilepipe.targets.gpu.program import GpuProgram
from tilepipe.targets.gpu.summary import data_slots, size_in_bytes, summarize


def lower(module: ModuleOp, default_depth: int) -> GpuProgram:
    num_warps = choose_warps(module)
    revisited = hazards.revisited_arrays(module)
    prepare(module)
    # At depth 2, a refill that follows the compute overlaps it only if that is asynchronous.
    async_compute = any(suits_wgmma(dot, num_warps) for dot in ops_of(module, tile.DotOp))
    apply_pattern(
        ScheduleLoop(default_depth, consumers_first_from=2 if async_compute else 3), module
    )
    place_memory(module)
    choose_copy_engines(module)
    choose_units(module, num_warps)
    apply_pattern(LeaveProductsInFlight(), module)
    ring_loops(module)
    _check_rings_fit(module)
    schedule = summarize(module)

    apply_pattern(SignalTmaCopies(), module)
    expand_loops(module, merge_epilogue=True)
    apply_pattern(PredicateCopies(), module)
    apply_pattern(CarryPositions(), module)
    finish(module)
    insert_fences(module)
    hazards.order_accesses(module, revisited)
    (function,) = ops_of(module, func.FuncOp)
    return assemble(module, GluonWriter(function, num_warps), "gluon", schedule)


def _check_rings_fit(root: Operation) -> None:
    """Refuse before compiling. What Triton adds for itself is checked on the binary."""
    chip = chip_of(root)
    limit = chip.option("scopes")[tile.SHARED]
    for loop in pipelined_loops(root):
        slots = data_slots(loop)
        if (total := sum(size_in_bytes(slot.ring) for slot in slots)) > limit:
            parts = [f"{s.slot.name_hint} {s.versions} x {size_in_bytes(s.slot):,}" for s in slots]
            raise CapacityError(
                f"this pipeline needs {total:,} bytes of shared memory ({', '.join(parts)}), and "
                f"{chip.option('arch')} has {limit:,}; use a smaller depth or smaller tiles",
                place_of(loop),
            )
