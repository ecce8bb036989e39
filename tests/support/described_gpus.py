"""GPUs for a machine that has none."""

import pytest
import torch

from tokenloom.backends import devices
from tokenloom.backends.torch import guard


def pretend_gpus(monkeypatch: pytest.MonkeyPatch, *free_bytes: int) -> None:
    """Gives Tokenloom a GPU for each size, and no other. What it places on "cuda:N" runs in PyTorch on the CPU."""
    monkeypatch.setattr(devices, "gpu_count", lambda: len(free_bytes))
    monkeypatch.setattr(devices, "free_memory", lambda gpu: free_bytes[int(gpu.removeprefix("cuda:"))])
    redirect_torch(monkeypatch, "cpu")


def redirect_torch(monkeypatch: pytest.MonkeyPatch, device: str) -> None:
    """Runs on `device` whatever Tokenloom places in PyTorch."""
    fixed = property(lambda self: torch.device(device), lambda self, asked: None)
    monkeypatch.setattr(guard.TorchGuard, "device", fixed, raising=False)
