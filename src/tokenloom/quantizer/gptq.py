"""Quantises a model a layer at a time, aiming each matrix at the outputs of the unquantised model.

The calibration set takes two paths through each layer: the original one, and the one quantised so far.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple, Protocol

import numpy.typing as npt
import torch
from torch import Tensor

from tokenloom.backends.cpu.runtime import Runtime
from tokenloom.backends.torch import functions
from tokenloom.checkpoint.matrix import Matrix
from tokenloom.models import forward
from tokenloom.models.architecture import Architecture, Attention, DeltaNet, Experts, Linear, Mlp, Norm
from tokenloom.quantizer.grids import Grid, Rounded
from tokenloom.quantizer.hessian import Hessian, add_moments
from tokenloom.quantizer.layers import CHUNK_TOKENS, DenseOps, LayerInputs, cache_sources, check_finite, chunks
from tokenloom.quantizer.rounding import round_matrix

ORIGINAL, QUANTISED = 0, 1
_PULL = 0.5  # of the way to the least-squares fit. All the way would fit the calibration set's noise
_PRIOR = 0.25  # an expert's moments are mixed with those of so many uncorrelated tokens, for each of its inputs


class Kept(Protocol):
    """Finished matrices. One that is already there is not quantised again."""

    def get(self, matrix: Matrix, /) -> Rounded | None: ...

    def __setitem__(self, matrix: Matrix, rounded: Rounded, /) -> None: ...


@dataclass(frozen=True)
class Flow:
    """Activations, computed for a path and some windows when asked. Dear ones are stored before a second use."""

    at: Callable[[int, slice], Tensor]
    dear: bool = True


def _held(paths: Sequence[Tensor], device: torch.device) -> Flow:
    return Flow(lambda path, windows: paths[path][windows].to(device).float(), dear=False)


def _at(x: Flow | None, path: int, windows: slice) -> Tensor | None:
    return x.at(path, windows) if x else None


class _Sample(NamedTuple):
    """Some tokens' inputs to a product on each path, and the drift of the residual that is added to it."""

    original: Tensor
    quantised: Tensor
    drift: Tensor | None = None


@dataclass(frozen=True)
class _Job:
    grids: Mapping[Matrix, Grid]
    kept: Kept
    act_order: bool
    runtime: Runtime
    device: torch.device
    shape: tuple[int, int]  # windows, and tokens in each
    sources: set[Attention]
    caches: dict[Attention, Flow] = field(default_factory=dict)  # theirs


