"""Reads a layer's experts, which are stored one by one or in stacks."""

from dataclasses import dataclass

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.matrix import Matrix
from tokenloom.checkpoint.tensor import Tensor
from tokenloom.checkpoint.weights import Slice, Weights
from tokenloom.models.architecture import Linear, Mlp

_NAMES = ("gate_proj", "up_proj", "down_proj")
_MIXTRAL_NAMES = ("w1", "w3", "w2")


def counts(config: Config, chosen_field: str = "num_experts_per_tok") -> tuple[int, int]:
    """How many experts there are, and how many a token takes."""
    count, chosen = config.count("num_local_experts", "num_experts"), config.count(chosen_field)
    if chosen > count:
        config.refuse(chosen_field, f"at most the number of experts, {count}")
    return count, chosen


@dataclass(frozen=True)
class Stored:
    """With `interleaved`, as in gpt-oss, plain stacks are transposed, gates alternate with ups, and biases exist."""

    weights: Weights
    name: str
    count: int
    width: int
    inner: int
    interleaved: bool = False

    def mlps(self, activation: str, limit: float = 0.0) -> tuple[Mlp, ...]:
        names = _MIXTRAL_NAMES if self.weights.has_layer(f"{self.name}.0.w1") else _NAMES
        layers = [f"{self.name}.{i}.{name}" for i in range(self.count) for name in names]
        shapes = [(self.inner, self.width), (self.inner, self.width), (self.width, self.inner)] * self.count
        if self.weights.has_stack(f"{self.name}.gate_up_proj"):
            matrices = self._from_stacks(layers)
        else:
            matrices = [self.weights.matrix(layer, *shape) for layer, shape in zip(layers, shapes, strict=True)]
        biases = (
            self._stacked_biases() if self.interleaved and f"{self.name}.gate_up_proj_bias" in self.weights else None
        )
        linears = []
        for i, (layer, matrix) in enumerate(zip(layers, matrices, strict=True)):
            own = self.weights.bias(layer, matrix.shape[0], expected=self.interleaved and not biases)
            linears.append(Linear(matrix, biases[i] if biases else own))
        return tuple(
            Mlp(up, down, activation, gate, limit)
            for gate, up, down in zip(linears[0::3], linears[1::3], linears[2::3], strict=True)
        )

    @property
    def _halves(self) -> tuple[range, range]:
        rows = range(2 * self.inner)
        return (rows[0::2], rows[1::2]) if self.interleaved else (rows[: self.inner], rows[self.inner :])

    def _from_stacks(self, layers: list[str]) -> list[Matrix]:
        """Each expert's gate, up and down in turn."""
        both, down, (gates, ups) = f"{self.name}.gate_up_proj", f"{self.name}.down_proj", self._halves
        firsts = self.weights.stack(both, self.count, 2 * self.inner, self.width, transposed=self.interleaved)
        lasts = self.weights.stack(down, self.count, self.width, self.inner, transposed=self.interleaved)
        matrices = [m for a, b in zip(firsts, lasts, strict=True) for m in (a.rows(gates), a.rows(ups), b)]
        for matrix, stack, layer in zip(matrices, [both, both, down] * self.count, layers, strict=True):
            self.weights.slices[matrix] = Slice(stack, layer, range(matrix.shape[0]))
        return matrices

    def _stacked_biases(self) -> list[Tensor]:
        both = self.weights.take(f"{self.name}.gate_up_proj_bias", self.count, 2 * self.inner)
        down, (gates, ups) = self.weights.take(f"{self.name}.down_proj_bias", self.count, self.width), self._halves
        return [bias for i in range(self.count) for bias in (both.at(i).rows(gates), both.at(i).rows(ups), down.at(i))]
