"""`@tp.kernel`, and the function that it gives."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import TYPE_CHECKING, Any

from tilepipe.compiled import CompiledKernel
from tilepipe.errors import Error
from tilepipe.frontend.observations import Observations, snapshot
from tilepipe.frontend.source import FunctionSource
from tilepipe.options import Options
from tilepipe.targets.target import Target

if TYPE_CHECKING:
    from tilepipe.runtime.arguments import Argument

_OPTIONS = ("target", "backend")
_FLAGS = ("warp_specialize", "strict")
"""Options, unless the kernel has parameters of these names."""
_MAX_REMEMBERED = 256


def kernel(function: Callable[..., Any]) -> Kernel:
    """Mark a function as a kernel.

    Its positional parameters are arrays and run-time numbers. Its keyword-only parameters,
    globals and closure values are compile-time constants.
    """
    return Kernel(function)


class Kernel:
    """A kernel's definition. Calling it compiles for the arrays' GPU, and runs there."""

    __module__ = "tilepipe"
    __name__: str

    def __init__(self, function: Callable[..., Any]) -> None:
        if not isinstance(function, FunctionType):
            raise Error(f"@tp.kernel goes directly on a `def`, not on {function!r}")
        self._source = FunctionSource.of(function)
        self._signature = inspect.signature(function, follow_wrapped=False)
        self._launched: dict[object, tuple[CompiledKernel, Observations]] = {}
        functools.update_wrapper(self, function)
        parameters = self._source.definition.args
        for parameter in filter(None, (parameters.vararg, parameters.kwarg)):
            raise Error("a kernel names each of its parameters", self._source.place(parameter))
        for parameter in (*parameters.args, *parameters.kwonlyargs):
            if parameter.arg in _OPTIONS:
                raise Error(
                    f"`{parameter.arg}` is an option of compile(); give the parameter another name",
                    self._source.place(parameter),
                )

    def __repr__(self) -> str:
        return f"<tilepipe kernel {self.__name__}{self._signature}>"

    def compile(
        self,
        *args: Any,
        target: Target | str | Mapping[str, Any] | None = None,
        backend: str | None = None,
        **constants: Any,
    ) -> CompiledKernel:
        """Compile for arguments like these, which give dtype, rank and alignment. It needs no GPU.

        `target` defaults to the current target, or else to the GPU that the arrays are on.
        `backend` is "gluon" or "triton", and defaults to the target's best. Besides the kernel's
        own constants, `num_warps` sets the size of a block, `warp_specialize=True` gives the loads
        a warp of their own, and `strict=True` makes any loss of the schedule an error.
        """
        arguments, constants = self._bind(args, constants)
        return self._compile(arguments, constants, self._target(arguments, target), backend)[0]

    def __call__(
        self, *args: Any, target: Any = None, backend: str | None = None, **constants: Any
    ) -> None:
        from tilepipe.runtime.arguments import facts_of, type_of

        arguments, constants = self._bind(args, constants)
        way_out = f"use {self.__name__}.compile(..., target=...).simulate(...) to run on the CPU"
        chosen = self._target(arguments, target, way_out)
        types = tuple((type_of(value), facts_of(value)) for value in arguments.values())
        key = (types, snapshot(constants), str(chosen), backend)
        known = self._launched.get(key)
        if known is None or not known[1].still_hold():
            if len(self._launched) >= _MAX_REMEMBERED:
                self._launched.clear()
            known = self._launched[key] = self._compile(arguments, constants, chosen, backend)
        known[0](*arguments.values())

    def _bind(
        self, args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> tuple[dict[str, Argument], dict[str, Any]]:
        from tilepipe.runtime.arguments import describe_argument

        parameters, own = self._signature.parameters, dict(keywords)
        options = {k: own.pop(k, None) for k in ("num_warps", *_FLAGS) if k not in parameters}
        try:
            bound = self._signature.bind(*args, **own)
        except TypeError as error:
            raise Error(f"{self.__name__}{self._signature}: {error}") from None
        bound.apply_defaults()
        arguments, constants = {}, options
        for name, value in bound.arguments.items():
            if parameters[name].kind is inspect.Parameter.KEYWORD_ONLY:
                constants[name] = value
            else:
                arguments[name] = describe_argument(name, value)
        return arguments, constants

    def _target(
        self,
        arguments: Mapping[str, Argument],
        target: Any,
        way_out: str = 'name one, as in target="nvidia/nvidia-h100"',
    ) -> Target:
        from tilepipe.runtime.arguments import arrays_among
        from tilepipe.runtime.devices import device_of

        if target is not None:
            return Target(target)
        arrays = arrays_among(arguments)
        return Target.current() or Target(
            device_of(arrays, f"there is no target, so {way_out}").target()
        )

    def _compile(
        self,
        arguments: Mapping[str, Argument],
        constants: Mapping[str, Any],
        target: Target,
        backend: str | None,
    ) -> tuple[CompiledKernel, Observations]:
        from tilepipe.compiler import Request
        from tilepipe.frontend.trace import trace_kernel
        from tilepipe.runtime.arguments import type_of

        types = {name: type_of(argument) for name, argument in arguments.items()}
        own = {
            name: value for name, value in constants.items() if name in self._signature.parameters
        }
        observations = Observations()
        module = trace_kernel(self._source, types, own, observations)
        flags = {k: bool(constants[k]) for k in _FLAGS if k not in self._signature.parameters}
        options = Options(backend, num_warps=constants.get("num_warps"), **flags)
        request = Request.of(module, types, target, options)
        return CompiledKernel(request, request.variant_for(arguments)), observations
