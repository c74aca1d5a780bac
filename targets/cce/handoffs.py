"""Spreads a loop that goes back and forth between the two cores over the stages that it has.

The scheduler puts all but the loads in the last stage, where each core would idle while the other
works. So what leads to a product's result moves a stage earlier than the vector work that takes it.
"""

from __future__ import annotations

from collections.abc import Collection

from xdsl.dialects import scf
from xdsl.ir import Operation

from tilepipe.dialects import pipe, tile
from tilepipe.lowering.analysis.accesses import Accesses
from tilepipe.lowering.analysis.body import LoopBody
from tilepipe.lowering.analysis.edges import dependences
from tilepipe.lowering.analysis.plan import read_schedule
from tilepipe.lowering.analysis.schedule import Schedule, settle
from tilepipe.lowering.staging import is_factor
from tilepipe.targets.cce.uses import origin, uses_of


def _is_for_cube(op: Operation) -> bool:
    if isinstance(op, tile.CastOp) and isinstance(origin(op.source).owner, tile.DotOp):
        return all(map(is_factor, uses_of(op.result)))
    return isinstance(op, tile.DotOp)


def stagger(loop: scf.ForOp, given: Collection[pipe.BlockOp]) -> None:
    """The components in `given` have their author's stages, and keep them."""
    body = LoopBody.of(loop)
    multiplies = [any(map(_is_for_cube, block.walk())) for block in body.blocks]
    if sum(multiplies) < 2:
        return
    schedule, edges = read_schedule(body), dependences(body, Accesses.of(body))
    flows = sorted({(e.source, e.target) for e in edges if e.accesses is None and not e.distance})
    before, after = [0] * len(multiplies), [0] * len(multiplies)
    for source, target in flows:
        before[target] = max(
            before[target], before[source] + (multiplies[source] > multiplies[target])
        )
    for source, target in reversed(flows):
        after[source] = max(
            after[source], after[target] + (multiplies[source] > multiplies[target])
        )
    if not any(count and is_product for count, is_product in zip(before, multiplies)):
        return  # The cube waits for nothing, so it runs ahead by itself.

    fixed = [index for index, block in enumerate(body.blocks) if block in given]
    leads = (max(a, max(before) - b if b else 0) for a, b in zip(after, before))
    wishes = [
        stage if index in fixed else max(0, min(stage, schedule.last_stage - lead))
        for index, (stage, lead) in enumerate(zip(schedule.stages, leads))
    ]
    stages, _ = settle(wishes, schedule.orders, edges, later=True, fixed=fixed)
    if all(map(Schedule(stages, schedule.orders).respects, edges)):
        for block, stage in zip(body.blocks, stages):
            block.set_number("stage", stage)
