"""Recurrent layers in plain PyTorch, in float32. They can be differentiated."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from tokenloom.backends.torch.constants import RecurrentParams
from tokenloom.backends.torch.functions import normalise
from tokenloom.backends.torch.scans import delta_rule
from tokenloom.models.architecture import Recurrent
from tokenloom.models.recurrent import DeltaNet


class State(NamedTuple):
    """The recurrent state of some sequences, which lie along the first axis."""

    recent: Tensor  # the convolution's last inputs
    memory: Tensor

    @staticmethod
    def shapes(mixer: Recurrent) -> list[tuple[int, ...]]:
        return [(mixer.taps - 1, mixer.channels), mixer.memory_shape]

    @classmethod
    def zeros(cls, mixer: Recurrent, count: int, device: torch.device) -> Self:
        return cls(*(torch.zeros(count, *shape, dtype=torch.float32, device=device) for shape in cls.shapes(mixer)))


def state_bytes(mixer: Recurrent) -> int:
    return 4 * sum(map(math.prod, State.shapes(mixer)))


def _convolve(fresh: Tensor, own: RecurrentParams, state: State) -> tuple[Tensor, Tensor]:
    """Returns the causal convolution of [sequences, tokens, channels], and the inputs that later tokens will need."""
    tokens, history = fresh.shape[1], torch.cat([state.recent, fresh], 1)
    out = history[:, :tokens] * own.taps[0]
    for tap in range(1, len(own.taps)):
        out = out.addcmul(history[:, tap : tap + tokens], own.taps[tap])
    return out, history[:, tokens:]


def _rates(own: RecurrentParams, logarithms: bool) -> Tensor:
    return -own.vectors["rates"].exp() if logarithms else own.vectors["rates"]


def _unit_heads(x: Tensor, delta: DeltaNet) -> Tensor:
    """L2-normalises the query or key heads, and repeats them to one for each value head."""
    heads, share = x.unflatten(-1, (-1, delta.key_dim)), delta.value_heads // delta.key_heads
    unit: Tensor = heads * (heads.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    return unit.repeat(1, 1, share, 1) if delta.tiled else unit.repeat_interleave(share, 2)


def _delta_net(inputs: Tensor, delta: DeltaNet, own: RecurrentParams, state: State) -> tuple[Tensor, State]:
    heads, key_width = delta.value_heads, delta.key_heads * delta.key_dim
    fresh, gates, b, a = inputs.split_with_sizes([delta.channels, heads * delta.value_dim, heads, heads], -1)
    convolved, recent = _convolve(fresh, own, state)
    queries, keys, values = functional.silu(convolved).tensor_split([key_width, 2 * key_width], -1)
    parts = [
        _unit_heads(queries, delta) * delta.key_dim**-0.5,
        _unit_heads(keys, delta),
        values.unflatten(-1, (heads, -1)),
        b.sigmoid()[..., None],
        (_rates(own, delta.log_rates) * functional.softplus(a + own.vectors["decay_bias"]))[..., None],
    ]
    out, memory = delta_rule(parts, state.memory)
    assert delta.norm
    return normalise(out, delta.norm, own.gain).flatten(2) * functional.silu(gates), State(recent, memory)


_KINDS: dict[str, Callable[[Tensor, Any, RecurrentParams, State], tuple[Tensor, State]]] = {
    DeltaNet.kind: _delta_net,
}


def recur(inputs: Tensor, mixer: Recurrent, own: RecurrentParams, state: State) -> tuple[Tensor, State]:
    """Runs a recurrent layer on [sequences, tokens, width] from `state`. Returns the outputs and the new state."""
    return _KINDS[mixer.kind](inputs.float(), mixer, own, state)
