"""tilepipe: software pipelining for tile kernels, checked without the hardware."""

from __future__ import annotations

from math import inf
from typing import Any

from tilepipe import dtypes as _dtypes
from tilepipe.compiled import CompiledKernel
from tilepipe.definition import Kernel, kernel
from tilepipe.errors import CapacityError, Error, PerformanceWarning, RaceError, ScheduleError
from tilepipe.language import (
    abs,
    arange,
    atomic_add,
    cdiv,
    cumsum,
    exp,
    exp2,
    full,
    grid,
    load,
    log,
    maximum,
    minimum,
    pipeline,
    rsqrt,
    sigmoid,
    sqrt,
    step,
    store,
    tanh,
    where,
    zeros,
)
from tilepipe.targets.target import Target

__version__ = "0.1.0"

float16 = _dtypes.numpy_type("float16")
float32 = _dtypes.numpy_type("float32")
int8 = _dtypes.numpy_type("int8")
uint8 = _dtypes.numpy_type("uint8")
int32 = _dtypes.numpy_type("int32")
bfloat16: Any

__all__ = [
    "CapacityError",
    "CompiledKernel",
    "Error",
    "Kernel",
    "PerformanceWarning",
    "RaceError",
    "ScheduleError",
    "Target",
    "abs",
    "arange",
    "atomic_add",
    "bfloat16",
    "cdiv",
    "cumsum",
    "exp",
    "exp2",
    "float16",
    "float32",
    "full",
    "grid",
    "inf",
    "int8",
    "int32",
    "kernel",
    "load",
    "log",
    "maximum",
    "minimum",
    "pipeline",
    "rsqrt",
    "sigmoid",
    "sqrt",
    "step",
    "store",
    "tanh",
    "uint8",
    "where",
    "zeros",
]


_LAZY = {
    "TargetKind": "targets.kinds",
    "VirtualDevice": "targets.virtual_device",
    "list_tags": "targets.tags",
    "register_tag": "targets.tags",
    "compile": "importing",
    "Runtime": "devices.runtime",
    "NdArray": "devices.ndarray",
    "Queue": "devices.queues",
    "Event": "devices.queues",
    "RaceWarning": "devices.hazards",
    "stream": "devices.streaming",
}


def __getattr__(name: str) -> Any:
    if name == "bfloat16":
        return _dtypes.numpy_type(name)
    if name in _LAZY:
        import pkgutil

        return pkgutil.resolve_name(f"tilepipe.{_LAZY[name]}:{name}")
    raise AttributeError(f"module 'tilepipe' has no attribute {name!r}")
