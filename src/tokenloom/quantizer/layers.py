"""The forward pass on whole windows in float32, with no cache. It can be differentiated."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial

import torch
from torch import Tensor
from torch.nn import functional

from tokenloom.backends.cpu.decoding import ngram_embeddings
from tokenloom.backends.cpu.runtime import Runtime
from tokenloom.backends.torch import functions
from tokenloom.backends.torch.constants import HeadParams, LatentParams, RecurrentParams, read_factors, read_vector
from tokenloom.backends.torch.indexer import chosen_keys
from tokenloom.backends.torch.recurrent import State, recur
from tokenloom.checkpoint.matrix import Matrix
from tokenloom.checkpoint.tensor import Tensor as StoredTensor
from tokenloom.errors import CheckpointError
from tokenloom.models import forward
from tokenloom.models.architecture import Architecture, Attention, Experts, Linear, Mlp, Norm, Recurrence, Update
from tokenloom.models.ngrams import NgramTable
from tokenloom.quantizer.calibration import TokenWindows
from tokenloom.quantizer.floats import float_runs
from tokenloom.quantizer.grids import Grid
from tokenloom.quantizer.output import Store

CHUNK_TOKENS = 1024
_HOST = torch.device("cpu")


def chunks(windows: int, length: int) -> list[slice]:
    """Divides the windows into the slices that are computed at a time."""
    run = max(1, CHUNK_TOKENS // length)
    return [slice(first, first + run) for first in range(0, windows, run)]


def check_finite(values: Tensor, what: str = "activations on the calibration text") -> Tensor:
    if values.numel() and not torch.stack(values.aminmax()).isfinite().all():  # which needs no copy of them
        raise CheckpointError(f"This model's {what} hold NaN or infinity, so it cannot be quantised. It may be damaged")
    return values


class DenseOps:
    """Ops on [windows, tokens, width] tensors. Weights are read at first use and then kept, so make one per layer.

    `caches` has the latest keys and values of each layer, side by side, for any later one that reads them.
    A matrix that has a grid in the `store` is read from there.
    """

    def __init__(
        self,
        runtime: Runtime,
        device: torch.device,
        ids: Tensor | None = None,
        dtype: torch.dtype = torch.float32,
        store: Store | None = None,
    ) -> None:
        self._runtime = runtime
        self._device = device
        self._ids = ids
        self._store = store
        self.dtype = dtype  # in which weights are kept and multiplied
        self.vectors = cache(partial(read_vector, device=device))
        self._factors = cache(partial(read_factors, device=device))
        self._heads = cache(lambda attention: HeadParams.of(attention, attention.window, runtime.powers, device))
        self._latents = cache(lambda latent: LatentParams.of(latent, runtime, device))
        self.weights: dict[Matrix, Tensor] = {}
        self.caches: dict[Attention, Tensor] = {}

    def _runs(self, matrix: Matrix) -> Iterator[Tensor]:
        if self._store is not None and matrix in self._store.grids:
            return (torch.from_numpy(run.weights()) for run in self._store.runs(matrix))
        return map(torch.from_numpy, float_runs(matrix))

    def read(self, matrix: Matrix, dtype: torch.dtype = torch.float32) -> Tensor:
        whole, first = torch.empty(matrix.shape, dtype=dtype, device=self._device), 0
        for run in self._runs(matrix):
            whole[first : (first := first + len(run))] = run
        return whole

    def weight(self, matrix: Matrix) -> Tensor:
        if matrix not in self.weights:
            self.weights[matrix] = self.read(matrix, torch.float32 if matrix.unrounded else self.dtype)
        return self.weights[matrix]

    def vector(self, stored: StoredTensor | None) -> Tensor | None:
        return self.vectors(stored) if stored else None

    def _look_up(self, table: Matrix, rows: Tensor) -> Tensor:
        found, first = torch.empty(*rows.shape, table.shape[1], dtype=torch.float32), 0
        for run in self._runs(table):
            within = (rows >= first) & (rows < first + len(run))
            found[within] = run[rows[within] - first]
            first += len(run)
        return found

    def embed(self, table: Matrix, positions: Matrix | None) -> Tensor:
        """Looks up the embeddings on the host, where the calibration set stays."""
        assert self._ids is not None
        x = self._look_up(table, self._ids)
        return x + self._look_up(positions, torch.arange(x.shape[1])) if positions else x

    def ngrams(self, table: NgramTable) -> Tensor:
        assert self._ids is not None
        spans = ((window, 0, len(window)) for window in self._ids.tolist())
        return torch.from_numpy(ngram_embeddings(table, spans, self._runtime)).view(*self._ids.shape, -1)

    def norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        return functions.normalise(x, norm, self._factors(norm), self.vector(norm.bias), residual)

    def product(self, x: Tensor, parts: Sequence[Linear]) -> list[Tensor]:
        weights = [self.weight(part.weight) for part in parts]
        inputs = {dtype: x.to(dtype) for dtype in {weight.dtype for weight in weights}}
        outputs = [functional.linear(inputs[weight.dtype], weight).float() for weight in weights]
        return [y + self.vectors(part.bias) if part.bias else y for y, part in zip(outputs, parts, strict=True)]

    def linear(
        self, x: Tensor, parts: Sequence[Linear], activation: str = "none", residual: Tensor | None = None
    ) -> Tensor:
        outputs = self.product(x, parts)
        y = functions.ACTIVATIONS[activation](torch.cat(outputs, -1) if len(parts) > 1 else outputs[0])
        return y if residual is None else y + residual

    def gated(self, x: Tensor, gate: Linear, up: Linear, activation: str, limit: float = 0.0) -> Tensor:
        gates, ups = self.product(x, (gate, up))
        return functions.gate(gates, ups, activation, limit)

    def updated(self, x: Tensor, out: Tensor, updates: Sequence[Update]) -> Tensor:
        return out  # no text here chooses an adapter

    def split(self, qkv: Tensor, attention: Attention) -> functions.Qkv:
        heads, positions = self._heads(attention), torch.arange(qkv.shape[1], device=self._device)
        qkv = functions.grown(qkv, positions, attention)
        split = functions.split_heads(qkv, attention, heads, functions.angles(positions, heads))
        if attention.source:
            keys, values = self.caches[attention.source].unflatten(-1, (2, -1, attention.head_dim)).unbind(-3)
            return split._replace(keys=keys, values=values)
        self.caches[attention] = torch.cat([split.keys, split.values], -2).flatten(-2)
        return split

    def attention(self, qkv: Tensor, attention: Attention, wanted_only: bool) -> Tensor:
        split, heads, chosen = self.split(qkv, attention), self._heads(attention), None
        if (indexer := attention.indexer) and split.indexing is not None:
            chosen = chosen_keys(
                split.indexing[..., : -indexer.dim], split.indexing[..., -indexer.dim :], indexer, heads
            )
        return split.gated(functions.attend(*split[:3], heads, attention.soft_cap, chosen))

    def latent_attention(self, queries: Tensor, key: Tensor, attention: Attention, wanted_only: bool) -> Tensor:
        """Its heads' matrices are never quantised: those of the keys are used transposed."""
        heads, matrices = self._heads(attention), self._latents(attention.latent)
        rope = functions.angles(torch.arange(key.shape[1], device=self._device), heads)
        split = functions.absorbed_heads(queries, key, attention, heads, matrices, rope)
        return functions.latent_outputs(functions.attend(*split[:3], heads, attention.soft_cap), matrices)

    def recur(self, inputs: Tensor, mixer: Recurrence) -> Tensor:
        device = self._device
        return recur(inputs, mixer, RecurrentParams.of(mixer, device), State.zeros(mixer, len(inputs), device))[0]

    def hidden(self, mlp: Mlp, x: Tensor) -> Tensor:
        """Returns the input of an expert's down projection."""
        if not mlp.gate:
            return self.linear(x, [mlp.up], mlp.activation)
        return self.gated(x, mlp.gate, mlp.up, mlp.activation, mlp.limit)

    def experts(self, x: Tensor, scores: Tensor, experts: Experts, residual: Tensor | None = None) -> Tensor:
        def run(mlp: Mlp, rows: Tensor) -> Tensor:
            return self.linear(self.hidden(mlp, rows), [mlp.down])

        total = functions.mix(x, scores, experts, self.vectors, run)
        return total if residual is None else total + residual

    combine = staticmethod(functions.combine)
    reordered = staticmethod(functions.reordered)
    joined = staticmethod(functions.joined)

    def columns(self, x: Tensor, start: int, count: int) -> Tensor:
        return x[..., start : start + count]

    def port(self, x: Tensor, index: int) -> Tensor:
        return x

    def wanted(self, x: Tensor) -> Tensor:
        return x


