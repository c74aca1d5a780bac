"""What tilepipe adds to `xdsl-opt`, found through the `xdsl.universe` entry point."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from typing import Any

from xdsl.universe import Universe


def _lazily(name: str) -> Callable[[], Any]:
    return lambda: pkgutil.resolve_name(f"tilepipe.{name}")


UNIVERSE = Universe(
    all_dialects={
        "cce": _lazily("dialects.cce:Cce"),
        "pipe": _lazily("dialects.pipe:Pipe"),
        "tile": _lazily("dialects.tile:Tile"),
        "vdev": _lazily("dialects.vdev:VDev"),
    },
    all_passes={
        "software-pipeline": _lazily("lowering.passes:SoftwarePipelinePass"),
        "pipe-outline": _lazily("lowering.passes:OutlinePass"),
        "pipe-schedule": _lazily("lowering.passes:SchedulePass"),
        "place-memory": _lazily("targets.passes:PlaceMemoryPass"),
        "plan-memory": _lazily("targets.passes:PlanMemoryPass"),
        "pipe-ring": _lazily("lowering.passes:RingPass"),
        "pipe-expand": _lazily("lowering.passes:ExpandPass"),
        "pipe-lower-slots": _lazily("lowering.passes:LowerSlotsPass"),
        "pipe-drop-async": _lazily("lowering.passes:DropAsyncPass"),
        "convert-tile-to-cce": _lazily("targets.cce.passes:ConvertTileToCcePass"),
        "cce-insert-flags": _lazily("targets.cce.passes:InsertFlagsPass"),
        "cce-virtual-threads": _lazily("targets.cce.passes:VirtualThreadsPass"),
    },
    all_targets={
        "gluon": _lazily("targets.emitters:GluonEmitter"),
        "triton": _lazily("targets.emitters:TritonEmitter"),
        "hivm": _lazily("targets.cce.passes:HivmEmitter"),
    },
)
