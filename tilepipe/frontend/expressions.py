"""Evaluates expressions: in Python where everything is known, and into IR where it is not."""

from __future__ import annotations

import ast
import functools
import inspect
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

from xdsl.ir import SSAValue

from tilepipe import language
from tilepipe.dialects.locations import location_at
from tilepipe.errors import Error, suggestion
from tilepipe.frontend.observations import Observations
from tilepipe.frontend.operations import Operations
from tilepipe.frontend.source import FunctionSource
from tilepipe.frontend.values import describe, is_array, is_integer, is_run_time, is_tile

_BINARY: dict[type, tuple[str, Callable[[Any, Any], Any]]] = {
    ast.Add: ("+", operator.add),
    ast.Sub: ("-", operator.sub),
    ast.Mult: ("*", operator.mul),
    ast.Div: ("/", operator.truediv),
    ast.FloorDiv: ("//", operator.floordiv),
    ast.Mod: ("%", operator.mod),
    ast.MatMult: ("@", operator.matmul),
    ast.Pow: ("**", operator.pow),
    ast.LShift: ("<<", operator.lshift),
    ast.RShift: (">>", operator.rshift),
    ast.BitAnd: ("&", operator.and_),
    ast.BitOr: ("|", operator.or_),
    ast.BitXor: ("^", operator.xor),
}
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}
_HEADERS: dict[object, str] = {
    language.grid: "for",
    language.pipeline: "for",
    language.step: "with",
}


@dataclass(frozen=True)
class Unusable:
    """Stands for a name whose value cannot be had here."""

    reason: str


