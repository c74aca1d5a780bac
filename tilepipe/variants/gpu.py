"""The text of `k.explain()`."""

from __future__ import annotations

from xdsl.dialects import func

from tilepipe.compiler import Variant
from tilepipe.dialects import tile
from tilepipe.targets.gpu.prepare import chip_of, ops_of
from tilepipe.targets.gpu.toolchain import triton_version
from tilepipe.targets.tl.writer import HANDED_OVER


class Report(str):
    """Text that a notebook or a prompt shows as it is, without quotes."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


def report(variant: Variant) -> Report:
    program, chip = variant.program, chip_of(variant.program.module)
    (function,) = ops_of(program.module, func.FuncOp)
    lines = [
        f"{function.sym_name.data} for {chip.option('arch')}: "
        f"{program.backend} back end, {program.num_warps} warps",
        *program.schedule,
    ]
    if triton_version() is None:
        return Report("\n".join([*lines, "no binary, since Triton is not installed"]))

    binary = variant.binary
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
    return Report("\n".join(lines))
