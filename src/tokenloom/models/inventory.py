"""Lists what a run of a model's parts uses, by following the forward pass."""

from array import array
from collections.abc import Sequence

from tokenloom.checkpoint.matrix import Matrix
from tokenloom.checkpoint.tensor import Tensor
from tokenloom.models.architecture import Architecture, Attention, Experts, Linear, Norm, Recurrence, Update
from tokenloom.models.forward import forward
from tokenloom.models.ngrams import NgramTable
from tokenloom.models.pooling import pooled


class Inventory:
    """Ops that list the weights used, and compute nothing. A product is the matrices that share an input."""

    def __init__(self, model: Architecture, parts: range) -> None:
        self.tables: list[Matrix] = []
        self.products: list[tuple[Linear, ...]] = []
        self.per_head: list[Matrix] = []  # of latent attention, which are in no product
        self.shards: list[Matrix] = []  # of a table that stays in its files
        self.vectors: list[Tensor] = []
        self.attentions: list[Attention] = []
        self.norms: list[Norm] = []
        self.recurrents: list[Recurrence] = []
        self.mixtures: list[Experts] = []
        self.updates: list[Update] = []
        if model.pooler:
            pooled(self, model)
        else:
            forward(self, model, parts, None if parts[0] == 0 else True)

    @property
    def multiplied(self) -> list[Matrix]:
        return list(dict.fromkeys(part.weight for product in self.products for part in product))

    @property
    def matrices(self) -> list[Matrix]:
        return list(dict.fromkeys([*self.tables, *self.multiplied, *self.per_head]))

    @property
    def loaded_parameters(self) -> int:
        return sum(matrix.size for matrix in self.matrices) + sum(vector.size for vector in self.vectors)

    @property
    def parameters(self) -> int:
        return self.loaded_parameters + sum(shard.size for shard in self.shards)

    def embed(self, table: Matrix, positions: Matrix | None) -> bool:
        self.tables += filter(None, (table, positions))
        return True

    def segments(self, table: Matrix) -> bool:
        return self.embed(table, None)

    def port(self, x: bool, index: int) -> bool:
        return x

    def pool(self, x: bool, mode: str) -> bool:
        return x

    def ngrams(self, table: NgramTable) -> bool:
        self.shards += table.shards
        return True

    def norm(self, x: bool, norm: Norm, residual: bool | None = None) -> bool:
        self.norms.append(norm)
        self.vectors += filter(None, (norm.weight, norm.bias))
        return x

    def linear(self, x: bool, parts: Sequence[Linear], activation: str = "none", residual: bool | None = None) -> bool:
        self.products.append(tuple(parts))
        self.vectors += [part.bias for part in parts if part.bias]
        return x

    def gated(self, x: bool, gate: Linear, up: Linear, activation: str) -> bool:
        return self.linear(x, (gate, up))

    def updated(self, x: bool, out: bool, updates: Sequence[Update]) -> bool:
        self.updates += updates
        self.products += [(part,) for update in updates for part in (update.a, update.b)]
        return out

    def attention(self, qkv: bool, attention: Attention, wanted_only: bool) -> bool:
        self.attentions.append(attention)
        self.vectors += filter(None, [attention.sinks])
        for norm in filter(None, (attention.query_norm, attention.key_norm, attention.value_norm)):
            self.norm(qkv, norm)
        if indexer := attention.indexer:
            self.norm(self.norm(qkv, indexer.query_norm), indexer.key_norm)
        return qkv

    def latent_attention(self, queries: bool, key: bool, attention: Attention, wanted_only: bool) -> bool:
        assert attention.latent
        self.per_head += [*attention.latent.keys, *attention.latent.values]
        return self.attention(key, attention, wanted_only)

    def recur(self, inputs: bool, mixer: Recurrence) -> bool:
        self.recurrents.append(mixer)
        self.vectors += mixer.vectors.values()
        return self.norm(inputs, mixer.norm) if mixer.norm else inputs

    def experts(self, x: bool, scores: bool, experts: Experts, residual: bool | None = None) -> bool:
        self.mixtures.append(experts)
        self.vectors += filter(None, [experts.scales, experts.sigmoid.bias if experts.sigmoid else None])
        for mlp in experts.mlps:
            self.linear(x, mlp.parts[:-1])
            self.linear(x, [mlp.down])
        return x

    def combine(
        self, x: bool, activation: str = "none", times: bool | None = None, plus: bool | None = None, scale: float = 1.0
    ) -> bool:
        return x

    def columns(self, x: bool, start: int, count: int) -> bool:
        return x

    def reordered(self, x: bool, columns: "array[int]") -> bool:
        return x

    def joined(self, left: bool, right: bool) -> bool:
        return left

    def wanted(self, x: bool) -> bool:
        return x
