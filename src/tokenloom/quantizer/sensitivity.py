"""Allocates bits by what each matrix's rounding would add to the model's KL divergence.

To second order, that is the error of its outputs, weighed by their squared gradients when the next tokens are drawn
from the model itself. One pass back through the model measures them all, a layer at a time.
"""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from tokenloom.checkpoint.matrix import Matrix
from tokenloom.models import forward
from tokenloom.models.architecture import Architecture, Layer, Linear
from tokenloom.quantizer.calibration import StepProgress
from tokenloom.quantizer.candidates import search
from tokenloom.quantizer.grids import Grid
from tokenloom.quantizer.hessian import Hessian, add_moments
from tokenloom.quantizer.layers import Calibration, DenseOps, check_finite, chunks
from tokenloom.quantizer.output import Unit
from tokenloom.quantizer.passes import HEAD_TOKENS, LayerRunner, exactly

Choices: TypeAlias = Mapping[Matrix, Sequence[Grid]]
_TOKENS = 8192


class _RecordingOps(DenseOps):
    """Ops that keep the inputs and outputs of each product that is to be quantised."""

    def __init__(self, calibration: Calibration) -> None:
        super().__init__(calibration.runtime, calibration.device, dtype=calibration.dtype)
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


def _head_gradients(model: Architecture, ops: DenseOps, x: Tensor, device: torch.device) -> Tensor:
    generator, gradients = torch.Generator(device).manual_seed(0), []
    for rows in x.flatten(0, 1).split(HEAD_TOKENS):
        rows = rows.to(device, copy=True).requires_grad_()
        logits = check_finite(forward.forward(ops, model, model.parts[-1:], rows), "logits on the calibration text")
        likelihoods = logits.detach().softmax(1)
        drawn = likelihoods.multinomial(1, generator=generator)
        at_logits = likelihoods.scatter_add(1, drawn, -torch.ones_like(rows[:, :1]))
        gradients.append(torch.autograd.grad(logits, rows, at_logits)[0].cpu())
    return torch.cat(gradients).view_as(x)


def _layer_costs(
    ops: _RecordingOps, layer: Layer, x: Tensor, gradients: Tensor, runner: LayerRunner, choices: Choices
) -> dict[Matrix, list[float]]:
    """Returns the cost of each matrix of a layer on each grid, and backpropagates `gradients` through it in place."""
    moments: dict[Unit, Tensor] = {}
    energies: dict[Matrix, Tensor] = {}
    for windows in chunks(*x.shape[:2]):
        ops.seen.clear()
        runner.backwards(ops, layer, x, gradients, windows)
        for unit, (seen, outputs) in ops.seen.items():
            squares = [
                (torch.zeros_like(each) if each.grad is None else each.grad).flatten(0, -2).square() for each in outputs
            ]
            for matrix, own in zip(unit, squares, strict=True):
                energies[matrix] = own.sum(0) + energies.get(matrix, 0)
            own = moments.setdefault(unit, seen.new_zeros(seen.shape[-1], seen.shape[-1]))
            add_moments(own, seen * torch.cat(squares, 1).sum(1, keepdim=True).sqrt())

    costs = {}
    for unit in moments:
        hessian, total = Hessian.of(moments[unit], True), sum(float(energies[matrix].sum()) for matrix in unit)
        for matrix in (matrix for matrix in unit if matrix in choices):
            weights, shares = ops.read(matrix).T.contiguous(), energies[matrix] / max(total, 1e-30)
            errors = (search(weights, hessian.costs, grid, tries=6)[2].sum(0) for grid in choices[matrix])
            costs[matrix] = [hessian.unit * float(error @ shares) for error in errors]
    return costs


def measure(calibration: Calibration, choices: Choices, progress: StepProgress) -> dict[Matrix, list[float]]:
    """Returns the KL divergence per token that each matrix would add on each grid. Unused experts are left out."""
    model, windows, device = calibration.model, calibration.windows, calibration.device
    ids = torch.tensor(windows[:: max(1, windows.size // _TOKENS)], dtype=torch.int64)
    states, runner = [calibration.embed(ids)], LayerRunner.of(calibration, ids)
    for layer in model.layers:
        progress(len(states) - 1, 4 * len(model.layers))
        states.append(runner.through(calibration.ops(), layer, states[-1]))
    gradients = _head_gradients(model, exactly(calibration).ops(), states.pop(), device)
    costs: dict[Matrix, list[float]] = {}
    for layer in reversed(model.layers):
        costs |= _layer_costs(_RecordingOps(calibration), layer, states.pop(), gradients, runner, choices)
        progress(4 * len(model.layers) - 3 * len(states), 4 * len(model.layers))
    return {matrix: [cost / (2 * ids.numel()) for cost in each] for matrix, each in costs.items()}


def allocate_bits(costs: Sequence[Mapping[float, float]], sizes: Sequence[int], target: float) -> list[float]:
    """From the fewest bits, keeps widening whichever unit gains most for each bit, while the average allows."""
    chosen = [min(cost) for cost in costs]
    spare = sum((target - bits) * size for bits, size in zip(chosen, sizes, strict=True))
    while offers := [
        ((cost[have] - cost[bits]) / (size * (bits - have)), -bits, index)
        for index, (cost, size, have) in enumerate(zip(costs, sizes, chosen, strict=True))
        for bits in cost
        if 0 < size * (bits - have) <= spare
    ]:
        _, fewer, index = max(offers)
        spare -= sizes[index] * (-fewer - chosen[index])
        chosen[index] = -fewer
    return chosen


def choose_grids(
    calibration: Calibration, units: Mapping[Unit, Sequence[Grid]], target: float, progress: StepProgress
) -> list[int]:
    """Returns the index of each unit's grid. Their bits average at most `target`."""
    with torch.inference_mode(False), torch.enable_grad():
        measured = measure(calibration, {matrix: grids for unit, grids in units.items() for matrix in unit}, progress)
    costs = [
        {
            grid.counted_bits: sum(measured[each][at] for each in unit if each in measured)
            for at, grid in enumerate(grids)
        }
        for unit, grids in units.items()
    ]
    chosen = allocate_bits(costs, [sum(matrix.size for matrix in unit) for unit in units], target)
    return [list(cost).index(bits) for cost, bits in zip(costs, chosen, strict=True)]
