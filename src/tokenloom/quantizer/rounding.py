"""Rounds one matrix so that its outputs change least. Weights here are [columns, rows]: a column is contiguous."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from tokenloom.quantizer import candidates
from tokenloom.quantizer.candidates import BlockScales, by_group, ends, nearest_levels, storable
from tokenloom.quantizer.grids import Grid, Rounded
from tokenloom.quantizer.hessian import MAX_RUN, Hessian

_BLOCK = 256  # columns that take on the errors before them together
_ROWS = 4096  # rounded at a time, so that a group's candidates stay in the CPU's cache
_TRIES = 16
_TRIES_WITH_OFFSETS = 32  # each end of the range moves by itself
_SWEEPS = 3  # a K type's scales stay as they are, so it gains little after the first


@dataclass
class _Draft:
    """A matrix on its way to being Rounded. `levels` are [columns, rows], and the rest [groups, rows]."""

    grid: Grid
    levels: Tensor
    steps: Tensor
    shifts: Tensor
    block: BlockScales | None

    def rounded(self) -> Rounded:
        grid, steps, shifts = self.grid, self.steps, self.shifts
        zeros = torch.zeros_like(steps) if grid.has_offsets else (-shifts / steps).round()
        large, small = [steps, shifts], []
        if self.block:
            small = [(part / unit).round().char() for part, unit in zip(large, self.block, strict=True)]
            large = [unit[:: grid.block // grid.group_size] for unit in self.block]
        count = 1 + grid.has_offsets
        parts = {"codes": candidates.codes_of(grid, self.levels), "zeros": zeros.byte()}
        parts |= dict(zip(("scales", "offsets")[:count], (part.half() for part in large), strict=False))
        parts |= dict(zip(("sub_scales", "sub_minimums")[:count], small, strict=False))
        return Rounded(grid, **{name: part.T.contiguous().cpu().numpy() for name, part in parts.items()})


def _best_candidate(
    grid: Grid, targets: Tensor, feedback: Tensor, costs: Tensor, steps: Tensor, shifts: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Runs GPTQ through a group for each candidate, and returns the levels, step and shift that end up cheapest.

    Judged by plain rounding instead, the best would be no better than the rest once errors had moved its weights.
    """
    errors = (targets[:, None] - shifts).div_(steps).flatten(1)
    levels, total = torch.empty_like(errors), torch.zeros_like(errors[0])
    for at, cost in enumerate(costs.tolist()):
        aims = errors[at].addmv(errors[:at].T, feedback[:at, at])
        level = levels[at] = nearest_levels(grid, aims.clone())
        errors[at] -= level
        total.addcmul_(aims.sub_(level), aims, value=cost)
    best = total.view_as(steps).mul_(steps.square()).argmin(0, keepdim=True)
    chosen = levels.unflatten(1, steps.shape).gather(1, best.expand(len(targets), 1, -1))[:, 0]
    return chosen, steps.gather(0, best)[0], shifts.gather(0, best)[0]


