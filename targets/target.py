"""`Target`: the chip to compile for, described as TVM describes one."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self

from tilepipe.errors import InvalidValueError, suggestion

# For each kind: the option that names the architecture, its default, and the warp size.
_KINDS = {"cuda": ("arch", "sm_80", 32), "rocm": ("mcpu", "gfx942", 64)}

_entered: ContextVar[tuple[Target, ...]] = ContextVar("targets", default=())


@cache
def _chips() -> Any:
    return json.loads(Path(__file__).with_name("chips.json").read_text())


@dataclass(frozen=True)
class TargetKind:
    name: str


class Target:
    """Made from a tag, a kind's name, a dict or its JSON text, or another Target.

    Target("nvidia/nvidia-h100")
    Target({"kind": "cuda", "arch": "sm_86"})
    Target({"tag": "nvidia/nvidia-h100", "queues": ["cp.async"]})

    Inside `with target:` it is the default for compiling, in that thread.
    """

    __module__ = "tilepipe"

    def __init__(self, target: Target | str | Mapping[str, Any]) -> None:
        config = _expand(target)
        self.kind = TargetKind(config.pop("kind"))
        self.tag: str = config.pop("tag", "")
        key, default, warp_size = _KINDS[self.kind.name]
        for option in config.keys() - {key, "queues", "thread_warp_size"}:
            hint = suggestion(str(option), [key, "queues"])
            raise InvalidValueError(f"a {self.kind.name} target has no option {option!r}; {hint}")
        attrs = {key: default, "thread_warp_size": warp_size, **config}
        self.attrs: Mapping[str, Any] = MappingProxyType(attrs)
        _check(self)

    def export(self) -> dict[str, Any]:
        """A dict from which this target can be made again."""
        return {"kind": self.kind.name, "tag": self.tag, **self.attrs}

    @staticmethod
    def current(allow_none: bool = True) -> Target | None:
        """The target of the innermost `with`."""
        if entered := _entered.get():
            return entered[-1]
        if allow_none:
            return None
        raise InvalidValueError("there is no current target; enter one: `with tp.Target(...):`")

    def __enter__(self) -> Self:
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        _entered.set(_entered.get()[:-1])

    def __str__(self) -> str:
        return json.dumps(self.export(), separators=(",", ":"))

    __repr__ = __str__


def _expand(target: object) -> dict[str, Any]:
    tags = _chips()["tags"]
    if isinstance(target, Target):
        return target.export()
    if isinstance(target, str) and target.lstrip().startswith("{"):
        try:
            target = json.loads(target)
        except ValueError as error:
            raise InvalidValueError(f"the target is not valid JSON: {error}") from None
    if isinstance(target, str):
        if target not in tags and target not in _KINDS:
            hint = suggestion(target, [*tags, *_KINDS])
            raise InvalidValueError(f"unknown target {target!r}; {hint}")
        return dict(tags.get(target, {"kind": target}))
    if not isinstance(target, Mapping):
        raise InvalidValueError(f"a target is a tag, a kind or a dict, not {target!r}")
    config = dict(target)
    if "kind" not in config:
        if "tag" not in config:
            raise InvalidValueError('a target needs a "kind" or a "tag"')
        config = _expand(str(config["tag"])) | config
    if str(config["kind"]) not in _KINDS:
        hint = suggestion(str(config["kind"]), _KINDS)
        raise InvalidValueError(f"unknown kind of target {config['kind']!r}; {hint}")
    return config


def config_for(kind: str, architecture_name: str) -> dict[str, Any]:
    """The dict for one architecture, under the option that its kind uses."""
    return {"kind": kind, _KINDS[kind][0]: architecture_name}


def architecture(target: Target) -> str:
    """Such as `sm_90` or `gfx942`. Code for `sm_90` always uses the features of `sm_90a`."""
    name = str(target.attrs[_KINDS[target.kind.name][0]])
    return name.removesuffix("a") if target.kind.name == "cuda" else name


def _check(target: Target) -> None:
    kind = target.kind.name
    known = [name for name, chip in _chips()["architectures"].items() if chip["kind"] == kind]
    if (name := architecture(target)) not in known:
        raise InvalidValueError(f"{name} is not supported; choose from {', '.join(known)}")
    if target.attrs["thread_warp_size"] != _KINDS[kind][2]:
        raise InvalidValueError(f"the warps of {name} have {_KINDS[kind][2]} threads")
    available = _chips()["architectures"][name]["queues"]
    queues = target.attrs.get("queues", available)
    if not isinstance(queues, list | tuple) or any(queue not in available for queue in queues):
        raise InvalidValueError(f"the queues of {name} are a list drawn from {available}")


def hardware(target: Target) -> dict[str, Any]:
    """What passes need to know about the chip: the options of its `#vdev.target`."""
    chip = _chips()["architectures"][architecture(target)]
    return {
        "arch": architecture(target),
        "warp_size": target.attrs["thread_warp_size"],
        # Bytes for one block. Both vendors give it 65,536 registers per 32 lanes, or more.
        "scopes": {"shared": chip["shared"], "local": 65536 * 4},
        "queues": list(target.attrs.get("queues", chip["queues"])),
    }
