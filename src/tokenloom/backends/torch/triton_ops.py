"""The forward pass's operations as Triton kernels. Float matrices go to cuBLAS."""

import torch
from torch import Tensor
from triton import next_power_of_2

from tokenloom.backends.torch.kernels import norms, start
from tokenloom.backends.torch.kernels.attention import attend
from tokenloom.backends.torch.kernels.multiply import Target, finish, has_kernel, multiply
from tokenloom.backends.torch.ops import Epilogue, PagedLayer, TorchOps
from tokenloom.backends.torch.packed import Packed
from tokenloom.backends.torch.ranges import narrowed
from tokenloom.backends.torch.weights import Product
from tokenloom.models.architecture import Attention, Norm


class TritonOps(TorchOps):
    """Ops that a CUDA graph can capture, but for `experts`, `recur` and `latent_attention`."""

    def _normalise(self, x: Tensor, norm: Norm, factors: Tensor | None, bias: Tensor | None, after: Epilogue) -> Tensor:
        if norm.groups > 1:
            return super()._normalise(x, norm, factors, bias, after)
        width = x.shape[1] if factors is None else len(factors)
        out, block = torch.empty_like(x, dtype=after.dtype), next_power_of_2(width)
        if len(x):
            args = x, out, factors, bias, after.residual, width, norm.epsilon, norm.centred, block
            start(norms.normalise, (x.numel() // width,), *args, warps=min(16, max(1, block // 512)))
        return out

    def _multiply(self, x: Tensor, product: Product, after: Epilogue) -> Tensor:
        if not isinstance(product.weight, Packed) or not has_kernel(product.weight.format):
            return super()._multiply(x, product, after)
        x, scales = narrowed(x, self._tensors.dtype) if len(x) > 1 else (x, None)  # one token is multiplied in float32
        return multiply(x, product.weight, after, product.bias, scales)

    def _finish(self, sums: Tensor, bias: Tensor | None, after: Epilogue) -> Tensor:
        if not len(sums) or (bias is None and after.activation == "none" and not after.gated):
            return super()._finish(sums, bias, after)
        out = sums.new_empty(len(sums), sums.shape[1] // (1 + after.gated), dtype=after.dtype)
        return finish(sums[None], Target(out, bias, after.residual), after.activation, after.gated)

    def _attend(
        self, qkv: Tensor, attention: Attention, mixer: PagedLayer, rope: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        sees_ahead = attention.lookahead and any(run.work.extras and run.work.extras.blocks for run in self._batch.runs)
        if attention.indexer or sees_ahead:
            return super()._attend(qkv, attention, mixer, rope, dtype)
        return attend(qkv, attention, mixer, rope, self._batch, dtype)
