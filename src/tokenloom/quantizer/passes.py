"""Passes forwards and back through a whole model, holding one layer at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from tokenloom.models import forward
from tokenloom.models.architecture import Attention, Layer
from tokenloom.quantizer.calibration import StepProgress
from tokenloom.quantizer.layers import Calibration, DenseOps, check_finite, chunks
from tokenloom.quantizer.output import Store

HEAD_TOKENS = 256  # whose logits are held at once


@dataclass
class LayerRunner:
    """Runs layers on runs of windows. Shared keys and values are kept between layers, and so are their gradients."""

    inputs: Callable[[slice], Tensor] | None
    sources: set[Attention]
    device: torch.device
    caches: dict[tuple[Attention, int], Tensor] = field(default_factory=dict)

    @classmethod
    def of(cls, calibration: Calibration, ids: Tensor) -> Self:
        return cls(calibration.layer_inputs(ids), calibration.cache_sources, calibration.device)

    def through(self, ops: DenseOps, layer: Layer, x: Tensor) -> Tensor:
        """Runs a layer on every window. The hidden states stay on the host."""
        with torch.no_grad():
            return torch.cat(
                [self.forwards(ops, layer, x[at].to(self.device), at).cpu() for at in chunks(*x.shape[:2])]
            )

    def forwards(self, ops: DenseOps, layer: Layer, x: Tensor, windows: slice) -> Tensor:
        mixer = layer.mixer
        if isinstance(mixer, Attention) and mixer.source:
            ops.caches[mixer.source] = self.caches[mixer.source, windows.start].to(self.device)
        out = forward.run_layer(ops, layer, x, inputs=self.inputs(windows) if self.inputs else None)
        if isinstance(mixer, Attention) and mixer in self.sources and (mixer, windows.start) not in self.caches:
            self.caches[mixer, windows.start] = ops.caches[mixer].cpu().requires_grad_()
        return out

    def backwards(self, ops: DenseOps, layer: Layer, x: Tensor, gradients: Tensor, windows: slice) -> None:
        """Backpropagates `gradients` from the layer's outputs to its inputs, in place."""
        inputs, mixer = x[windows].to(self.device, copy=True).requires_grad_(), layer.mixer
        total = (self.forwards(ops, layer, inputs, windows) * gradients[windows].to(self.device)).sum()
        if isinstance(mixer, Attention) and mixer in self.sources:
            from_readers = self.caches.pop((mixer, windows.start)).grad
            assert from_readers is not None
            total = total + (ops.caches[mixer] * from_readers.to(self.device)).sum()
        torch.autograd.backward(total)
        assert inputs.grad is not None
        gradients[windows] = inputs.grad


def last_states(calibration: Calibration, store: Store | None, progress: StepProgress) -> Tensor:
    """Returns what the last layer gives for each window, in the original model or else in the one that is stored."""
    ids, layers = torch.tensor(calibration.windows, dtype=torch.int64), calibration.model.layers
    x, runner = calibration.embed(ids, store), LayerRunner.of(calibration, ids)
    for index, layer in enumerate(layers):
        progress(index, len(layers))
        x = runner.through(calibration.ops(store), layer, x)
    return x


def log_likelihoods(calibration: Calibration, ops: DenseOps, x: Tensor) -> Tensor:
    logits = forward.head(ops, calibration.model, x.to(calibration.device))
    return check_finite(logits, "logits on the calibration text").log_softmax(-1)


def exactly(calibration: Calibration) -> Calibration:
    """Logits can be large and close, so a head is always multiplied in float32."""
    return replace(calibration, dtype=torch.float32)


def mean_divergence(calibration: Calibration, store: Store, progress: StepProgress) -> float:
    """Returns the stored model's KL divergence from the original, over the second half of each window."""
    calibration = exactly(calibration)

    def path(index: int, own: Store | None) -> Iterator[Tensor]:
        x = last_states(calibration, own, lambda done, total: progress(index * total + done, 2 * total))
        ops = calibration.ops(own)
        return (
            log_likelihoods(calibration, ops, rows) for rows in x[:, x.shape[1] // 2 :].flatten(0, 1).split(HEAD_TOKENS)
        )

    pairs = zip(path(0, None), path(1, store), strict=True)
    each = torch.cat([(theirs.exp() * (theirs - ours)).sum(-1) for theirs, ours in pairs])
    progress(1, 1)
    return max(0.0, float(each.mean()))
