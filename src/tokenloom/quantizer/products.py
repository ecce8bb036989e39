"""PyTorch's fastest ways to multiply on the device at hand."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor


def _cpu_has(feature: str) -> bool:
    return bool(torch.cpu.get_capabilities().get(feature))


def quick_type(device: torch.device) -> torch.dtype:
    """Returns the type for products that need no more precision than a model had in training."""
    return torch.bfloat16 if device.type == "cpu" and _cpu_has("avx512_bf16") else torch.float32


def times(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    return (left.to(dtype) @ right.to(dtype)).float()


@contextlib.contextmanager
def quick_floats() -> Iterator[None]:
    """Moves float32 products from MKL, which is half as fast on a Zen 5, to oneDNN.

    The switch for that also lets oneDNN round them to bfloat16, but it does so only with AMX.
    """
    matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = matmul.fp32_precision
    if _cpu_has("avx512_bf16") and not _cpu_has("amx_bf16"):
        matmul.fp32_precision = "bf16"
    try:
        yield
    finally:
        matmul.fp32_precision = before
