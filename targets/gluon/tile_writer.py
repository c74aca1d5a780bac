"""Spells in Gluon what a kernel does with tiles in registers.

Every tile of one shape has one layout, its *home*: that of a product with the shape, or else
that of its first access. Layouts are converted only on the way in and out of accesses and products.
"""

from __future__ import annotations

from xdsl.dialects import func
from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Operation, SSAValue

from tilepipe import dtypes
from tilepipe.dialects import tile
from tilepipe.dialects.queries import ops_of
from tilepipe.targets.gluon import layouts
from tilepipe.targets.gluon.copies import access_width, contiguous_axis
from tilepipe.targets.gluon.layouts import Layout
from tilepipe.targets.gluon.products import FMA, MMA
from tilepipe.targets.gpu.text import Expr, call, infix, number
from tilepipe.targets.gpu.writer import Bound, KernelWriter, mask_of

# What each name needs, if the body uses it. Triton renamed some of these between 3.6 and 3.9.
_IMPORTS = {
    "tl": "import triton.language as tl",
    "ampere": "from triton.experimental.gluon.language.nvidia import ampere",
    "hopper": "from triton.experimental.gluon.language.nvidia import hopper",
    "TensorDescriptor": "from triton.experimental.gluon.nvidia.hopper import TensorDescriptor",
}
_RENAMED = {
    "cp_async_load": ("ampere.async_copy", "async_load", "async_copy_global_to_shared"),
    "tma_load": ("hopper.tma", "async_load", "async_copy_global_to_shared"),
    "barrier": ("gl", "barrier", "thread_barrier"),
}
_FMA_DEPTH = 16


