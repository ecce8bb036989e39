"""Tunes a quantised model's scales, so that its next-token distribution comes closer to the original's.

Rounding weighs each matrix's outputs alike. Descent on the KL divergence sees which of them matter.
"""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from tokenloom.checkpoint.matrix import Matrix
from tokenloom.models.inventory import Inventory
from tokenloom.quantizer.calibration import StepProgress
from tokenloom.quantizer.candidates import storable
from tokenloom.quantizer.grids import Rounded
from tokenloom.quantizer.layers import Calibration, DenseOps
from tokenloom.quantizer.output import Store
from tokenloom.quantizer.passes import HEAD_TOKENS, LayerRunner, exactly, last_states, log_likelihoods

_STEP_TOKENS = 512
_RATE = 0.016  # how far a step can move a group's outermost level, in steps between levels


@dataclass
class _Tuned:
    """A matrix whose codes are fixed. `stretches` are added to 1 to multiply its scales, and then its offsets."""

    rounded: Rounded
    stretches: Tensor

    @classmethod
    def of(cls, rounded: Rounded, device: torch.device) -> "_Tuned":
        shape = 1 + rounded.grid.has_offsets, *rounded.scales.shape
        return cls(rounded, torch.zeros(shape, dtype=torch.float32, device=device, requires_grad=True))

    def _on_device(self, values: npt.NDArray[np.generic]) -> Tensor:
        return torch.tensor(values, device=self.stretches.device)

    def numbers(self) -> Tensor:
        stored = [each for each in (self.rounded.scales, self.rounded.offsets) if each is not None]
        return self._on_device(np.stack(stored)).float() * (1 + self.stretches / (1 << self.rounded.grid.bits - 1))

    def weights(self) -> Tensor:
        rounded, (rows, columns) = self.rounded, self.rounded.codes.shape
        numbers = self.numbers().repeat_interleave(rounded.zeros.shape[1] // rounded.scales.shape[1], 2)
        if small := [each for each in (rounded.sub_scales, rounded.sub_minimums) if each is not None]:
            numbers = numbers * self._on_device(np.stack(small))
        values = torch.from_numpy(rounded.levels()).to(numbers.device) * numbers[0, ..., None]
        values = values + numbers[1, ..., None] if len(numbers) > 1 else values
        return values.view(rows, -1)[:, :columns]


class _TunedOps(DenseOps):
    def __init__(self, calibration: Calibration, tuned: dict[Matrix, _Tuned]) -> None:
        super().__init__(calibration.runtime, calibration.device, dtype=calibration.dtype)
        self._tuned = tuned

    def read(self, matrix: Matrix, dtype: torch.dtype = torch.float32) -> Tensor:
        return self._tuned[matrix].weights().to(dtype) if matrix in self._tuned else super().read(matrix, dtype)


def _kl_gradients(calibration: Calibration, heads: tuple[DenseOps, DenseOps], wanted: Tensor, found: Tensor) -> Tensor:
    gradients = []
    for theirs, ours in zip(*(x.flatten(0, 1).split(HEAD_TOKENS) for x in (wanted, found)), strict=True):
        likelihoods, ours = log_likelihoods(calibration, heads[0], theirs).exp_(), ours.clone().requires_grad_()
        gradients += torch.autograd.grad(log_likelihoods(calibration, heads[1], ours), ours, likelihoods.neg_())
    return torch.cat(gradients).view_as(found)


def _descend(calibration: Calibration, store: Store, tuned: dict[Matrix, _Tuned], progress: StepProgress) -> None:
    model, (count, length) = calibration.model, calibration.windows.shape
    batches = np.array_split(
        np.random.default_rng(0).permutation(count), max(1, count // max(1, _STEP_TOKENS // length))
    )
    wanted = last_states(calibration, None, lambda done, total: progress(done * count // total, 6 * count))
    heads = exactly(calibration).ops(), exactly(calibration).ops(store)
    ids = torch.tensor(calibration.windows, dtype=torch.int64)
    embedded = calibration.embed(ids, store)
    optimizer = torch.optim.Adam([each.stretches for each in tuned.values()], betas=(0.8, 0.95), eps=1e-12)
    for step, batch in enumerate(batches):
        progress(count + 5 * count * step // len(batches), 6 * count)
        states, runner = [embedded[batch]], LayerRunner.of(calibration, ids[batch])
        for layer in model.layers:
            states.append(runner.through(_TunedOps(calibration, tuned), layer, states[-1]))
        gradients = _kl_gradients(calibration, heads, wanted[batch], states.pop())
        for layer in reversed(model.layers):
            runner.backwards(_TunedOps(calibration, tuned), layer, states.pop(), gradients, slice(0, len(batch)))
        optimizer.param_groups[0]["lr"] = _RATE * (1 - step / len(batches))
        optimizer.step()
        optimizer.zero_grad()
    progress(6 * count, 6 * count)


def tune(calibration: Calibration, store: Store, progress: StepProgress) -> dict[Matrix, npt.NDArray[np.float16]]:
    """Returns each matrix's new scales, stacked on any offsets. Memory holds a byte for each weight of the layers."""
    model = calibration.model
    with torch.inference_mode(False), torch.enable_grad():
        matrices = (each for each in Inventory(model, model.parts[1:-1]).multiplied if each in store.grids)
        tuned = {each: _Tuned.of(Rounded.stacked(list(store.runs(each))), calibration.device) for each in matrices}
        _descend(calibration, store, tuned, progress)
    return {matrix: storable(each.numbers().detach()).half().cpu().numpy() for matrix, each in tuned.items()}
