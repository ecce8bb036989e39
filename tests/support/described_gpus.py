"""GPUs for a machine that has none."""

import pytest
import torch

from tokenloom.backends import devices
from tokenloom.backends.torch import guard


def pretend_gpus(monkeypatch: pytest.MonkeyPatch, *free_bytes: int) -> None:
    """Gives Tokenloom a GPU for each size, and no other. What it places on "cuda:N" runs in PyTorch on the CPU."""
    monkeypatch.setattr(devices, "gpu_count", lambda: len(free_bytes))
    monkeypatch.setattr(devices, "free_memory", lambda gpu: free_bytes[int(gpu.removeprefix("cuda:"))])
    monkeypatch.setattr(guard, "torch_device", lambda name: torch.device("cpu"))
