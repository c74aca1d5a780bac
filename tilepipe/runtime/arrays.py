"""One description for the arrays of NumPy, torch, CuPy and any other library, without a copy."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilepipe import dtypes
from tilepipe.errors import Error
from tilepipe.runtime import dlpack


@dataclass(frozen=True)
class Array:
    """It has the methods of a torch tensor that an emitted `launch` calls."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In elements."""
    dtype: str
    device: str = "cpu"
    ordinal: int | None = 0
    """Which device of its kind; None until the driver is asked."""
    writable: bool = True
    owner: Any = field(default=None, repr=False)
    """What the user passed."""
    keep_alive: Any = field(default=None, repr=False)

    def data_ptr(self) -> int:
        return self.address

    def stride(self, axis: int | None = None) -> Any:
        return self.strides if axis is None else self.strides[axis]

    def element_size(self) -> int:
        return dtypes.SIZES[self.dtype]

    def as_numpy(self) -> NDArray[Any]:
        """A view of the same memory. For a device's array, only its addresses mean anything."""
        size = self.element_size()
        interface = {
            "version": 3,
            "shape": self.shape,
            "typestr": f"<u{size}",
            "data": (self.address or size, not self.writable),
            "strides": tuple(stride * size for stride in self.strides),
        }
        bits = np.asarray(SimpleNamespace(__array_interface__=interface, array=self))
        view: NDArray[Any] = bits.view(dtypes.numpy_type(self.dtype))
        return view


def byte_extent(array: Array) -> tuple[int, int]:
    """The lowest address of an array that is not empty, and the one past its highest."""
    reaches = [s * (n - 1) * array.element_size() for s, n in zip(array.strides, array.shape)]
    start = array.address + sum(min(reach, 0) for reach in reaches)
    return start, start + sum(map(abs, reaches)) + array.element_size()


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(max(n, 1) for n in shape[axis + 1 :]) for axis in range(len(shape)))


def is_torch_tensor(value: object) -> bool:
    return (torch := sys.modules.get("torch")) is not None and isinstance(value, torch.Tensor)


def describe_array(name: str, value: Any) -> Array | None:
    """None if `value` is no array."""
    if isinstance(value, Array):
        return value
    if isinstance(value, np.ndarray):
        _check_dtype(name, str(value.dtype))
        strides = _in_elements(name, value.strides, value.itemsize)
        address, read_only = value.__array_interface__["data"]
        return Array(
            address, value.shape, strides, value.dtype.name, "cpu", 0, not read_only, value
        )
    if is_torch_tensor(value):
        return _from_torch(name, value)
    interface = getattr(value, "__cuda_array_interface__", None)
    if interface is not None and (
        interface["typestr"][1] == "f" or not hasattr(value, "__dlpack__")
    ):
        dtype = _check_dtype(name, str(np.dtype(interface["typestr"])))
        if interface.get("mask") is not None:
            raise Error(f"`{name}` is a masked array; pass its data")
        shape, given = tuple(interface["shape"]), interface.get("strides")
        strides = _in_elements(name, given, dtypes.SIZES[dtype]) if given else row_major(shape)
        address, read_only = interface["data"]
        return Array(address, shape, strides, dtype, "cuda", None, not read_only, value)
    if hasattr(value, "__dlpack__"):
        tensor = dlpack.read(name, value)
        dtype, strides = _check_dtype(name, tensor.dtype), tensor.strides or row_major(tensor.shape)
        location = tensor.device, tensor.ordinal
        return Array(
            tensor.address,
            tensor.shape,
            strides,
            dtype,
            *location,
            tensor.writable,
            value,
            tensor.capsule,
        )
    return None


def _from_torch(name: str, value: Any) -> Array:
    torch = sys.modules["torch"]
    dtype, device = _check_dtype(name, dtypes.name_of(value.dtype)), value.device
    if value.layout != torch.strided or value.is_neg():
        raise Error(f"`{name}` is not a plain strided tensor; call .to_dense() or .resolve_neg()")
    kind = "rocm" if device.type == "cuda" and torch.version.hip else device.type
    shape, strides = tuple(value.shape), tuple(value.stride())
    return Array(value.data_ptr(), shape, strides, dtype, kind, device.index or 0, True, value)


def _check_dtype(name: str, dtype: str) -> str:
    if dtype not in dtypes.SIZES:
        raise Error(f"`{name}` has dtype {dtype}; convert it to one of {', '.join(dtypes.SIZES)}")
    return dtype


def _in_elements(name: str, strides: Sequence[int], size: int) -> tuple[int, ...]:
    if any(stride % size for stride in strides):
        raise Error(f"the strides of `{name}` are not whole elements; pass a copy of it")
    return tuple(stride // size for stride in strides)
