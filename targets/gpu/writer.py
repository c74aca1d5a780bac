"""Writes the device function of a kernel: what `tl` and Gluon spell alike."""

from __future__ import annotations

import struct
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from xdsl.dialects import func, scf, ub
from xdsl.dialects.builtin import MemRefType, f32
from xdsl.ir import Operation, SSAValue

from tilepipe.dialects import tile
from tilepipe.dialects.builder import INDEX, constant_of
from tilepipe.dialects.locations import place_of
from tilepipe.errors import Error
from tilepipe.lowering.analysis.integers import IndexAnalysis
from tilepipe.lowering.analysis.spans import SpanAnalysis
from tilepipe.targets.gpu.program import Parameter
from tilepipe.targets.gpu.scalars import ScalarWriter
from tilepipe.targets.gpu.text import Expr, Lines, Names, call, chain, infix, number

TRITON_TYPES = {"f16": "fp16", "bf16": "bf16", "f32": "fp32"}

_SMALLEST_NORMAL = 2.0**-126

# Names that the emitted file uses, or that Triton's launcher takes for its own.
_RESERVED = (
    *("triton", "tl", "gluon", "gl", "ampere", "hopper", "launch", "TensorDescriptor"),
    *("cp_async_load", "tma_load", "barrier", "check_array", "grid", "warmup", "options"),
    *("num_warps", "num_stages", "debug", "device", "stream", "backend", "params"),
    *("specialization", "specialize_impl", "enable_fp_fusion", "num_ctas", "maxnreg"),
)


@dataclass(frozen=True)
class Bound:
    """One term of a mask: `index < limit` or `index >= limit`."""

    index: Expr
    symbol: str
    limit: Expr
    is_fixed: bool
    """It stays the same while the innermost loop around the access runs, or there is no loop."""


def mask_of(bounds: Sequence[Bound]) -> Expr:
    return chain("&", [infix(bound.index, bound.symbol, bound.limit) for bound in bounds])


def _is_fixed(value: SSAValue, access: Operation) -> bool:
    loop = access.parent_op()
    while loop is not None and not isinstance(loop, scf.ForOp):
        loop = loop.parent_op()
    return loop is None or ((span := SpanAnalysis(loop)(value)) is not None and not span.slope)


