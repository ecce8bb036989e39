"""The small tensors that a layer needs beside the matrices of its products, on a device."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from tokenloom.backends.cpu.decoding import decoded
from tokenloom.backends.cpu.packing import Rounding
from tokenloom.backends.cpu.runtime import Runtime
from tokenloom.backends.torch.transfer import from_bytes
from tokenloom.checkpoint.matrix import Matrix
from tokenloom.checkpoint.tensor import Tensor as StoredTensor
from tokenloom.models.architecture import Attention, Latent, Norm, Recurrence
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
    index_gains: tuple[Tensor | None, ...] = (None, None)  # of an indexer's query and key norms
    axes: tuple[int, ...] | None = None  # of M-RoPE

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
            (gain(indexer.query_norm), gain(indexer.key_norm)) if (indexer := attention.indexer) else (None, None),
            rotary.axes if rotary else None,
        )


@dataclass(frozen=True)
class RecurrentParams:
    """A recurrent layer's small tensors."""

    taps: Tensor  # [taps, channels]
    vectors: dict[str, Tensor]  # the others, by the names of their fields
    gain: Tensor | None

    @classmethod
    def of(cls, mixer: Recurrence, device: torch.device) -> Self:
        vectors = {name: read_vector(tensor, device) for name, tensor in mixer.vectors.items()}
        taps = vectors.pop("convolution").view(mixer.channels, -1).T.contiguous()
        return cls(taps, vectors, read_factors(mixer.norm, device) if mixer.norm else None)


@dataclass(frozen=True)
class LatentParams:
    """The matrices of latent attention's heads, decoded and stacked. Both are [heads, outputs, inputs]."""

    keys: Tensor
    values: Tensor

    @classmethod
    def of(
        cls,
        latent: Latent,
        runtime: Runtime,
        device: torch.device,
        dtype: torch.dtype = torch.float32,
        rounding_of: Callable[[Matrix], Rounding | None] = lambda matrix: None,
    ) -> Self:
        def stacked(matrices: Sequence[Matrix]) -> Tensor:
            floats = [torch.from_numpy(decoded(each, rounding_of(each), runtime)) for each in matrices]
            return torch.stack(floats).to(device, dtype)

        keys = stacked(latent.keys)
        return cls(keys.mT if latent.keys_transposed else keys, stacked(latent.values))
