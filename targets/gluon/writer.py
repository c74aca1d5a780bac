"""Spells a kernel in Gluon: here its buffers, copies and waits."""

from __future__ import annotations

from xdsl.dialects import func, memref
from xdsl.ir import SSAValue

from tilepipe.dialects import pipe, tile
from tilepipe.dialects.builder import constant_of
from tilepipe.dialects.queries import ops_of
from tilepipe.targets.gluon import layouts
from tilepipe.targets.gluon.layouts import Layout
from tilepipe.targets.gluon.queues import CP_ASYNC
from tilepipe.targets.gluon.tile_writer import TileWriter
from tilepipe.targets.gpu.summary import size_in_bytes
from tilepipe.targets.gpu.text import Expr, call, infix, number
from tilepipe.targets.gpu.writer import TRITON_TYPES


class GluonWriter(TileWriter):
    def __init__(self, function: func.FuncOp, num_warps: int) -> None:
        super().__init__(function, num_warps)
        self._sums: list[str] = []
        """The variables that wgmmas in flight are adding to."""

    # Buffers

    def memref_alloc(self, op: memref.AllocOp) -> None:
        name = self.variable(op.memref, "buffer")
        if tile.scope_of(op.memref) == tile.SHARED:
            slots = (use.operation for use in op.memref.uses)
            slot = next((s.slot for s in slots if isinstance(s, pipe.SlotOp)), op.memref)
            shape, layout = list(tile.shape_of(op.memref)), self._name(layouts.shared(slot))
            self.out.add_call(
                f"{name} = gl.allocate_shared_memory", [self.dtype(slot), shape, layout]
            )

    def pipe_slot(self, op: pipe.SlotOp) -> None:
        trip = constant_of(op.trip)
        position = infix(self.exprs[op.trip], "%", number(op.versions))
        if op.in_range is not None:
            position = self.exprs[op.trip]
        elif trip is not None or op.versions == 1:
            position = number((trip or 0) % op.versions)
        self.exprs[op.slot] = call(f"{self.exprs[op.ring]}.index", position)

    def tile_read(self, op: tile.ReadOp) -> None:
        if tile.scope_of(op.buffer) == tile.SHARED:
            self.define(op.tile, self._in_layout(op.buffer, self._home(op.tile)))
            return
        name, layout = self.exprs[op.buffer], self._sum_layout(op.buffer)
        self._sums.remove(name.text)
        if layout == self._home(op.tile):
            self.exprs[op.tile] = name
        else:
            self.define(op.tile, self._convert(name, layout, self._home(op.tile)))

    def tile_write(self, op: tile.WriteOp) -> None:
        name = self.exprs[op.buffer].text
        self._sums.append(name)
        self.out.add(f"{name} = {self._in_layout(op.tile, self._sum_layout(op.buffer))}")

    def _sum_layout(self, buffer: SSAValue) -> Layout:
        layout = layouts.for_wgmma(
            tile.shape_of(buffer)[0], tile.shape_of(buffer)[1], self.num_warps
        )
        assert layout is not None
        return layout

    def tile_copy(self, op: tile.CopyOp) -> None:
        parent, slot = op.parent_op(), self.exprs[op.buffer]
        if isinstance(parent, pipe.SignalOp):
            offsets = [self.exprs[offset].text for offset in op.offsets]
            corner = ", ".join(offsets if op.transposed is None else offsets[::-1])
            arguments = [self._descriptor(op), f"[{corner}]", self.exprs[parent.barrier], slot]
            self.out.add_call(self._use("tma_load"), [*arguments, *self._condition(op)])
        elif isinstance(parent, pipe.AsyncOp):
            self.out.add_call(self._use("cp_async_load"), [slot, *self._access(op)])
        else:
            name = self.names.fresh(op.buffer.name_hint or "t")
            self.out.add_call(f"{name} = gl.load", [*self._access(op), self.fill(op.fill)])
            self.out.add(f"{slot}.store({name})")

    def _condition(self, op: tile.CopyOp) -> list[str]:
        return [] if op.condition is None else [f"pred={self.exprs[op.condition]}"]

    def _descriptor(self, op: tile.CopyOp) -> Expr:
        name, shape = self.arguments[op.array], list(tile.shape_of(op.buffer))
        layout = layouts.shared(op.buffer).text
        order = "" if op.transposed is None else "[::-1]"
        sizes, strides = f"list({name}.shape){order}", f"list({name}.stride()){order}"
        host = call(self._use("TensorDescriptor"), name, sizes, strides, shape, layout)
        type_ = f"{TRITON_TYPES[tile.element_of(op.array).name]}[{shape[0]},{shape[1]}]"
        return self.parameter(op.array, "_tma", host.text, type_, host.text, layout)

    def tile_accumulate(self, op: tile.AccumulateOp) -> None:
        arguments = [*(self.exprs[value] for value in op.operands), "is_async=True"]
        self.out.add_call(
            f"{self.exprs[op.total]} = {self._use('hopper.warpgroup_mma')}", arguments
        )

    # Synchronisation

    def pipe_async(self, op: pipe.AsyncOp) -> None:
        self.write_block(op.body.block)

    def pipe_commit(self, op: pipe.CommitOp) -> None:
        # Gluon commits each wgmma itself.
        if op.queue.value.data == CP_ASYNC.number:
            self.out.add(f"{self._use('ampere.async_copy.commit_group')}()")

    def pipe_wait(self, op: pipe.WaitOp) -> None:
        count = op.count.value.data
        if op.queue.value.data == CP_ASYNC.number:
            self.out.add(f"{self._use('ampere.async_copy.wait_group')}({count})")
        else:
            sums = ", ".join(self._sums)
            self.out.add(
                f"{sums} = {self._use('hopper.warpgroup_mma_wait')}({count}, deps=[{sums}])"
            )

    def pipe_sync(self, op: pipe.SyncOp) -> None:
        if op.engines is not None:
            self.out.add(f"{self._use('hopper.fence_async_shared')}()")
        self.out.add(f"{self._use('barrier')}()")

    def pipe_barriers(self, op: pipe.BarriersOp) -> None:
        shape, layout = list(tile.shape_of(op.ring)), self._use("hopper.mbarrier.MBarrierLayout()")
        self.define_call(op.ring, "gl.allocate_shared_memory", ["gl.int64", shape, layout])
        self._for_each_barrier(op.ring, "init", ", count=1")

    def memref_dealloc(self, op: memref.DeallocOp) -> None:
        self._for_each_barrier(op.memref, "invalidate", "")

    def _for_each_barrier(self, ring: SSAValue, function: str, options: str) -> None:
        slot = self.names.fresh("n")
        self.out.add(f"for {slot} in gl.static_range({tile.shape_of(ring)[0]}):")
        self.out.add(f"    hopper.mbarrier.{function}({self.exprs[ring]}.index({slot}){options})")

    def pipe_signal(self, op: pipe.SignalOp) -> None:
        copies = list(ops_of(op, tile.CopyOp))
        size = sum(size_in_bytes(copy.buffer) for copy in copies)
        arguments = [self.exprs[op.barrier], size, *self._condition(copies[0])]
        self.out.add_call("hopper.mbarrier.expect", arguments)
        self.write_block(op.body.block)

    def pipe_await(self, op: pipe.AwaitOp) -> None:
        self.out.add_call("hopper.mbarrier.wait", [self.exprs[op.barrier], self.exprs[op.parity]])