class KernelWriter(ScalarWriter):
    language: ClassVar[str]
    """The name under which the language's module is imported."""
    decorator: ClassVar[str]

    def __init__(self, function: func.FuncOp, num_warps: int) -> None:
        super().__init__(Names(_RESERVED))
        self.function = function
        self.num_warps = num_warps
        self.index_facts = IndexAnalysis()
        self.preamble = Lines(depth=1)
        """Definitions at the top of the function."""
        self.arguments: dict[SSAValue, str] = {
            argument: self.names.fresh(tile.name_of(argument) or "argument")
            for argument in function.args
        }
        self.entry = self.names.fresh(function.sym_name.data)
        self._parameters: dict[tuple[int, str, object], Parameter] = {}
        self._hoisted: dict[str, Expr] = {}

    @abstractmethod
    def imports(self) -> list[str]: ...

    @abstractmethod
    def full(self, like: SSAValue, value: Expr) -> Expr:
        """A tile like `like`, filled with a scalar."""

    def write_function(self) -> None:
        for argument, name in self.arguments.items():
            if not isinstance(argument.type, MemRefType):
                type_ = "i32" if argument.type == INDEX else "fp32"
                host = name if argument.type == INDEX else f"float({name})"
                self.exprs[argument] = self.parameter(argument, "", None, type_, host)
        self.write_block(self.function.body.block)

    @property
    def parameters(self) -> list[Parameter]:
        """Those that the body turned out to need, grouped by the argument that they describe."""
        keys = sorted(self._parameters, key=lambda key: (key[0], key[1], str(key[2])))
        return [self._parameters[key] for key in keys]

    def parameter(
        self,
        argument: SSAValue,
        suffix: str,
        variant: object,
        type_: str,
        host: str,
        descriptor_layout: str | None = None,
    ) -> Expr:
        key = (list(self.arguments).index(argument), suffix, variant)
        if key not in self._parameters:
            base = self.arguments[argument]
            name = self.names.fresh(base + suffix) if suffix else base
            is_aligned = type_.startswith("*") and tile.ArrayFacts.of(argument).alignment > 1
            self._parameters[key] = Parameter(name, type_, host, is_aligned, descriptor_layout)
        return Expr(self._parameters[key].name)

    def hoist(self, name: str, text: str, annotation: str = "") -> Expr:
        """A variable at the top of the function that holds `text`."""
        if text not in self._hoisted:
            self._hoisted[text] = Expr(self.names.fresh(name))
            self.preamble.add(f"{self._hoisted[text]}{annotation} = {text}")
        return self._hoisted[text]

    def _known_multiple(self, parameter: Expr, multiple: int) -> None:
        # Triton takes no hint on a parameter, but it does see through this.
        line = f"{parameter} = {parameter} // {multiple} * {multiple}  # checked by launch"
        if multiple > 1 and line not in self._hoisted:
            self._hoisted[line] = parameter
            self.preamble.add(line)

    def pointer(self, array: SSAValue) -> Expr:
        type_ = f"*{TRITON_TYPES[tile.element_of(array).name]}"
        return self.parameter(array, "", None, type_, self.arguments[array])

    def size(self, array: SSAValue, axis: int) -> Expr:
        host = f"{self.arguments[array]}.shape[{axis}]"
        return self.parameter(array, f"_size{axis}", None, "i32", host)

    def _stride(self, array: SSAValue, axis: int) -> Expr | None:
        facts = tile.ArrayFacts.of(array)
        if axis == facts.unit_axis:
            return None
        host = f"{self.arguments[array]}.stride({axis})"
        stride = self.parameter(
            array, f"_stride{axis}", None, "i32" if facts.compact else "i64", host
        )
        self._known_multiple(stride, facts.alignment // tile.element_bytes(array))
        return stride

    def extreme(self, which: str, a: Expr, b: Expr) -> Expr:
        return call(f"{self.language}.{which}imum", a, b)

    def literal(self, value: float) -> Expr:
        # Triton reads -0.0 as 0.0, and takes a subnormal for a float64.
        if isinstance(value, float) and abs(value) < _SMALLEST_NORMAL and str(value) != "0.0":
            (bits,) = struct.unpack("i", struct.pack("f", value))
            return call(f"{self.language}.cast", bits, f"{self.language}.float32", "bitcast=True")
        return number(value)

    def fresh_copy(self, variable: Expr) -> Expr:
        # Triton tries a loop's body once and carries only what changed. Were `a` and `b` to start
        # as one value, `a, b = b, new` would seem to leave `a` alone, and it would never change.
        return call(f"{self.language}.where", True, variable, variable)

    def dtype(self, value: SSAValue) -> str:
        return f"{self.language}.{tile.dtype_of(value)}"

    def window(self, op: tile.WindowOp, ranges: Sequence[Expr]) -> tuple[Expr, list[Bound]]:
        """The pointers and the bounds of an access, given its tile's indices along each axis."""
        array, facts = op.array, tile.ArrayFacts.of(op.array)
        steps: list[Expr | None] = [None] * (len(op.offsets) - len(ranges)) + list(ranges)
        corner, spread, bounds = list[Expr](), list[Expr](), list[Bound]()
        for axis, (value, along) in enumerate(zip(op.offsets, steps)):
            offset, size, stride = (
                self.exprs[value],
                self.size(array, axis),
                self._stride(array, axis),
            )
            if axis == facts.unit_axis:
                self._known_multiple(size, facts.size_multiple)

            def scaled(index: Expr, stride: Expr | None = stride) -> Expr:
                wide = (
                    index
                    if facts.compact
                    else call(f"{self.language}.cast", index, f"{self.language}.int64")
                )
                return wide if stride is None else infix(wide, "*", stride)

            fixed = _is_fixed(value, op)
            if not self.index_facts(value).is_natural:
                # Scaled apart, a negative offset and an index could each overflow.
                index = offset if along is None else infix(offset, "+", along)
                (corner if along is None else spread).append(scaled(index))
                bounds += [Bound(index, ">=", number(0), fixed), Bound(index, "<", size, fixed)]
                continue
            is_zero = constant_of(value) == 0
            corner += [] if is_zero else [scaled(offset)]
            spread += [] if along is None else [scaled(along)]
            room = size if is_zero or along is None else infix(size, "-", offset)
            bounds.append(Bound(along or offset, "<", room, fixed))
        # Kept apart, the part that varies between threads is the same in every iteration.
        parts = [chain("+", terms) for terms in (corner, spread) if terms]
        return chain("+", [self.pointer(array), *parts]), bounds

    def fill(self, fill: tile.Fill | None) -> str:
        return f"other={self.literal(0.0 if fill is None else fill.value.data)}"

    def func_return(self, op: func.ReturnOp) -> None:
        pass

    def tile_grid(self, op: tile.GridOp) -> None:
        # The grid is launched flat: a GPU's second and third axes stop at 65,535.
        rest = call(f"{self.language}.program_id", 0)
        for index, extent in zip(op.body.block.args, op.extents):
            if index.index == len(op.extents) - 1:
                position = rest
            else:
                position = infix(rest, "%", self.exprs[extent])
                rest = infix(rest, "//", self.exprs[extent])
            if index.first_use is not None:
                self.out.add(f"{self.variable(index, 'block')} = {position}")
        self.write_block(op.body.block)

    def arith_select(self, op: Operation) -> None:
        choices = (self.exprs[value] for value in op.operands)
        self.define(op.results[0], call(f"{self.language}.where", *choices))

    def _elementwise_operands(self, op: Operation) -> list[Expr]:
        if tile.element_of(op.results[0]) not in (f32, INDEX):
            raise Error("this back end computes in f32; cast the operands", place_of(op))
        first, second = op.operands
        if self._is_splat(first) and self._is_splat(second):
            return [self.operand(first), self.exprs[second]]
        return [self.exprs[v] if self._is_splat(v) else self.operand(v) for v in op.operands]

    def write_infix(self, op: Operation, symbol: str) -> None:
        a, b = self._elementwise_operands(op)
        self.define(op.results[0], infix(a, symbol, b))

    def arith_divf(self, op: Operation) -> None:
        # `/` would compile to an approximation.
        self.define_call(op.results[0], f"{self.language}.div_rn", self._elementwise_operands(op))

    def _write_extreme(self, op: Operation, which: str) -> None:
        arguments = [*self._elementwise_operands(op), "propagate_nan=tl.PropagateNan.ALL"]
        self.define_call(op.results[0], f"{self.language}.{which}", arguments)

    def arith_maximumf(self, op: Operation) -> None:
        self._write_extreme(op, "maximum")

    def arith_minimumf(self, op: Operation) -> None:
        self._write_extreme(op, "minimum")

    def _is_splat(self, value: SSAValue) -> bool:
        """Such a tile is kept as its scalar, and spelled out only where a tile is needed."""
        op = value.owner
        return isinstance(op, ub.PoisonOp) or (
            isinstance(op, tile.BroadcastOp) and not tile.is_tile(op.source)
        )

    def operand(self, value: SSAValue) -> Expr:
        return self.full(value, self.exprs[value]) if self._is_splat(value) else self.exprs[value]

    def ub_poison(self, op: ub.PoisonOp) -> None:
        self.exprs[op.result] = number(0.0)

    def tile_broadcast(self, op: tile.BroadcastOp) -> None:
        if self._is_splat(op.result):
            self.exprs[op.result] = self.exprs[op.source]
        else:
            self.write_broadcast(op)

    @abstractmethod
    def write_broadcast(self, op: tile.BroadcastOp) -> None:
        """Broadcast a tile."""

    def tile_cast(self, op: tile.CastOp) -> None:
        source = self.operand(op.source)
        if tile.is_tile(op.source):
            self.define(op.result, call(f"{source.atom}.to", self.dtype(op.result)))
        else:
            self.define(op.result, call(f"{self.language}.cast", source, self.dtype(op.result)))
