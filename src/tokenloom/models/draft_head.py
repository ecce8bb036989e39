"""Drafting heads: a few layers that guess the next token from the last one and the model's hidden state before it."""

from dataclasses import dataclass
from typing import Protocol

from tokenloom.models.architecture import Architecture, Attention, Layer, Linear, Norm
from tokenloom.models.forward import Ops, X, embed, logits_of, run_layer


@dataclass(frozen=True)
class DraftHead:
    """It borrows its model's embedding and output head. `projection` takes an embedding and a hidden state, joined."""

    projection: Linear
    layers: tuple[Layer, ...]
    final_norm: Norm
    embedding_norm: Norm | None = None
    hidden_norm: Norm | None = None

    @property
    def has_cache(self) -> bool:
        """Whether it keeps keys and values for every token. Otherwise it reads the model's."""
        return any(isinstance(layer.mixer, Attention) and not layer.mixer.source for layer in self.layers)


class HeadOps(Ops[X], Protocol):
    def joined(self, left: X, right: X) -> X:
        """Returns the two side by side."""


def run_head(ops: HeadOps[X], head: DraftHead, model: Architecture, before: X) -> X:
    """Returns the wanted rows' final hidden states. `before` has, for each token, that of the token before it."""
    embedded = embed(ops, model)
    embedded = ops.norm(embedded, head.embedding_norm) if head.embedding_norm else embedded
    before = ops.norm(before, head.hidden_norm) if head.hidden_norm else before
    x = ops.linear(ops.joined(embedded, before), [head.projection])
    for layer in head.layers:
        x = run_layer(ops, layer, x, wanted_only=layer is head.layers[-1])
    return ops.norm(x, head.final_norm)


def head_logits(ops: HeadOps[X], head: DraftHead, model: Architecture, x: X) -> X:
    return logits_of(ops, model, x)
