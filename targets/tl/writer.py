"""Spells a kernel in `triton.language`."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects import scf
from xdsl.dialects.builtin import IntegerAttr, f32
from xdsl.ir import SSAValue

from tilepipe.dialects import pipe, tile
from tilepipe.targets.gpu.text import Expr, call
from tilepipe.targets.gpu.writer import KernelWriter, mask_of

HANDED_OVER = "tt.num_stages"
"""On a loop that Triton is to pipeline."""


class TlWriter(KernelWriter):
    language = "tl"
    decorator = "triton.jit"

    def imports(self) -> list[str]:
        return ["import triton", "import triton.language as tl"]

    def full(self, like: SSAValue, value: Expr) -> Expr:
        return call("tl.full", list(tile.shape_of(like)), value, self.dtype(like))

    def loop_range(self, op: scf.ForOp, bounds: Sequence[Expr]) -> Expr:
        if isinstance(depth := op.attributes.get(HANDED_OVER), IntegerAttr):
            return call("tl.range", *bounds, f"num_stages={depth.value.data}")
        return super().loop_range(op, bounds)

    def _access(self, op: tile.WindowOp) -> tuple[Expr, str]:
        if len(op.window) == 1:
            ranges = [self.hoist(f"range{op.window[0]}", f"tl.arange(0, {op.window[0]})")]
        else:
            ranges = [
                self.hoist(f"{name}{size}", f"tl.arange(0, {size})[{index}]")
                for name, size, index in zip(("rows", "columns"), op.window, (":, None", "None, :"))
            ]
        pointers, bounds = self.window(op, ranges)
        return pointers, f"mask={mask_of(bounds)}"

    def tile_load(self, op: tile.LoadOp) -> None:
        self.define_call(op.tile, "tl.load", [*self._access(op), self.fill(op.fill)])

    def tile_store(self, op: tile.StoreOp) -> None:
        pointers, mask = self._access(op)
        self.out.add_call("tl.store", [pointers, self.operand(op.tile), mask])

    def tile_dot(self, op: tile.DotOp) -> None:
        arguments: list[object] = [self.operand(value) for value in op.operands]
        if tile.element_of(op.lhs) == f32:
            # Triton's default would round the factors to tf32.
            arguments.append('input_precision="ieee"')
        self.define_call(op.result, "tl.dot", arguments)

    def tile_transpose(self, op: tile.TransposeOp) -> None:
        self.define_call(op.result, "tl.permute", [self.operand(op.source), (1, 0)])

    def write_broadcast(self, op: tile.BroadcastOp) -> None:
        source, shape = self.operand(op.source), tile.shape_of(op.result)
        if len(tile.shape_of(op.source)) < len(shape):
            source = Expr(f"{source.atom}[None, :]")
        self.define_call(op.result, "tl.broadcast_to", [source, list(shape)])

    def pipe_sync(self, op: pipe.SyncOp) -> None:
        self.out.add("tl.debug_barrier()")
