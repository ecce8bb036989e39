"""The forward pass's operations in plain PyTorch."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from tokenloom.backends.cpu.decoding import ngram_embeddings
from tokenloom.backends.cpu.runtime import Runtime
from tokenloom.backends.stages import PAGE_TOKENS
from tokenloom.backends.torch import extras, functions
from tokenloom.backends.torch.batch import Batch, SequenceRows
from tokenloom.backends.torch.constants import HeadParams, LatentParams, RecurrentParams
from tokenloom.backends.torch.indexer import chosen_keys
from tokenloom.backends.torch.packed import Packed
from tokenloom.backends.torch.ranges import narrowed
from tokenloom.backends.torch.recurrent import State, recur
from tokenloom.backends.torch.transfer import upload
from tokenloom.backends.torch.weights import DeviceWeights, Product, Weight
from tokenloom.checkpoint.matrix import Matrix
from tokenloom.models.architecture import Attention, Experts, Linear, Mlp, Norm, Recurrence, Update
from tokenloom.models.ngrams import NgramTable
from tokenloom.models.positions import Rope

DECODED_WEIGHTS = {"cpu": 2**20, "cuda": 2**25}  # at a time: within a CPU's cache, or enough to keep a GPU busy
SCORES = 2**24  # at a time. With a mask and grouped heads, PyTorch's attention on a GPU writes them all out
STATES = 16  # sequences that go through a recurrent layer at a time


@dataclass(frozen=True)
class PagedLayer:
    """An attention layer's KV cache, [keys or values, pages, PAGE_TOKENS, key_heads, head_dim], and its constants.

    With a `latent`, the cache has only keys.
    """

    cache: Tensor
    heads: HeadParams
    latent: LatentParams | None = None
    index_keys: Tensor | None = None  # an indexer's cache, [pages, PAGE_TOKENS, dim]


@dataclass(frozen=True)
class StageTensors:
    """All that a stage holds on its device. `wide` has the ids of the parts whose results stay in float32."""

    weights: DeviceWeights
    mixers: dict[Attention, PagedLayer]
    dtype: torch.dtype
    wide: Collection[int]
    recurrents: dict[Recurrence, tuple[RecurrentParams, State]]
    runtime: Runtime


class Epilogue(NamedTuple):
    """What follows a product or a norm: its result's type, an activation that may gate, and a residual to add."""

    dtype: torch.dtype
    activation: str = "none"
    gated: bool = False
    residual: Tensor | None = None


