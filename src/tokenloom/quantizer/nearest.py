"""Rounding to the nearest code, with a search for each group's range. It needs no calibration and no PyTorch."""

from concurrent.futures import Executor
from functools import partial

import numpy as np

from tokenloom.checkpoint.matrix import Matrix
from tokenloom.models.lora.saved_tables import Floats
from tokenloom.quantizer.floats import float_runs
from tokenloom.quantizer.grids import Grid, Rounded

_TASK_WEIGHTS = 2**16  # few enough that the search stays in a core's cache
# The shares of a group's range that are tried: (most, least, count). One above 1 can put codes nearer to the weights.
_SHARES = {2: (1.1, 0.5, 13), 3: (1.15, 0.7, 16), 4: (1.12, 0.84, 15), 8: (1.01, 0.99, 9)}


def _full_range(groups: Floats, grid: Grid) -> tuple[Floats, Floats]:
    """Returns scales and zeros that clip nothing. A symmetric grid's extra code goes to the largest weight's side."""
    low, high = np.minimum(groups.min(-1, keepdims=True), 0), np.maximum(groups.max(-1, keepdims=True), 0)
    top, middle = 2**grid.bits - 1, 2 ** (grid.bits - 1)
    if grid.symmetric:
        return np.where(high > -low, high, low) / -middle, np.full_like(low, middle)
    scales = np.maximum((high - low) / top, high / (top - 1))  # the zero point is never 0
    return scales, np.clip(np.rint(-low / np.where(scales == 0, 1, scales)), 1, top)


def _steps(groups: Floats, scales: Floats, zeros: Floats, bits: int) -> Floats:
    """Returns the nearest codes, less their zero point."""
    steps: Floats = groups * np.divide(1, scales, out=np.zeros_like(scales), where=scales != 0)
    np.rint(steps, out=steps)
    np.minimum(np.maximum(steps, -zeros, out=steps), 2**bits - 1 - zeros, out=steps)
    return steps


def _round_rows(rows: Floats, grid: Grid) -> Rounded:
    count, columns = rows.shape
    width = grid.group_width(columns)
    groups = np.pad(rows, ((0, 0), (0, -columns % width))).reshape(count, -1, width)
    with np.errstate(over="ignore", invalid="ignore"):  # a scale past float16 is refused when it is stored
        full, zeros = _full_range(groups, grid)
        # Large weights count for more: clipping them costs more than their squared error shows.
        importance = np.abs(groups) + np.abs(groups).mean(-1, keepdims=True)
        shares = np.linspace(*_SHARES[grid.bits], dtype=np.float32)
        tried = np.multiply.outer(shares, full).astype(np.float16).astype(np.float32)
        errors = []
        for scales in tried:
            misses = _steps(groups, scales, zeros, grid.bits) * scales - groups
            errors.append(np.einsum("rgc,rgc->rg", np.square(misses, out=misses), importance))
        best = np.take_along_axis(tried, np.argmin(errors, axis=0)[None, ..., None], 0)[0]
        codes = (_steps(groups, best, zeros, grid.bits) + zeros).astype(np.uint8).reshape(count, -1)[:, :columns]
    return Rounded(grid, codes, best[..., 0].astype(np.float16), zeros[..., 0].astype(np.uint8))


def round_nearest(matrix: Matrix, grid: Grid, pool: Executor) -> Rounded:
    run, parts = max(1, _TASK_WEIGHTS // matrix.shape[1]), list[Rounded]()
    for rows in float_runs(matrix):
        parts += pool.map(partial(_round_rows, grid=grid), np.split(rows, range(run, len(rows), run)))
    return Rounded.stacked(parts)