class ExpressionEvaluator(ABC):
    def __init__(
        self,
        source: FunctionSource,
        operations: Operations,
        observations: Observations,
        names: dict[str, Any],
    ) -> None:
        self.observations = observations
        self.source = source
        self.operations = operations
        self.builder = operations.builder
        self.names = names

    @abstractmethod
    def inline(self, function: FunctionType, arguments: dict[str, Any]) -> Any:
        """Trace a call to a plain Python function."""

    @contextmanager
    def at(self, node: ast.stmt | ast.expr) -> Iterator[None]:
        """Give `node`'s place to the ops made here, and to an error that has none."""
        place, saved = self.source.place(node), self.builder.location
        self.builder.location = location_at(place)
        try:
            yield
        except Error as error:
            if error.place is not None:
                raise
            kind = Error if isinstance(error, language.OutsideKernelError) else type(error)
            raise kind(error.message, place) from error.__cause__
        finally:
            self.builder.location = saved

    def evaluate(self, node: ast.expr) -> Any:
        with self.at(node):
            return self._evaluate(node)

    def _evaluate(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant():
                return node.value
            case ast.Name():
                return self._lookup(node.id)
            case ast.Tuple():
                return tuple(self._sequence(node.elts))
            case ast.List():
                return list(self._sequence(node.elts))
            case ast.Slice():
                return slice(
                    *(part and self.evaluate(part) for part in (node.lower, node.upper, node.step))
                )
            case ast.Attribute():
                return self._attribute(self.evaluate(node.value), node.attr)
            case ast.Subscript():
                return self._subscript(self.evaluate(node.value), self.evaluate(node.slice))
            case ast.BinOp():
                return self.binary(node.op, self.evaluate(node.left), self.evaluate(node.right))
            case ast.UnaryOp():
                return self._unary(node)
            case ast.Compare():
                return self._compare(node)
            case ast.BoolOp():
                for operand in node.values[:-1]:
                    value = self.evaluate(operand)
                    if self.truth(value) == isinstance(node.op, ast.Or):
                        return value
                return self.evaluate(node.values[-1])
            case ast.IfExp():
                return self.evaluate(node.body if self.condition(node.test) else node.orelse)
            case ast.Call():
                return self.call(node, for_effect=False)
        return self._in_python(node)

    def _in_python(self, node: ast.expr) -> Any:
        """Any other expression, such as a comprehension, may only use compile-time values."""
        names = [name for name in ast.walk(node) if isinstance(name, ast.Name)]
        bound = {name.id for name in names if isinstance(name.ctx, ast.Store)}
        if not isinstance(node, ast.Lambda | ast.NamedExpr | ast.Yield | ast.YieldFrom | ast.Await):
            used = {name.id: self.evaluate(name) for name in names if name.id not in bound}
            if not is_run_time(list(used.values())):
                code = compile(ast.Expression(node), "<kernel>", "eval")
                return self._observe(lambda: eval(code, dict(used)))
        raise Error(
            f"this expression ({type(node).__name__}) is not supported here; write it out, or use "
            "a function defined with `def`"
        )

    def _sequence(self, nodes: list[ast.expr]) -> Iterator[Any]:
        for node in nodes:
            if isinstance(node, ast.Starred):
                yield from _python(tuple, self.evaluate(node.value))
            else:
                yield self.evaluate(node)

    def _lookup(self, name: str) -> Any:
        if name in self.names:
            if isinstance(value := self.names[name], Unusable):
                raise Error(f"`{name}` {value.reason}")
            return value
        if self.source.is_local(name):
            raise Error(f"`{name}` is used before it is assigned")
        try:
            return self.observations.observe(lambda: self.source.outer_value(name))
        except KeyError:
            raise Error(f"`{name}` is not defined; {suggestion(name, self.names)}") from None

    def _attribute(self, value: Any, name: str) -> Any:
        if name == "astype" and is_tile(value):
            return functools.partial(self.operations.astype, value)
        if isinstance(value, SSAValue):
            return self.operations.attribute(value, name)
        if (
            isinstance(value, ModuleType)
            and value.__name__ == "tilepipe"
            and not hasattr(value, name)
        ):
            known = [known for known in value.__all__ if known.islower()]
            raise Error(f"tp.{name} is not in the kernel language; {suggestion(name, known)}")
        return self._observe(getattr, value, name)

    def _observe(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if is_run_time(args):
            return _python(function, *args, **kwargs)
        return self.observations.observe(lambda: _python(function, *args, **kwargs))

    def _subscript(self, value: Any, index: Any) -> Any:
        if isinstance(value, SSAValue):
            way_out = "; read a tile of it with tp.load" if is_array(value) else ""
            raise Error(f"indexing {describe(value)} is not supported{way_out}")
        if is_run_time(index):
            raise Error(f"{describe(value)} cannot be indexed at run time; use a constant index")
        if is_run_time(value) and isinstance(index, int) and not -len(value) <= index < len(value):
            raise Error(
                f"there is no entry {index} among these {len(value)}; check the array's rank"
            )
        return self._observe(operator.getitem, value, index)

    def binary(self, op: ast.operator, a: Any, b: Any) -> Any:
        symbol, function = _BINARY[type(op)]
        if isinstance(a, SSAValue) or isinstance(b, SSAValue):
            return self.operations.binary(symbol, a, b)
        return _python(function, a, b)

    def _unary(self, node: ast.UnaryOp) -> Any:
        value = self.evaluate(node.operand)
        match node.op:
            case ast.Not():
                return not self.truth(value)
            case ast.Invert() if not isinstance(value, SSAValue):
                return _python(operator.invert, value)
            case ast.Invert():
                raise Error(f"`~` is not supported on {describe(value)}; write -1 - x")
        return self.binary(ast.Mult(), value, -1 if isinstance(node.op, ast.USub) else 1)

    def _compare(self, node: ast.Compare) -> Any:
        left = self.evaluate(node.left)
        for op, comparator in zip(node.ops, node.comparators):
            right = self.evaluate(comparator)
            if is_run_time((left, right)) and not (
                isinstance(op, ast.Is | ast.IsNot) and right is None
            ):
                raise Error(
                    "comparing run-time values is not supported; use min, max, tp.minimum or "
                    "tp.maximum, or compare keyword-only constants"
                )
            if not self.truth(_python(_COMPARISONS[type(op)], left, right)):
                return False
            left = right
        return True

    def truth(self, value: Any) -> bool:
        if isinstance(value, SSAValue):
            raise Error(
                f"a condition must be known when compiling, and this is {describe(value)}; "
                "test a keyword-only constant"
            )
        return bool(_python(bool, value))

    def condition(self, node: ast.expr) -> bool:
        with self.at(node):
            return self.truth(self._evaluate(node))

    def arguments(self, node: ast.Call) -> tuple[list[Any], dict[str, Any]]:
        if any(keyword.arg is None for keyword in node.keywords):
            raise Error("`**` in a call is not supported in a kernel; name each argument")
        keywords = {str(keyword.arg): keyword.value for keyword in node.keywords}
        positional = list(self._sequence(node.args))
        return positional, {name: self.evaluate(value) for name, value in keywords.items()}

    def call(self, node: ast.Call, *, for_effect: bool) -> Any:
        function, operations = self.evaluate(node.func), self.operations
        args, kwargs = self.arguments(node)
        while isinstance(function, functools.partial) and isinstance(function.func, FunctionType):
            args, kwargs = [*function.args, *args], function.keywords | kwargs
            function = function.func
        builtins: dict[Any, Callable[..., Any]] = {
            language.load: operations.load,
            language.store: operations.store,
            language.zeros: operations.zeros,
            language.full: operations.full,
            language.cdiv: functools.partial(operations.binary, "cdiv"),
            language.maximum: functools.partial(operations.binary, "maximum"),
            language.minimum: functools.partial(operations.binary, "minimum"),
        }
        run_time = is_run_time([*args, *kwargs.values()])
        if isinstance(function, FunctionType):
            if function in builtins:
                return builtins[function](*bind(function, args, kwargs).values())
            if function in _HEADERS:
                raise Error(
                    f"tp.{function.__name__} belongs in the head of a `{_HEADERS[function]}`"
                )
            if not run_time and not for_effect:
                try:
                    return self._observe(function, *args, **kwargs)
                except language.OutsideKernelError:
                    pass
            return self.inline(function, bind(function, args, kwargs))
        if isinstance(function, functools.partial) and function.func == operations.astype:
            return function(*bind(function, args, kwargs).values())
        if run_time and function in (min, max) and len(args) > 1 and not kwargs:
            if not all(map(is_integer, args)):
                raise Error("min and max take integers here; use tp.minimum or tp.maximum")
            symbol = "minimum" if function is min else "maximum"
            return functools.reduce(functools.partial(operations.binary, symbol), args)
        if function is len and len(args) == 1 and isinstance(args[0], tuple | list):
            return len(args[0])
        if run_time or for_effect:
            raise Error(
                f"`{ast.unparse(node.func)}` cannot run inside a kernel; call tp's functions, or "
                "plain Python functions made of them"
            )
        return self._observe(function, *args, **kwargs)


def bind(function: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    try:
        bound = inspect.signature(function, follow_wrapped=False).bind(*args, **kwargs)
    except TypeError as error:
        raise Error(f"{getattr(function, '__name__', 'this call')}: {error}") from None
    bound.apply_defaults()
    return dict(bound.arguments)


def _python(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run the user's compile-time Python; what it raises is an error in their kernel."""
    try:
        return function(*args, **kwargs)
    except Error:
        raise
    except Exception as error:
        raise Error(f"{type(error).__name__}: {error}") from error
