"""What a model is made of. Matrices are [outputs, inputs]."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from tokenloom.checkpoint.matrix import Matrix
from tokenloom.checkpoint.tensor import Tensor
from tokenloom.models.positions import Rotary


@dataclass(frozen=True)
class Linear:
    weight: Matrix
    bias: Tensor | None = None


@dataclass(frozen=True)
class Norm:
    """RMS norm, or layer norm when centred."""

    weight: Tensor
    epsilon: float
    bias: Tensor | None = None
    centred: bool = False


@dataclass(frozen=True)
class Attention:
    """The outputs of `qkv`, joined, are all queries, all keys, then all values, unless `interleaved` head by head."""

    qkv: tuple[Linear, ...]
    output: Linear
    heads: int
    key_heads: int
    head_dim: int
    scale: float
    interleaved: bool = False
    rotary: Rotary | None = None
    alibi: bool = False


@dataclass(frozen=True)
class Mlp:
    up: Linear
    down: Linear
    activation: str
    gate: Linear | None = None

    @property
    def parts(self) -> list[Linear]:
        return [part for part in (self.gate, self.up, self.down) if part]


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    attention: Attention
    mlp_norm: Norm
    mlp: Mlp
    residual_after_norm: bool = False


@dataclass(frozen=True)
class Architecture:
    """A tied `head` has the very same matrix as `embedding`."""

    embedding: Matrix
    layers: tuple[Layer, ...]
    final_norm: Norm
    head: Linear
    context_length: int
    positions: Matrix | None = None
    embedding_norm: Norm | None = None

    @property
    def vocab_size(self) -> int:
        return self.embedding.shape[0]

    @property
    def width(self) -> int:
        return self.embedding.shape[1]

    @property
    def parts(self) -> range:
        """0 is the embedding, then come the layers, and last the head."""
        return range(len(self.layers) + 2)

    @property
    def tables(self) -> list[Matrix]:
        """The matrices whose rows are looked up."""
        return [table for table in (self.embedding, self.positions) if table]

    @cached_property
    def typical_matrix(self) -> Matrix:
        """The widest with the bits that most of the layers' weights have: a narrow one may not show its groups."""
        parts = [p for layer in self.layers for p in (*layer.attention.qkv, layer.attention.output, *layer.mlp.parts)]
        totals = Counter[int]()
        for part in parts:
            totals[part.weight.bits] += part.weight.size
        bits = totals.most_common(1)[0][0]
        return max((part.weight for part in parts if part.weight.bits == bits), key=lambda weight: weight.shape[1])
