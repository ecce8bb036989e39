"""The forward pass's operations as Triton kernels. Float matrices go to cuBLAS."""

import torch
from torch import Tensor
from triton import next_power_of_2

from tokenloom.backends.torch.kernels import norms, start
from tokenloom.backends.torch.kernels.attention import attend
from tokenloom.backends.torch.kernels.multiply import Target, finish, multiply
from tokenloom.backends.torch.ops import Mixer, TorchOps
from tokenloom.backends.torch.packed import Packed
from tokenloom.backends.torch.ranges import narrowed
from tokenloom.backends.torch.weights import Product
from tokenloom.models.architecture import Attention, Norm


class TritonOps(TorchOps):
    """Only `experts` waits for the device and only `delta` reads `Batch.runs`. All else can be captured as a graph."""

    def _normalise(
        self,
        x: Tensor,
        norm: Norm,
        factors: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        dtype: torch.dtype,
    ) -> Tensor:
        width = x.shape[1] if factors is None else len(factors)
        out, block = torch.empty_like(x, dtype=dtype), next_power_of_2(width)
        if len(x):
            args = x, out, factors, bias, residual, width, norm.epsilon, norm.centred, block
            start(norms.normalise, (x.numel() // width,), *args, warps=min(16, max(1, block // 512)))
        return out

    def _multiply(
        self, x: Tensor, product: Product, activation: str, gated: bool, residual: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        if not isinstance(product.weight, Packed):
            return super()._multiply(x, product, activation, gated, residual, dtype)
        x, scales = narrowed(x, self._loaded.dtype) if len(x) > 1 else (x, None)  # one token is multiplied in float32
        return multiply(x, product.weight, product.bias, activation, gated, residual, scales, dtype=dtype)

    def _finish(
        self,
        sums: Tensor,
        bias: Tensor | None,
        activation: str,
        gated: bool,
        residual: Tensor | None,
        dtype: torch.dtype,
    ) -> Tensor:
        if not len(sums) or (bias is None and activation == "none" and not gated):
            return super()._finish(sums, bias, activation, gated, residual, dtype)
        out = sums.new_empty(len(sums), sums.shape[1] // (1 + gated), dtype=dtype)
        return finish(sums[None], Target(out, bias, residual), activation, gated)

    def _attend(
        self, qkv: Tensor, attention: Attention, mixer: Mixer, turns: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        return attend(qkv, attention, mixer, turns, self._batch, dtype)
