"""Recurrent layers in plain PyTorch, in float32. They can be differentiated."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from tokenloom.backends.torch.constants import RecurrentParams
from tokenloom.backends.torch.functions import normalise
from tokenloom.backends.torch.scans import delta_rule, selective_scan
from tokenloom.models.architecture import Recurrence
from tokenloom.models.recurrent import DeltaNet, Mamba2, NgramGate, ShortConv


class State(NamedTuple):
    """The recurrent state of some sequences, which lie along the first axis."""

    recent: Tensor  # the convolution's last inputs
    memory: Tensor

    @staticmethod
    def shapes(mixer: Recurrence) -> list[tuple[int, ...]]:
        return [(mixer.history, mixer.channels), mixer.memory_shape]

    @classmethod
    def zeros(cls, mixer: Recurrence, count: int, device: torch.device) -> Self:
        return cls(*(torch.zeros(count, *shape, dtype=torch.float32, device=device) for shape in cls.shapes(mixer)))


def state_bytes(mixer: Recurrence) -> int:
    return 4 * sum(map(math.prod, State.shapes(mixer)))


def _convolve(fresh: Tensor, own: RecurrentParams, state: State, dilation: int = 1) -> tuple[Tensor, Tensor]:
    """Returns the causal convolution of [sequences, tokens, channels], and the inputs that later tokens will need."""
    tokens, history = fresh.shape[1], torch.cat([state.recent, fresh], 1)
    out = history[:, :tokens] * own.taps[0]
    for tap in range(1, len(own.taps)):
        out = out.addcmul(history[:, tap * dilation :][:, :tokens], own.taps[tap])
    bias = own.vectors.get("convolution_bias")
    return out if bias is None else out + bias, history[:, tokens:]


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
    gates = gates.sigmoid() if delta.sigmoid_gates else functional.silu(gates)
    return normalise(out, delta.norm, own.gain).flatten(2) * gates, State(recent, memory)


def _mamba2(inputs: Tensor, mamba: Mamba2, own: RecurrentParams, state: State) -> tuple[Tensor, State]:
    inner = mamba.heads * mamba.head_dim
    gates, fresh, steps = inputs.split_with_sizes([inner, mamba.channels, mamba.heads], -1)
    convolved, recent = _convolve(fresh, own, state)
    x, shared = functional.silu(convolved).tensor_split([inner], -1)
    x = x.unflatten(-1, (mamba.heads, -1))
    b, c = shared.unflatten(-1, (2, mamba.groups, -1)).repeat_interleave(mamba.heads // mamba.groups, 3).unbind(2)
    steps = functional.softplus(steps + own.vectors["step_bias"]).clamp(mamba.least_step, mamba.most_step)[..., None]
    y, memory = selective_scan([c, b, steps * x, steps * _rates(own, mamba.log_rates)[:, None]], state.memory)
    gated = (y + own.vectors["skips"][:, None] * x).flatten(2) * functional.silu(gates)
    assert mamba.norm
    assert own.gain is not None
    out = normalise(gated.unflatten(-1, (mamba.groups, -1)), mamba.norm, None).flatten(2) * own.gain
    return out, State(recent, memory)


def _short_conv(inputs: Tensor, _: ShortConv, own: RecurrentParams, state: State) -> tuple[Tensor, State]:
    b, c, x = inputs.chunk(3, -1)
    convolved, recent = _convolve(b * x, own, state)
    return c * convolved, State(recent, state.memory)


def _ngram_gate(inputs: Tensor, gate: NgramGate, own: RecurrentParams, state: State) -> tuple[Tensor, State]:
    parts = inputs.unflatten(-1, (-1, gate.width))
    matches = parts[:, :, :-1].sum(-1, keepdim=True) / math.sqrt(gate.width)
    y = (matches.sign() * matches.abs().clamp(min=1e-6).sqrt()).sigmoid() * parts[:, :, -1:]
    assert gate.norm
    assert own.gain is not None
    convolved, recent = _convolve(normalise(y, gate.norm, None).flatten(2) * own.gain, own, state, gate.dilation)
    return y.flatten(2) + functional.silu(convolved), State(recent, state.memory)


_KINDS: dict[str, Callable[[Tensor, Any, RecurrentParams, State], tuple[Tensor, State]]] = {
    DeltaNet.kind: _delta_net,
    Mamba2.kind: _mamba2,
    ShortConv.kind: _short_conv,
    NgramGate.kind: _ngram_gate,
}


def recur(inputs: Tensor, mixer: Recurrence, own: RecurrentParams, state: State) -> tuple[Tensor, State]:
    """Runs a recurrent layer on [sequences, tokens, width] from `state`. Returns the outputs and the new state."""
    return _KINDS[mixer.kind](inputs.float(), mixer, own, state)
