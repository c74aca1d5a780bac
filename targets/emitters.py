"""The back ends as `xdsl-opt -t` knows them. They take a kernel in the `tile` dialect."""

from __future__ import annotations

from dataclasses import dataclass
from typing import IO

from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import MemRefType, ModuleOp, f32
from xdsl.utils.target import Target as Emitter

from tilepipe import dtypes
from tilepipe.dialects import tile, vdev
from tilepipe.dialects.builder import INDEX
from tilepipe.dialects.locations import describe_value, place_of
from tilepipe.dialects.queries import ops_of
from tilepipe.dialects.verification import verify
from tilepipe.errors import Error
from tilepipe.lowering.scheduler import DEFAULT_DEPTH
from tilepipe.targets.backends import backend_for, set_target
from tilepipe.targets.target import Target, config_for


@dataclass(frozen=True)
class _GpuEmitter(Emitter):
    target: str = ""
    """A tag or a kind. Without it the function's own `vdev.target` is used."""

    def emit(self, ctx: Context, module: ModuleOp, output: IO[str]) -> None:
        verify(module)
        module = module.clone()
        function = self._kernel_in(module)
        if self.target:
            set_target(function, Target(self.target))
        elif (own := vdev.target_of(function)) is None:
            raise Error(
                f"name a target, as in -t '{self.name}{{target=\"nvidia/nvidia-h100\"}}'",
                place_of(function),
            )
        else:
            queues = {"queues": own.option("queues")} if own.option("queues") is not None else {}
            set_target(function, Target(config_for(own.kind.data, own.option("arch")) | queues))
        output.write(backend_for(function, self.name)[1](module, DEFAULT_DEPTH).source)

    def _kernel_in(self, module: ModuleOp) -> func.FuncOp:
        functions, grids = list(ops_of(module, func.FuncOp)), list(ops_of(module, tile.GridOp))
        if len(functions) != 1 or len(grids) != 1 or functions[0].function_type.outputs:
            raise Error(
                f"-t {self.name} takes one function with one tile.grid and no results; "
                "use `-p software-pipeline` alone for loops in upstream dialects",
                place_of(functions[0]) if functions else None,
            )
        for argument in functions[0].args:
            is_array = isinstance(argument.type, MemRefType)
            if argument.type not in (INDEX, f32) and not (
                is_array and tile.element_of(argument) in tile.ELEMENTS.values()
            ):
                raise Error(
                    f"{describe_value(argument)} is {argument.type}; a kernel takes index, f32, "
                    f"and memrefs of {', '.join(dtypes.NAMES_IN_IR)}",
                    place_of(functions[0]),
                )
        return functions[0]


@dataclass(frozen=True)
class GluonEmitter(_GpuEmitter):
    name = "gluon"


@dataclass(frozen=True)
class TritonEmitter(_GpuEmitter):
    name = "triton"
