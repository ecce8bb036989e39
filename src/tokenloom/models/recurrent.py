"""The kinds of recurrent layer. Each has an operation in native/ops/, and a function in backends/torch/recurrent.py."""

from dataclasses import dataclass

from tokenloom.checkpoint.tensor import Tensor
from tokenloom.models.architecture import Recurrent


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

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def memory_shape(self) -> tuple[int, int, int]:
        return self.value_heads, self.key_dim, self.value_dim
