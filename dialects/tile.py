"""The `tile` dialect: fixed-size tiles of arrays. Tile values are builtin tensors.

Clipping at an array's edge is part of an access's meaning; masks appear only in emitters.
Elementwise arithmetic is `arith`'s.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from typing import TYPE_CHECKING, Any, Self, cast

from xdsl.dialects import func
from xdsl.dialects.builtin import (
    AnyFloat,
    DictionaryAttr,
    FloatAttr,
    IndexType,
    IntegerAttr,
    MemRefType,
    StringAttr,
    TensorType,
    UnitAttr,
    f32,
    i1,
    i64,
)
from xdsl.ir import Attribute, BlockArgument, Dialect, Operation, Region, SSAValue
from xdsl.irdl import (
    AttrSizedOperandSegments,
    IRDLOperation,
    Operand,
    VarOperand,
    irdl_op_definition,
    operand_def,
    opt_operand_def,
    opt_prop_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import HasParent, NoTerminator, Pure, RecursiveMemoryEffect
from xdsl.utils.exceptions import VerifyException

from tilepipe.dialects.effects import touches
from tilepipe.dialects.vdev import DeviceAttr

NAME = "tile.name"
"""In a function's `arg_attrs`: the user's name for the argument."""

GLOBAL, SHARED, LOCAL = "global", "shared", "local"
"""Memory scopes: the device's arrays, a block's scratch memory, and registers."""


def shape_of(value: SSAValue) -> tuple[int, ...]:
    """The shape of a tile or buffer; a scalar's is empty."""
    return value.type.get_shape() if isinstance(value.type, TensorType | MemRefType) else ()


def element_of(value: SSAValue) -> Attribute:
    type_ = value.type
    return type_.element_type if isinstance(type_, TensorType | MemRefType) else type_


def element_bytes(value: SSAValue) -> int:
    return cast(AnyFloat, element_of(value)).size


def scope_of(buffer: SSAValue) -> str | None:
    space = buffer.type.memory_space if isinstance(buffer.type, MemRefType) else None
    return space.data if isinstance(space, StringAttr) else None


def is_tile(value: SSAValue) -> bool:
    return isinstance(value.type, TensorType)


@dataclass(frozen=True)
class ArrayFacts:
    """What a kernel may assume about an array argument. The defaults assume nothing.

    In IR each field is an entry `tile.<field>` of the argument's attributes.
    """

    unit_axis: int = -1
    """The axis whose stride is 1, or -1."""
    alignment: int = 1
    """Bytes that divide every other axis's stride. Above 1, the address is a multiple of 16."""
    size_multiple: int = 1
    """A number of elements that divides the size of the unit axis."""
    regular: bool = False
    """The array is not empty, and its rows follow each other without overlapping."""
    compact: bool = False
    """Every element's offset fits in 32 bits."""

    def implies(self, other: ArrayFacts) -> bool:
        return (
            other.unit_axis in (-1, self.unit_axis)
            and self.alignment >= other.alignment
            and self.size_multiple >= other.size_multiple
            and self.regular >= other.regular
            and self.compact >= other.compact
        )

    def to_attributes(self) -> dict[str, Attribute]:
        default = ArrayFacts()
        return {
            f"tile.{key}": UnitAttr() if value is True else IntegerAttr(value, i64)
            for key, value in asdict(self).items()
            if value != getattr(default, key)
        }

    @classmethod
    def of(cls, array: SSAValue) -> ArrayFacts:
        attributes = argument_attributes(array)
        found = {field.name: attributes.get(f"tile.{field.name}") for field in fields(cls)}
        values: dict[str, Any] = {
            key: value.value.data if isinstance(value, IntegerAttr) else True
            for key, value in found.items()
            if value is not None
        }
        return cls(**values)


def argument_attributes(value: SSAValue) -> dict[str, Attribute]:
    """The attributes of a function argument; other values have none."""
    if isinstance(value, BlockArgument):
        owner = value.block.parent_op()
        if isinstance(owner, func.FuncOp) and owner.arg_attrs is not None:
            attributes: DictionaryAttr = owner.arg_attrs.data[value.index]
            return dict(attributes.data)
    return {}


def name_of(value: SSAValue) -> str | None:
    name = argument_attributes(value).get(NAME)
    return name.data if isinstance(name, StringAttr) else value.name_hint


