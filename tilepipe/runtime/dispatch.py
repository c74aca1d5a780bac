"""The way from a call's arguments to a variant. All of it runs on every launch, so it is lean."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tilepipe.dialects.tile import ArrayFacts
from tilepipe.errors import Error
from tilepipe.runtime.arguments import (
    Argument,
    accept,
    arrays_among,
    check_writes,
    describe_argument,
    facts_of,
    settle,
    type_of,
)
from tilepipe.runtime.arrays import SIMULATOR, Array
from tilepipe.runtime.devices import device_of
from tilepipe.runtime.layouts import VECTOR_BYTES
from tilepipe.runtime.ranges import IndexRanges
from tilepipe.targets.target import Target
from tilepipe.variants import Variant

if TYPE_CHECKING:
    from tilepipe.compiler import Request


def describe(names: Iterable[str], values: Iterable[object]) -> dict[str, Argument]:
    return {name: describe_argument(name, value) for name, value in zip(names, values)}


def key_of(arguments: Mapping[str, Argument]) -> tuple[object, ...]:
    """It is equal for arguments of equal types and facts, and on devices of one kind."""
    key: list[object] = []
    for value in arguments.values():
        if isinstance(value, Array):
            layout = value.layout
            facts = layout.unaligned if value.address % VECTOR_BYTES else layout.aligned
            key += id(layout.type), id(facts), value.device
        else:
            key.append(type(value))
    return tuple(key)


def target_holding(arguments: Mapping[str, Argument]) -> Target | str:
    """The target of the device that the arrays are on."""
    for value in arguments.values():
        if not isinstance(value, Array):
            continue
        if value.resident is not None:
            return value.resident._target
        if value.device != "cpu":
            way_out = "move the arrays to one GPU or to the CPU, or name a target"
            return device_of(arrays_among(arguments), way_out).target()
    return "llvm"


def specialisation(target: Target, arguments: Mapping[str, Argument]) -> tuple[Any, ...]:
    """All that code for this target can depend on."""
    return tuple(map(type_of, arguments.values())), relevant_facts(target, arguments)


def relevant_facts(target: Target, arguments: Mapping[str, Argument]) -> tuple[ArrayFacts, ...]:
    return tuple(map(Variant.class_for(target).relevant, map(facts_of, arguments.values())))


class Dispatcher:
    """For one compiled kernel."""

    def __init__(self, request: Request, variant: Variant[Any]) -> None:
        self._request, self._first = request, variant
        self._chosen: dict[object, Variant[Any]] = {}

    @cached_property
    def _ranges(self) -> IndexRanges:
        return IndexRanges(self._request.module)

    def accept(self, args: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Argument]:
        arguments = accept(self._request.types, self._request.written, args, named)
        self._ranges.check(arguments)
        return arguments

    def variant_for(self, arguments: Mapping[str, Argument]) -> Variant[Any]:
        if (variant := self._chosen.get(key := key_of(arguments))) is None:
            facts = relevant_facts(self._request.target, arguments)
            fits = all(map(ArrayFacts.implies, facts, self._first.facts))
            variant = self._first if fits else self._request.variant_assuming(facts)
            self._chosen[key] = variant
        return variant

    def check_like_examples(self, arguments: Mapping[str, Argument]) -> None:
        """Accept arguments whose types and facts are known to be those of the examples."""
        check_writes(arguments, self._request.written)
        self._ranges.check(arguments)

    def launch(self, arguments: Mapping[str, Argument], *, like_examples: bool = False) -> None:
        """For arguments that were accepted."""
        for value in arguments.values():
            if isinstance(value, Array) and value.resident is not None:
                self._follow_commands(arguments)
                break
        if self._request.device_id is not None:
            self._request.check_device(arguments)
        (self._first if like_examples else self.variant_for(arguments)).launch(arguments)

    def _follow_commands(self, arguments: Mapping[str, Argument]) -> None:
        for name, array in arrays_among(arguments).items():
            if array.device == SIMULATOR:
                raise Error(
                    f"`{name}` is on a simulated device, and a call never simulates; use "
                    "runtime.launch(kernel, ...) and runtime.wait()"
                )
        settle(arguments, self._request.written)
