"""tilepipe: software pipelining for tile kernels, checked without the hardware."""

from __future__ import annotations

from math import inf
from typing import Any

from tilepipe import dtypes as _dtypes
from tilepipe.compiled import CompiledKernel
from tilepipe.definition import Kernel, kernel
from tilepipe.errors import CapacityError, Error, RaceError, ScheduleError
from tilepipe.language import (
    cdiv,
    full,
    grid,
    load,
    maximum,
    minimum,
    pipeline,
    step,
    store,
    zeros,
)
from tilepipe.targets.target import Target

__version__ = "0.1.0"

float16 = _dtypes.numpy_type("float16")
float32 = _dtypes.numpy_type("float32")
bfloat16: Any

__all__ = [
    "CapacityError",
    "CompiledKernel",
    "Error",
    "Kernel",
    "RaceError",
    "ScheduleError",
    "Target",
    "bfloat16",
    "cdiv",
    "float16",
    "float32",
    "full",
    "grid",
    "inf",
    "kernel",
    "load",
    "maximum",
    "minimum",
    "pipeline",
    "step",
    "store",
    "zeros",
]


def __getattr__(name: str) -> Any:
    if name == "bfloat16":
        return _dtypes.numpy_type(name)
    raise AttributeError(f"module 'tilepipe' has no attribute {name!r}")
