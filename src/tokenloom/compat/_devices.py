"""Translates the scripts' device names and device maps into Tokenloom's."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Self

from tokenloom.backends import devices
from tokenloom.backends.devices import AUTO, CPU, DISK
from tokenloom.inputs import checks

DEFAULT_DEVICE = CPU  # the originals take a GPU, but our GPU path has not run on a real one

_DEVICE = re.compile(r"auto|\d+|(cpu|cuda|mps)(:\d+)?")
_MODULE = re.compile(r"(^$|tok_embeddings|norm|output|layers$|layers\.\d{1,9})(\.[a-z][a-z_0-9.]*)?")
STRATEGIES = ("balanced", "balanced_low_0", "sequential")


class Movable(ABC):
    @abstractmethod
    def to(self, device: object) -> Self: ...

    def cuda(self, device: object = None) -> Self:
        return self.to("cuda" if device is None else device)

    def cpu(self) -> Self:
        return self.to(CPU)


def is_device(value: object) -> bool:
    return _DEVICE.fullmatch(str(value)) is not None


def check_device(device: object, name: str = "device") -> str:
    """Normalises a device to "cpu", "auto", "mps" or "cuda:N", whether or not it exists. None is the CPU."""
    if device is not None and not is_device(device):
        checks.refuse(name, device, "a device such as 'cpu' or 'cuda:0'")
    kind, _, index = (CPU if device is None else str(device)).partition(":")
    if kind.isdecimal():
        kind, index = "cuda", kind
    return f"cuda:{int(index or 0)}" if kind == "cuda" else kind


def is_usable(device: str) -> bool:
    """Whether a model can be loaded on the device. "auto" counts only with a GPU to fill."""
    if device != AUTO and not devices.is_gpu(device):
        return device != "mps"
    try:
        return int(device.partition(":")[2] or 0) < devices.gpu_count()
    except (ImportError, OSError):  # a PyTorch that does not load
        return False


def from_accelerate(device_map: object) -> str | dict[str, str]:
    """Translates accelerate's `device_map` for Meta's modules into `load`'s `device` or `device_map`."""
    if not isinstance(device_map, Mapping):
        if device_map == DISK:
            return {"": DISK}
        return AUTO if device_map in STRATEGIES else check_device(device_map, "device_map")
    named: dict[str, str] = {}
    for key in sorted(device_map, key=lambda key: str(key).count(".")):  # a whole module outranks its pieces
        if not isinstance(key, str) or not (match := _MODULE.fullmatch(key)):
            checks.refuse("a key of device_map", key, "'tok_embeddings', 'layers', 'layers.N', 'norm', 'output' or ''")
        value = device_map[key]
        named.setdefault(match[1], DISK if value == DISK else check_device(value, f"device_map[{key!r}]"))
    rest = named.get("")
    parts = {
        "embedding": named.get("tok_embeddings", rest),
        "head": named.get("output", named.get("norm", rest)),
        "": named.get("layers", rest),
        **{key.removeprefix("layers."): device for key, device in named.items() if key.startswith("layers.")},
    }
    return {part: device for part, device in parts.items() if device}