class _Quantising:
    """The Ops of one layer. A product's weights are quantised just before the quantised path first needs them."""

    def __init__(self, job: _Job) -> None:
        self._job = job
        self._paths = [DenseOps(job.runtime, job.device) for _ in (ORIGINAL, QUANTISED)]

    def embed(self, table: Matrix, positions: Matrix | None) -> Flow:
        raise AssertionError("a layer has no embedding")

    def norm(self, x: Flow, norm: Norm, residual: Flow | None = None) -> Flow:
        paths = self._paths

        def at(path: int, windows: slice) -> Tensor:
            return paths[path].norm(x.at(path, windows), norm, _at(residual, path, windows))

        return self.stored(Flow(at), torch.float32) if residual else Flow(at, x.dear)

    def linear(self, x: Flow, parts: Sequence[Linear], activation: str = "none", residual: Flow | None = None) -> Flow:
        inputs, paths = self._prepare(x, parts, residual), self._paths

        def at(path: int, windows: slice) -> Tensor:
            return paths[path].linear(inputs.at(path, windows), parts, activation, _at(residual, path, windows))

        return self.stored(Flow(at), torch.float32) if residual else Flow(at)

    def gated(self, x: Flow, gate: Linear, up: Linear, activation: str) -> Flow:
        inputs, paths = self._prepare(x, (gate, up), None), self._paths
        return Flow(lambda path, windows: paths[path].gated(inputs.at(path, windows), gate, up, activation))

    def attention(self, qkv: Flow, attention: Attention, wanted_only: bool) -> Flow:
        paths, caches = self._paths, self._job.caches

        def cached(path: int, windows: slice) -> Tensor:
            paths[path].split(qkv.at(path, windows), attention)
            return paths[path].caches[attention]

        def at(path: int, windows: slice) -> Tensor:
            if attention.source:
                paths[path].caches[attention.source] = caches[attention.source].at(path, windows)
            return paths[path].attention(qkv.at(path, windows), attention, False)

        if attention in self._job.sources:
            caches[attention] = self.stored(Flow(cached), torch.float32)
        return Flow(at)

    def delta(self, inputs: Flow, delta: DeltaNet) -> Flow:
        paths = self._paths
        return Flow(lambda path, windows: paths[path].delta(inputs.at(path, windows), delta))

    def experts(self, x: Flow, scores: Flow, experts: Experts, residual: Flow | None = None) -> Flow:
        """Each is calibrated on the tokens that the quantised path sends it."""
        paths, tokens = self._paths, self._computed(x, torch.bfloat16)
        every, scales = self._computed(scores, torch.float32), paths[ORIGINAL].vector(experts.scales)
        chosen, weights = functions.route(every[QUANTISED], experts, None if scales is None else scales.cpu())
        routed = {id(mlp): (rows, shares) for mlp, rows, shares in functions.by_expert(chosen, weights, experts)}
        unused = torch.empty(0, dtype=torch.int64), weights.new_empty(0, 1)
        for mlp in experts.mlps:
            self._quantise_expert(mlp, tokens.flatten(1, 2), *routed.get(id(mlp), unused))
        inputs, scored = _held(tokens.unbind(), self._job.device), _held(every.unbind(), self._job.device)

        def at(path: int, windows: slice) -> Tensor:
            added = _at(residual, path, windows)
            return paths[path].experts(inputs.at(path, windows), scored.at(path, windows), experts, added)

        return self.stored(Flow(at), torch.float32)

    def combine(
        self, x: Flow, activation: str = "none", times: Flow | None = None, plus: Flow | None = None, scale: float = 1.0
    ) -> Flow:
        def at(path: int, windows: slice) -> Tensor:
            others = _at(times, path, windows), _at(plus, path, windows)
            return functions.combine(x.at(path, windows), activation, *others, scale)

        return Flow(at)

    def columns(self, x: Flow, start: int, count: int) -> Flow:
        return Flow(lambda path, windows: x.at(path, windows)[..., start : start + count], x.dear)

    def wanted(self, x: Flow) -> Flow:
        return x

    def stored(self, x: Flow, dtype: torch.dtype) -> Flow:
        return _held(self._computed(x, dtype).unbind(), self._job.device) if x.dear else x

    def _computed(self, x: Flow, dtype: torch.dtype) -> Tensor:
        """[paths, windows, tokens, width]. On the host, so that a GPU holds only the layer."""
        paths = None
        for windows in chunks(*self._job.shape):
            for path in (ORIGINAL, QUANTISED):
                values = x.at(path, windows)
                paths = torch.empty(2, *self._job.shape, values.shape[-1], dtype=dtype) if paths is None else paths
                paths[path, windows] = values
        assert paths is not None
        return paths

    def _prepare(self, x: Flow, parts: Sequence[Linear], residual: Flow | None) -> Flow:
        """Quantises a product, and gives its inputs."""
        inputs = self.stored(x, torch.bfloat16)

        def sample(windows: slice) -> _Sample:
            original, quantised = (inputs.at(path, windows).flatten(0, 1) for path in (ORIGINAL, QUANTISED))
            if not residual:
                return _Sample(original, quantised)
            drift = (residual.at(ORIGINAL, windows) - residual.at(QUANTISED, windows)).flatten(0, 1)
            return _Sample(original, quantised, drift)

        self._quantise(parts, map(sample, chunks(*self._job.shape)), residual is not None)
        return inputs

    def _quantise_expert(self, mlp: Mlp, tokens: Tensor, rows: Tensor, shares: Tensor) -> None:
        """A token counts by its weight in the mixture. The fewer there are, the nearer this is to plain rounding."""
        device, energies = self._job.device, shares.double().square()
        count = max(1.0, float(energies.sum().square() / energies.square().sum().clamp(min=1e-300)))

        def samples(hidden: bool) -> Iterator[_Sample]:
            for first in range(0, len(rows), CHUNK_TOKENS):
                some = slice(first, first + CHUNK_TOKENS)
                pair = zip(self._paths, tokens[:, rows[some]].to(device).float(), strict=True)
                yield _Sample(*((ops.hidden(mlp, x) if hidden else x) * shares[some].to(device) for ops, x in pair))

        for parts, hidden in (mlp.parts[:-1], False), ([mlp.down], True):
            self._quantise(parts, samples(hidden), False, _PRIOR * parts[0].weight.shape[1] / count)

    def _quantise(self, parts: Sequence[Linear], samples: Iterable[_Sample], added: bool, doubt: float = 0.0) -> None:
        """`added` says whether the samples have drifts."""
        job = self._job
        done = {part.weight: job.kept.get(part.weight) for part in parts if part.weight in job.grids}
        if not all(done.values()):
            weights = torch.cat([self._paths[ORIGINAL].weight(part.weight) for part in parts]).T.contiguous()
            hessian, aims = self._aim(samples, weights, added, doubt)
            split = dict(zip((p.weight for p in parts), aims.split([p.weight.shape[0] for p in parts], 1), strict=True))
            for grid, run in groupby(done, job.grids.__getitem__):
                matrices, first = list(run), 0
                whole = round_matrix(torch.cat([split[matrix] for matrix in matrices], 1), hessian, grid)
                for matrix in matrices:
                    rows = slice(first, first := first + matrix.shape[0])
                    done[matrix] = job.kept[matrix] = Rounded(
                        grid, whole.codes[rows], whole.scales[rows], whole.zeros[rows]
                    )
        for matrix, rounded in done.items():
            assert rounded is not None
            self._paths[QUANTISED].weights[matrix] = torch.from_numpy(rounded.weights()).to(job.device)

    def _aim(self, samples: Iterable[_Sample], weights: Tensor, added: bool, doubt: float) -> tuple[Hessian, Tensor]:
        """The weights, [columns, rows], moved towards those that would undo the quantised path's drift."""
        columns, rows = weights.shape
        by_outputs = added or 2 * rows < columns  # whichever takes fewer products
        moments, drifts = (
            weights.new_zeros(columns, columns),
            weights.new_zeros(columns, rows if by_outputs else columns),
        )
        for original, inputs, carried in samples:
            drift = (original - inputs) @ weights if by_outputs else original - inputs
            if carried is not None:
                drift += carried
            add_moments(moments, inputs)
            drifts.addmm_(inputs.T, drift)
        hessian = Hessian.of(moments, self._job.act_order, doubt)
        fit = hessian.solve(drifts if by_outputs else drifts @ weights)
        return hessian, weights + _PULL * check_finite(fit, "activations on the calibration text")


def quantise(
    model: Architecture,
    grids: Mapping[Matrix, Grid],
    windows: "npt.NDArray[Any]",
    runtime: Runtime,
    device: torch.device,
    act_order: bool,
    kept: Kept,
    progress: Callable[[int, int], None],
) -> None:
    """Fills `kept` for every matrix that has a grid."""
    job = _Job(grids, kept, act_order, runtime, device, (len(windows), len(windows[0])), cache_sources(model))
    ids = torch.tensor(windows, dtype=torch.int64)
    x = _held([forward.embed(DenseOps(runtime, torch.device("cpu"), ids), model)] * 2, device)
    own = LayerInputs(model, ids, runtime, device)
    inputs = Flow(lambda path, windows: own[windows], dear=False) if model.layer_embedding else None
    for index, layer in enumerate(model.layers):
        progress(index, len(model.layers))
        ops = _Quantising(job)
        x = ops.stored(forward.run_layer(ops, layer, x, inputs=inputs), torch.float32)
    progress(len(model.layers), len(model.layers))
