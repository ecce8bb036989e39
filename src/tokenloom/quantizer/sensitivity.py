"""Shares out bits by what each matrix's rounding would add to the model's KL divergence.

To second order, that is the error of its outputs, weighed by their squared gradients when the next tokens are drawn
from the model itself. One pass back through the model measures them all, a layer at a time.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy.typing as npt
import torch
from torch import Tensor

from tokenloom.backends.cpu.runtime import Runtime
from tokenloom.checkpoint.matrix import Matrix
from tokenloom.models import forward
from tokenloom.models.architecture import Architecture, Layer, Linear
from tokenloom.quantizer.grids import BITS, Grid
from tokenloom.quantizer.hessian import Hessian, add_moments
from tokenloom.quantizer.layers import DenseOps, check_finite, chunks
from tokenloom.quantizer.rounding import search

Unit: TypeAlias = tuple[Matrix, ...]  # matrices that share an input, and so their bits
_TOKENS = 8192


class _Watching(DenseOps):
    def __init__(self, runtime: Runtime, device: torch.device) -> None:
        super().__init__(runtime, device)
        self.seen: dict[Unit, tuple[Tensor, list[Tensor]]] = {}

    def product(self, x: Tensor, parts: Sequence[Linear]) -> list[Tensor]:
        outputs = super().product(x, parts)
        for output in outputs:
            output.retain_grad()
        self.seen[tuple(part.weight for part in parts)] = x.detach(), outputs
        return outputs


def _head_gradients(model: Architecture, ops: DenseOps, x: Tensor, device: torch.device) -> Tensor:
    generator, gradients = torch.Generator(device).manual_seed(0), []
    for rows in x.flatten(0, 1).split(256):
        rows = rows.to(device, copy=True).requires_grad_()
        logits = check_finite(forward.forward(ops, model, model.parts[-1:], rows), "logits on the calibration text")
        likelihoods = logits.detach().softmax(1)
        drawn = likelihoods.multinomial(1, generator=generator)
        (gradient,) = torch.autograd.grad(
            logits, rows, likelihoods.scatter_add(1, drawn, -torch.ones_like(rows[:, :1]))
        )
        gradients.append(gradient.cpu())
    return torch.cat(gradients).view_as(x)


def _layer_costs(
    ops: _Watching, layer: Layer, x: Tensor, gradients: Tensor, grids: Mapping[Matrix, Grid], device: torch.device
) -> dict[Unit, dict[int, float]]:
    """Takes `gradients` from the layer's outputs to its inputs."""
    moments: dict[Unit, Tensor] = {}
    energies: dict[Unit, Tensor] = {}
    for windows in chunks(*x.shape[:2]):
        inputs = x[windows].to(device, copy=True).requires_grad_()
        torch.autograd.backward(forward.run_layer(ops, layer, inputs), gradients[windows].to(device))
        assert inputs.grad is not None
        gradients[windows] = inputs.grad
        for unit, (seen, outputs) in ops.seen.items():
            squares = (
                torch.cat([output.grad for output in outputs if output.grad is not None], -1).flatten(0, 1).square()
            )
            energies[unit] = squares.sum(0) + energies.get(unit, 0)
            own = moments.setdefault(unit, seen.new_zeros(seen.shape[-1], seen.shape[-1]))
            add_moments(own, seen.flatten(0, 1) * squares.sum(1, keepdim=True).sqrt())

    costs = {}
    for unit in (unit for unit in moments if all(matrix in grids for matrix in unit)):
        hessian, shares = Hessian.of(moments[unit], True), energies[unit] / energies[unit].sum().clamp(min=1e-30)
        weights = torch.cat([ops.weight(matrix) for matrix in unit]).T.contiguous()
        errors = {bits: search(weights, hessian.costs, replace(grids[unit[0]], bits=bits), tries=6)[2] for bits in BITS}
        costs[unit] = {bits: hessian.unit * float(error.sum(0) @ shares) for bits, error in errors.items()}
    return costs


def measure(
    model: Architecture,
    grids: Mapping[Matrix, Grid],
    windows: "npt.NDArray[Any]",
    runtime: Runtime,
    device: torch.device,
    progress: Callable[[int, int], None],
) -> dict[Unit, dict[int, float]]:
    """The KL divergence a token that each unit would add, at each width."""
    ids = torch.tensor(windows[:: max(1, windows.size // _TOKENS)], dtype=torch.int64)
    states = [forward.embed(DenseOps(runtime, torch.device("cpu"), ids), model)]
    for layer in model.layers:
        progress(len(states) - 1, 4 * len(model.layers))
        ops = DenseOps(runtime, device)
        runs = [forward.run_layer(ops, layer, states[-1][each].to(device)).cpu() for each in chunks(*ids.shape)]
        states.append(torch.cat(runs))
    gradients = _head_gradients(model, DenseOps(runtime, device), states.pop(), device)
    costs: dict[Unit, dict[int, float]] = {}
    for layer in reversed(model.layers):
        costs |= _layer_costs(_Watching(runtime, device), layer, states.pop(), gradients, grids, device)
        progress(4 * len(model.layers) - 3 * len(states), 4 * len(model.layers))
    return {unit: {bits: cost / (2 * ids.numel()) for bits, cost in each.items()} for unit, each in costs.items()}


def share_out(costs: Sequence[Mapping[int, float]], sizes: Sequence[int], target: float) -> list[int]:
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


def choose_bits(
    model: Architecture,
    grids: Mapping[Matrix, Grid],
    windows: "npt.NDArray[Any]",
    runtime: Runtime,
    device: torch.device,
    target: float,
    progress: Callable[[int, int], None],
) -> dict[Matrix, Grid]:
    """`grids`, with bits that average at most `target`."""
    with torch.inference_mode(False), torch.enable_grad():  # type: ignore[no-untyped-call]
        costs = measure(model, grids, windows, runtime, device, progress)
    widths = share_out(list(costs.values()), [sum(matrix.size for matrix in unit) for unit in costs], target)
    chosen = {matrix: bits for unit, bits in zip(costs, widths, strict=True) for matrix in unit}
    return {matrix: replace(grid, bits=chosen[matrix]) for matrix, grid in grids.items()}
