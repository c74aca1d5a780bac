"""Traces the statements of a kernel, and of the functions that it calls, into IR."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from types import FunctionType
from typing import Any

from xdsl.dialects import scf
from xdsl.dialects.builtin import IntegerAttr, UnitAttr, i64
from xdsl.ir import Block, Region, SSAValue

from tilepipe import language
from tilepipe.dialects import pipe, tile
from tilepipe.dialects.builder import INDEX, Index, constant_of
from tilepipe.errors import Error, ScheduleError
from tilepipe.frontend import values
from tilepipe.frontend.expressions import ExpressionEvaluator, Unusable, bind
from tilepipe.frontend.observations import Observations
from tilepipe.frontend.operations import Operations
from tilepipe.frontend.source import FunctionSource
from tilepipe.frontend.values import describe, give_name, is_scalar, is_tile

MAX_CALL_DEPTH = 16
MAX_CALLS = 10_000

_WAYS_OUT: dict[type, str] = {
    ast.While: "use `for ... in range(...)`",
    ast.Break: "give the loop its exact bounds",
    ast.Continue: "give the loop its exact bounds",
    ast.FunctionDef: "define the function outside the kernel",
    ast.Import: "import outside the kernel",
    ast.ImportFrom: "import outside the kernel",
}


class _Return(Exception):
    def __init__(self, value: Any) -> None:
        self.value = value


class Tracer(ExpressionEvaluator):
    """Traces one call of one function."""

    def __init__(
        self,
        source: FunctionSource,
        operations: Operations,
        observations: Observations,
        names: dict[str, Any],
        caller: Tracer | None = None,
    ) -> None:
        super().__init__(source, operations, observations, names)
        self._depth: int = caller._depth + 1 if caller else 0
        self._calls: list[FunctionSource] = caller._calls if caller else []
        self._open: list[str] = caller._open if caller else []
        """The kinds of the loops and steps that the current statement is in."""
        self._open_at_entry = len(self._open)

    def trace(self) -> Any:
        """Trace the function's body, and give what it returns."""
        try:
            self._run(self.source.definition.body)
        except _Return as returned:
            return returned.value
        return None

    def inline(self, function: FunctionType, arguments: dict[str, Any]) -> Any:
        if self._depth >= MAX_CALL_DEPTH or len(self._calls) >= MAX_CALLS:
            raise Error(
                f"calls are inlined up to {MAX_CALL_DEPTH} deep and {MAX_CALLS:,} times; use a loop"
            )
        if function.__module__.partition(".")[0] in ("numpy", "torch", "triton"):
            raise Error(f"{function.__module__} cannot run inside a kernel; call tp's functions")
        if function.__name__ == "<lambda>":
            raise Error("a lambda cannot be inlined in a kernel; define the function with `def`")
        known = (source for source in reversed(self._calls) if source.function is function)
        self._calls.append(next(known, None) or FunctionSource.of(function))
        return Tracer(self._calls[-1], self.operations, self.observations, arguments, self).trace()

    def _run(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            with self.at(statement):
                self._statement(statement)

    def _statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Assign():
                value = self.evaluate(node.value)
                for target in node.targets:
                    self._assign(target, value)
            case ast.AnnAssign():
                if node.value is not None:
                    self._assign(node.target, self.evaluate(node.value))
            case ast.AugAssign():
                self._update(node)
            case ast.Expr(value=ast.Call() as call):
                self.call(call, for_effect=True)
            case ast.Expr():
                self.evaluate(node.value)
            case ast.If():
                self._run(node.body if self.condition(node.test) else node.orelse)
            case ast.Assert():
                if not self.condition(node.test):
                    raise Error(f"assertion failed: {ast.unparse(node.msg or node.test)}")
            case ast.For():
                self._for(node)
            case ast.With():
                self._step(node)
            case ast.Return():
                self._return(node)
            case ast.Pass():
                pass
            case _:
                keyword = ast.unparse(node).split()[0].rstrip(":")
                way_out = _WAYS_OUT.get(type(node), "move it out of the kernel")
                raise Error(f"`{keyword}` is not supported in a kernel; {way_out}")

    def _return(self, node: ast.Return) -> None:
        if len(self._open) > self._open_at_entry:
            raise Error("`return` inside a loop or a step is not supported; return after it")
        value = None if node.value is None else self.evaluate(node.value)
        if value is not None and self._depth == 0:
            raise Error("a kernel returns nothing; write its result to an array with tp.store")
        raise _Return(value)

    def _assign(self, target: ast.expr, value: Any) -> None:
        with self.at(target):
            if isinstance(target, ast.Name):
                give_name(value, target.id)
                self.names[target.id] = value
            elif not isinstance(target, ast.Tuple | ast.List):
                raise Error("only names can be assigned; write to an array with tp.store")
            elif not isinstance(value, tuple | list) or len(value) != len(target.elts):
                raise Error(f"{describe(value)} cannot be unpacked into {len(target.elts)} names")
            else:
                for element, item in zip(target.elts, value):
                    self._assign(element, item)

    def _update(self, node: ast.AugAssign) -> None:
        if not isinstance(node.target, ast.Name):
            self._assign(node.target, None)
        old = self.evaluate(node.target)
        new = self.binary(node.op, old, self.evaluate(node.value))
        if is_tile(old):
            new = self.operations.convert(new, tile.element_of(old))
        self._assign(node.target, new)

    def _header(self, node: ast.expr, *allowed: Any) -> tuple[Any, list[Any], dict[str, Any]]:
        with self.at(node):
            if isinstance(node, ast.Call):
                function = self.evaluate(node.func)
                if any(function is candidate for candidate in allowed):
                    return function, *self.arguments(node)
            names = [f"{'' if f is range else 'tp.'}{f.__name__}(...)" for f in allowed]
            raise Error(f"this must be a call to {' or '.join(names)}")

    def _for(self, node: ast.For) -> None:
        if node.orelse:
            raise Error("`for ... else` is not supported in a kernel; dedent the else's body")
        function, args, kwargs = self._header(node.iter, range, language.pipeline, language.grid)
        with self.at(node.iter):
            if function is language.grid:
                self._grid(node, bind(function, args, kwargs)["extents"])
                return
            depth = bind(language.pipeline, args, kwargs)["depth"]
            if not 1 <= len(args) <= 3 or (function is range and kwargs):
                raise Error("a loop takes (stop), (start, stop) or (start, stop, step)")
            if depth is not None:
                depth = _small(values.constant_integer(depth, "depth"), "depth")
            bounds = [self.operations.index(bound, "a loop's bound") for bound in args]
            start, stop, step = ([0] * (len(bounds) == 1) + bounds + [1])[:3]
            loop = self._loop(node, function.__name__, start, stop, step)
            if function is language.pipeline:
                loop.attributes[pipe.PIPELINE] = UnitAttr()
            if depth is not None:
                loop.attributes[pipe.NUM_STAGES] = IntegerAttr(depth, i64)

    def _loop(self, node: ast.For, kind: str, start: Index, stop: Index, step: Index) -> scf.ForOp:
        builder = self.builder
        if constant_of(step) == 0:
            raise Error("a loop's step cannot be zero")
        # scf.for only counts upwards, so any other loop counts its trips.
        counts_up = (constant_of(step) or 0) > 0
        trips = None if counts_up else builder.ceil_divide(builder.subtract(stop, start), step)
        limits = (start, stop, step) if trips is None else (0, trips, 1)
        lower, upper, stride = map(builder.value, limits)

        targets = list(_assigned([node.target]))
        assigned = [name for name in _assigned(node.body) if name not in targets]
        carried = [name for name in assigned if _can_carry(self.names.get(name))]
        initial = [self.operations.materialize(self.names[name]) for name in carried]
        body = Block(arg_types=[INDEX, *(value.type for value in initial)])
        self._forget(
            [name for name in assigned if name in self.names],
            "changes in this loop, and only numbers and tiles can; use a new name",
        )
        self._bind_all(carried, body.args[1:])
        with builder.at(body):
            counter: Index = body.args[0]
            if trips is not None:
                counter = builder.add(start, builder.multiply(counter, step))
            self._assign(node.target, counter)
            self._run_inside(kind, node.body)
            builder.insert(scf.YieldOp(*map(self._next_value, carried, initial)))
        loop = builder.insert(scf.ForOp(lower, upper, stride, initial, body))
        self._forget(
            [*targets, *assigned],
            "is set only inside a loop, which may not run; give it a number or a tile before the "
            "loop, under a name other than the counter's",
        )
        self._bind_all(carried, loop.results)
        return loop

    def _next_value(self, name: str, initial: SSAValue) -> SSAValue:
        value = self.names[name]
        if isinstance(value, Unusable):
            raise Error(f"`{name}` {value.reason}")
        if (
            not _can_carry(value)
            or (value := self.operations.materialize(value)).type != initial.type
        ):
            raise Error(
                f"`{name}` enters this loop as {describe(initial)} and becomes {describe(value)}; "
                "start it with that shape and dtype"
            )
        assert isinstance(value, SSAValue)
        return value

    def _bind_all(self, names: Sequence[str], bound: Sequence[SSAValue]) -> None:
        for name, value in zip(names, bound):
            give_name(value, name)
            self.names[name] = value

    def _forget(self, names: Sequence[str], reason: str) -> None:
        self.names.update(dict.fromkeys(names, Unusable(reason)))

    def _run_inside(self, kind: str, statements: Sequence[ast.stmt]) -> None:
        self._open.append(kind)
        self._run(statements)
        self._open.pop()

    def _grid(self, node: ast.For, extents: Sequence[Any]) -> None:
        if self._open:
            raise Error("tp.grid must be the kernel's outermost loop; use range here")
        if not 1 <= len(extents) <= 3:
            raise Error(f"a grid has 1 to 3 dimensions, not {len(extents)}")
        sizes = [self.builder.value(self.operations.index(n, "a grid's size")) for n in extents]
        body = Block(arg_types=[INDEX] * len(sizes))
        assigned = list(_assigned([node.target, *node.body]))
        self._forget(
            [name for name in assigned if name in self.names],
            "is assigned in the grid, whose blocks are independent, so they cannot read its "
            "earlier value; use a new name",
        )
        with self.builder.at(body):
            self._assign(node.target, body.args if len(sizes) > 1 else body.args[0])
            self._run_inside("grid", node.body)
        self.builder.insert(tile.GridOp(sizes, Region(body)))
        self._forget(assigned, "belongs to one block of the grid; use it inside the grid's loop")

    def _step(self, node: ast.With) -> None:
        if len(node.items) != 1 or node.items[0].optional_vars is not None:
            raise Error("write `with tp.step(...):`, with one item and no `as`")
        header = node.items[0].context_expr
        function, args, kwargs = self._header(header, language.step)
        with self.at(header):
            given = bind(function, args, kwargs)
            if self._open[-1:] != ["pipeline"]:
                raise ScheduleError("tp.step belongs directly inside a tp.pipeline loop")
            if not isinstance(given["name"], str):
                raise Error(f"a step's name must be a string, not {describe(given['name'])}")
            numbers: dict[str, Any] = {
                key: _small(values.constant_integer(given[key], key), key)
                for key in ("stage", "order")
                if given[key] is not None
            }
            # `trace_kernel` gives the block its results, once their uses are known.
            contents = Block()
            with self.builder.at(contents):
                self._run_inside("step", node.body)
            self.builder.insert(pipe.BlockOp(Region(contents), label=given["name"], **numbers))


def _small(number: int, what: str) -> int:
    if not 0 <= number < 2**31:
        raise ScheduleError(f"{what} is {number}; give a small number that is not negative")
    return number


def _can_carry(value: Any) -> bool:
    return is_tile(value) or (is_scalar(value) and not isinstance(value, bool))


def _assigned(nodes: Sequence[ast.AST]) -> Iterator[str]:
    names = (name for node in nodes for name in ast.walk(node) if isinstance(name, ast.Name))
    return iter(dict.fromkeys(name.id for name in names if isinstance(name.ctx, ast.Store)))
