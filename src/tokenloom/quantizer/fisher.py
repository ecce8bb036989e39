"""Lets the rows of a matrix make up for each other's errors, as GPTQ lets its columns. This is YAQA's idea.

The rest of the model minds some mixtures of a matrix's outputs far more than others, above all of queries and keys.
Their Fisher information says which. It is kept only within bands of rows.
"""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tokenloom.checkpoint.matrix import Matrix
from tokenloom.models.architecture import MoeBlock
from tokenloom.quantizer.calibration import StepProgress
from tokenloom.quantizer.gradients import layers_backwards
from tokenloom.quantizer.grids import Grid, Rounded
from tokenloom.quantizer.hessian import Hessian, add_moments
from tokenloom.quantizer.layers import Calibration
from tokenloom.quantizer.rounding import round_matrix
from tokenloom.quantizer.workspace import write_file

_BAND = 1024


class _Band:
    """Some rows, [columns, rows], in the order that they are rounded in."""

    def __init__(self, weights: Tensor, fisher: Tensor, tokens: float, stages: int) -> None:
        sizes = weights.square().mean(0).sqrt_().clamp_(min=1e-12)  # a row's errors are in proportion to its size
        sizes /= sizes.max()
        hessian = Hessian.of(fisher * sizes * sizes[:, None], True, tokens=tokens)
        self.order, self._feedback, self._sizes = hessian.order, hessian.feedback, sizes[hessian.order]
        self._errors = weights[:, self.order]  # the weights themselves, until they are rounded
        self.stages = [slice(len(sizes) * at // stages, len(sizes) * (at + 1) // stages) for at in range(stages)]

    def targets(self, stage: int) -> Tensor:
        rows = self.stages[stage]
        done, feedback = slice(rows.start), self._feedback[:, rows]
        shares = torch.linalg.solve_triangular(feedback[rows], feedback[done], upper=True, left=False)
        return self._errors[:, rows].addmm(self._errors[:, done], shares * self._sizes[rows] / self._sizes[done, None])

    def settle(self, stage: int, values: Tensor) -> None:
        self._errors[:, self.stages[stage]] -= values


@dataclass(frozen=True)
class Fisher:
    """The information that is kept in a `folder`. Experts have none, since each sees too few tokens."""

    folder: Path
    matrices: dict[Matrix, int]  # each one's number
    tokens: int
    stages: int

    def _path(self, matrix: Matrix) -> Path:
        return self.folder / f"fisher-{self.matrices[matrix]}.npz"

    def measure(self, calibration: Calibration, scratch: Path, progress: StepProgress) -> None:
        if (done := self.folder / "fisher-done").exists():
            return
        mixtures = (layer.mlp for layer in calibration.model.layers if isinstance(layer.mlp, MoeBlock))
        experts = {part.weight for each in mixtures for mlp in each.experts.mlps for part in mlp.parts}
        with torch.inference_mode(False), torch.enable_grad():
            for products in layers_backwards(calibration, scratch, progress):
                sums: dict[Matrix, list[Tensor]] = {}
                for matrix, found in (each for product in products for each in product.gradients.items()):
                    if matrix not in experts:
                        bands = (found / found.norm(dim=1, keepdim=True).sqrt().clamp(min=1e-12)).split(_BAND, 1)
                        sums[matrix] = sums.get(matrix) or [x.new_zeros(x.shape[1], x.shape[1]) for x in bands]
                        for total, band in zip(sums[matrix], bands, strict=True):
                            add_moments(total, band)
                for matrix, totals in sums.items():
                    halves = ((each / each.max().clamp(min=1e-30) * 2**15).half().cpu().numpy() for each in totals)
                    np.savez(data := io.BytesIO(), *halves)
                    write_file(self._path(matrix), [data.getvalue()])
        write_file(done, [])

    def has(self, matrix: Matrix) -> bool:
        return self._path(matrix).exists()

    def _bands(self, matrix: Matrix, weights: Tensor) -> Iterator[_Band]:
        with np.load(self._path(matrix)) as kept:
            for rows, fisher in zip(weights.split(_BAND, 1), kept.values(), strict=True):
                yield _Band(rows, torch.from_numpy(fisher).to(weights), self.tokens, self.stages)

    def round(self, matrices: Sequence[Matrix], weights: Sequence[Tensor], hessian: Hessian, grid: Grid) -> Rounded:
        """Rounds matrices that share their inputs, and stacks them. Each stage takes some rows of every band."""
        bands = [band for matrix, own in zip(matrices, weights, strict=True) for band in self._bands(matrix, own)]
        firsts, parts, places = np.cumsum([0, *(len(band.order) for band in bands)]), [], []
        for stage in range(self.stages):
            rows = [band.order[band.stages[stage]].cpu().numpy() + firsts[at] for at, band in enumerate(bands)]
            if not any(map(len, rows)):
                continue
            parts.append(round_matrix(torch.cat([band.targets(stage) for band in bands], 1), hessian, grid))
            values = torch.from_numpy(parts[-1].weights()).to(weights[0]).T
            for band, own in zip(bands, values.split([*map(len, rows)], 1), strict=True):
                band.settle(stage, own)
            places += rows
        return Rounded.stacked(parts).take(np.concatenate(places).argsort())