def _runs(order: Tensor, width: int) -> Iterator[tuple[int, slice]]:
    """Yields the stretches of an order that lie in one group, each with that group."""
    first = 0
    for group, members in groupby((order // width).tolist()):
        last = first + len(list(members))
        yield from ((group, slice(at, min(at + MAX_RUN, last))) for at in range(first, last, MAX_RUN))
        first = last


def _feed_forward(weights: Tensor, hessian: Hessian, grid: Grid) -> _Draft:
    """GPTQ: each column is rounded after it has taken on what it can of the errors before it."""
    width, feedback, costs = grid.group_width(len(weights)), hessian.feedback, hessian.costs[hessian.order]
    if width > MAX_RUN:  # so many errors average out, whichever candidate is taken
        steps, shifts, _, block = candidates.search(weights, hessian.costs, grid, _TRIES)
    else:
        low, high = ends(by_group(weights, grid), 1)
        steps, shifts, block = torch.empty_like(low), torch.empty_like(low), candidates.block_scales(grid, low, high)
    errors, levels = weights[hessian.order], torch.empty_like(weights)
    ready, earlier = slice(0, 0), errors[:0]
    for group, run in _runs(hessian.order, width):
        if run.stop > ready.stop:
            ready = slice(run.start, run.start + _BLOCK)
            earlier = feedback[: ready.start, ready].T @ errors[: ready.start]
        recent, within = slice(ready.start, run.start), feedback[run, run]
        carried = earlier[run.start - ready.start : run.stop - ready.start].addmm(
            feedback[recent, run].T, errors[recent]
        )
        targets = errors[run] + torch.linalg.solve_triangular(within.T, carried, upper=False, unitriangular=True)
        if width > MAX_RUN:
            tried = steps[group, None], shifts[group, None]
        else:
            own = block and BlockScales(block.scales[group], block.offsets[group])
            tries = _TRIES_WITH_OFFSETS if grid.has_offsets else _TRIES
            tried = candidates.candidates(grid, *ends(targets, 0), own, tries)
        found, steps[group], shifts[group] = _best_candidate(grid, targets, within, costs[run], *tried)
        levels[hessian.order[run]] = found
        errors[run] -= found.mul_(steps[group]).add_(shifts[group])
    return _Draft(grid, levels, steps, shifts, block)


def _refine(weights: Tensor, hessian: Hessian, draft: _Draft) -> None:
    """Coordinate descent on the same cost: over each group's codes, and then its scale if that is a float."""
    grid, width = draft.grid, draft.grid.group_width(len(weights))
    values = (by_group(draft.levels, grid) * draft.steps[:, None]).add_(draft.shifts[:, None])
    errors = weights - values.flatten(0, 1)[: len(weights)]
    together = width * max(1, _BLOCK // width)
    sweeps = 1 if grid.block else _SWEEPS
    for group, (step, shift) in [*enumerate(zip(draft.steps, draft.shifts, strict=True))] * sweeps:
        span = slice(group * width, (group + 1) * width)
        if not span.start % together:
            block = slice(span.start, span.start + together)
            pulls = hessian.matrix[block] @ errors  # for this group and the later ones of its block
        own, within, pull, pulls = draft.levels[span], hessian.matrix[span, span], pulls[:width], pulls[width:]
        for level, drawn, stiffness, coupling in zip(own, pull, within.diagonal()[:, None] * step, within, strict=True):
            moved = nearest_levels(grid, level.addcdiv(drawn, stiffness))
            pull.addr_(coupling, (level - moved).mul_(step))
            level.copy_(moved)
        if not grid.block:
            zero = 0 if grid.has_offsets else (-shift / step).round_()
            free = own - zero
            fitted = storable(step + (free * pull).sum(0) / (free * (within @ free)).sum(0).clamp(min=1e-30))
            step.copy_(torch.where(fitted * step > 0, fitted, step))
            shift.copy_(shift if grid.has_offsets else -zero * step)
        after = weights[span] - own * step - shift
        pulls.addmm_(hessian.matrix[span.stop : block.stop, span], after - errors[span])
        errors[span] = after


def _slabs(weights: Tensor, grid: Grid) -> Iterator[Tensor]:
    candidates.check_range(weights, grid)
    return (slab.contiguous() for slab in weights.tensor_split(-(-weights.shape[1] // _ROWS), 1))


def round_matrix(weights: Tensor, hessian: Hessian, grid: Grid) -> Rounded:
    """Quantises a matrix by GPTQ. The Hessian's order must keep each of the grid's groups together."""
    parts = []
    for slab in _slabs(weights, grid):
        draft = _feed_forward(slab, hessian, grid)
        _refine(slab, hessian, draft)
        parts.append(draft.rounded())
    return Rounded.stacked(parts)


def round_plainly(weights: Tensor, grid: Grid) -> Rounded:
    """Quantises a matrix whose inputs are not known, such as an embedding."""
    parts = []
    for slab in _slabs(weights, grid):
        steps, shifts, _, block = candidates.search(slab, torch.ones_like(slab[:, 0]), grid, _TRIES)
        levels = nearest_levels(grid, (by_group(slab, grid) - shifts[:, None]).div_(steps[:, None]))
        parts.append(_Draft(grid, levels.flatten(0, 1)[: len(slab)], steps, shifts, block).rounded())
    return Rounded.stacked(parts)