class TileWriter(KernelWriter):
    language = "gl"
    decorator = "gluon.jit"

    def __init__(self, function: func.FuncOp, num_warps: int) -> None:
        super().__init__(function, num_warps)
        self._used: set[str] = set()
        self._homes: dict[tuple[int, ...], Layout] = {}
        for product in ops_of(function, tile.ProductOp):
            self._homes.setdefault(
                tile.shape_of(product.operands[2]), self._product_layout(product)
            )
        for access in ops_of(function, tile.WindowOp):
            if not isinstance(access, tile.CopyOp):
                self._homes.setdefault(access.window, self._access_layout(access))

    def imports(self) -> list[str]:
        lines = [
            "from triton.experimental import gluon",
            "from triton.experimental.gluon import language as gl",
            *(line for name, line in _IMPORTS.items() if name in self._used),
        ]
        aliases = [
            f'{name} = getattr({module}, "{new}", None) or {module}.{old}'
            for name, (module, new, old) in _RENAMED.items()
            if name in self._used
        ]
        return lines + (
            ["", "# Older releases of Triton use the second name.", *aliases] if aliases else []
        )

    def _use(self, function: str) -> str:
        self._used.add(function.partition(".")[0])
        if function in _RENAMED:
            self._use(_RENAMED[function][0])
        return function

    def _write_extreme(self, op: Operation, which: str) -> None:
        self._use("tl")
        super()._write_extreme(op, which)

    # Layouts

    def _name(self, layout: Layout) -> Expr:
        return self.hoist(layout.name, layout.text, ": gl.constexpr")

    def _home(self, value: SSAValue) -> Layout:
        shape = tile.shape_of(value)
        return self._homes.get(shape) or layouts.blocked(shape, len(shape) - 1, 4, self.num_warps)

    def _product_layout(self, op: tile.ProductOp) -> Layout:
        rows, columns = tile.shape_of(op.operands[2])
        assert op.unit is not None
        rule = {FMA: layouts.for_fma, MMA: layouts.for_mma}.get(op.unit.data, layouts.for_wgmma)
        layout = rule(rows, columns, self.num_warps)
        assert layout is not None
        return layout

    def _run(self, op: tile.WindowOp) -> int:
        """How many neighbouring elements a thread moves at once."""
        return access_width(op, self.index_facts).bytes // tile.element_bytes(op.array)

    def _access_layout(self, op: tile.WindowOp) -> Layout:
        shape, axis = op.window, contiguous_axis(op)
        axis = len(shape) - 1 if axis is None else axis
        if isinstance(op, tile.CopyOp) and op.transposed is not None:
            shape, axis = shape[::-1], 1 - axis
        return layouts.blocked(shape, axis, self._run(op), self.num_warps)

    def _convert(self, expr: Expr, source: Layout | None, wanted: Layout) -> Expr:
        return expr if source == wanted else call("gl.convert_layout", expr, self._name(wanted))

    def _in_layout(self, value: SSAValue, layout: Layout) -> Expr:
        if tile.is_tile(value):
            return self._convert(self.operand(value), self._home(value), layout)
        return call(f"{self.exprs[value]}.load", self._name(layout))

    def _define_from(
        self, value: SSAValue, layout: Layout, function: str, arguments: list[object]
    ) -> None:
        """Define a tile by a call that gives it in `layout`, which may not be its home."""
        if layout == self._home(value):
            self.define_call(value, function, arguments)
        else:
            name = self.names.fresh(value.name_hint or "t")
            self.out.add_call(f"{name} = {function}", arguments)
            self.define(value, self._convert(Expr(name), layout, self._home(value)))

    # Tiles

    def full(self, like: SSAValue, value: Expr) -> Expr:
        shape, layout = list(tile.shape_of(like)), self._name(self._home(like))
        return call("gl.full", shape, value, self.dtype(like), layout)

    def tile_transpose(self, op: tile.TransposeOp) -> None:
        if tile.is_tile(op.source):
            flipped = call("gl.permute", self.operand(op.source), (1, 0))
            self.define(op.result, self._convert(flipped, None, self._home(op.result)))
        else:
            self.exprs[op.result] = call(f"{self.exprs[op.source]}.permute", (1, 0))

    def write_broadcast(self, op: tile.BroadcastOp) -> None:
        home = self._home(op.result)
        if len(tile.shape_of(op.source)) < len(tile.shape_of(op.result)):
            row = Layout("ROW", f"gl.SliceLayout(0, {self._name(home)})")
            source = Expr(f"{self._in_layout(op.source, row).atom}[None, :]")
        else:
            source = self._in_layout(op.source, home)
        self.define(
            op.result, Expr(f"{call('gl.broadcast', source, self.full(op.result, number(0)))}[0]")
        )

    def _access(self, op: tile.WindowOp) -> tuple[Expr, str]:
        layout, shape = self._name(self._access_layout(op)), op.window
        if len(shape) == 1:
            ranges = [self.hoist(f"range{shape[0]}", f"gl.arange(0, {shape[0]}, {layout})")]
        else:
            flipped = isinstance(op, tile.CopyOp) and op.transposed is not None
            forms = [("rows", 1, ":, None"), ("columns", 0, "None, :")][:: -1 if flipped else 1]
            ranges = [
                self.hoist(
                    f"{name}{size}",
                    f"gl.arange(0, {size}, gl.SliceLayout({axis}, {layout}))[{index}]",
                )
                for size, (name, axis, index) in zip(shape, forms)
            ]
        pointers, bounds = self.window(op, ranges)
        if not isinstance(op, tile.CopyOp) or op.condition is None:
            return pointers, f"mask={mask_of(bounds)}"
        mask = self._conditional_mask(op, bounds, self.exprs[op.condition])
        if (run := self._run(op)) > 1:
            mask = call("gl.max_constancy", mask, [1, run][-len(shape) :])
        return pointers, f"mask={mask}"

    def _conditional_mask(self, op: tile.CopyOp, bounds: list[Bound], condition: Expr) -> Expr:
        """In a loop, one comparison for each copy. Joined by `&`, each further term would cost
        every copy two instructions in every iteration."""
        moving = [bound for bound in bounds if not bound.is_fixed]
        if len(moving) != 1 or moving[0].symbol != "<":
            return infix(mask_of(bounds), "&", condition)
        index, limit = moving[0].index, call("gl.where", condition, moving[0].limit, 0)
        if fixed := [bound for bound in bounds if bound.is_fixed]:
            beyond = self.hoist("BEYOND", str(dtypes.INDEX_LIMIT), ": gl.constexpr")
            name = self.names.fresh(f"{self.arguments[op.array]}_outside")
            self.out.add(f"{name} = {call('gl.where', mask_of(fixed), 0, beyond)}")
            index = infix(index, "+", Expr(name))
        return infix(index, "<", limit)

    def tile_load(self, op: tile.LoadOp) -> None:
        arguments: list[object] = [*self._access(op), self.fill(op.fill)]
        self._define_from(op.tile, self._access_layout(op), "gl.load", arguments)

    def tile_store(self, op: tile.StoreOp) -> None:
        pointers, mask = self._access(op)
        self.out.add_call(
            "gl.store", [pointers, self._in_layout(op.tile, self._access_layout(op)), mask]
        )

    # Products

    def tile_dot(self, op: tile.DotOp) -> None:
        layout = self._product_layout(op)
        addend = self._in_layout(op.addend, layout)
        if op.unit not in (StringAttr(FMA), StringAttr(MMA)):
            arguments: list[object] = [self.exprs[op.lhs], self.exprs[op.rhs], addend]
            self._define_from(op.result, layout, self._use("hopper.warpgroup_mma"), arguments)
            return
        width = 0 if op.unit == StringAttr(FMA) else 2
        lhs, rhs = (
            Layout(name, f"gl.DotOperandLayout({index}, {self._name(layout)}, {width})")
            for index, name in enumerate(("LHS", "RHS"))
        )
        depth = tile.shape_of(op.rhs)[0]
        if width or depth <= _FMA_DEPTH or tile.is_tile(op.lhs) or tile.is_tile(op.rhs):
            function = self._use("ampere.mma_v2") if width else "gl.dot_fma"
            arguments = [self._in_layout(op.lhs, lhs), self._in_layout(op.rhs, rhs), addend]
            self._define_from(op.result, layout, function, arguments)
            return
        # A thread needs whole rows and columns of the factors, which would not fit in registers.
        total, start = self.names.fresh("total"), self.names.fresh("start")
        self.out.add(f"{total} = {addend}")
        self.out.add(f"for {start} in gl.static_range(0, {depth}, {_FMA_DEPTH}):")
        with self.out.indented():
            parts = [
                f"{self.exprs[factor]}.slice({start}, {_FMA_DEPTH}, {axis})"
                f".load({self._name(form)})"
                for factor, axis, form in ((op.lhs, 1, lhs), (op.rhs, 0, rhs))
            ]
            self.out.add_call(f"{total} = gl.dot_fma", [*parts, total])
        self.define(op.result, self._convert(Expr(total), layout, self._home(op.result)))
