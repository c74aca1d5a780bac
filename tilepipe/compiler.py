"""Drives a compile: one trace of the kernel, and a variant for each layout of its arrays."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from xdsl.dialects import func
from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr, ModuleOp

from tilepipe.dialects import pipe, tile, vdev
from tilepipe.dialects.locations import place_of
from tilepipe.errors import CapacityError, Error, suggestion
from tilepipe.frontend.observations import Observations
from tilepipe.frontend.source import FunctionSource
from tilepipe.frontend.trace import ParameterType, trace_kernel
from tilepipe.lowering.rewriting import pipelined_loops
from tilepipe.lowering.scheduler import DEFAULT_DEPTH
from tilepipe.runtime.arguments import Argument, facts_of, type_of
from tilepipe.targets.gluon import backend as gluon
from tilepipe.targets.gpu import toolchain
from tilepipe.targets.gpu.prepare import chip_of, choose_warps, ops_of
from tilepipe.targets.gpu.program import Program
from tilepipe.targets.target import Target, hardware
from tilepipe.targets.tl import backend as tl

# For each kind of target its back ends, the best first.
_BACKENDS: dict[str, dict[str, Callable[[ModuleOp, int, int], Program]]] = {
    "cuda": {"gluon": gluon.lower, "triton": tl.lower},
    "rocm": {"triton": tl.lower},
}


@dataclass(frozen=True)
class Variant:
    facts: Sequence[tile.ArrayFacts]
    program: Program

    @cached_property
    def binary(self) -> toolchain.Binary:
        if toolchain.triton_version() is None:
            raise Error("a binary needs Triton, which runs on Linux; `pip install triton` there")
        binary, chip = toolchain.build(self.program), chip_of(self.program.module)
        if binary.shared_bytes > (limit := chip.option("scopes")[tile.SHARED]):
            raise CapacityError(
                f"the compiled kernel needs {binary.shared_bytes:,} bytes of shared memory, and "
                f"{chip.option('arch')} has {limit:,}; use a smaller depth or smaller tiles",
                place_of(self.program.module),
            )
        return binary


@dataclass(frozen=True)
class Request:
    module: ModuleOp
    """The sequential kernel, which assumes nothing about its arrays' layouts."""
    types: Mapping[str, ParameterType]
    written: Sequence[str]
    target: Target
    backend: str
    num_warps: int
    observations: Observations
    _variants: dict[object, Variant] = field(default_factory=dict)

    @staticmethod
    def of(
        source: FunctionSource,
        arguments: Mapping[str, Argument],
        constants: Mapping[str, Any],
        target: Target,
        backend: str | None,
    ) -> Request:
        kind = target.kind.name
        if backend is not None and str(backend) not in _BACKENDS[kind]:
            hint = suggestion(str(backend), _BACKENDS[kind])
            raise Error(f"{kind} targets have no back end {backend!r}; {hint}")
        types = {name: type_of(argument) for name, argument in arguments.items()}
        observations = Observations()
        own = {name: value for name, value in constants.items() if source.is_local(name)}
        module = trace_kernel(source, types, own, observations)
        (function,) = ops_of(module, func.FuncOp)
        function.attributes[vdev.TARGET] = vdev.TargetAttr.from_options(kind, hardware(target))

        warps = constants.get("num_warps")
        allowed = [2**n for n in range(6) if 2**n * target.attrs["thread_warp_size"] <= 1024]
        if warps is not None and warps not in allowed:
            raise Error(f"num_warps is {warps!r}; choose from {allowed}")
        stored = {store.array for store in ops_of(module, tile.StoreOp)}
        written = [name for name, value in zip(types, function.args) if value in stored]
        chosen = backend or next(iter(_BACKENDS[kind]))
        return Request(
            module, types, written, target, chosen, int(warps or choose_warps(module)), observations
        )

    def variant_for(self, arguments: Mapping[str, Argument]) -> Variant:
        facts = tuple(map(facts_of, arguments.values()))
        if facts not in self._variants:
            self._variants[facts] = self._build(facts)
        return self._variants[facts]

    def _build(self, facts: Sequence[tile.ArrayFacts]) -> Variant:
        """Loops that leave their depth open get the deepest that fits."""
        is_open = any(
            pipe.NUM_STAGES not in loop.attributes for loop in pipelined_loops(self.module)
        )
        for depth in range(DEFAULT_DEPTH, 1, -1) if is_open else ():
            try:
                variant = self._lower(facts, depth)
                if toolchain.triton_version() is not None:
                    _ = variant.binary
                return variant
            except CapacityError:
                continue
        return self._lower(facts, 1)

    def _lower(self, facts: Sequence[tile.ArrayFacts], default_depth: int) -> Variant:
        module = self.module.clone()
        (function,) = ops_of(module, func.FuncOp)
        function.arg_attrs = ArrayAttr(
            DictionaryAttr({**tile.argument_attributes(argument), **known.to_attributes()})
            for argument, known in zip(function.args, facts)
        )
        lower = _BACKENDS[self.target.kind.name][self.backend]
        return Variant(facts, lower(module, self.num_warps, default_depth))
