"""Allocates bits by what each matrix's rounding would add to the model's KL divergence.

To second order, that is the error of its outputs, weighed by their squared gradients when the next tokens are drawn
from the model itself. One pass back through the model measures them all, a layer at a time.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import torch
from torch import Tensor

from tokenloom.checkpoint.matrix import Matrix
from tokenloom.models import forward
from tokenloom.models.architecture import Architecture, Attention, Layer, Linear, MoeBlock
from tokenloom.quantizer.calibration import StepProgress
from tokenloom.quantizer.grids import BITS, Grid
from tokenloom.quantizer.hessian import Hessian, add_moments
from tokenloom.quantizer.layers import Calibration, DenseOps, check_finite, chunks
from tokenloom.quantizer.rounding import search

Unit: TypeAlias = tuple[Matrix, ...]  # matrices that share an input, and so their bits
_TOKENS = 8192


class _RecordingOps(DenseOps):
    """Ops that keep the inputs and outputs of each product that is to be quantised."""

    def __init__(self, calibration: Calibration) -> None:
        super().__init__(calibration.runtime, calibration.device)
        self.grids = calibration.grids
        self.seen: dict[Unit, tuple[Tensor, list[Tensor]]] = {}

    def product(self, x: Tensor, parts: Sequence[Linear]) -> list[Tensor]:
        outputs = super().product(x, parts)
        watched = {part.weight: out for part, out in zip(parts, outputs, strict=True) if part.weight in self.grids}
        for output in watched.values():
            output.requires_grad_().retain_grad()  # a product of n-grams does not depend on the layer's input
        if watched:
            self.seen[tuple(watched)] = x.detach().flatten(0, -2), list(watched.values())
        return outputs


@dataclass
class _LayerRunner:
    """Runs layers on runs of windows. Shared keys and values are kept between layers, and so are their gradients."""

    inputs: Callable[[slice], Tensor] | None
    sources: set[Attention]
    device: torch.device
    caches: dict[tuple[Attention, int], Tensor] = field(default_factory=dict)

    def forwards(self, ops: DenseOps, layer: Layer, x: Tensor, windows: slice) -> Tensor:
        mixer = layer.mixer
        if isinstance(mixer, Attention) and mixer.source:
            ops.caches[mixer.source] = self.caches[mixer.source, windows.start].to(self.device)
        out = forward.run_layer(ops, layer, x, inputs=self.inputs(windows) if self.inputs else None)
        if isinstance(mixer, Attention) and mixer in self.sources and (mixer, windows.start) not in self.caches:
            self.caches[mixer, windows.start] = ops.caches[mixer].cpu().requires_grad_()
        return out

    def backwards(self, ops: DenseOps, layer: Layer, x: Tensor, gradients: Tensor, windows: slice) -> None:
        """Backpropagates `gradients` from the layer's outputs to its inputs, in place."""
        inputs, mixer = x[windows].to(self.device, copy=True).requires_grad_(), layer.mixer
        total = (self.forwards(ops, layer, inputs, windows) * gradients[windows].to(self.device)).sum()
        if isinstance(mixer, Attention) and mixer in self.sources:
            from_readers = self.caches.pop((mixer, windows.start)).grad
            assert from_readers is not None
            total = total + (ops.caches[mixer] * from_readers.to(self.device)).sum()
        torch.autograd.backward(total)
        assert inputs.grad is not None
        gradients[windows] = inputs.grad


def _head_gradients(model: Architecture, ops: DenseOps, x: Tensor, device: torch.device) -> Tensor:
    generator, gradients = torch.Generator(device).manual_seed(0), []
    for rows in x.flatten(0, 1).split(256):
        rows = rows.to(device, copy=True).requires_grad_()
        logits = check_finite(forward.forward(ops, model, model.parts[-1:], rows), "logits on the calibration text")
        likelihoods = logits.detach().softmax(1)
        drawn = likelihoods.multinomial(1, generator=generator)
        at_logits = likelihoods.scatter_add(1, drawn, -torch.ones_like(rows[:, :1]))
        gradients.append(torch.autograd.grad(logits, rows, at_logits)[0].cpu())
    return torch.cat(gradients).view_as(x)


