"""The array that stands in for a tensor where PyTorch is not in use."""

from typing import Any, Self

import numpy as np

from tokenloom.compat._devices import Movable, check_device


class HostArray(np.ndarray[Any, Any], Movable):
    """A NumPy array that also takes a tensor's moves between devices, and stays where it is."""

    def to(self, device: object) -> Self:
        check_device(device)
        return self

    def numpy(self) -> "np.ndarray[Any, Any]":
        return np.asarray(self)
