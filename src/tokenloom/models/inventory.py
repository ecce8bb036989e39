"""Lists what a run of a model's parts uses, by following the forward pass."""

from collections.abc import Sequence

from tokenloom.checkpoint.matrix import Matrix
from tokenloom.checkpoint.tensor import Tensor
from tokenloom.models.architecture import Architecture, Attention, Linear, Norm
from tokenloom.models.forward import forward


class Inventory:
    """The Ops of the forward pass, with nothing to compute. A product is the matrices that share an input."""

    def __init__(self, model: Architecture, parts: range) -> None:
        self.tables: list[Matrix] = []
        self.products: list[tuple[Linear, ...]] = []
        self.vectors: list[Tensor] = []
        self.attentions: list[Attention] = []
        forward(self, model, parts, None if parts[0] == 0 else True)

    @property
    def multiplied(self) -> list[Matrix]:
        return list(dict.fromkeys(part.weight for product in self.products for part in product))

    @property
    def matrices(self) -> list[Matrix]:
        return list(dict.fromkeys([*self.tables, *self.multiplied]))

    @property
    def parameters(self) -> int:
        return sum(matrix.size for matrix in self.matrices) + sum(vector.size for vector in self.vectors)

    def embed(self, table: Matrix, positions: Matrix | None) -> bool:
        self.tables += filter(None, (table, positions))
        return True

    def norm(self, x: bool, norm: Norm) -> bool:
        self.vectors += filter(None, (norm.weight, norm.bias))
        return x

    def linear(self, x: bool, parts: Sequence[Linear], activation: str = "none", residual: bool | None = None) -> bool:
        self.products.append(tuple(parts))
        self.vectors += [part.bias for part in parts if part.bias]
        return x

    def gated(self, x: bool, gate: Linear, up: Linear, activation: str) -> bool:
        return self.linear(x, (gate, up))

    def attention(self, qkv: bool, attention: Attention, wanted_only: bool) -> bool:
        self.attentions.append(attention)
        return qkv

    def wanted(self, x: bool) -> bool:
        return x
