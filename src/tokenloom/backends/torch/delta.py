"""Gated DeltaNet in plain PyTorch, in float32. It can be differentiated."""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from tokenloom.backends.torch.constants import DeltaParams
from tokenloom.backends.torch.functions import normalise
from tokenloom.models.architecture import DeltaNet

CHUNK_TOKENS = 64


class DeltaState(NamedTuple):
    """The recurrent state of some sequences, which lie along the first axis."""

    recent: Tensor  # the convolution's last inputs
    memory: Tensor

    @staticmethod
    def shapes(delta: DeltaNet) -> list[tuple[int, ...]]:
        return [(delta.taps - 1, delta.channels), (delta.value_heads, delta.key_dim, delta.value_dim)]

    @classmethod
    def zeros(cls, delta: DeltaNet, count: int, device: torch.device) -> Self:
        return cls(*(torch.zeros(count, *shape, dtype=torch.float32, device=device) for shape in cls.shapes(delta)))


def state_bytes(delta: DeltaNet) -> int:
    return 4 * sum(map(math.prod, DeltaState.shapes(delta)))


def _delta_rule(parts: list[Tensor], memory: Tensor) -> tuple[Tensor, Tensor]:
    """Runs the delta rule on queries, keys, values, strengths and log decays, each [sequences, tokens, heads, width].

    What a token writes depends linearly on what those before it in its chunk wrote, and on the memory at the chunk's
    start. One triangular solve unrolls that for all chunks, so only the memory is passed along in a loop.
    """
    tokens = parts[0].shape[1]
    size = min(tokens, CHUNK_TOKENS)
    queries, keys, values, strengths, decays = (  # [chunks, sequences, heads, size, width]
        functional.pad(x, (0, 0, 0, 0, 0, -tokens % size)).unflatten(1, (-1, size)).permute(1, 0, 3, 2, 4)
        for x in parts
    )
    # Summed from each token on: a difference of running sums would lose a slow decay that follows a fast one.
    between = decays.expand(*decays.shape[:-1], size).tril(-1).cumsum(-2).exp().tril()
    since_start = decays.cumsum(-2).exp()
    written, recalled = torch.linalg.solve_triangular(
        strengths * between * (keys @ keys.mT),
        strengths * torch.cat([values, since_start * keys], -1),
        upper=False,
        unitriangular=True,
    ).tensor_split([values.shape[-1]], -1)
    scores = between * (queries @ keys.mT)
    faded_queries, faded_keys = since_start * queries, keys.mT * between[..., -1:, :]
    outputs = []
    for chunk in range(len(keys)):
        updates = written[chunk] - recalled[chunk] @ memory
        outputs.append(faded_queries[chunk] @ memory + scores[chunk] @ updates)
        memory = since_start[chunk, ..., -1:, :] * memory + faded_keys[chunk] @ updates
    return torch.cat(outputs, 2).transpose(1, 2)[:, :tokens], memory


def _unit_heads(x: Tensor, delta: DeltaNet) -> Tensor:
    """L2-normalises the query or key heads, and repeats them to one for each value head."""
    heads, share = x.unflatten(-1, (-1, delta.key_dim)), delta.value_heads // delta.key_heads
    unit: Tensor = heads * (heads.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    return unit.repeat(1, 1, share, 1) if delta.tiled else unit.repeat_interleave(share, 2)


def recur(inputs: Tensor, delta: DeltaNet, own: DeltaParams, state: DeltaState) -> tuple[Tensor, DeltaState]:
    """Runs a DeltaNet layer on [sequences, tokens, width] from `state`. Returns the outputs and the new state."""
    tokens, heads, key_width = inputs.shape[1], delta.value_heads, delta.key_heads * delta.key_dim
    fresh, gates, b, a = inputs.float().split_with_sizes([delta.channels, heads * delta.value_dim, heads, heads], -1)
    history = torch.cat([state.recent, fresh], 1)
    convolved = history[:, :tokens] * own.taps[0]
    for tap in range(1, delta.taps):
        convolved = convolved.addcmul(history[:, tap : tap + tokens], own.taps[tap])
    queries, keys, values = functional.silu(convolved).tensor_split([key_width, 2 * key_width], -1)
    parts = [
        _unit_heads(queries, delta) * delta.key_dim**-0.5,
        _unit_heads(keys, delta),
        values.unflatten(-1, (heads, -1)),
        b.sigmoid()[..., None],
        (own.rates * functional.softplus(a + own.decay_bias))[..., None],
    ]
    out, memory = _delta_rule(parts, state.memory)
    out = normalise(out, delta.norm, own.gain).flatten(2) * functional.silu(gates)
    return out, DeltaState(history[:, tokens:], memory)
