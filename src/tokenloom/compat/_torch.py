"""PyTorch tensors, imported only for a caller who hands over or asks for a tensor."""

import importlib
from typing import Any

from tokenloom.compat._devices import check_device, is_device

torch: Any = importlib.import_module("torch")  # hidden from the type checker, which must not need it


def _reachable(argument: object) -> object:
    if not isinstance(argument, str | int | torch.device) or not is_device(argument):
        return argument
    kind, _, index = check_device(argument).partition(":")
    if kind == "cuda":
        return argument if torch.cuda.is_available() and int(index) < torch.cuda.device_count() else "cpu"
    return argument if kind == "mps" and torch.backends.mps.is_available() else "cpu"


class HostTensor(torch.Tensor):  # type: ignore[misc]
    """A tensor that stays on the CPU when it is sent to a GPU that is not there."""

    def to(self, *args: Any, **kwargs: Any) -> Any:
        return super().to(*map(_reachable, args), **{name: _reachable(value) for name, value in kwargs.items()})

    def cuda(self, device: object = None, non_blocking: bool = False) -> Any:
        return self.to("cuda" if device is None else device, non_blocking=non_blocking)
