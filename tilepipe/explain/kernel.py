"""Gathers what a report says about a compiled kernel."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from tilepipe import dtypes
from tilepipe.dialects import pipe, tile
from tilepipe.dialects.queries import chip_of, ops_of
from tilepipe.errors import Error
from tilepipe.explain.advice import advise
from tilepipe.explain.loops import Loop, verdicts
from tilepipe.explain.memory import Block, Memory, memories_in
from tilepipe.explain.report import Explanation, Panel, Report
from tilepipe.explain.timeline import caption, chart_of, chart_of_run, trips_to_draw
from tilepipe.explain.watching import loops_of
from tilepipe.runtime.arguments import Argument
from tilepipe.runtime.arrays import Array
from tilepipe.targets.gpu.toolchain import triton_version
from tilepipe.targets.summary import where
from tilepipe.variants import Variant
from tilepipe.variants.gpu import GpuVariant

if TYPE_CHECKING:
    from tilepipe.compiled import CompiledKernel

_MAX_PANELS = 8
_MAX_SIMULATED = 1 << 20
"""Elements. Larger examples are only simulated if they are passed again."""


def explain(kernel: CompiledKernel, arguments: Mapping[str, Argument] | None) -> Report:
    variant = kernel._variant
    root, loops = loops_of(kernel._request, tuple(variant.facts))
    panels = [panel_of(loop, trips_to_draw(loop.depth)) for loop in loops[:_MAX_PANELS]]
    if len(loops) > 1:
        panels = [
            replace(p, title=f"{p.title} ({n} of {len(loops)})") for n, p in enumerate(panels, 1)
        ]
    notes = [f"{len(loops) - _MAX_PANELS} more pipelines are not drawn."] * (
        len(loops) > _MAX_PANELS
    )
    if not loops:
        notes.append("There is no pipeline to draw; write a loop over tp.pipeline(n) to get one.")
    if any(ops_of(kernel.ir, pipe.PartitionsOp)):
        notes.append("The model has no warp of its own for the loads, so they may start earlier.")
    if kernel.backend == "cce":
        if run := _run_on_ascend(kernel, arguments):
            panels.append(run)
        else:
            notes.append("For the simulator's own trace, pass arguments: k.explain(a, b, c).")
    lost = [loss.place for loss in variant.losses()]
    return Report.of(
        Explanation(
            variant.report(),
            list(verdicts(root, lost)),
            panels,
            list(memories_of(variant)),
            advise(kernel, loops) if loops else None,
            notes,
        )
    )


def panel_of(loop: Loop, trips: int, *, with_rings: bool = True) -> Panel:
    return Panel(
        f"timeline of the pipeline at {where(loop.op)}, depth {loop.depth}",
        [f"modelled bottleneck: {loop.bottleneck()}.", f"modelled {loop.figures()}."],
        chart_of(loop, trips, with_rings=with_rings),
        caption(loop, trips),
    )


def memories_of(variant: Variant[Any]) -> Iterator[Memory]:
    if (plan := variant.program.memory_plan) is not None:
        yield from memories_in(plan)
    elif isinstance(variant, GpuVariant) and triton_version() is not None:
        used, scopes = variant.binary.shared_bytes, chip_of(variant.program.module).option("scopes")
        blocks = [Block("placed by Triton", 0, used)] * bool(used)
        yield Memory(tile.SHARED, used, scopes[tile.SHARED], blocks, "counted in the binary")


def _run_on_ascend(kernel: CompiledKernel, given: Mapping[str, Argument] | None) -> Panel | None:
    if given is not None:
        values = [v.as_numpy().copy("K") if isinstance(v, Array) else v for v in given.values()]
        run, inputs = kernel.simulate(*values), "the arguments given"
    elif kernel._origin is not None and _zeros_will_do(examples := kernel._origin.examples):
        try:
            run, inputs = kernel.simulate(*zeros_like(examples)), "zeros in the examples' shapes"
        except Error:
            return None
    else:
        return None
    if not run.trace:
        return None
    drawn = chart_of_run(run)
    part = "" if drawn.end == run.cycles else " Only its start is drawn."
    return Panel(
        "the Ascend simulator's trace of the emitted code",
        [f"{run}."],
        drawn,
        f"The core that finishes last, on {inputs}.{part}",
    )


def _zeros_will_do(examples: Sequence[Argument]) -> bool:
    """Not if they are large, or if one may be a table of indices or of lengths."""
    arrays = [example for example in examples if isinstance(example, Array)]
    is_small = sum(math.prod(array.shape) for array in arrays) <= _MAX_SIMULATED
    return is_small and all(array.dtype != "int32" for array in arrays)


def zeros_like(examples: Sequence[Argument]) -> list[Any]:
    return [_zeros(example) if isinstance(example, Array) else example for example in examples]


def _zeros(array: Array) -> Any:
    axes = np.argsort([-abs(stride) for stride in array.strides], kind="stable")
    zeros = np.zeros([array.shape[axis] for axis in axes], dtypes.numpy_type(array.dtype))
    return zeros.transpose(np.argsort(axes))
