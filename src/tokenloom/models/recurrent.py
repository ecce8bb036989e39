"""The kinds of recurrent layer. native/ops/recurrent.cpp and backends/torch/recurrent.py compute each."""

from dataclasses import dataclass

from tokenloom.checkpoint.tensor import Tensor
from tokenloom.models.architecture import Recurrence, Recurrent


@dataclass(frozen=True, eq=False, kw_only=True)
class DeltaNet(Recurrent):
    """Gated DeltaNet. The outputs of `inputs` are queries, keys, values, gates, then each value head's b and a.

    Queries, keys and values go through a causal convolution and SiLU. Queries and keys are scaled to unit length
    (epsilon 1e-6), and queries by key_dim ** -0.5. Each value head has a state S, [key_dim, value_dim]:

        S *= exp(rate * softplus(a + decay_bias));  S += outer(key, sigmoid(b) * (value - key @ S))
        out = norm(query @ S) * silu(gate)
    """

    kind = "delta"

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    rates: Tensor  # negative, or with `log_rates` the logarithms of their magnitudes
    decay_bias: Tensor
    log_rates: bool = True
    tiled: bool = False  # value head i uses key head i % key_heads, and otherwise i // (value_heads / key_heads)
    sigmoid_gates: bool = False  # in place of the last SiLU

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def memory_shape(self) -> tuple[int, int, int]:
        return self.value_heads, self.key_dim, self.value_dim


@dataclass(frozen=True, eq=False, kw_only=True)
class Mamba2(Recurrent):
    """Mamba-2. The outputs of `inputs` are gates, x, every group's B, every group's C, then each head's time step.

    x, B and C go through a causal convolution and SiLU. A group is a run of heads, and each head has a state S,
    [state_size, head_dim]:

        dt = clamp(softplus(step + step_bias), least_step, most_step)
        S = exp(rate * dt) * S + outer(B, dt * x);  y = C @ S + skip * x

    The output is `norm(y * silu(gate))`. The norm has a weight for every output, but takes each group apart.
    """

    kind = "mamba2"

    heads: int
    head_dim: int
    state_size: int
    groups: int
    convolution_bias: Tensor | None
    rates: Tensor  # as in DeltaNet
    step_bias: Tensor
    skips: Tensor
    least_step: float
    most_step: float
    log_rates: bool

    @property
    def channels(self) -> int:
        return self.heads * self.head_dim + 2 * self.groups * self.state_size

    @property
    def memory_shape(self) -> tuple[int, int, int]:
        return self.heads, self.state_size, self.head_dim


@dataclass(frozen=True, eq=False, kw_only=True)
class ShortConv(Recurrent):
    """LFM2's gated short convolution. The outputs of `inputs` are B, C and x, and it gives `C * convolution(B * x)`."""

    kind = "short_conv"

    width: int
    convolution_bias: Tensor | None

    @property
    def channels(self) -> int:
        return self.width

    @property
    def memory_shape(self) -> tuple[int, int, int]:
        return 0, 0, 0


@dataclass(frozen=True, eq=False, kw_only=True)
class NgramGate(Recurrence):
    """Qwen4's gate for n-grams. `inputs` give a key for each stream, and one value. It gets the keys times queries.

        match = sum(key * query) / sqrt(width);  y = sigmoid(sign(match) * sqrt(max(abs(match), 1e-6))) * value

    The output is `y + silu(convolution(norm(y)))`. The norm has a weight for every output, but takes each stream apart.
    """

    kind = "ngram_gate"

    streams: int
    width: int

    @property
    def channels(self) -> int:
        return self.streams * self.width

    @property
    def output_width(self) -> int:
        return self.channels

    @property
    def memory_shape(self) -> tuple[int, int, int]:
        return 0, 0, 0