@dataclass(frozen=True)
class Calibration:
    """A model, the grids that its matrices are to get, and the windows of token ids to run it on."""

    model: Architecture
    grids: Mapping[Matrix, Grid]
    windows: TokenWindows
    runtime: Runtime
    device: torch.device
    dtype: torch.dtype = torch.float32  # of products

    @cached_property
    def cache_sources(self) -> set[Attention]:
        """The layers whose keys and values later layers read."""
        mixers = (layer.mixer for layer in self.model.layers)
        return {mixer.source for mixer in mixers if isinstance(mixer, Attention) and mixer.source}

    def ops(self, store: Store | None = None) -> DenseOps:
        return DenseOps(self.runtime, self.device, dtype=self.dtype, store=store)

    def embed(self, ids: Tensor, store: Store | None = None) -> Tensor:
        return forward.embed(DenseOps(self.runtime, _HOST, ids, store=store), self.model)

    def layer_inputs(self, ids: Tensor) -> Callable[[slice], Tensor] | None:
        """Returns a look-up of some windows' per-layer inputs, if the model has any. Each is read only once."""
        if table := self.model.ngrams:
            found = cache(lambda start, stop: DenseOps(self.runtime, _HOST, ids[start:stop]).ngrams(table))
            return lambda windows: found(windows.start, windows.stop).to(self.device)
        assert not self.model.positions or not self.model.layer_embedding
        distinct, places = ids.unique(return_inverse=True)
        inputs = forward.layer_inputs(DenseOps(self.runtime, _HOST, distinct[None]), self.model, None)
        return None if inputs is None else lambda windows: inputs[0, places[windows]].to(self.device)
