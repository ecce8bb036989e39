"""Imported only for a caller who hands over or asks for a tensor."""

import importlib
from typing import Any

from tokenloom.compat._arrays import is_device

torch: Any = importlib.import_module("torch")  # hidden from the type checker, which must not need it


def _reachable(argument: object) -> object:
    wants_cuda = is_device(argument) and not str(argument).startswith(("cpu", "mps"))
    return "cpu" if wants_cuda and not torch.cuda.is_available() else argument


class HostTensor(torch.Tensor):  # type: ignore[misc]
    """A tensor that stays on the CPU when it is sent to a GPU that is not there."""

    def to(self, *args: Any, **kwargs: Any) -> Any:
        return super().to(*map(_reachable, args), **{name: _reachable(value) for name, value in kwargs.items()})

    def cuda(self, device: object = None) -> Any:
        return self.to("cuda" if device is None else device)
