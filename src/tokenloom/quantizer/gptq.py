"""Quantises a model a layer at a time, aiming each matrix at the outputs of the unquantised model.

The calibration set takes two paths through each layer: the original one, and the one quantised so far.
"""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from tokenloom.backends.torch import functions
from tokenloom.checkpoint.matrix import Matrix
from tokenloom.models import forward
from tokenloom.models.architecture import Attention, Experts, Layer, Linear, Mlp, MoeBlock, Norm, Recurrence, Update
from tokenloom.models.lora.saved_tables import Floats
from tokenloom.models.ngrams import NgramTable
from tokenloom.quantizer.calibration import StepProgress
from tokenloom.quantizer.fisher import Fisher
from tokenloom.quantizer.floats import float_runs
from tokenloom.quantizer.grids import Rounded
from tokenloom.quantizer.hessian import Hessian, add_moments
from tokenloom.quantizer.layers import CHUNK_TOKENS, Calibration, chunks
from tokenloom.quantizer.output import Store
from tokenloom.quantizer.passes import exactly
from tokenloom.quantizer.products import times
from tokenloom.quantizer.rounding import round_matrix, round_plainly

ORIGINAL, QUANTISED = 0, 1
_SINK = 0.5  # most heads rest on a window's first token, so its key and value count as this share of the window's
_LOUD = 2.0  # a token's result counts for less once it is so many times the usual size
_SKETCH = 64  # random directions, along which that size is estimated


@dataclass(frozen=True)
class Activations:
    """Lazy activations, computed for a path and some windows when asked. Costly ones are stored before a second use."""

    at: Callable[[int, slice], Tensor]
    costly: bool = True


def _held(paths: Sequence[Tensor], device: torch.device) -> Activations:
    return Activations(lambda path, windows: paths[path][windows].to(device).float(), costly=False)


class _Sample(NamedTuple):
    """Some tokens' inputs to a product on each path, and the original's residual and its drift, if one is added."""

    original: Tensor
    quantised: Tensor
    residual: Tensor | None = None
    drift: Tensor | None = None


def _normed_products(layer: Layer) -> Iterator[Linear]:
    """Yields the products whose results go straight into a norm, as Gemma's do."""
    if layer.mixer and layer.after_mixer:
        yield layer.mixer.output
    if isinstance(layer.mlp, Mlp) and layer.after_mlp:
        yield layer.mlp.down
    if isinstance(layer.mlp, MoeBlock) and layer.mlp.shared and layer.mlp.after_shared:
        yield layer.mlp.shared.down


def _quietened(samples: Iterable[_Sample], weights: Tensor) -> Iterator[_Sample]:
    """Scales down the tokens whose results are far larger than the rest, as the next norm will.

    In many models a few are a hundred times as large. The Hessian and the fit would serve only them.
    """
    generator = torch.Generator().manual_seed(0)
    directions = torch.randn(weights.shape[1], _SKETCH, generator=generator, dtype=torch.float32).to(weights.device)
    sketch = weights @ directions
    for original, quantised, residual, drift in samples:
        results = original @ sketch if residual is None else (original @ sketch).addmm_(residual, directions)
        sizes = results.norm(dim=1, keepdim=True)
        limit = _LOUD * sizes.median()
        gains = torch.where((sizes > limit) & (limit > 0), limit / sizes, 1)
        yield _Sample(original * gains, quantised * gains, None, None if drift is None else drift * gains)


