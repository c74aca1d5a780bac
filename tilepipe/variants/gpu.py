"""A kernel compiled for an NVIDIA or AMD GPU."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from xdsl.dialects import func

from tilepipe.dialects import tile
from tilepipe.dialects.locations import place_of
from tilepipe.dialects.queries import chip_of, ops_of
from tilepipe.errors import CapacityError, Error
from tilepipe.runtime import devices
from tilepipe.runtime.arguments import Argument, arrays_among
from tilepipe.runtime.launcher import Launcher
from tilepipe.targets.gpu import toolchain
from tilepipe.targets.gpu.program import GpuProgram
from tilepipe.targets.target import architecture
from tilepipe.targets.tl.writer import HANDED_OVER
from tilepipe.variants import Variant


@dataclass
class GpuVariant(Variant[GpuProgram]):
    _launchers: dict[devices.Device, Launcher] = field(default_factory=dict)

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

    def build(self) -> None:
        if toolchain.triton_version() is not None:
            _ = self.binary

    @property
    def code(self) -> bytes:
        return self.binary.code

    def files(self) -> Mapping[str, str | bytes]:
        has_binary = toolchain.triton_version() is not None
        return {"py": self.program.source} | (
            {self.binary.extension: self.code} if has_binary else {}
        )

    def launch(self, arguments: Mapping[str, Argument]) -> None:
        arrays = arrays_among(arguments)
        device = devices.device_of(arrays, "use k.simulate(...) to run on the CPU")
        if device.architecture != (wanted := architecture(self.target)):
            raise Error(
                f"this kernel was compiled for {wanted} and the arrays are on a GPU of "
                f"{device.architecture}; compile it with target={device.target()}"
            )
        with device.activate():
            if (launcher := self._launchers.get(device)) is None:
                launcher = self._launchers[device] = Launcher(self.program, self.binary)
            launcher.launch(list(arguments.values()), devices.launch_stream(device, arrays))

    def simulate(self, values: Mapping[str, Any], source: str | None) -> None:
        from tilepipe.sim.gpu import simulate

        text = self.program.source if source is None else source
        simulate(self.program.backend, text, values, self.written)

    def report(self) -> Sequence[str]:
        program, chip = self.program, chip_of(self.program.module)
        (function,) = ops_of(program.module, func.FuncOp)
        lines = [
            f"{function.sym_name.data} for {chip.option('arch')}: "
            f"{program.backend} back end, {program.num_warps} warps",
            *program.schedule,
        ]
        if toolchain.triton_version() is None:
            return [*lines, "no binary, since Triton is not installed"]

        binary = self.binary
        lines.append(
            f"counted in the {binary.extension}: shared memory {binary.shared_bytes:,} of "
            f"{chip.option('scopes')[tile.SHARED]:,} bytes, {binary.registers} registers, "
            f"spills {binary.spill_bytes} bytes"
        )
        if any(HANDED_OVER in op.attributes for op in program.module.walk()):
            lines.append(
                f"Triton's pipeliner made {binary.async_copies} async copies"
                if binary.async_copies
                else "Triton's pipeliner made no async copy, so the loads are synchronous"
            )
        return lines
