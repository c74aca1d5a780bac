"""A Python function's syntax tree, and the places of its nodes in the user's file or cell."""

from __future__ import annotations

import ast
import builtins
import inspect
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from tilepipe.errors import Error, Place


@dataclass(frozen=True)
class FunctionSource:
    function: FunctionType
    definition: ast.FunctionDef
    lines: list[str]
    first_line: int

    @staticmethod
    def of(function: FunctionType) -> FunctionSource:
        code = function.__code__
        place = Place(code.co_filename, code.co_firstlineno)
        try:
            lines, first_line = inspect.getsourcelines(code)
        except (OSError, TypeError):
            raise Error(
                f"the source of {function.__name__} cannot be found; define it in a file or a "
                "notebook cell, not with exec or on standard input",
                place,
            ) from None
        # An indented definition is parsed under an `if`, which keeps its columns as they are.
        indented = lines[0][:1].isspace()
        try:
            tree = ast.parse("if 1:\n" * indented + "".join(lines))
            statement = tree.body[0].body[0] if isinstance(tree.body[0], ast.If) else tree.body[0]
        except SyntaxError:
            statement = None
        if not isinstance(statement, ast.FunctionDef) or statement.name != code.co_name:
            raise Error(
                f"{function.__name__} must be a plain `def`, in a file that has not changed since "
                "it was imported",
                place,
            )
        ast.increment_lineno(statement, first_line - 1 - indented)
        return FunctionSource(function, statement, lines, first_line)

    def place(self, node: ast.stmt | ast.expr | ast.arg) -> Place:
        line = self.lines[node.lineno - self.first_line].rstrip().encode()
        end = node.end_col_offset if node.end_lineno == node.lineno else None
        # The parser counts columns in bytes.
        before, marked = line[: node.col_offset].decode(), line[node.col_offset : end].decode()
        return Place(self.function.__code__.co_filename, node.lineno, len(before) + 1, len(marked))

    def is_local(self, name: str) -> bool:
        code = self.function.__code__
        return name in code.co_varnames or name in code.co_cellvars

    def outer_value(self, name: str) -> Any:
        """What a name from outside the function is now. Raises KeyError if it is not bound."""
        function = self.function
        for free, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            if free == name:
                try:
                    return cell.cell_contents
                except ValueError:
                    raise KeyError(name) from None
        return function.__globals__[name] if name in function.__globals__ else vars(builtins)[name]
