"""Runs plain Triton source in Triton's interpreter, with checked memory and a correct bfloat16.

The interpreter ignores `num_stages`, so a loop that is left to Triton's pipeliner runs in order.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from tilepipe import dtypes, emitted
from tilepipe.errors import Error, RaceError
from tilepipe.sim.gpu.memory import ADDRESS_BITS, Clock, GlobalArray, masked_read, masked_write

try:
    import triton.language as tl
    from triton.runtime import interpreter
    from triton.runtime.jit import KernelInterface
except ImportError:
    raise Error("simulating the triton back end needs Triton, which runs on Linux") from None

_BUILDER = interpreter.interpreter_builder


def run(source: str, arguments: Sequence[Any], clock: Clock) -> None:
    arrays = [argument for argument in arguments if isinstance(argument, GlobalArray)]
    with emitted.TRITON_LOCK:
        namespace = emitted.execute(source)
        for name, value in list(namespace.items()):
            if isinstance(value, KernelInterface):
                namespace[name] = _Interpreted(value.fn)
        with (
            _replaced(_BUILDER, **_memory(arrays, clock), **_arithmetic()),
            _replaced(interpreter, _patch_lang_tensor=_with_index(interpreter._patch_lang_tensor)),
        ):
            namespace["launch"](*arguments)


@contextmanager
def _replaced(owner: object, **attributes: Any) -> Iterator[None]:
    saved = dict(vars(owner))
    vars(owner).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            delattr(owner, name)
        vars(owner).update({name: saved[name] for name in attributes if name in saved})


class _Interpreted:
    def __init__(self, function: Any) -> None:
        self._interpreted = interpreter.InterpretedFunction(function)
        self._annotations = function.__annotations__

    def __getitem__(self, grid: tuple[int]) -> Callable[..., None]:
        def launch(*arguments: Any, **options: Any) -> None:
            names = self._interpreted.arg_names
            # The rewriter is called directly, since `rewrite` would keep the function for ever.
            executor = interpreter.GridExecutor(
                self._interpreted.rewriter.rewrite_ast(), names, grid
            )
            # These two stage torch tensors on the host, where ours already are.
            executor._init_args_hst = lambda args, kwargs: (args, kwargs)
            executor._restore_args_dev = lambda *ignored: None
            executor(*(self._typed(name, value) for name, value in zip(names, arguments)))

        return launch

    def _typed(self, name: str, value: Any) -> Any:
        if not isinstance(value, int | float):
            return value
        dtype = tl.float32 if isinstance(value, float) else self._annotations.get(name, tl.int32)
        data = np.array([value], interpreter._get_np_dtype(dtype))
        return tl.tensor(interpreter.TensorHandle(data, dtype), dtype)


def _with_index(patch: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
    """Triton 3.6 converts a loop's bound in a way that NumPy 2.4 refuses."""

    def patched(tensor: Any, scope: Any) -> None:
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    return patched


def _memory(arrays: Sequence[GlobalArray], clock: Clock) -> dict[str, Callable[..., Any]]:
    set_grid_index = _BUILDER.set_grid_idx

    def resolve(pointers: Any) -> tuple[GlobalArray, Any]:
        addresses = pointers.data.astype(np.int64)
        for array in arrays:
            if array.data_ptr() >> ADDRESS_BITS == int(addresses.flat[0]) >> ADDRESS_BITS:
                return array, (addresses - array.data_ptr()) // array.element_size()
        raise RaceError("access out of bounds: this pointer is in no array")

    def load(pointers: Any, mask: Any, other: Any, *options: Any) -> Any:
        array, offsets = resolve(pointers)
        fill = 0 if other is None else other.data.view(array.dtype)
        element = pointers.get_element_ty()
        values = masked_read(array, offsets, mask.data, fill)
        return interpreter.TensorHandle(values.view(interpreter._get_np_dtype(element)), element)

    def store(pointers: Any, values: Any, mask: Any, *options: Any) -> None:
        array, offsets = resolve(pointers)
        masked_write(array, offsets, values.data.view(array.dtype), mask.data)

    def start_block(x: int, y: int, z: int) -> None:
        set_grid_index(x, y, z)
        clock.start_block(x)

    return {
        "create_masked_load": load,
        "create_masked_store": store,
        "create_barrier": clock.barrier,
        "set_grid_idx": start_block,
    }


def _arithmetic() -> dict[str, Callable[..., Any]]:
    """The interpreter keeps bfloat16 as uint16: it multiplies those bits and truncates casts."""

    def values_of(handle: Any) -> Any:
        is_bf16 = handle.dtype.scalar == tl.bfloat16
        return handle.data.view(dtypes.numpy_type("bfloat16")) if is_bf16 else handle.data

    def handle_of(values: Any, dtype: Any) -> Any:
        if dtype == tl.bfloat16:
            values = values.astype(dtypes.numpy_type("bfloat16")).view(np.uint16)
        return interpreter.TensorHandle(values.astype(interpreter._get_np_dtype(dtype)), dtype)

    def cast(source: Any, type_: Any, *rounding: Any) -> Any:
        return handle_of(values_of(source), type_.scalar)

    def dot(a: Any, b: Any, total: Any, *options: Any) -> Any:
        lhs, rhs = (values_of(factor).astype(np.float32) for factor in (a, b))
        return handle_of(total.data + lhs @ rhs, total.dtype.scalar)

    def checked(divide: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        def apply(a: Any, b: Any) -> Any:
            if not b.data.all():
                raise ZeroDivisionError("integer division by zero")
            return divide(a, b)

        return apply

    return {
        **dict.fromkeys(
            ("create_fp_ext", "create_fp_trunc", "create_fp_to_fp", "create_si_to_fp"), cast
        ),
        "create_dot": dot,
        "create_sdiv": checked(_BUILDER.create_sdiv),
        "create_srem": checked(_BUILDER.create_srem),
        "get_bf16": lambda value: handle_of(np.array([value], np.float32), tl.bfloat16),
    }