@irdl_op_definition
class GridOp(IRDLOperation):
    """Runs its body once for each point of a grid, in any order or all at once.

    tile.grid (%i, %j) in (%rows, %columns) { ... }
    """

    name = "tile.grid"

    extents = var_operand_def(IndexType)
    body = region_def("single_block")

    traits = traits_def(HasParent(func.FuncOp), NoTerminator(), RecursiveMemoryEffect())

    def __init__(self, extents: Sequence[SSAValue], body: Region) -> None:
        super().__init__(operands=[extents], regions=[body])

    def verify_(self) -> None:
        if not 1 <= len(self.extents) <= 3:
            raise VerifyException("a grid has 1 to 3 dimensions")
        if tuple(self.body.block.arg_types) != self.operand_types:
            raise VerifyException("the body of tile.grid takes one index for each extent")

    def print(self, printer: Printer) -> None:
        for word, values in ((" ", self.body.block.args), (" in ", self.extents)):
            printer.print_string(word)
            with printer.in_parens():
                printer.print_list(values, printer.print_ssa_value)
        printer.print_string(" ")
        printer.print_region(self.body, print_entry_block_args=False)
        printer.print_op_attributes(self.attributes)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        indices = parser.parse_comma_separated_list(
            parser.Delimiter.PAREN,
            lambda: parser.parse_argument(expect_type=False).resolve(IndexType()),
        )
        parser.parse_keyword("in")
        extents = parser.parse_comma_separated_list(
            parser.Delimiter.PAREN, lambda: parser.parse_operand(IndexType())
        )
        op = cls(extents, parser.parse_region(indices))
        op.attributes |= parser.parse_optional_attr_dict()
        return op


class WindowOp(IRDLOperation):
    """An op on the window of `array` that starts at `offsets` and covers the last axes."""

    if TYPE_CHECKING:  # Each op declares its own, since IRDL would put inherited operands last.
        array: Operand
        offsets: VarOperand

    @property
    def window(self) -> tuple[int, ...]:
        raise NotImplementedError

    def check_window(self, contents: SSAValue, fill: FloatAttr | None = None) -> None:
        rank = len(shape_of(self.array))
        if len(self.offsets) != rank:
            raise VerifyException(f"{self.name} needs one offset for each of {rank} axes")
        if not 1 <= len(self.window) <= rank or min(self.window) < 1:
            raise VerifyException(f"{self.name} needs a tile of 1 to {rank} fixed, positive sizes")
        if element_of(contents) != element_of(self.array):
            raise VerifyException(f"{self.name} does not convert elements; use tile.cast")
        if fill is not None and fill.type != element_of(self.array):
            raise VerifyException(f"the fill of {self.name} must have the array's element type")


@irdl_op_definition
class LoadOp(WindowOp):
    """Reads a tile. Elements outside the array read as `fill`, or as zero without one."""

    name = "tile.load"

    array = operand_def(MemRefType)
    offsets = var_operand_def(IndexType)
    fill = opt_prop_def(FloatAttr)
    device = opt_prop_def(DeviceAttr)
    tile = result_def(TensorType)

    traits = traits_def(touches(reads=("array",)))
    assembly_format = (
        "$array `[` $offsets `]` (`fill` $fill^)? (`on` qualified($device)^)? attr-dict"
        " `:` type($array) `->` type($tile)"
    )

    def __init__(
        self,
        array: SSAValue,
        offsets: Sequence[SSAValue],
        shape: Sequence[int],
        fill: FloatAttr | None = None,
        device: DeviceAttr | None = None,
    ) -> None:
        super().__init__(
            operands=[array, offsets],
            properties={"fill": fill, "device": device},
            result_types=[TensorType(element_of(array), shape)],
        )

    @property
    def window(self) -> tuple[int, ...]:
        return shape_of(self.tile)

    def verify_(self) -> None:
        self.check_window(self.tile, self.fill)


@irdl_op_definition
class StoreOp(WindowOp):
    """Writes a tile. Elements outside the array are dropped."""

    name = "tile.store"

    array = operand_def(MemRefType)
    offsets = var_operand_def(IndexType)
    tile = operand_def(TensorType)

    traits = traits_def(touches(writes=("array",)))
    assembly_format = "$tile `,` $array `[` $offsets `]` attr-dict `:` type($tile) `,` type($array)"

    def __init__(self, tile: SSAValue, array: SSAValue, offsets: Sequence[SSAValue]) -> None:
        super().__init__(operands=[array, offsets, tile])

    @property
    def window(self) -> tuple[int, ...]:
        return shape_of(self.tile)

    def verify_(self) -> None:
        self.check_window(self.tile)


