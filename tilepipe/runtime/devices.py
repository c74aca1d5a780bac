"""Finds the GPU that a call's arrays are on, and the stream to launch on."""

from __future__ import annotations

import json
import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from typing import Any

from tilepipe.errors import Error
from tilepipe.runtime import dlpack
from tilepipe.runtime.arrays import Array, is_torch_tensor
from tilepipe.targets import cuda
from tilepipe.targets.target import config_for


@dataclass(frozen=True)
class Device:
    kind: str
    ordinal: int

    @property
    def architecture(self) -> str:
        if self.kind == "cuda":
            return "sm_{}{}".format(*cuda.capability(self.ordinal))
        return str(_torch().cuda.get_device_properties(self.ordinal).gcnArchName).partition(":")[0]

    def target(self) -> str:
        return _target_text(self.kind, self.architecture)

    def activate(self) -> AbstractContextManager[Any]:
        if self.kind == "cuda":
            return cuda.on_device(self.ordinal)
        return _torch().cuda.device(self.ordinal)  # type: ignore[no-any-return]


@cache
def _target_text(kind: str, architecture: str) -> str:
    return json.dumps(config_for(kind, architecture))


def _torch() -> Any:
    if (torch := sys.modules.get("torch")) is None:
        raise Error("launching on an AMD GPU needs torch; import it first")
    return torch


def device_of(arrays: Mapping[str, Array], way_out: str) -> Device:
    devices: dict[Device, str] = {}
    for name, array in arrays.items():
        if array.device not in ("cuda", "rocm"):
            missing = "" if cuda.device_count() else ", and there is no NVIDIA GPU here"
            raise Error(f"`{name}` is on the {array.device}, not on a GPU{missing}; {way_out}")
        if array.ordinal is not None:
            devices.setdefault(Device(array.device, array.ordinal), name)
        elif 0 not in array.shape:
            devices.setdefault(Device("cuda", cuda.device_holding(array.address)), name)
    if len(devices) > 1:
        first, second, *_ = devices.values()
        raise Error(f"`{first}` and `{second}` are on different devices; move them to one")
    return next(iter(devices), Device("cuda", 0))


def launch_stream(device: Device, arrays: Mapping[str, Array]) -> int:
    """The current stream of the arrays' library, ordered after the work that made them."""
    stream = _current_stream(device, [array.owner for array in arrays.values()])
    for name, array in arrays.items():
        if array.keep_alive is not None:
            default = dlpack.DEFAULT_STREAM if device.kind == "cuda" else 0
            dlpack.export(name, array.owner, stream=stream or default)
        elif not is_torch_tensor(array.owner):
            producer = _interface_stream(array.owner)
            if producer and producer != (stream or dlpack.DEFAULT_STREAM):
                cuda.synchronize(producer)
    return stream


def _interface_stream(owner: Any) -> int | None:
    stream: int | None = getattr(owner, "__cuda_array_interface__", {}).get("stream")
    return stream


def _current_stream(device: Device, owners: list[Any]) -> int:
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if not any(map(is_torch_tensor, owners)):
        if cupy is not None and any(isinstance(owner, cupy.ndarray) for owner in owners):
            return int(cupy.cuda.get_current_stream().ptr)
        if named := next(filter(None, map(_interface_stream, owners)), None):
            return named
    if torch is not None and torch.cuda.is_initialized():
        return int(torch.cuda.current_stream(device.ordinal).cuda_stream)
    return 0


def current_ordinal() -> int:
    """The NVIDIA GPU that this thread is using. torch switches contexts only when it must."""
    if (torch := sys.modules.get("torch")) is not None and torch.cuda.is_initialized():
        return int(torch.cuda.current_device())
    return cuda.current_device() if cuda.device_count() and cuda.has_context() else 0
