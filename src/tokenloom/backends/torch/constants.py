"""The small tensors that a layer needs beside its matrices, in float32 on a device."""

from array import array
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from tokenloom.backends.torch.transfer import from_bytes
from tokenloom.checkpoint.tensor import Tensor as StoredTensor
from tokenloom.models.architecture import Attention, DeltaNet, Norm
from tokenloom.models.positions import Powers, alibi_slopes


def _floats(values: "array[float]", device: torch.device) -> Tensor:
    return from_bytes(values, torch.float32).to(device)


def read_vector(tensor: StoredTensor, device: torch.device) -> Tensor:
    return _floats(tensor.floats(), device)


def read_factors(norm: Norm, device: torch.device) -> Tensor | None:
    return _floats(factors, device) if (factors := norm.factors()) else None


@dataclass(frozen=True)
class HeadParams:
    """An attention layer's small tensors. `gains` are the weights of its query, key and value norms."""

    frequencies: Tensor | None = None
    magnitude: float = 1.0
    slopes: Tensor | None = None
    sinks: Tensor | None = None
    gains: tuple[Tensor | None, ...] = (None, None, None)
    window: int = 0

    @classmethod
    def of(cls, attention: Attention, window: int, powers: Powers, device: torch.device) -> Self:
        def gain(norm: Norm) -> Tensor:
            assert (norm.centred, norm.bias) == (False, None), "heads have only RMS norms"
            return _floats(norm.factors() or array("f", [1] * attention.head_dim), device)

        rotary, norms = attention.rotary, (attention.query_norm, attention.key_norm, attention.value_norm)
        return cls(
            _floats(rotary.frequencies(powers), device) if rotary else None,
            rotary.gain if rotary else 1.0,
            _floats(alibi_slopes(attention.heads, powers), device) if attention.alibi else None,
            read_vector(attention.sinks, device) if attention.sinks else None,
            tuple(gain(norm) if norm else None for norm in norms),
            window,
        )


@dataclass(frozen=True)
class DeltaParams:
    """A DeltaNet layer's small tensors."""

    taps: Tensor  # [taps, channels]
    rates: Tensor  # negative
    decay_bias: Tensor
    gain: Tensor | None

    @classmethod
    def of(cls, delta: DeltaNet, device: torch.device) -> Self:
        taps, rates, bias = (read_vector(each, device) for each in (delta.convolution, delta.rates, delta.decay_bias))
        rates = -rates.exp() if delta.log_rates else rates
        return cls(taps.view(delta.channels, -1).T.contiguous(), rates, bias, read_factors(delta.norm, device))
