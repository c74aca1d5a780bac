"""`k.check`: the emitted code against the kernel as it was written."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xdsl.dialects.builtin import ModuleOp

from tilepipe import dtypes
from tilepipe.dialects import tile
from tilepipe.dialects.locations import place_of
from tilepipe.errors import Error
from tilepipe.runtime.arguments import Argument
from tilepipe.runtime.arrays import Array, byte_extent
from tilepipe.sim.ir.interpreter import run

_EPSILON = {"float16": 2.0**-10, "bfloat16": 2.0**-7, "float32": 2.0**-23}


def compare_with_sequential(
    module: ModuleOp,
    arguments: Mapping[str, Argument],
    written: Sequence[str],
    simulate: Callable[[Mapping[str, Argument]], None],
) -> None:
    emitted, sequential = (
        {k: _copy(v) if isinstance(v, Array) and k in written else v for k, v in arguments.items()}
        for _ in range(2)
    )
    simulate(emitted)
    run(module, *(v.as_numpy() if isinstance(v, Array) else v for v in sequential.values()))

    # A sum taken in another order may round the other way wherever the kernel narrows a value.
    narrowed = [tile.element_of(op.result) for op in module.walk() if isinstance(op, tile.CastOp)]
    epsilon = max((_EPSILON[dtypes.NAMES_IN_IR[type_.name]] for type_ in narrowed), default=0.0)
    for name in written:
        got, wanted = (_values(side[name]) for side in (emitted, sequential))
        typical = (
            float(np.abs(wanted[np.isfinite(wanted)]).mean()) if np.isfinite(wanted).any() else 0
        )
        tolerance = max(epsilon, 2.0**-17)
        close = np.isclose(got, wanted, rtol=tolerance, atol=tolerance * typical, equal_nan=True)
        if not close.all():
            at = tuple(map(int, np.argwhere(~close)[0]))
            raise Error(
                f"the emitted code differs from the sequential kernel in {np.sum(~close):,} "
                f"elements of `{name}`: at {list(at)} it gives {got[at]}, not {wanted[at]}; "
                "this is a fault in tilepipe, so please report it and try the other back end",
                place_of(module),
            )


def _values(argument: Argument) -> NDArray[Any]:
    assert isinstance(argument, Array)
    return argument.as_numpy().astype(np.float64)


def _copy(array: Array) -> Array:
    """With the same strides and alignment, so that the copy gets the same variant."""
    start, end = byte_extent(array)
    memory = np.zeros(max(end - start, 0) + 16, np.uint8)
    padding = (start - memory.ctypes.data) % 16
    copy = replace(
        array, address=memory.ctypes.data + padding + array.address - start, owner=memory
    )
    copy.as_numpy()[...] = array.as_numpy()
    return copy
