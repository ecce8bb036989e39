"""The ranges that a group may be given, and rounding within one.

A candidate is a step and a shift that the format can store: a weight is `step * level + shift`, and a level is a code
or its entry in the grid's table.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from tokenloom.errors import CheckpointError
from tokenloom.quantizer.grids import Grid

_HALF = torch.finfo(torch.float16)
_GOLDEN = (5**0.5 - 1) / 2
# The least and the greatest share of a group's range that is tried, by its bits. One over 1 moves the levels too.
_SHARES = {2: (0.45, 1.1), 3: (0.6, 1.15), 4: (0.75, 1.15), 5: (0.88, 1.12), 6: (0.93, 1.08), 8: (0.98, 1.04)}
_SHARES_OF_EACH_END = {2: (0.45, 1.0), 3: (0.65, 1.05), 4: (0.8, 1.08), 5: (0.9, 1.06), 8: (0.985, 1.015)}
_ROOM = 0.7  # how far along those shares a block's widest group can go


class BlockScales(NamedTuple):
    """What the steps and the shifts of a K type's groups are whole multiples of."""

    scales: Tensor
    offsets: Tensor


def storable(values: Tensor) -> Tensor:
    """Rounds to float16, and never to zero."""
    return values.abs().clamp_(_HALF.tiny * _HALF.eps, _HALF.max).copysign_(values).half().float()


@cache
def _table(grid: Grid, device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns the levels, and the nearest to each half from -128 on. They are integers, so ties fall on halves."""
    levels = torch.tensor(grid.table, dtype=torch.float32, device=device)
    middles = torch.arange(512, dtype=torch.float32, device=device) / 2 - 127.75
    return levels, levels[(middles[:, None] - levels).abs().argmin(1)]


def nearest_levels(grid: Grid, aims: Tensor) -> Tensor:
    """Rounds weights that are measured in steps from their shift. It may overwrite them."""
    if not grid.table:
        return aims.round_().clamp_(0, grid.top)
    halves = aims.mul_(2).add_(256).clamp_(0, 511).int()
    return _table(grid, aims.device)[1].index_select(0, halves.flatten()).view_as(aims)


def codes_of(grid: Grid, levels: Tensor) -> Tensor:
    return (torch.bucketize(levels, _table(grid, levels.device)[0], out_int32=True) if grid.table else levels).byte()


def ends(weights: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    return weights.amin(axis).clamp_(max=0), weights.amax(axis).clamp_(min=0)


def check_range(weights: Tensor, grid: Grid) -> None:
    if max(-weights.min(), weights.max()) > _HALF.max * grid.top / 4:
        raise CheckpointError("This model has weights too large for float16 scales. It may be damaged")


def _full_steps(grid: Grid, low: Tensor, high: Tensor) -> Tensor:
    """A symmetric grid reaches further below zero than above, and that side goes to the largest weight."""
    if not grid.symmetric:
        return (high - low) / grid.top
    return torch.where(high > -low, high, low) / (grid.table[0] if grid.table else -(2 ** (grid.bits - 1)))


def block_scales(grid: Grid, low: Tensor, high: Tensor) -> BlockScales | None:
    """Chooses a K type's float16 numbers from its groups' ends. All are [groups, rows]."""
    if not grid.block:
        return None
    each, (least, most) = grid.block // grid.group_size, (_SHARES if grid.symmetric else _SHARES_OF_EACH_END)[grid.bits]
    share = least + _ROOM * (most - least)
    steps, lows = ((share * x).unflatten(0, (-1, each)) for x in (_full_steps(grid, low, high), low))
    widest = steps.gather(1, steps.abs().argmax(1, keepdim=True))[:, 0]
    count = -(2 ** (grid.small_bits - 1)) if grid.symmetric else 2**grid.small_bits - 1
    return BlockScales(*(storable(x / count).repeat_interleave(each, 0) for x in (widest, lows.amin(1))))


def _multiples(grid: Grid, values: Tensor, unit: Tensor, least: int) -> Tensor:
    counts, half = values / unit, 2 ** (grid.small_bits - 1)
    whole = counts.abs().round_().clamp_(min=least).copysign_(counts)
    return whole.clamp_(*((-half, half - 1) if grid.symmetric else (least, 2 * half - 1))).mul_(unit)


def candidates(grid: Grid, low: Tensor, high: Tensor, block: BlockScales | None, tries: int) -> tuple[Tensor, Tensor]:
    """Returns steps and shifts, [tries, ...], for groups that have these ends."""
    index = torch.arange(tries, dtype=torch.float32, device=low.device).view(-1, *[1] * low.ndim)
    first, second = (index + 0.5) / tries, (index * _GOLDEN + 0.5) % 1
    if grid.symmetric:
        least, most = _SHARES[grid.bits]
        steps = _full_steps(grid, low, high) * (least + (most - least) * first)
        if grid.table:  # its two sides differ throughout, so mirroring gives new levels
            steps[1::2] *= grid.table[0] / grid.table[-1]
    else:
        least, most = _SHARES_OF_EACH_END[grid.bits]
        low, high = (end * (least + (most - least) * along) for end, along in ((low, first), (high, second)))
        steps = _full_steps(grid, low, high)
    steps = _multiples(grid, steps, block.scales, 1) if block else storable(steps)
    if grid.symmetric:
        return steps, steps * (0 if grid.table else -(2 ** (grid.bits - 1)))
    if not grid.has_offsets:
        return steps, (low / steps).round_().clamp_(-grid.top, -1).mul_(steps)
    return steps, _multiples(grid, low, block.offsets, 0) if block else low.half().float()


def search(weights: Tensor, costs: Tensor, grid: Grid, tries: int) -> tuple[Tensor, Tensor, Tensor, BlockScales | None]:
    """Finds each group's cheapest candidate for plain rounding. Returns steps, shifts and costs, [groups, rows].

    `weights` are [columns, rows], and `costs` are those of a unit error in each column.
    """
    groups, costs = (by_group(x, grid) for x in (weights, costs[:, None]))
    low, high = ends(groups, 1)
    block = block_scales(grid, low, high)
    steps, shifts = candidates(grid, low, high, block, tries)
    found = []
    for step, shift in zip(steps[:, :, None], shifts[:, :, None], strict=True):
        aims = (groups - shift).div_(step)
        found.append(costs.mT @ nearest_levels(grid, aims.clone()).sub_(aims).square_() * step.square())
    least, best = torch.stack(found)[:, :, 0].min(0, keepdim=True)
    return steps.gather(0, best)[0], shifts.gather(0, best)[0], least[0], block


def by_group(values: Tensor, grid: Grid) -> Tensor:
    """Views [columns, rows] as [groups, width, rows]. A short last group is filled with zeros."""
    width = grid.group_width(len(values))
    padded = torch.nn.functional.pad(values, (0, 0, 0, short)) if (short := -len(values) % width) else values
    return padded.view(-1, width, values.shape[1])
