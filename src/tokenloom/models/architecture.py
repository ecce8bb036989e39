"""What a model is made of. Matrices are [outputs, inputs]."""

from dataclasses import dataclass

from tokenloom.checkpoint.tensor import Tensor
from tokenloom.models.positions import Rotary


@dataclass(frozen=True)
class Linear:
    weight: Tensor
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


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    attention: Attention
    mlp_norm: Norm
    mlp: Mlp
    residual_after_norm: bool = False


@dataclass(frozen=True)
class Architecture:
    """A tied `head` has the very same tensor as `embedding`."""

    embedding: Tensor
    layers: tuple[Layer, ...]
    final_norm: Norm
    head: Linear
    context_length: int
    positions: Tensor | None = None
    embedding_norm: Norm | None = None

    @property
    def vocab_size(self) -> int:
        return self.embedding.shape[0]
