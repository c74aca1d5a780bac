"""A NumPy model of Gluon, which has no interpreter of its own. The source runs unchanged.

A block is one thread of control: layouts are not modelled, nor the barriers that Triton inserts.
The model follows the PTX manual's rules and has not been compared with hardware.
"""

from __future__ import annotations

import builtins
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from tilepipe import dtypes, emitted
from tilepipe.sim.gpu.engines import Descriptor, Engines, product
from tilepipe.sim.gpu.memory import Clock, GlobalArray, masked_read, masked_write
from tilepipe.sim.gpu.tensors import Pointer, Tensor, data_of


def run(source: str, arguments: Sequence[Any], clock: Clock) -> None:
    triton = _modules(Engines(clock), clock)

    def import_(name: str, globals_: Any, locals_: Any, members: Any, level: int) -> Any:
        root, *path = name.split(".")
        if root != "triton":
            return __import__(name, globals_, locals_, members, level)
        module = triton
        for part in path if members else ():
            module = getattr(module, part)
        return module

    namespace = emitted.execute(source, __builtins__=vars(builtins) | {"__import__": import_})
    namespace["launch"](*arguments)


class _Jitted:
    def __init__(self, function: Callable[..., None], engines: Engines, clock: Clock) -> None:
        self._function, self._engines, self._clock = function, engines, clock

    def __getitem__(self, grid: tuple[int]) -> Callable[..., None]:
        def launch(*arguments: Any, **options: Any) -> None:
            names = self._function.__code__.co_varnames
            types = [self._function.__annotations__.get(name, np.int32) for name in names]
            values = list(map(_on_device, arguments, types))
            for block in range(grid[0]):
                self._clock.start_block(block)
                self._function(*values)
                self._engines.finish_block()

        return launch


def _on_device(argument: Any, integer: Any) -> Any:
    if isinstance(argument, GlobalArray):
        return Pointer(argument, np.zeros((), np.int64))
    if isinstance(argument, int | float):
        return Tensor(integer(argument) if isinstance(argument, int) else np.float32(argument))
    return argument


class _Language(SimpleNamespace):
    def __getattr__(self, name: str) -> Any:
        if name in dtypes.SIZES:
            return dtypes.numpy_type(name)
        if name.endswith("Layout"):
            return lambda *args, **kwargs: None
        raise AttributeError(f"the Gluon model has no gl.{name}")


def _elementwise(function: Callable[..., Any]) -> Callable[..., Tensor]:
    """Python numbers take the type of the other operand, or 32 bits if that is one too."""

    def apply(*operands: Any, propagate_nan: object = None) -> Tensor:
        result = function(*map(data_of, operands))
        if any(isinstance(value, Tensor) for value in operands[-2:]):
            return Tensor(result)
        return Tensor(result.astype(np.int32 if isinstance(operands[-1], int) else np.float32))

    return apply


def _constant_in_runs(tile: Tensor, runs: Sequence[int]) -> Tensor:
    for axis, run in enumerate(runs):
        firsts = tile.data.take(range(0, tile.data.shape[axis], run), axis)
        if not np.array_equal(firsts.repeat(run, axis), tile.data):
            raise ValueError(f"this is not constant in runs of {run}, as the hint promises")
    return tile


def _cast(value: Any, dtype: Any, bitcast: bool = False) -> Tensor:
    return Tensor(np.int32(value).view(dtype)) if bitcast else Tensor(data_of(value)).to(dtype)


def _multiply(a: Tensor, b: Tensor, total: Tensor) -> Tensor:
    return Tensor(product(a.data, b.data, total.data))


def _modules(engines: Engines, clock: Clock) -> SimpleNamespace:
    language = _Language(
        constexpr=None,
        int32=np.int32,
        int64=np.int64,
        static_range=range,
        program_id=lambda axis: Tensor(np.int32(clock.block if axis == 0 else 0)),
        arange=lambda start, stop, layout: Tensor(np.arange(start, stop, dtype=np.int32)),
        full=lambda shape, value, dtype, layout: Tensor(np.full(shape, data_of(value), dtype)),
        cast=_cast,
        div_rn=_elementwise(np.divide),
        convert_layout=lambda tile, layout: Tensor(tile.data),
        permute=lambda tile, order: Tensor(tile.data.transpose(order)),
        broadcast=lambda a, b: [Tensor(side) for side in np.broadcast_arrays(a.data, b.data)],
        maximum=_elementwise(np.maximum),
        minimum=_elementwise(np.minimum),
        where=_elementwise(np.where),
        max_constancy=_constant_in_runs,
        dot_fma=_multiply,
        load=lambda at, mask=True, other=0: Tensor(
            masked_read(at.array, at.offsets, data_of(mask), data_of(other))
        ),
        store=lambda at, tile, mask=True: masked_write(
            at.array, at.offsets, tile.data, data_of(mask)
        ),
        allocate_shared_memory=engines.allocate,
        barrier=engines.barrier,
    )
    ampere = SimpleNamespace(
        mma_v2=_multiply,
        async_copy=SimpleNamespace(
            async_load=engines.cp_async,
            commit_group=engines.commit_group,
            wait_group=engines.wait_group,
        ),
    )
    hopper = SimpleNamespace(
        fence_async_shared=engines.fence,
        warpgroup_mma=engines.warpgroup_mma,
        warpgroup_mma_wait=engines.warpgroup_mma_wait,
        tma=SimpleNamespace(async_load=engines.tma_load),
        mbarrier=_Language(
            init=engines.barrier_init,
            invalidate=engines.barrier_invalidate,
            expect=engines.barrier_expect,
            wait=engines.barrier_wait,
        ),
    )
    language.nvidia = SimpleNamespace(ampere=ampere, hopper=hopper)
    gluon = SimpleNamespace(
        jit=lambda **options: lambda function: _Jitted(function, engines, clock),
        language=language,
        nvidia=SimpleNamespace(hopper=SimpleNamespace(TensorDescriptor=Descriptor)),
    )
    return SimpleNamespace(
        experimental=SimpleNamespace(gluon=gluon),
        language=SimpleNamespace(PropagateNan=SimpleNamespace(ALL=None)),
    )
