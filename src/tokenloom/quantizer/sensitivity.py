"""Allocates bits by what each matrix's rounding would add to the model's KL divergence.

To second order, that is the error of its outputs, weighed by their squared gradients when the next tokens are drawn
from the model itself.
"""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

import torch
from torch import Tensor

from tokenloom.checkpoint.matrix import Matrix
from tokenloom.quantizer.calibration import StepProgress
from tokenloom.quantizer.candidates import search
from tokenloom.quantizer.gradients import Product, layers_backwards
from tokenloom.quantizer.grids import Grid
from tokenloom.quantizer.hessian import Hessian, add_moments
from tokenloom.quantizer.layers import Calibration, DenseOps
from tokenloom.quantizer.output import Unit

Choices: TypeAlias = Mapping[Matrix, Sequence[Grid]]


def _layer_costs(ops: DenseOps, products: Iterable[Product], choices: Choices) -> dict[Matrix, list[float]]:
    moments: dict[Unit, Tensor] = {}
    energies: dict[Matrix, Tensor] = {}
    for inputs, gradients in products:
        squares = [each.square() for each in gradients.values()]
        for matrix, own in zip(gradients, squares, strict=True):
            energies[matrix] = own.sum(0) + energies.get(matrix, 0)
        own = moments.setdefault(tuple(gradients), inputs.new_zeros(inputs.shape[-1], inputs.shape[-1]))
        add_moments(own, inputs * torch.cat(squares, 1).sum(1, keepdim=True).sqrt())

    costs = {}
    for unit in moments:
        hessian, total = Hessian.of(moments[unit], True), sum(float(energies[matrix].sum()) for matrix in unit)
        for matrix in (matrix for matrix in unit if matrix in choices):
            weights, shares = ops.read(matrix).T.contiguous(), energies[matrix] / max(total, 1e-30)
            errors = (search(weights, hessian.costs, grid, tries=6)[2].sum(0) for grid in choices[matrix])
            costs[matrix] = [hessian.unit * float(error @ shares) for error in errors]
    return costs


def measure(
    calibration: Calibration, choices: Choices, scratch: Path, progress: StepProgress
) -> dict[Matrix, list[float]]:
    """Returns the KL divergence per token that each matrix would add on each grid. Unused experts are left out."""
    costs: dict[Matrix, list[float]] = {}
    for products in layers_backwards(calibration, scratch, progress):
        costs |= _layer_costs(calibration.ops(), products, choices)
    return {matrix: [cost / (2 * calibration.windows.size) for cost in each] for matrix, each in costs.items()}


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
    calibration: Calibration, units: Mapping[Unit, Sequence[Grid]], target: float, scratch: Path, progress: StepProgress
) -> list[int]:
    """Returns the index of each unit's grid. Their bits average at most `target`."""
    with torch.inference_mode(False), torch.enable_grad():
        measured = measure(
            calibration, {matrix: grids for unit, grids in units.items() for matrix in unit}, scratch, progress
        )
    costs = [
        {
            grid.counted_bits: sum(measured[each][at] for each in unit if each in measured)
            for at, grid in enumerate(grids)
        }
        for unit, grids in units.items()
    ]
    chosen = allocate_bits(costs, [sum(matrix.size for matrix in unit) for unit in units], target)
    return [list(cost).index(bits) for cost, bits in zip(costs, chosen, strict=True)]