@irdl_op_definition
class CopyOp(WindowOp):
    """`tile.load` into a buffer, which holds the tile's transpose if `transposed`.

    With a false `condition` the array is not read and the buffer's contents are undefined.
    """

    name = "tile.copy"

    array = operand_def(MemRefType)
    offsets = var_operand_def(IndexType)
    buffer = operand_def(MemRefType)
    condition = opt_operand_def(i1)
    fill = opt_prop_def(FloatAttr)
    transposed = opt_prop_def(UnitAttr)

    irdl_options = (AttrSizedOperandSegments(as_property=True),)
    traits = traits_def(touches(reads=("array",), writes=("buffer",)))
    assembly_format = (
        "$array `[` $offsets `]` `to` $buffer (`transposed` $transposed^)? (`fill` $fill^)?"
        " (`if` $condition^)? attr-dict `:` type($array) `,` type($buffer)"
    )

    def __init__(
        self,
        array: SSAValue,
        offsets: Sequence[SSAValue],
        buffer: SSAValue,
        fill: FloatAttr | None = None,
        *,
        transposed: bool = False,
        condition: SSAValue | None = None,
    ) -> None:
        super().__init__(
            operands=[array, offsets, buffer, condition],
            properties={"fill": fill, "transposed": UnitAttr() if transposed else None},
        )

    @property
    def window(self) -> tuple[int, ...]:
        shape = shape_of(self.buffer)
        return shape if self.transposed is None else shape[::-1]

    def verify_(self) -> None:
        self.check_window(self.buffer, self.fill)
        if self.transposed is not None and len(self.window) != 2:
            raise VerifyException("only a copy of two axes can be transposed")


def _check_same_contents(op: Operation, tile: SSAValue, buffer: SSAValue) -> None:
    if (shape_of(tile), element_of(tile)) != (shape_of(buffer), element_of(buffer)):
        raise VerifyException(f"{op.name} needs a tile of its buffer's shape and element type")


@irdl_op_definition
class ReadOp(IRDLOperation):
    """The tile that a buffer holds."""

    name = "tile.read"

    buffer = operand_def(MemRefType)
    tile = result_def(TensorType)

    traits = traits_def(touches(reads=("buffer",)))
    assembly_format = "$buffer attr-dict `:` type($buffer) `->` type($tile)"

    def __init__(self, buffer: SSAValue) -> None:
        type_ = TensorType(element_of(buffer), shape_of(buffer))
        super().__init__(operands=[buffer], result_types=[type_])

    def verify_(self) -> None:
        _check_same_contents(self, self.tile, self.buffer)


@irdl_op_definition
class WriteOp(IRDLOperation):
    """Replaces what a buffer holds."""

    name = "tile.write"

    tile = operand_def(TensorType)
    buffer = operand_def(MemRefType)

    traits = traits_def(touches(writes=("buffer",)))
    assembly_format = "$tile `,` $buffer attr-dict `:` type($tile) `,` type($buffer)"

    def __init__(self, tile: SSAValue, buffer: SSAValue) -> None:
        super().__init__(operands=[tile, buffer])

    def verify_(self) -> None:
        _check_same_contents(self, self.tile, self.buffer)


class ProductOp(IRDLOperation):
    """A matrix product in f32. Each factor is a tile, or a buffer that holds one.

    `unit` names the hardware that a back end chose for it.
    """

    if TYPE_CHECKING:
        lhs: Operand
        rhs: Operand
        unit: StringAttr | None

    def check_product(self, total: SSAValue) -> None:
        lhs, rhs = shape_of(self.lhs), shape_of(self.rhs)
        if len(lhs) != 2 or len(rhs) != 2 or lhs[1] != rhs[0]:
            raise VerifyException(f"{self.name} needs factors of shapes MxK and KxN")
        if element_of(self.lhs) != element_of(self.rhs):
            raise VerifyException(f"the factors of {self.name} need the same element type")
        if (shape_of(total), element_of(total)) != ((lhs[0], rhs[1]), f32):
            raise VerifyException(f"{self.name} sums into {lhs[0]}x{rhs[1]}xf32")


