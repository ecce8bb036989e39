"""Quantises a model a layer at a time, aiming each matrix at the outputs of the unquantised model.

The calibration set takes two paths through each layer: the original one, and the one quantised so far.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Protocol

import numpy.typing as npt
import torch
from torch import Tensor

from tokenloom.backends.cpu.runtime import Runtime
from tokenloom.checkpoint.matrix import Matrix
from tokenloom.models import forward
from tokenloom.models.architecture import Architecture, Attention, Linear, Norm
from tokenloom.quantizer.grids import Grid, Rounded
from tokenloom.quantizer.hessian import Hessian, add_moments
from tokenloom.quantizer.layers import DenseOps, check_finite, chunks
from tokenloom.quantizer.rounding import round_matrix

ORIGINAL, QUANTISED = 0, 1
_PULL = 0.5  # of the way to the least-squares fit. All the way would fit the calibration set's noise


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


@dataclass(frozen=True)
class _Job:
    grids: Mapping[Matrix, Grid]
    kept: Kept
    act_order: bool
    runtime: Runtime
    device: torch.device
    shape: tuple[int, int]  # windows, and tokens in each


class _Quantising:
    """The Ops of one layer. A product's weights are quantised just before the quantised path first needs them."""

    def __init__(self, job: _Job) -> None:
        self._job = job
        self._paths = [DenseOps(job.runtime, job.device) for _ in (ORIGINAL, QUANTISED)]

    def embed(self, table: Matrix, positions: Matrix | None) -> Flow:
        raise AssertionError("a layer has no embedding")

    def norm(self, x: Flow, norm: Norm) -> Flow:
        paths = self._paths
        return Flow(lambda path, windows: paths[path].norm(x.at(path, windows), norm), x.dear)

    def linear(self, x: Flow, parts: Sequence[Linear], activation: str = "none", residual: Flow | None = None) -> Flow:
        inputs, paths = self._quantise(x, parts, residual), self._paths

        def at(path: int, windows: slice) -> Tensor:
            added = residual.at(path, windows) if residual else None
            return paths[path].linear(inputs.at(path, windows), parts, activation, added)

        return self.stored(Flow(at), torch.float32) if residual else Flow(at)

    def gated(self, x: Flow, gate: Linear, up: Linear, activation: str) -> Flow:
        inputs, paths = self._quantise(x, (gate, up), None), self._paths
        return Flow(lambda path, windows: paths[path].gated(inputs.at(path, windows), gate, up, activation))

    def attention(self, qkv: Flow, attention: Attention, wanted_only: bool) -> Flow:
        paths = self._paths
        return Flow(lambda path, windows: paths[path].attention(qkv.at(path, windows), attention, False))

    def wanted(self, x: Flow) -> Flow:
        return x

    def stored(self, x: Flow, dtype: torch.dtype) -> Flow:
        """On the host, so that a GPU holds only the layer."""
        if not x.dear:
            return x
        paths = None
        for windows in chunks(*self._job.shape):
            for path in (ORIGINAL, QUANTISED):
                values = x.at(path, windows)
                paths = torch.empty(2, *self._job.shape, values.shape[-1], dtype=dtype) if paths is None else paths
                paths[path, windows] = values
        assert paths is not None
        return _held(paths.unbind(), self._job.device)

    def _quantise(self, x: Flow, parts: Sequence[Linear], residual: Flow | None) -> Flow:
        job, x = self._job, self.stored(x, torch.bfloat16)
        done = {part.weight: job.kept.get(part.weight) for part in parts if part.weight in job.grids}
        if not all(done.values()):
            weights = torch.cat([self._paths[ORIGINAL].weight(part.weight) for part in parts]).T.contiguous()
            hessian, aims = self._aim(x, weights, residual)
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
        return x

    def _aim(self, x: Flow, weights: Tensor, residual: Flow | None) -> tuple[Hessian, Tensor]:
        """The weights, [columns, rows], moved towards those that would undo the quantised path's drift."""
        columns, rows = weights.shape
        by_outputs = residual is not None or 2 * rows < columns  # whichever takes fewer products
        moments, drifts = (
            weights.new_zeros(columns, columns),
            weights.new_zeros(columns, rows if by_outputs else columns),
        )
        for windows in chunks(*self._job.shape):
            inputs = x.at(QUANTISED, windows).flatten(0, 1)
            drift = x.at(ORIGINAL, windows).flatten(0, 1) - inputs
            drift = drift @ weights if by_outputs else drift
            if residual:
                drift += (residual.at(ORIGINAL, windows) - residual.at(QUANTISED, windows)).flatten(0, 1)
            add_moments(moments, inputs)
            drifts.addmm_(inputs.T, drift)
        hessian = Hessian.of(moments, self._job.act_order)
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
    job = _Job(grids, kept, act_order, runtime, device, (len(windows), len(windows[0])))
    ids = torch.tensor(windows, dtype=torch.int64)
    x = _held([forward.embed(DenseOps(runtime, torch.device("cpu"), ids), model)] * 2, device)
    for index, layer in enumerate(model.layers):
        progress(index, len(model.layers))
        ops = _Quantising(job)
        x = ops.stored(forward.run_layer(ops, layer, x), torch.float32)
    progress(len(model.layers), len(model.layers))
