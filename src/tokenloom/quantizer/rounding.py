"""Rounds one matrix so that its outputs change least. Weights here are [columns, rows]: a column is contiguous."""

import torch
from torch import Tensor

from tokenloom.errors import CheckpointError
from tokenloom.quantizer.grids import Grid, Rounded
from tokenloom.quantizer.hessian import Hessian

_BLOCK = 128  # columns whose errors are passed on together
_SWEEPS = 3
_HALF = torch.finfo(torch.float16)


def _storable(scales: Tensor) -> Tensor:
    """Rounds scales to float16, and keeps them from being zero."""
    return scales.abs().clamp(_HALF.tiny * _HALF.eps, _HALF.max).copysign(scales).half().float()


def _levels(weights: Tensor, scales: Tensor, bounds: tuple[Tensor, Tensor]) -> Tensor:
    """Returns the nearest codes, less their zero points."""
    return (weights / scales).round_().clamp_(*bounds)


def _bounds(zeros: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
    return -zeros, 2**grid.bits - 1 - zeros


def search(weights: Tensor, costs: Tensor, grid: Grid, tries: int = 24) -> tuple[Tensor, Tensor, Tensor]:
    """Finds each group's cheapest clipping range. Returns its scale, zero and cost, each [groups, rows]."""
    width, top = grid.group_width(len(weights)), 2**grid.bits - 1
    padding = (0, 0, 0, -len(weights) % width)
    groups, costs = (torch.nn.functional.pad(x, padding).unflatten(0, (-1, width)) for x in (weights, costs[:, None]))
    low, high = groups.amin(1, keepdim=True).clamp(max=0), groups.amax(1, keepdim=True).clamp(min=0)
    if (high - low).max() > _HALF.max * top / 2:
        raise CheckpointError("This model has weights too large for GPTQ's float16 scales. It may be damaged")
    if grid.symmetric:  # there is one more level below zero than above, and it goes to the side that needs it
        zeros = torch.full_like(low, 2 ** (grid.bits - 1))
        whole = torch.where(high > -low, high, low) / -zeros
    else:
        zeros = (top * low / (low - high).clamp(max=-1e-30)).round().clamp(1, top - 1)
        whole = torch.maximum(-low / zeros, high / (top - zeros))
    least, best = torch.full_like(low, torch.inf), whole
    reach = {2: 0.4, 3: 0.55, 4: 0.7, 8: 0.98}[grid.bits]
    for share in torch.linspace(1.15 if grid.bits < 8 else 1.02, reach, tries, dtype=torch.float32).tolist():
        scales = _storable(whole * share)
        errors = _levels(groups, scales, _bounds(zeros, grid)).mul_(scales).sub_(groups)
        cost = costs.mT @ errors.square_()
        least, best = torch.minimum(least, cost), torch.where(cost < least, scales, best)
    return best[:, 0], zeros[:, 0], least[:, 0]


def _feed_forward(weights: Tensor, hessian: Hessian, scales: Tensor, zeros: Tensor, grid: Grid) -> Tensor:
    """GPTQ: each column is rounded after it has taken on what it can of the errors before it."""
    columns, width = hessian.order.tolist(), grid.group_width(len(weights))
    feedback = hessian.factor / hessian.factor.diagonal()
    groups = [(scale, _bounds(zero, grid)) for scale, zero in zip(scales, zeros, strict=True)]
    errors, levels = weights[hessian.order], torch.empty_like(weights)
    for first in range(0, len(columns), _BLOCK):
        last = first + _BLOCK
        aims = errors[first:last].addmm(feedback[:first, first:last].T, errors[:first])
        for at, column in enumerate(columns[first:last], first):
            scale, bounds = groups[column // width]
            aim = aims[at - first].addmv(errors[first:at].T, feedback[first:at, at])
            levels[column] = _levels(aim, scale, bounds)
            errors[at].addcmul_(levels[column], scale, value=-1)
    return levels


def _refine(weights: Tensor, hessian: Hessian, levels: Tensor, scales: Tensor, zeros: Tensor, grid: Grid) -> None:
    """Coordinate descent on the same cost, over each group's codes and then its scale. No move raises the cost."""
    width = grid.group_width(len(weights))
    errors = weights - levels * scales.repeat_interleave(width, 0)[: len(weights)]
    for group, (scale, zero) in [*enumerate(zip(scales, zeros, strict=True))] * _SWEEPS:
        span = slice(group * width, (group + 1) * width)
        own, within, pull = levels[span], hessian.matrix[span, span], hessian.matrix[span] @ errors
        bounds, steps = _bounds(zero, grid), within.diagonal()[:, None] * scale
        for level, drawn, step, coupling in zip(own, pull, steps, within, strict=True):
            moved = level.addcdiv(drawn, step).round_().clamp_(*bounds)
            pull.addr_(coupling, (level - moved).mul_(scale))
            level.copy_(moved)
        refitted = _storable(scale + (own * pull).sum(0) / (own * (within @ own)).sum(0).clamp(min=1e-30))
        scale.copy_(torch.where(refitted * scale > 0, refitted, scale))
        errors[span] = weights[span] - own * scale


def round_matrix(weights: Tensor, hessian: Hessian, grid: Grid) -> Rounded:
    """Quantises a matrix by GPTQ. Scales are chosen first (static groups), so a group stays a run of columns."""
    scales, zeros, _ = search(weights, hessian.costs, grid)
    levels = _feed_forward(weights, hessian, scales, zeros, grid)
    _refine(weights, hessian, levels, scales, zeros, grid)
    codes = levels + zeros.repeat_interleave(grid.group_width(len(weights)), 0)[: len(weights)]
    return Rounded(grid, *(x.T.contiguous().cpu().numpy() for x in (codes.byte(), scales.half(), zeros.byte())))
