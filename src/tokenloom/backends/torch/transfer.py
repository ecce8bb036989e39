"""Copies between Python's buffers and tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


def upload(values: Sequence[Any], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Copies values to a device, without waiting for the work that it already has."""
    return torch.tensor(values, dtype=dtype).to(device, non_blocking=True)


def from_bytes(data: Any, dtype: torch.dtype) -> Tensor:
    """Copies a buffer into a flat tensor on the CPU."""
    copied = np.frombuffer(data, np.uint8).copy()
    return torch.from_numpy(copied).view(dtype) if len(copied) else torch.empty(0, dtype=dtype)


def to_bytes(values: Tensor) -> memoryview:
    """Returns a tensor's values as float32 bytes."""
    return values.float().cpu().numpy().reshape(-1).view(np.uint8).data