class TorchOps:
    """The Ops of one step. The residual stream and the logits are float32, and most else is in the stage's `dtype`."""

    def __init__(self, loaded: StageTensors, batch: Batch) -> None:
        self._tensors = loaded
        self._batch = batch
        self._ropes: dict[Rope | None, Tensor | None] = {}
        self._adapted: dict[tuple[int, bool], Tensor | None] = {}

    @cached_property
    def _has_extras(self) -> bool:
        return any(run.work.extras for run in self._batch.runs)

    def embed(self, table: Matrix, positions: Matrix | None) -> Tensor:
        x = _look_up(self._tensors.weights.tables[table], self._batch.ids)
        return x + _look_up(self._tensors.weights.tables[positions], self._batch.positions) if positions else x

    def port(self, x: Tensor, index: int) -> Tensor:
        return extras.port(x, index, self._batch) if self._has_extras else x

    def ngrams(self, table: NgramTable) -> Tensor:
        spans = ((run.work.tokens, run.work.start, run.work.count) for run in self._batch.runs)
        return torch.from_numpy(ngram_embeddings(table, spans, self._tensors.runtime)).to(self._batch.ids.device)

    def norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        weights, wide = self._tensors.weights, residual is not None or id(norm) in self._tensors.wide
        bias, dtype = weights.vectors[norm.bias] if norm.bias else None, torch.float32 if wide else self._tensors.dtype
        return self._normalise(x, norm, weights.factors[norm], bias, Epilogue(dtype, residual=residual))

    def linear(
        self, x: Tensor, parts: Sequence[Linear], activation: str = "none", residual: Tensor | None = None
    ) -> Tensor:
        wide = residual is not None or id(parts[0]) in self._tensors.wide
        dtype = torch.float32 if wide else x.dtype
        return self._products(x, tuple(parts), Epilogue(dtype, activation, residual=residual))

    def gated(self, x: Tensor, gate: Linear, up: Linear, activation: str) -> Tensor:
        dtype = torch.float32 if id(gate) in self._tensors.wide else x.dtype
        return self._products(x, (gate, up), Epilogue(dtype, activation, gated=True))

    def updated(self, x: Tensor, out: Tensor, updates: Sequence[Update]) -> Tensor:
        wide = Epilogue(torch.float32)
        for update in updates:
            if (rows := self._rows_with(update.adapter, len(x) < len(self._batch.ids))) is not None:
                added = self._products(self._products(x.index_select(0, rows), (update.a,), wide), (update.b,), wide)
                columns = slice(update.start, update.start + added.shape[1])
                out[rows, columns] = (out[rows, columns] + added).to(out.dtype)
        return out

    def attention(self, qkv: Tensor, attention: Attention, wanted_only: bool) -> Tensor:
        mixer = self._tensors.mixers[attention]
        qkv = functions.grown(qkv, self._batch.positions, attention)
        out = self._attend(qkv, attention, mixer, self._rope(attention), self._tensors.dtype)
        return self.wanted(out) if wanted_only else out

    def latent_attention(self, queries: Tensor, key: Tensor, attention: Attention, wanted_only: bool) -> Tensor:
        mixer = self._tensors.mixers[attention]
        assert mixer.latent
        split = functions.absorbed_heads(queries, key, attention, mixer.heads, mixer.latent, self._rope(attention))
        mixed = self._attend_heads(split, attention, mixer, torch.float32)
        out = functions.latent_outputs(self.wanted(mixed) if wanted_only else mixed, mixer.latent)
        return out.to(self._tensors.dtype)

    def recur(self, inputs: Tensor, mixer: Recurrence) -> Tensor:
        """Runs a recurrent layer, batching the sequences whose steps are alike, as when they decode."""
        alike: dict[tuple[int, int, bool], list[SequenceRows]] = {}
        for run in self._batch.runs:
            alike.setdefault((run.work.count, run.work.state_after, run.work.start == 0), []).append(run)
        outputs: dict[int, Tensor] = {}
        for runs in (every[at : at + STATES] for every in alike.values() for at in range(0, len(every), STATES)):
            outputs.update(zip((run.row for run in runs), self._recur(inputs, mixer, runs), strict=True))
        out = torch.cat([outputs[run.row] for run in self._batch.runs])
        return out if id(mixer) in self._tensors.wide else out.to(self._tensors.dtype)

    def experts(self, x: Tensor, scores: Tensor, experts: Experts, residual: Tensor | None = None) -> Tensor:
        total = functions.mix(x, scores, experts, self._tensors.weights.vectors.__getitem__, self._expert)
        return total if residual is None else total + residual

    combine = staticmethod(functions.combine)
    reordered = staticmethod(functions.reordered)
    joined = staticmethod(functions.joined)

    def columns(self, x: Tensor, start: int, count: int) -> Tensor:
        return x[:, start : start + count].contiguous()

    def wanted(self, x: Tensor) -> Tensor:
        return x if self._batch.wanted is None else x.index_select(0, self._batch.wanted)

    def _rows_with(self, adapter: int, wanted_only: bool) -> Tensor | None:
        """Returns the rows that chose an adapter, if any did."""
        if (adapter, wanted_only) not in self._adapted:
            works = (run.work for run in self._batch.runs)
            chosen = [work.adapter for work in works for _ in range(work.wanted if wanted_only else work.count)]
            rows = [row for row, own in enumerate(chosen) if own == adapter]
            self._adapted[adapter, wanted_only] = upload(rows, torch.int64, self._batch.ids.device) if rows else None
        return self._adapted[adapter, wanted_only]

    def _rope(self, attention: Attention) -> Tensor | None:
        if attention.rotary not in self._ropes:
            heads = self._tensors.mixers[attention].heads
            self._ropes[attention.rotary] = functions.angles(extras.positions(self._batch), heads)
        return self._ropes[attention.rotary]

    def _recur(self, inputs: Tensor, mixer: Recurrence, runs: Sequence[SequenceRows]) -> Tensor:
        (own, held), first = self._tensors.recurrents[mixer], runs[0].work
        rows = torch.stack([inputs[run.row : run.row + run.work.count] for run in runs])
        if first.start:
            state = State(*(torch.stack([part[run.work.state_from] for run in runs]) for part in held))
        else:
            state = State.zeros(mixer, len(runs), inputs.device)
        out, state = recur(rows[:, : first.state_after], mixer, own, state)
        for kept, part in zip(held, state, strict=True):
            kept[[run.work.state_to for run in runs]] = part
        if first.state_after == first.count:
            return out
        return torch.cat([out, recur(rows[:, first.state_after :], mixer, own, state)[0]], 1)

    def _expert(self, mlp: Mlp, x: Tensor) -> Tensor:
        if not mlp.gate:
            h = self.linear(x, [mlp.up], mlp.activation)
        elif mlp.limit:
            gates, ups = self._products(x, (mlp.gate, mlp.up), Epilogue(torch.float32)).chunk(2, 1)
            h = functions.gate(gates, ups, mlp.activation, mlp.limit).to(x.dtype)
        else:
            h = self.gated(x, mlp.gate, mlp.up, mlp.activation)
        return self._products(h, (mlp.down,), Epilogue(torch.float32))

    def _products(self, x: Tensor, parts: tuple[Linear, ...], after: Epilogue) -> Tensor:
        products = self._tensors.weights.products[parts]
        if len(products) == 1:
            return self._multiply(_ordered(x, products[0]), products[0], after)
        sums = [self._multiply(_ordered(x, each), each, Epilogue(after.dtype)) for each in products]
        return self._finish(torch.cat(sums, 1), None, after)

    def _normalise(self, x: Tensor, norm: Norm, factors: Tensor | None, bias: Tensor | None, after: Epilogue) -> Tensor:
        return functions.normalise(x, norm, factors, bias, after.residual).to(after.dtype)

    def _multiply(self, x: Tensor, product: Product, after: Epilogue) -> Tensor:
        weight, (x, scales) = product.weight, narrowed(x, self._tensors.dtype)
        if isinstance(weight, Packed):
            run = max(16, DECODED_WEIGHTS.get(x.device.type, 2**20) // weight.columns)
            runs = (weight[first : first + run].decode().to(x.dtype) for first in range(0, weight.rows, run))
            sums = torch.cat([matmul(x, decoded, after.dtype) for decoded in runs], 1)
        else:
            sums = matmul(x, weight.T.to(x.dtype), after.dtype)
        sums = sums if scales is None else sums.mul_(scales)
        return self._finish(sums, product.bias, after)

    def _finish(self, sums: Tensor, bias: Tensor | None, after: Epilogue) -> Tensor:
        dtype, activation, gated, residual = after
        y = sums if bias is None else sums + bias
        if gated:
            gate, up = y.chunk(2, 1)
            return functions.gate(gate, up, activation).to(dtype)
        y = functions.ACTIVATIONS[activation](y)
        return (y if residual is None else y + residual).to(dtype)

    def _attend(
        self, qkv: Tensor, attention: Attention, mixer: PagedLayer, rope: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        return self._attend_heads(functions.split_heads(qkv, attention, mixer.heads, rope), attention, mixer, dtype)

    def _attend_heads(
        self, split: functions.Qkv, attention: Attention, mixer: PagedLayer, dtype: torch.dtype
    ) -> Tensor:
        cache, heads, paging = mixer.cache, mixer.heads, self._batch.pagings[bool(mixer.heads.window)]
        largest = torch.finfo(cache.dtype).max
        if not attention.source:
            fresh = torch.stack([split.keys, split.values][: len(cache)]).clamp(-largest, largest)
            cache.flatten(1, 2)[:, paging.slots] = fresh.to(cache.dtype)
        if split.indexing is not None and mixer.index_keys is not None:
            mixer.index_keys.flatten(0, 1)[paging.slots] = split.indexing[:, -mixer.index_keys.shape[2] :]
        inner = torch.float32 if dtype == torch.float32 or heads.slopes is not None else cache.dtype
        outputs = []
        for row, page_start, work in self._batch.runs:
            end = work.start + work.count
            first = max(0, work.start + 1 - (heads.window or end))  # the first key that any query sees
            pages = paging.pages[page_start:][first // PAGE_TOKENS : -(-end // PAGE_TOKENS)]
            held = cache.index_select(1, pages).flatten(1, 2)[:, None, first % PAGE_TOKENS :]
            held = held[:, :, : end - first].to(inner)
            keys, values = held[0], held[-1, ..., : split.values.shape[-1]]
            seen, block = work.start - first, max(1, SCORES // (attention.heads * (end - first)))
            ahead = extras.keys_ahead(work) if attention.lookahead else []
            sizes = extras.chunk_sizes(work.count, block, ahead)
            for own in split.queries[None, row : row + work.count].to(inner).split_with_sizes(sizes, 1):
                seen, chosen = seen + own.shape[1], None
                reach = upload(ahead[: own.shape[1]], torch.int64, own.device) if ahead else None
                ahead = ahead[own.shape[1] :]
                if (indexer := attention.indexer) and split.indexing is not None and mixer.index_keys is not None:
                    asking = split.indexing[None, row : row + seen - work.start, : -indexer.dim][:, -own.shape[1] :]
                    chosen = chosen_keys(asking, mixer.index_keys[pages].flatten(0, 1)[None, :seen], indexer, heads)
                out = functions.attend(own, keys[:, :seen], values[:, :seen], heads, attention.soft_cap, chosen, reach)
                outputs.append(out[0])
        return split.gated(torch.cat(outputs)).to(dtype)


def matmul(x: Tensor, y: Tensor, dtype: torch.dtype) -> Tensor:
    """Multiplies into `dtype`. Sums that are wanted in float32 are never rounded to 16 bits on the way."""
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