def _layer_costs(
    ops: _RecordingOps, layer: Layer, x: Tensor, gradients: Tensor, runner: _LayerRunner
) -> dict[Unit, dict[int, float]]:
    """Returns the cost of each unit of a layer at each width, and backpropagates `gradients` through it in place."""
    moments: dict[Unit, Tensor] = {}
    energies: dict[Unit, Tensor] = {}
    for windows in chunks(*x.shape[:2]):
        ops.seen.clear()
        runner.backwards(ops, layer, x, gradients, windows)
        for unit, (seen, outputs) in ops.seen.items():
            squares = torch.cat([each.grad for each in outputs if each.grad is not None], -1).flatten(0, -2).square()
            energies[unit] = squares.sum(0) + energies.get(unit, 0)
            own = moments.setdefault(unit, seen.new_zeros(seen.shape[-1], seen.shape[-1]))
            add_moments(own, seen * squares.sum(1, keepdim=True).sqrt())

    costs = {}
    for unit in moments:
        hessian, shares = Hessian.of(moments[unit], True), energies[unit] / energies[unit].sum().clamp(min=1e-30)
        grid, weights = ops.grids[unit[0]], torch.cat([ops.weight(matrix) for matrix in unit]).T.contiguous()
        errors = {bits: search(weights, hessian.costs, replace(grid, bits=bits), tries=6)[2] for bits in BITS}
        costs[unit] = {bits: hessian.unit * float(error.sum(0) @ shares) for bits, error in errors.items()}
    return costs


def measure(calibration: Calibration, progress: StepProgress) -> dict[Unit, dict[int, float]]:
    """Returns the KL divergence per token that each unit would add at each width. Unused experts are left out."""
    model, windows, device = calibration.model, calibration.windows, calibration.device
    ids = torch.tensor(windows[:: max(1, windows.size // _TOKENS)], dtype=torch.int64)
    states = [calibration.embed(ids)]
    runner = _LayerRunner(calibration.layer_inputs(ids), calibration.cache_sources, device)
    for layer in model.layers:
        progress(len(states) - 1, 4 * len(model.layers))
        ops = calibration.ops()
        with torch.no_grad():
            runs = [runner.forwards(ops, layer, states[-1][at].to(device), at).cpu() for at in chunks(*ids.shape)]
        states.append(torch.cat(runs))
    gradients = _head_gradients(model, calibration.ops(), states.pop(), device)
    costs: dict[Unit, dict[int, float]] = {}
    for layer in reversed(model.layers):
        costs |= _layer_costs(_RecordingOps(calibration), layer, states.pop(), gradients, runner)
        progress(4 * len(model.layers) - 3 * len(states), 4 * len(model.layers))
    return {unit: {bits: cost / (2 * ids.numel()) for bits, cost in each.items()} for unit, each in costs.items()}


def _experts_together(model: Architecture, costs: Mapping[Unit, dict[int, float]]) -> dict[Unit, dict[int, float]]:
    """Joins each layer's experts into one unit, since vLLM runs them at one width."""
    joined: dict[Matrix, Unit] = {}
    for experts in (layer.mlp.experts for layer in model.layers if isinstance(layer.mlp, MoeBlock)):
        unit = tuple(part.weight for mlp in experts.mlps for part in mlp.parts)
        joined |= dict.fromkeys(unit, unit)
    totals: dict[Unit, dict[int, float]] = {}
    for unit, cost in costs.items():
        total = totals.setdefault(joined.get(unit[0], unit), dict.fromkeys(BITS, 0.0))
        total |= {bits: total[bits] + cost[bits] for bits in BITS}
    return totals


def allocate_bits(costs: Sequence[Mapping[int, float]], sizes: Sequence[int], target: float) -> list[int]:
    """From the fewest bits, keeps widening whichever unit gains most for each bit, while the average allows."""
    chosen, spare = [BITS[0]] * len(sizes), (target - BITS[0]) * sum(sizes)
    while offers := [
        ((cost[have] - cost[bits]) / (size * (bits - have)), -bits, index)
        for index, (cost, size, have) in enumerate(zip(costs, sizes, chosen, strict=True))
        for bits in BITS
        if 0 < size * (bits - have) <= spare
    ]:
        _, fewer, index = max(offers)
        spare -= sizes[index] * (-fewer - chosen[index])
        chosen[index] = -fewer
    return chosen


def choose_bits(calibration: Calibration, target: float, progress: StepProgress) -> dict[Matrix, Grid]:
    """Returns the grids with new widths, which average at most `target` bits."""
    with torch.inference_mode(False), torch.enable_grad():
        costs = _experts_together(calibration.model, measure(calibration, progress))
    widths = allocate_bits(list(costs.values()), [sum(matrix.size for matrix in unit) for unit in costs], target)
    chosen = {matrix: bits for unit, bits in zip(costs, widths, strict=True) for matrix in unit}
    return {matrix: replace(grid, bits=chosen[matrix]) for matrix, grid in calibration.grids.items()}
