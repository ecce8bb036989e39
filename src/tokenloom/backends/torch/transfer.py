"""Between Python's buffers and tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


def upload(values: Sequence[Any], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Without waiting for the work that the device already has."""
    return torch.tensor(values, dtype=dtype).to(device, non_blocking=True)


def from_bytes(data: Any, dtype: torch.dtype) -> Tensor:
    """A flat copy, on the CPU."""
    copied = np.frombuffer(data, np.uint8).copy()
    return torch.from_numpy(copied).view(dtype) if len(copied) else torch.empty(0, dtype=dtype)


def to_bytes(values: Tensor) -> memoryview:
    """As float32."""
    return values.float().cpu().numpy().reshape(-1).view(np.uint8).data
