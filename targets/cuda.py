"""The few calls into NVIDIA's driver that detecting and launching need, without torch."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from tilepipe.errors import Error

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76
_SHARED_OPT_IN = 97
_POINTER_DEVICE_ORDINAL = 9


@cache
def _library() -> ctypes.CDLL | None:
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    return library if library.cuInit(0) == 0 else None


def call(name: str, *arguments: object) -> None:
    if (library := _library()) is None:
        raise Error("there is no NVIDIA GPU here; use k.simulate(...) to run on the CPU")
    if status := getattr(library, name)(*arguments):
        raise Error(f"the CUDA driver's {name} failed with status {status}")


def _ask(name: str, *arguments: object) -> int:
    answer = ctypes.c_int()
    call(name, ctypes.byref(answer), *arguments)
    return answer.value


def device_count() -> int:
    return _ask("cuDeviceGetCount") if _library() else 0


@cache
def capability(ordinal: int) -> tuple[int, int]:
    return device_attribute(ordinal, _CAPABILITY_MAJOR), device_attribute(
        ordinal, _CAPABILITY_MINOR
    )


def device_holding(address: int) -> int:
    return _ask("cuPointerGetAttribute", _POINTER_DEVICE_ORDINAL, ctypes.c_uint64(address))


def current_device() -> int:
    return _ask("cuCtxGetDevice")


def has_context() -> bool:
    context = ctypes.c_void_p()
    call("cuCtxGetCurrent", ctypes.byref(context))
    return bool(context)


def synchronize(stream: int) -> None:
    call("cuStreamSynchronize", ctypes.c_void_p(stream))


@cache
def _primary_context(ordinal: int) -> ctypes.c_void_p:
    context = ctypes.c_void_p()
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), _ask("cuDeviceGet", ordinal))
    return context


@contextmanager
def on_device(ordinal: int) -> Iterator[None]:
    """Make current the context that torch and CuPy use for this device."""
    call("cuCtxPushCurrent_v2", _primary_context(ordinal))
    try:
        yield
    finally:
        call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))


def device_attribute(ordinal: int, attribute: int) -> int:
    return _ask("cuDeviceGetAttribute", attribute, _ask("cuDeviceGet", ordinal))


def shared_after_opting_in(ordinal: int) -> int:
    return device_attribute(ordinal, _SHARED_OPT_IN)


def total_memory(ordinal: int) -> int:
    size = ctypes.c_size_t()
    call("cuDeviceTotalMem_v2", ctypes.byref(size), _ask("cuDeviceGet", ordinal))
    return size.value
