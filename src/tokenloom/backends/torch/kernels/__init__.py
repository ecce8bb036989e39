"""Triton kernels: `products`, `paged` and `norms` are device code, and the other modules launch it."""

from typing import Any


def start(kernel: Any, grid: tuple[int, ...], *args: object, warps: int = 4, stages: int = 1) -> None:
    """Launches a kernel with fused multiply-adds, which Triton 3.10 no longer makes unless it is asked to."""
    kernel[grid](*args, num_warps=warps, num_stages=stages, enable_fp_fusion=True)
