"""The second moments of a matrix's inputs, which say what an error in its weights costs."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from tokenloom.quantizer.layers import check_finite

MAX_RUN = 128  # the widest group whose columns are rounded one after another
_BAND = 512
# With the usual 0.01 for both, SmolLM2-135M calibrated on 8,192 tokens had 18% more KL on other text.
_DAMPING = 0.05  # of each channel's own moment
_FLOOR = 0.1  # of the median one. It gives a dead channel plain rounding
_PRIOR = 4.0  # the floor rises by this times the channels per token. Less suits only text of the calibration's kind


def add_moments(moments: Tensor, x: Tensor) -> None:
    """Adds x' x on and above the diagonal, which is all that `Hessian.of` reads."""
    for first in range(0, x.shape[1], _BAND):
        moments[first : first + _BAND, first:].addmm_(x[:, first : first + _BAND].T, x[:, first:])


def _busiest_first(energy: Tensor, widths: Collection[int]) -> Tensor:
    """Orders the channels by their energy, but keeps those of a group together, for groups of each of these widths."""
    order = energy.argsort(descending=True, stable=True)
    for width in sorted(width for width in widths if width <= MAX_RUN or width < len(energy)):
        totals = torch.nn.functional.pad(energy, (0, -len(energy) % width)).view(-1, width).sum(1)
        ranks = totals.argsort(descending=True, stable=True).argsort()
        order = order[ranks[order // width].argsort(stable=True)]
    return order


@dataclass(frozen=True)
class Hessian:
    """A damped Hessian. Permuted by `order`, `matrix` is `feedback @ diag(pivots) @ feedback.T`.

    `feedback` is upper triangular, with ones on its diagonal.
    """

    matrix: Tensor
    order: Tensor
    feedback: Tensor
    pivots: Tensor
    unit: float  # the moments were divided by this

    @classmethod
    def of(cls, moments: Tensor, act_order: bool, widths: Collection[int] = (), tokens: float = math.inf) -> "Hessian":
        """Damps the moments until they are positive definite, however few or alike the inputs, and factors them.

        They become `matrix`, since a copy would take gigabytes for a wide one.
        """
        energy = check_finite(moments).diagonal().clone()
        unit = float(energy[energy > 0].median()) if energy.max() > 0 else 1.0
        matrix = moments.triu_().div_(unit)
        matrix += matrix.triu(1).T
        damping = _DAMPING * matrix.diagonal() + _FLOOR + _PRIOR * len(matrix) / tokens
        order = _busiest_first(energy, widths) if act_order else torch.arange(len(energy))
        order = order.to(moments.device)
        while True:
            matrix.diagonal().add_(damping)
            lower = matrix[order.flip(0)[:, None], order.flip(0)].T  # LAPACK's layout, so it is factored in place
            torch.linalg.cholesky_ex(lower, out=(lower, failed := order.new_zeros((), dtype=torch.int32)))
            if not failed:
                roots = lower.diagonal().clone()
                return cls(matrix, order, lower.div_(roots).flip(0, 1), roots.square().flip(0), unit)
            damping = check_finite(10 * damping)

    @property
    def costs(self) -> Tensor:
        """The cost of a unit error in each channel, once the later channels have made up for what they can."""
        return self.pivots[self.order.argsort()]

    def _reduced(self, products: Tensor) -> Tensor:
        """Returns feedback's inverse times the products. By bands, most of the work is plain matrix products."""
        x = products[self.order]
        for first in reversed(range(0, len(x), _BAND)):
            band, later = slice(first, first + _BAND), slice(first + _BAND, None)
            x[band].addmm_(self.feedback[band, later], x[later], alpha=-1)
            x[band] = torch.linalg.solve_triangular(self.feedback[band, band], x[band], upper=True)
        return x

    def solve(self, products: Tensor) -> Tensor:
        """Returns the least-squares fit [channels, n], given the inputs' products with its targets."""
        x = self._reduced(products).div_(self.pivots[:, None] * self.unit)
        for first in range(0, len(x), _BAND):
            band = slice(first, first + _BAND)
            x[band].addmm_(self.feedback[:first, band].T, x[:first], alpha=-1)
            x[band] = torch.linalg.solve_triangular(self.feedback[band, band].T, x[band], upper=False)
        return x[self.order.argsort()]

    def cautious_fit(self, halves: Tensor) -> Tensor:
        """Returns that fit, given those products for two halves of the tokens, less the share of it that is noise.

        What the halves disagree on is noise. The whole fit would harm a wide matrix on any other text.
        """
        noise = self._reduced(halves[0] - halves[1]).div_((self.pivots * self.unit).sqrt()[:, None]).square_().sum()
        fit = check_finite(self.solve(total := halves[0] + halves[1]))
        return fit.mul_((1 - noise / (fit * total).sum().clamp(min=1e-30)).clamp(0, 1))