class _GptqOps:
    """The Ops of one layer. A product's weights are quantised just before the quantised path first needs them."""

    def __init__(
        self,
        calibration: Calibration,
        act_order: bool,
        store: Store,
        caches: dict[Attention, Activations],
        fisher: Fisher | None = None,
    ) -> None:
        self._grids, self._device, self._shape = calibration.grids, calibration.device, calibration.windows.shape
        self._act_order, self._store, self._dtype = act_order, store, calibration.dtype
        self._sources, self._caches = calibration.cache_sources, caches  # KV caches that later layers read
        self._tokens, self._fisher = calibration.windows.size, fisher
        self._attended = {part for attention in calibration.model.attentions for part in attention.qkv}
        self._normed = {part for layer in calibration.model.layers for part in _normed_products(layer)}
        self._paths = [calibration.ops(), calibration.ops(store)]

    def embed(self, table: Matrix, positions: Matrix | None) -> Activations:
        raise AssertionError("a layer has no embedding")

    def ngrams(self, table: NgramTable) -> Activations:
        raise AssertionError("a layer has no embedding")

    def _lazy(self, op: str, *args: object, costly: bool = True) -> Activations:
        """Returns a method of DenseOps on either path, with any lazy arguments computed for the same windows."""
        paths = self._paths

        def at(path: int, windows: slice) -> Tensor:
            method: Callable[..., Tensor] = getattr(paths[path], op)
            return method(*(arg.at(path, windows) if isinstance(arg, Activations) else arg for arg in args))

        return Activations(at, costly)

    def norm(self, x: Activations, norm: Norm, residual: Activations | None = None) -> Activations:
        if residual:
            return self.stored(self._lazy("norm", x, norm, residual), torch.float32)
        return self._lazy("norm", x, norm, costly=x.costly)

    def linear(
        self, x: Activations, parts: Sequence[Linear], activation: str = "none", residual: Activations | None = None
    ) -> Activations:
        out = self._lazy("linear", self._prepare(x, parts, residual), parts, activation, residual)
        return self.stored(out, torch.float32) if residual else out

    def gated(self, x: Activations, gate: Linear, up: Linear, activation: str) -> Activations:
        return self._lazy("gated", self._prepare(x, (gate, up), None), gate, up, activation)

    def attention(self, qkv: Activations, attention: Attention, wanted_only: bool) -> Activations:
        paths, caches = self._paths, self._caches

        def cached(path: int, windows: slice) -> Tensor:
            paths[path].split(qkv.at(path, windows), attention)
            return paths[path].caches[attention]

        def at(path: int, windows: slice) -> Tensor:
            if attention.source:
                paths[path].caches[attention.source] = caches[attention.source].at(path, windows)
            return paths[path].attention(qkv.at(path, windows), attention, False)

        if attention in self._sources:
            caches[attention] = self.stored(Activations(cached), torch.float32)
        return Activations(at)

    def latent_attention(
        self, queries: Activations, key: Activations, attention: Attention, wanted_only: bool
    ) -> Activations:
        return self._lazy("latent_attention", queries, key, attention, False)

    def recur(self, inputs: Activations, mixer: Recurrence) -> Activations:
        return self._lazy("recur", inputs, mixer)

    def experts(
        self, x: Activations, scores: Activations, experts: Experts, residual: Activations | None = None
    ) -> Activations:
        """Quantises each expert on the tokens that the quantised path routes to it, and then runs the MoE."""
        paths, tokens = self._paths, self._computed(x, torch.bfloat16)
        every = self._computed(scores, torch.float32)
        chosen, weights = functions.route(every[QUANTISED], experts, paths[ORIGINAL].vectors)
        routed = {id(mlp): (rows, shares) for mlp, rows, shares in functions.by_expert(chosen, weights, experts)}
        unused = torch.empty(0, dtype=torch.int64), weights.new_empty(0, 1)
        for mlp in experts.mlps:
            self._quantise_expert(mlp, tokens.flatten(1, 2), *routed.get(id(mlp), unused))
        inputs, scored = _held(tokens.unbind(), self._device), _held(every.unbind(), self._device)
        return self.stored(self._lazy("experts", inputs, scored, experts, residual), torch.float32)

    def updated(self, x: Activations, out: Activations, updates: Sequence[Update]) -> Activations:
        return out  # no text here chooses an adapter

    def combine(
        self,
        x: Activations,
        activation: str = "none",
        times: Activations | None = None,
        plus: Activations | None = None,
        scale: float = 1.0,
    ) -> Activations:
        return self._lazy("combine", x, activation, times, plus, scale)

    def columns(self, x: Activations, start: int, count: int) -> Activations:
        return self._lazy("columns", x, start, count, costly=x.costly)

    def reordered(self, x: Activations, columns: "array[int]") -> Activations:
        return self._lazy("reordered", x, columns, costly=x.costly)

    def joined(self, left: Activations, right: Activations) -> Activations:
        return self._lazy("joined", left, right, costly=left.costly or right.costly)

    def wanted(self, x: Activations) -> Activations:
        return x

    def stored(self, x: Activations, dtype: torch.dtype) -> Activations:
        return _held(self._computed(x, dtype).unbind(), self._device) if x.costly else x

    def _computed(self, x: Activations, dtype: torch.dtype) -> Tensor:
        """Computes all of [paths, windows, tokens, width] into host memory, so that a GPU holds only the layer."""
        paths = None
        for windows in chunks(*self._shape):
            for path in (ORIGINAL, QUANTISED):
                values = x.at(path, windows)
                paths = torch.empty(2, *self._shape, values.shape[-1], dtype=dtype) if paths is None else paths
                paths[path, windows] = values
        assert paths is not None
        return paths

    def _prepare(self, x: Activations, parts: Sequence[Linear], residual: Activations | None) -> Activations:
        """Quantises the matrices of a product, and returns its stored inputs."""
        inputs, gains = self.stored(x, torch.bfloat16), torch.ones(self._shape[1], 1, dtype=torch.float32)
        gains[0] = (_SINK * len(gains)) ** 0.5

        def sample(windows: slice) -> _Sample:
            pair = (inputs.at(path, windows) for path in (ORIGINAL, QUANTISED))
            if parts[0] in self._attended:
                pair = (each * gains.to(self._device) for each in pair)
            original, quantised = (each.flatten(0, 1) for each in pair)
            if not residual:
                return _Sample(original, quantised)
            wanted, found = (residual.at(path, windows).flatten(0, 1) for path in (ORIGINAL, QUANTISED))
            return _Sample(original, quantised, wanted, wanted - found)

        self._quantise(parts, map(sample, chunks(*self._shape)), residual is not None, self._tokens)
        return inputs

    def _quantise_expert(self, mlp: Mlp, tokens: Tensor, rows: Tensor, shares: Tensor) -> None:
        """Quantises an expert, weighing tokens by their routing weights. With few tokens it nears plain rounding."""
        device, energies = self._device, shares.double().square()
        count = max(1.0, float(energies.sum().square() / energies.square().sum().clamp(min=1e-300)))

        def samples(hidden: bool) -> Iterator[_Sample]:
            for first in range(0, len(rows), CHUNK_TOKENS):
                some = slice(first, first + CHUNK_TOKENS)
                pair = zip(self._paths, tokens[:, rows[some]].to(device).float(), strict=True)
                yield _Sample(*((ops.hidden(mlp, x) if hidden else x) * shares[some].to(device) for ops, x in pair))

        for parts, hidden in (mlp.parts[:-1], False), ([mlp.down], True):
            self._quantise(parts, samples(hidden), False, count)

    def _quantise(self, parts: Sequence[Linear], samples: Iterable[_Sample], added: bool, tokens: float) -> None:
        """Quantises the parts that are not in the store. `added` says whether the samples carry a residual's drift."""
        matrices = [part.weight for part in parts if part.weight in self._grids]
        if all(matrix in self._store for matrix in matrices):
            return
        for path in self._paths:  # the earlier products' outputs are stored by now
            path.weights.clear()
        weights = torch.cat([self._paths[ORIGINAL].read(part.weight) for part in parts]).T.contiguous()
        widths = {self._grids[matrix].group_width(len(weights)) for matrix in matrices}
        if added or parts[0] in self._normed:
            samples = _quietened(samples, weights)
        by_outputs = added or 2 * weights.shape[1] < len(weights)  # whichever takes fewer products
        hessian, drifts = self._moments(samples, len(weights), weights if by_outputs else None, widths, tokens)
        weights += hessian.cautious_fit(drifts if by_outputs else drifts @ weights)
        del drifts
        targets = dict(
            zip(
                (part.weight for part in parts), weights.split([part.weight.shape[0] for part in parts], 1), strict=True
            )
        )
        for grid, run in groupby(matrices, self._grids.__getitem__):
            alike, first = list(run), 0
            if self._fisher and all(map(self._fisher.has, alike)):
                whole = self._fisher.round(alike, [targets[matrix] for matrix in alike], hessian, grid)
            else:
                whole = round_matrix(torch.cat([targets[matrix] for matrix in alike], 1), hessian, grid)
            for matrix in alike:
                self._store.put(matrix, [whole.take(slice(first, first := first + matrix.shape[0]))])

    def _moments(
        self, samples: Iterable[_Sample], columns: int, weights: Tensor | None, widths: set[int], tokens: float
    ) -> tuple[Hessian, Tensor]:
        """Returns the Hessian, and the inputs' products with the quantised path's drift.

        That is the drift of the outputs of `weights`, [columns, rows], or else of the inputs themselves. The products
        are summed apart for two halves of the tokens.
        """
        moments = torch.zeros(columns, columns, dtype=torch.float32, device=self._device)
        drifts = moments.new_zeros(2, *(moments if weights is None else weights).shape)
        quick = None if weights is None else weights.to(self._dtype)
        for original, inputs, _, carried in samples:
            drift = original - inputs if quick is None else times(original - inputs, quick, self._dtype)
            if carried is not None:
                drift += carried
            add_moments(moments, inputs)
            for half, x, y in zip(drifts, inputs.tensor_split(2), drift.tensor_split(2), strict=True):
                half += times(x.T, y, self._dtype)
        return Hessian.of(moments, self._act_order, widths, tokens), drifts

    def quantise_head(self, x: Activations, head: Matrix, is_tied: bool) -> None:
        """Takes a run of rows at a time. A tied head is an embedding too, so it must not move to undo the drift."""
        grid, columns = self._grids[head], head.shape[1]
        pairs = ([x.at(path, at).flatten(0, 1) for path in (ORIGINAL, QUANTISED)] for at in chunks(*self._shape))
        hessian, drifts = self._moments(
            (_Sample(*pair) for pair in pairs), columns, None, {grid.group_size}, self._tokens
        )
        pull = None if is_tied else hessian.cautious_fit(drifts)

        def rounded(rows: Floats) -> Rounded:
            weights = torch.from_numpy(rows).to(self._device).T
            return round_matrix(weights if pull is None else weights.addmm(pull, weights), hessian, grid)

        self._store.put(head, map(rounded, float_runs(head)))


