"""Drives a compile: one trace of the kernel, and a variant for each layout of its arrays."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from xdsl.dialects import func
from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr, IntegerAttr, ModuleOp, i64

from tilepipe.dialects import pipe, tile
from tilepipe.dialects.locations import place_of
from tilepipe.errors import CapacityError, Error
from tilepipe.frontend.observations import Observations
from tilepipe.frontend.source import FunctionSource
from tilepipe.frontend.trace import ParameterType, trace_kernel
from tilepipe.lowering.rewriting import pipelined_loops
from tilepipe.lowering.scheduler import DEFAULT_DEPTH
from tilepipe.runtime.arguments import Argument, facts_of, type_of
from tilepipe.targets.backends import backend_for, set_target
from tilepipe.targets.gpu import toolchain
from tilepipe.targets.gpu.prepare import NUM_WARPS, check_warps, chip_of, ops_of
from tilepipe.targets.gpu.program import Program
from tilepipe.targets.target import Target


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
        types = {name: type_of(argument) for name, argument in arguments.items()}
        observations = Observations()
        own = {name: value for name, value in constants.items() if source.is_local(name)}
        module = trace_kernel(source, types, own, observations)
        (function,) = ops_of(module, func.FuncOp)
        set_target(function, target)
        if (warps := constants.get("num_warps")) is not None:
            function.attributes[NUM_WARPS] = IntegerAttr(check_warps(warps, function), i64)
        stored = {store.array for store in ops_of(module, tile.StoreOp)}
        written = [name for name, value in zip(types, function.args) if value in stored]
        chosen, _ = backend_for(function, backend)
        return Request(module, types, written, target, chosen, observations)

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
        _, lower = backend_for(function, self.backend)
        return Variant(facts, lower(module, default_depth))
