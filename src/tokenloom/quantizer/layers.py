"""The forward pass on whole windows in float32, with no cache. It can be differentiated."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from tokenloom.backends.cpu.runtime import Runtime
from tokenloom.backends.torch import functions
from tokenloom.backends.torch.transfer import from_bytes
from tokenloom.backends.torch.weights import read_runs, read_vector, stack
from tokenloom.checkpoint.matrix import Matrix
from tokenloom.checkpoint.tensor import Tensor as Stored
from tokenloom.errors import CheckpointError
from tokenloom.models.architecture import Attention, Linear, Norm
from tokenloom.models.positions import alibi_slopes

_CHUNK_TOKENS = 1024


def chunks(windows: int, length: int) -> list[slice]:
    """Runs of windows to compute at a time."""
    run = max(1, _CHUNK_TOKENS // length)
    return [slice(first, first + run) for first in range(0, windows, run)]


def check_finite(values: Tensor, what: str) -> Tensor:
    if not values.isfinite().all():
        raise CheckpointError(f"This model's {what} hold NaN or infinity, so it cannot be quantised. It may be damaged")
    return values


class DenseOps:
    """An X is [windows, tokens, width]. Weights are read at first use and then kept, so make one for each layer."""

    def __init__(self, runtime: Runtime, device: torch.device, ids: Tensor | None = None) -> None:
        self._runtime = runtime
        self._device = device
        self._ids = ids
        self._vectors: dict[Stored, Tensor] = {}
        self.weights: dict[Matrix, Tensor] = {}

    def _read(self, matrix: Matrix, device: torch.device, dtype: torch.dtype | None) -> Tensor:
        weight = stack(read_runs(matrix, None, self._runtime, device), matrix.shape[0], dtype)
        assert isinstance(weight, Tensor)
        return weight

    def weight(self, matrix: Matrix) -> Tensor:
        if matrix not in self.weights:
            self.weights[matrix] = check_finite(self._read(matrix, self._device, torch.float32), "weights")
        return self.weights[matrix]

    def _vector(self, stored: Stored | None) -> Tensor | None:
        if stored and stored not in self._vectors:
            self._vectors[stored] = read_vector(stored, self._device)
        return stored and self._vectors[stored]

    def _floats(self, values: object) -> Tensor:
        return from_bytes(values, torch.float32).to(self._device)

    def embed(self, table: Matrix, positions: Matrix | None) -> Tensor:
        """On the host, where the calibration set stays."""
        assert self._ids is not None
        host = torch.device("cpu")
        x = self._read(table, host, None)[self._ids].float()
        return x + self._read(positions, host, None)[: x.shape[1]] if positions else x

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        weight = self._vector(norm.weight)
        assert weight is not None
        return functions.normalise(x, norm, weight, self._vector(norm.bias))

    def product(self, x: Tensor, parts: Sequence[Linear]) -> list[Tensor]:
        return [functional.linear(x, self.weight(part.weight), self._vector(part.bias)) for part in parts]

    def linear(
        self, x: Tensor, parts: Sequence[Linear], activation: str = "none", residual: Tensor | None = None
    ) -> Tensor:
        outputs = self.product(x, parts)
        y = functions.ACTIVATIONS[activation](torch.cat(outputs, -1) if len(parts) > 1 else outputs[0])
        return y if residual is None else y + residual

    def gated(self, x: Tensor, gate: Linear, up: Linear, activation: str) -> Tensor:
        gates, values = self.product(x, (gate, up))
        return functions.ACTIVATIONS[activation](gates) * values

    def attention(self, qkv: Tensor, attention: Attention, wanted_only: bool) -> Tensor:
        powers, turns = self._runtime.powers, None
        if attention.rotary:
            positions = torch.arange(qkv.shape[1], device=self._device)
            turns = functions.angles(positions, self._floats(attention.rotary.frequencies(powers)))
        slopes = self._floats(alibi_slopes(attention.heads, powers)) if attention.alibi else None
        return functions.attend(*functions.split_heads(qkv, attention, turns), slopes)

    def wanted(self, x: Tensor) -> Tensor:
        return x
