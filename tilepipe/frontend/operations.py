"""The ops for arithmetic and for the language's functions. Types follow NumPy's rules."""

from __future__ import annotations

import operator
from typing import Any, cast

import numpy as np
from xdsl.dialects import arith, memref
from xdsl.dialects.builtin import AnyFloat, FloatAttr, f16, f32
from xdsl.ir import Attribute, SSAValue

from tilepipe import dtypes
from tilepipe.dialects import tile
from tilepipe.dialects.builder import FoldingBuilder, Index
from tilepipe.dialects.vdev import DeviceAttr
from tilepipe.errors import Error
from tilepipe.frontend import values
from tilepipe.frontend.values import describe, is_array, is_integer, is_scalar, is_tile

_FLOAT_OPS = {
    "+": arith.AddfOp,
    "-": arith.SubfOp,
    "*": arith.MulfOp,
    "/": arith.DivfOp,
    "maximum": arith.MaximumfOp,
    "minimum": arith.MinimumfOp,
}


class Operations:
    def __init__(self, builder: FoldingBuilder) -> None:
        self.builder = builder

    def index(self, value: Any, what: str) -> Index:
        if not is_integer(value):
            raise Error(f"{what} must be an integer, not {describe(value)}")
        if isinstance(value, SSAValue):
            return value
        if abs(value) > dtypes.INDEX_LIMIT:
            raise Error(f"{what} is {value}; run-time integers go up to {dtypes.INDEX_LIMIT}")
        return operator.index(value)

    def materialize(self, value: Any) -> SSAValue:
        """A number or an IR value, as an IR value."""
        if isinstance(value, SSAValue):
            return value
        if is_integer(value):
            return self.builder.value(self.index(value, "this number"))
        return self.convert(value, f32)

    def convert(self, value: Any, element: Attribute) -> SSAValue:
        if not isinstance(value, SSAValue):
            return self.builder.result(arith.ConstantOp(_float_attribute(value, element)))
        if tile.element_of(value) == element:
            return value
        if f32 not in (tile.element_of(value), element):
            value = self.convert(value, f32)
        return self.builder.result(tile.CastOp(value, element))

    def broadcast(self, value: SSAValue, shape: tuple[int, ...]) -> SSAValue:
        if tile.shape_of(value) == shape:
            return value
        return self.builder.result(tile.BroadcastOp(value, shape))

    def binary(self, symbol: str, a: Any, b: Any) -> Any:
        for operand in (a, b):
            if not is_tile(operand) and not is_scalar(operand):
                way_out = "; read a tile of it with tp.load" if is_array(operand) else ""
                raise Error(f"`{symbol}` takes numbers and tiles, not {describe(operand)}{way_out}")
        if symbol == "@":
            return self._product(a, b)
        if is_integer(a) and is_integer(b) and symbol != "/":
            return self._integer(symbol, self.index(a, "an operand"), self.index(b, "an operand"))
        if symbol not in _FLOAT_OPS:
            raise _unsupported(symbol, a, b)
        tiles = [operand for operand in (a, b) if is_tile(operand)]
        shapes = [tile.shape_of(operand) for operand in tiles]
        try:
            shape = np.broadcast_shapes(*shapes)
        except ValueError:
            raise Error(f"tiles of shapes {shapes[0]} and {shapes[1]} do not broadcast") from None
        # As in NumPy, half-precision operands are combined in f32 and the result is rounded.
        typed = [x for x in (a, b) if isinstance(x, np.generic)]
        element = _common_element(tiles)
        if any(
            np.promote_types(x.dtype, np.float16) != np.float16 or element != f16 for x in typed
        ):
            element = f32  # Unlike Python's numbers, NumPy's have a precision of their own.
        lhs, rhs = (self.broadcast(self._widen(x, element), shape) for x in (a, b))
        return self.convert(self.builder.result(_FLOAT_OPS[symbol](lhs, rhs)), element)

    def _widen(self, value: Any, element: Attribute) -> SSAValue:
        """`value` in f32; a scalar first takes the precision of the tile that it meets."""
        if not isinstance(value, SSAValue):
            return self.convert(_float_attribute(value, element).value.data, f32)
        return self.convert(value if is_tile(value) else self.convert(value, element), f32)

    def _integer(self, symbol: str, a: Index, b: Index) -> Index:
        builder = self.builder
        if symbol in ("//", "%", "cdiv") and b == 0:
            raise Error("division by zero")
        if symbol == "%":
            return builder.subtract(a, builder.multiply(builder.floor_divide(a, b), b))
        methods = {
            "+": builder.add,
            "-": builder.subtract,
            "*": builder.multiply,
            "//": builder.floor_divide,
            "cdiv": builder.ceil_divide,
            "maximum": builder.maximum,
            "minimum": builder.minimum,
        }
        if symbol not in methods:
            raise _unsupported(symbol, a, b)
        return methods[symbol](a, b)

    def _product(self, a: Any, b: Any) -> SSAValue:
        lhs, rhs = (tile.shape_of(x) if is_tile(x) else () for x in (a, b))
        if len(lhs) != 2 or len(rhs) != 2 or lhs[1] != rhs[0]:
            raise Error(
                f"`@` needs tiles of shapes MxK and KxN, not {describe(a)} and {describe(b)}"
            )
        element = _common_element([a, b])
        factors = [self.convert(factor, element) for factor in (a, b)]
        zero = self.zeros((lhs[0], rhs[1]), "float32")
        return self.builder.result(tile.DotOp(factors[0], factors[1], zero))

    def attribute(self, value: SSAValue, name: str) -> Any:
        if name == "shape" and is_array(value):
            return tuple(self._size(value, axis) for axis in range(len(tile.shape_of(value))))
        if not is_scalar(value):
            match name:
                case "shape":
                    return tile.shape_of(value)
                case "ndim":
                    return len(tile.shape_of(value))
                case "dtype":
                    return np.dtype(dtypes.numpy_type(values.dtype_name(value)))
                case "T" if is_tile(value):
                    flat = len(tile.shape_of(value)) == 1
                    return value if flat else self.builder.result(tile.TransposeOp(value))
        raise Error(
            f"`.{name}` is not supported on {describe(value)}; arrays have shape, ndim and dtype, "
            "and tiles also have T and astype"
        )

    def _size(self, array: SSAValue, axis: int) -> SSAValue:
        return self.builder.result(memref.DimOp(array, self.builder.value(axis)))

    def astype(self, value: SSAValue, dtype: Any) -> SSAValue:
        return self.convert(value, values.element_type(dtype))

    def _offsets(self, array: Any, offsets: Any, shape: tuple[int, ...]) -> list[SSAValue]:
        if not is_array(array):
            raise Error(
                f"the first argument must be one of the kernel's arrays, not {describe(array)}"
            )
        given, rank = values.as_tuple(offsets), len(tile.shape_of(array))
        name = tile.name_of(array)
        if len(given) != rank:
            raise Error(f"`{name}` has {rank} axes, so it needs {rank} offsets, not {len(given)}")
        if len(shape) > rank:
            raise Error(f"a tile of {len(shape)} axes does not fit `{name}`, which has {rank}")
        return [self.builder.value(self.index(offset, "an offset")) for offset in given]

    def load(self, array: Any, offsets: Any, shape: Any, fill: Any, scope: Any) -> SSAValue:
        sizes = values.tile_shape(shape)
        indices = self._offsets(array, offsets, sizes)
        if values.is_run_time(fill) or not is_scalar(fill):
            raise Error(f"fill must be a compile-time number, not {describe(fill)}")
        if not isinstance(scope, str | None):
            raise Error(f'scope must be a name such as "shared", not {describe(scope)}')
        is_zero = fill == 0 and not np.signbit(fill)
        padding = None if is_zero else _float_attribute(fill, tile.element_of(array))
        device = DeviceAttr.constraining(scope=scope) if scope else None
        return self.builder.result(tile.LoadOp(array, indices, sizes, padding, device))

    def store(self, array: Any, offsets: Any, contents: Any) -> None:
        if not is_tile(contents):
            raise Error(f"tp.store writes a tile, not {describe(contents)}; make one with tp.full")
        indices = self._offsets(array, offsets, tile.shape_of(contents))
        converted = self.convert(contents, tile.element_of(array))
        self.builder.insert(tile.StoreOp(converted, array, indices))

    def zeros(self, shape: Any, dtype: Any) -> SSAValue:
        return self.full(shape, 0, dtype)

    def full(self, shape: Any, value: Any, dtype: Any) -> SSAValue:
        if not is_scalar(value):
            raise Error(f"tp.full fills with a number, not {describe(value)}")
        scalar = self.convert(value, values.element_type(dtype))
        return self.broadcast(scalar, values.tile_shape(shape))


def _unsupported(symbol: str, a: Any, b: Any) -> Error:
    return Error(
        f"`{symbol}` is not supported on {describe(a)} and {describe(b)}; floats and tiles have "
        "+, -, * and /, and integers also have // and %"
    )


def _common_element(tiles: list[SSAValue]) -> Attribute:
    elements = {tile.element_of(value) for value in tiles}
    return elements.pop() if len(elements) == 1 else f32


def _float_attribute(value: Any, element: Attribute) -> FloatAttr:
    with np.errstate(over="ignore"):
        rounded = dtypes.numpy_type(dtypes.NAMES_IN_IR[element.name])(float(value))
    return FloatAttr(float(rounded), cast(AnyFloat, element))
