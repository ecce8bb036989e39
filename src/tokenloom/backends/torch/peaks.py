"""Measures a GPU's memory bandwidth, which bounds decoding."""

import time

import torch

from tokenloom.backends import devices
from tokenloom.backends.torch.guard import TorchGuard
from tokenloom.inputs.sizes import format_bytes

_COPIES = 8  # timed together, so that waiting for the device is a small part


def copy_bandwidth(gpu: str) -> float:
    """Measures the most bytes read and written a second, by copying between buffers too large for any cache."""
    guard, size = TorchGuard(gpu, torch.get_num_threads()), min(2**30, devices.free_memory(gpu) // 3)

    def seconds(source: torch.Tensor, target: torch.Tensor) -> float:
        target[0].item()  # waits for the device
        start = time.perf_counter()
        for _ in range(_COPIES):
            target.copy_(source)
        target[0].item()
        return (time.perf_counter() - start) / _COPIES

    def best() -> float:
        source, target = (torch.rand(max(size // 4, 1), device=guard.device) for _ in range(2))
        return 2 * source.nbytes / min(seconds(source, target) for _ in range(4))

    return guard.run(best, lambda: f"taking {format_bytes(2 * size)} to measure bandwidth", "Lower <opt:cache_bytes>")
