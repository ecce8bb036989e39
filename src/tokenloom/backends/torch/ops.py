"""The forward pass's operations in plain PyTorch."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tokenloom.backends.memory import PAGE_TOKENS
from tokenloom.backends.torch import functions
from tokenloom.backends.torch.batch import Batch
from tokenloom.backends.torch.packed import Packed
from tokenloom.backends.torch.weights import Product, Weight, Weights
from tokenloom.checkpoint.matrix import Matrix
from tokenloom.models.architecture import Attention, Linear, Norm
from tokenloom.models.positions import Rotary

DECODED_WEIGHTS = {"cpu": 2**20, "cuda": 2**25}  # at a time: within a CPU's cache, or enough to keep a GPU busy
SCORES = 2**24  # at a time. With a mask and grouped heads, PyTorch's attention on a GPU writes them all out


@dataclass(frozen=True)
class Mixer:
    """What one attention layer keeps. The cache is [keys or values, pages, PAGE_TOKENS, key_heads, head_dim]."""

    cache: Tensor
    frequencies: Tensor | None
    slopes: Tensor | None


@dataclass(frozen=True)
class Loaded:
    """`mixers` goes by the identity of each Attention, whose hash would be slow."""

    weights: Weights
    mixers: dict[int, Mixer]
    dtype: torch.dtype
    head: Linear


class TorchOps:
    """For one step. The residual stream and the logits are float32, and all between is in the stage's `dtype`."""

    def __init__(self, loaded: Loaded, batch: Batch) -> None:
        self._loaded = loaded
        self._batch = batch
        self._turns: dict[Rotary, Tensor] = {}

    def embed(self, table: Matrix, positions: Matrix | None) -> Tensor:
        x = _look_up(self._loaded.weights.tables[table], self._batch.ids)
        return x + _look_up(self._loaded.weights.tables[positions], self._batch.positions) if positions else x

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        vectors = self._loaded.weights.vectors
        return self._normalise(x, norm, vectors[norm.weight], vectors[norm.bias] if norm.bias else None)

    def linear(
        self, x: Tensor, parts: Sequence[Linear], activation: str = "none", residual: Tensor | None = None
    ) -> Tensor:
        wide = residual is not None or parts[0] is self._loaded.head
        return self._products(x, tuple(parts), activation, False, residual, torch.float32 if wide else x.dtype)

    def gated(self, x: Tensor, gate: Linear, up: Linear, activation: str) -> Tensor:
        return self._products(x, (gate, up), activation, True, None, x.dtype)

    def attention(self, qkv: Tensor, attention: Attention, wanted_only: bool) -> Tensor:
        mixer, turns = self._loaded.mixers[id(attention)], None
        if attention.rotary and mixer.frequencies is not None and (turns := self._turns.get(attention.rotary)) is None:
            turns = self._turns[attention.rotary] = functions.angles(self._batch.positions, mixer.frequencies)
        out = self._attend(qkv, attention, mixer, turns)
        return self.wanted(out) if wanted_only else out

    def wanted(self, x: Tensor) -> Tensor:
        return x if self._batch.wanted is None else x.index_select(0, self._batch.wanted)

    def _products(
        self,
        x: Tensor,
        parts: tuple[Linear, ...],
        activation: str,
        gated: bool,
        residual: Tensor | None,
        dtype: torch.dtype,
    ) -> Tensor:
        products = self._loaded.weights.products[parts]
        if len(products) == 1:
            return self._multiply(_ordered(x, products[0]), products[0], activation, gated, residual, dtype)
        sums = [self._multiply(_ordered(x, each), each, "none", False, None, dtype) for each in products]
        return self._finish(torch.cat(sums, 1), None, activation, gated, residual, dtype)

    def _normalise(self, x: Tensor, norm: Norm, weight: Tensor, bias: Tensor | None) -> Tensor:
        return functions.normalise(x, norm, weight, bias).to(self._loaded.dtype)

    def _multiply(
        self, x: Tensor, product: Product, activation: str, gated: bool, residual: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        weight = product.weight
        if isinstance(weight, Packed):
            run = max(16, DECODED_WEIGHTS.get(x.device.type, 2**20) // weight.columns)
            runs = (weight[first : first + run].decode().to(x.dtype) for first in range(0, weight.rows, run))
            sums = torch.cat([matmul(x, decoded, dtype) for decoded in runs], 1)
        else:
            sums = matmul(x, weight.T, dtype)
        return self._finish(sums, product.bias, activation, gated, residual, dtype)

    def _finish(
        self,
        sums: Tensor,
        bias: Tensor | None,
        activation: str,
        gated: bool,
        residual: Tensor | None,
        dtype: torch.dtype,
    ) -> Tensor:
        y = sums if bias is None else sums + bias
        if gated:
            gate, up = y.chunk(2, 1)
            return (functions.ACTIVATIONS[activation](gate) * up).to(dtype)
        y = functions.ACTIVATIONS[activation](y)
        return (y if residual is None else y + residual).to(dtype)

    def _attend(self, qkv: Tensor, attention: Attention, mixer: Mixer, turns: Tensor | None) -> Tensor:
        batch, cache = self._batch, mixer.cache
        queries, keys, values = functions.split_heads(qkv, attention, turns)
        largest = torch.finfo(cache.dtype).max
        cache.flatten(1, 2)[:, batch.slots] = torch.stack([keys, values]).clamp(-largest, largest).to(cache.dtype)
        inner = torch.float32 if qkv.dtype == torch.float32 or mixer.slopes is not None else cache.dtype
        outputs = []
        for run in batch.runs:
            end = run.start + run.count
            pages = batch.pages[run.page_start :][: -(-end // PAGE_TOKENS)]
            keys, values = cache.index_select(1, pages).flatten(1, 2)[:, None, :end].to(inner)
            seen, block = run.start, max(1, SCORES // (attention.heads * end))
            for own in queries[None, run.row : run.row + run.count].to(inner).split(block, 1):
                seen += own.shape[1]
                outputs.append(functions.attend(own, keys[:, :seen], values[:, :seen], mixer.slopes)[0])
        return torch.cat(outputs).to(qkv.dtype)


def matmul(x: Tensor, y: Tensor, dtype: torch.dtype) -> Tensor:
    """Sums that are wanted in float32 are never rounded to 16 bits on the way."""
    if not len(x):
        return x.new_empty(0, y.shape[1], dtype=dtype)
    if dtype == x.dtype:
        return x @ y
    return torch.mm(x, y, out_dtype=dtype) if x.is_cuda else x.to(dtype) @ y.to(dtype)


def _look_up(table: Weight, rows: Tensor) -> Tensor:
    return table[rows].decode().T.contiguous() if isinstance(table, Packed) else table.index_select(0, rows).float()


def _ordered(x: Tensor, product: Product) -> Tensor:
    if product.order is not None:
        x = x.index_select(1, product.order)
    return x if product.padding is None else x.masked_fill_(product.padding, 0)
