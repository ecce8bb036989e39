"""One pass back through a model, from next tokens that it draws itself.

The squares of those gradients are the Fisher information, which says what an error adds to the KL divergence.
"""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tokenloom.checkpoint.matrix import Matrix
from tokenloom.models import forward
from tokenloom.models.architecture import Architecture, Layer, Linear
from tokenloom.quantizer.calibration import StepProgress
from tokenloom.quantizer.layers import Calibration, DenseOps, check_finite, chunks
from tokenloom.quantizer.output import Unit
from tokenloom.quantizer.passes import HEAD_TOKENS, LayerRunner, exactly


class Product(NamedTuple):
    """Some tokens' inputs to a product, and the gradients at the outputs of each of its matrices."""

    inputs: Tensor
    gradients: dict[Matrix, Tensor]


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
        totals, places = likelihoods.cumsum(1), rows.new_empty(len(rows), 1).uniform_(generator=generator)
        drawn = torch.searchsorted(totals, places * totals[:, -1:])
        at_logits = likelihoods.scatter_add_(1, drawn, -torch.ones_like(places))
        gradients.append(torch.autograd.grad(logits, rows, at_logits)[0].cpu())
    return torch.cat(gradients).view_as(x)


def _products(ops: _RecordingOps, layer: Layer, x: Tensor, gradients: Tensor, runner: LayerRunner) -> Iterator[Product]:
    for windows in chunks(*x.shape[:2]):
        ops.seen.clear()
        runner.backwards(ops, layer, x, gradients, windows)
        for unit, (inputs, outputs) in ops.seen.items():
            found = ((torch.zeros_like(each) if each.grad is None else each.grad).flatten(0, -2) for each in outputs)
            yield Product(inputs, dict(zip(unit, found, strict=True)))


def layers_backwards(calibration: Calibration, scratch: Path, progress: StepProgress) -> Iterator[Iterator[Product]]:
    """Yields each layer's products, from the last layer. Read all of one first. The layers' inputs wait on disk."""
    model, ids = calibration.model, torch.tensor(calibration.windows, dtype=torch.int64)
    x, runner, places = calibration.embed(ids), LayerRunner.of(calibration, ids), list[int]()
    steps = 4 * len(model.layers)
    scratch.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=scratch) as file:
        for layer in model.layers:
            progress(len(places), steps)
            places.append(file.tell())
            np.save(file, x.numpy())
            x = runner.through(calibration.ops(), layer, x)
        gradients = _head_gradients(model, exactly(calibration).ops(), x, calibration.device)
        for layer in reversed(model.layers):
            file.seek(places.pop())
            yield _products(_RecordingOps(calibration), layer, torch.from_numpy(np.load(file)), gradients, runner)
            progress(steps - 3 * len(places), steps)
