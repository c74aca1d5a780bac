"""Example arguments for `tilepipe compile`: those given, and guesses from the kernel's text."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping

from tilepipe import dtypes
from tilepipe.errors import Error
from tilepipe.frontend.source import FunctionSource
from tilepipe.runtime.arrays import Array, row_major

Example = Array | int | float

_DEFAULT_SIZE = 256


def example_arguments(
    source: FunctionSource, given: Mapping[str, str], dtype: str
) -> dict[str, Example]:
    parameters = source.definition.args
    return {
        parameter.arg: _parse(parameter.arg, given[parameter.arg])
        if parameter.arg in given
        else _guess(parameter, source.definition, dtype)
        for parameter in (*parameters.posonlyargs, *parameters.args)
    }


def describe_example(name: str, example: Example) -> str:
    if isinstance(example, Array):
        return f"{name}={example.dtype}[{','.join(map(str, example.shape))}]"
    return f"{name}={example}"


def _array(dtype: str, shape: tuple[int, ...]) -> Array:
    dtype = dtypes.NAMES_IN_IR.get(dtype, dtype)
    if dtype not in dtypes.SIZES:
        raise Error(f"{dtype} is not a supported dtype; use {', '.join(dtypes.SIZES)}")
    return Array(0, shape, row_major(shape), dtype)


def _parse(name: str, text: str) -> Example:
    if array := re.fullmatch(r"(\w+)\[(\d+(?:[,x]\d+)*)\]", text.replace(" ", "")):
        return _array(array[1], tuple(map(int, re.split("[,x]", array[2]))))
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            continue
    raise Error(
        f"cannot read --arg {name}={text}; write a number, or an array such as float16[64,32]"
    )


def _guess(parameter: ast.arg, definition: ast.FunctionDef, dtype: str) -> Example:
    """A number if it is annotated as one or used in arithmetic; else a contiguous array."""

    def is_it(node: ast.AST) -> bool:
        return isinstance(node, ast.Name) and node.id == parameter.arg

    def mentions(node: ast.AST) -> bool:
        return any(map(is_it, ast.walk(node)))

    if isinstance(parameter.annotation, ast.Name) and parameter.annotation.id in ("int", "float"):
        return 1 if parameter.annotation.id == "int" else 1.0
    rank, is_index, is_number = 0, False, False
    for node in ast.walk(definition):
        match node:
            case ast.Call(func=ast.Attribute(attr=name) | ast.Name(id=name), args=[first, *rest]):
                if name in ("load", "store") and rest:
                    if is_it(first):
                        rank = len(rest[0].elts) if isinstance(rest[0], ast.Tuple | ast.List) else 1
                    is_index |= mentions(rest[0])
                elif name in ("range", "pipeline", "grid", "cdiv", "min", "max"):
                    is_index |= any(map(mentions, node.args))
                elif name in ("full", "maximum", "minimum"):
                    is_number |= any(map(is_it, node.args))
            case ast.Attribute() if is_it(node.value):
                rank = rank or 2
            case ast.BinOp() | ast.UnaryOp() | ast.AugAssign():
                is_number |= any(map(is_it, ast.iter_child_nodes(node)))
    if rank or not (is_index or is_number):
        return _array(dtype, (_DEFAULT_SIZE,) * (rank or 2))
    return 1 if is_index else 1.0