@irdl_op_definition
class DotOp(ProductOp):
    """`addend + lhs @ rhs`."""

    name = "tile.dot"

    lhs = operand_def(TensorType | MemRefType)
    rhs = operand_def(TensorType | MemRefType)
    unit = opt_prop_def(StringAttr)
    addend = operand_def(TensorType)
    result = result_def(TensorType)

    traits = traits_def(touches(reads=("lhs", "rhs")))
    assembly_format = (
        "$lhs `,` $rhs `,` $addend (`on` $unit^)? attr-dict"
        " `:` type($lhs) `,` type($rhs) `,` type($addend) `->` type($result)"
    )

    def __init__(self, lhs: SSAValue, rhs: SSAValue, addend: SSAValue) -> None:
        super().__init__(operands=[lhs, rhs, addend], result_types=[addend.type])

    def verify_(self) -> None:
        self.check_product(self.addend)
        self.check_product(self.result)


@irdl_op_definition
class AccumulateOp(ProductOp):
    """`total += lhs @ rhs`, in a buffer. On one queue, these add to a buffer in issue order,
    so one need not wait for another."""

    name = "tile.accumulate"

    lhs = operand_def(TensorType | MemRefType)
    rhs = operand_def(TensorType | MemRefType)
    unit = opt_prop_def(StringAttr)
    total = operand_def(MemRefType)

    traits = traits_def(touches(reads=("lhs", "rhs", "total"), writes=("total",)))
    assembly_format = (
        "$lhs `,` $rhs `into` $total (`on` $unit^)? attr-dict"
        " `:` type($lhs) `,` type($rhs) `,` type($total)"
    )

    def __init__(self, lhs: SSAValue, rhs: SSAValue, total: SSAValue) -> None:
        super().__init__(operands=[lhs, rhs, total])

    def verify_(self) -> None:
        self.check_product(self.total)


@irdl_op_definition
class TransposeOp(IRDLOperation):
    """Swaps the two axes of a tile. Of a buffer it gives a view."""

    name = "tile.transpose"

    source = operand_def(TensorType | MemRefType)
    result = result_def()

    traits = traits_def(Pure())
    assembly_format = "$source attr-dict `:` type($source) `->` type($result)"

    def __init__(self, source: SSAValue) -> None:
        super().__init__(operands=[source], result_types=[self.type_from(source)])

    @staticmethod
    def type_from(source: SSAValue) -> Attribute:
        element, shape = element_of(source), shape_of(source)[::-1]
        if isinstance(source.type, MemRefType):
            return MemRefType(element, shape, memory_space=source.type.memory_space)
        return TensorType(element, shape)

    def verify_(self) -> None:
        if len(shape_of(self.source)) != 2 or self.result.type != self.type_from(self.source):
            raise VerifyException("tile.transpose takes two axes and gives them swapped")


@irdl_op_definition
class BroadcastOp(IRDLOperation):
    """Repeats a scalar or a tile to fill a shape, by NumPy's rules."""

    name = "tile.broadcast"

    source = operand_def()
    result = result_def(TensorType)

    traits = traits_def(Pure())
    assembly_format = "$source attr-dict `:` type($source) `->` type($result)"

    def __init__(self, source: SSAValue, shape: Sequence[int]) -> None:
        super().__init__(operands=[source], result_types=[TensorType(element_of(source), shape)])

    def verify_(self) -> None:
        source, result = shape_of(self.source), shape_of(self.result)
        if (
            isinstance(self.source.type, MemRefType)
            or element_of(self.source) != element_of(self.result)
            or len(source) > len(result)
            or any(size not in (1, wanted) for size, wanted in zip(source[::-1], result[::-1]))
        ):
            raise VerifyException(f"{self.source.type} does not broadcast to {self.result.type}")


@irdl_op_definition
class CastOp(IRDLOperation):
    """Converts a scalar, or each element of a tile, to the nearest value of a float type."""

    name = "tile.cast"

    source = operand_def()
    result = result_def()

    traits = traits_def(Pure())
    assembly_format = "$source attr-dict `:` type($source) `->` type($result)"

    def __init__(self, source: SSAValue, element: Attribute) -> None:
        type_ = TensorType(element, shape_of(source)) if is_tile(source) else element
        super().__init__(operands=[source], result_types=[type_])

    def verify_(self) -> None:
        if (
            any(isinstance(value.type, MemRefType) for value in (self.source, self.result))
            or shape_of(self.source) != shape_of(self.result)
            or not isinstance(element_of(self.result), AnyFloat)
        ):
            raise VerifyException("tile.cast keeps the shape and gives float elements")


Tile = Dialect(
    "tile",
    [
        GridOp,
        LoadOp,
        StoreOp,
        CopyOp,
        ReadOp,
        WriteOp,
        DotOp,
        AccumulateOp,
        TransposeOp,
        BroadcastOp,
        CastOp,
    ],
)