def quantise(
    calibration: Calibration, act_order: bool, store: Store, progress: StepProgress, fisher: Fisher | None = None
) -> None:
    """Fills `store` with every matrix that has a grid."""
    model, ids = calibration.model, torch.tensor(calibration.windows, dtype=torch.int64)
    assert model.head
    head, steps = model.head.weight, len(model.layers) + (model.head.weight in store.grids)
    round_without_inputs([table for table in model.tables if table is not head], store)
    is_tied = head is model.embedding
    x = _held([calibration.embed(ids), calibration.embed(ids, None if is_tied else store)], calibration.device)
    own, caches = calibration.layer_inputs(ids), dict[Attention, Activations]()
    inputs = Activations(lambda path, windows: own(windows), costly=False) if own else None
    for index, layer in enumerate(model.layers):
        progress(index, steps)
        ops = _GptqOps(calibration, act_order, store, caches, fisher)
        x = ops.stored(forward.run_layer(ops, layer, x, inputs=inputs), torch.float32)
    if head in store.grids and head not in store:
        progress(len(model.layers), steps)
        ops = _GptqOps(exactly(calibration), act_order, store, caches)
        ops.quantise_head(forward.final(ops, model, x), head, is_tied)
    progress(steps, steps)


def round_without_inputs(matrices: Iterable[Matrix], store: Store) -> None:
    """Stores those of these matrices that are yet to be quantised."""
    for matrix in matrices:
        if (grid := store.grids.get(matrix)) and matrix not in store:
            store.put(matrix, (round_plainly(torch.from_numpy(run).T, grid) for run in float_runs(matrix)))
