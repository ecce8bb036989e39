"""Drafting heads: a few layers that guess the next token from the last one and the model's hidden state before it."""

from array import array
from dataclasses import dataclass, replace

from tokenloom.models.architecture import Architecture, Attention, Layer, Linear, Norm
from tokenloom.models.forward import Ops, X, embed, logits_of, run_layer


@dataclass(frozen=True)
class Clusters:
    """An output head's rows in equal runs, one for each centroid. Only those of the `chosen` best need be scored."""

    centroids: Linear
    chosen: int
    places: "array[int]"  # each token's row


@dataclass(frozen=True)
class DraftHead:
    """`projection` takes a token's embedding in the model and a hidden state, joined."""

    projection: Linear
    layers: tuple[Layer, ...]
    final_norm: Norm
    embedding_norm: Norm | None = None
    hidden_norm: Norm | None = None
    back_projection: Linear | None = None  # makes its hidden state stand for the model's, if their widths differ
    head: Linear | None = None  # or else it borrows the model's
    clusters: Clusters | None = None

    @property
    def has_cache(self) -> bool:
        """Whether it keeps keys and values for every token. Otherwise it reads the model's."""
        return any(isinstance(layer.mixer, Attention) and not layer.mixer.source for layer in self.layers)

    def output_of(self, model: Architecture) -> Architecture:
        """Returns the model with the output head that drafts come from."""
        return replace(model, head=self.head, head_outliers=None, soft_cap=0.0) if self.head else model


def run_head(ops: Ops[X], head: DraftHead, model: Architecture, before: X) -> X:
    """Returns the wanted rows' final hidden states. `before` has, for each token, that of the token before it."""
    embedded = embed(ops, model)
    embedded = ops.norm(embedded, head.embedding_norm) if head.embedding_norm else embedded
    before = ops.norm(before, head.hidden_norm) if head.hidden_norm else before
    x = ops.linear(ops.joined(embedded, before), [head.projection])
    for layer in head.layers:
        x = run_layer(ops, layer, x, wanted_only=layer is head.layers[-1])
    return ops.norm(x, head.final_norm)


def head_logits(ops: Ops[X], head: DraftHead, model: Architecture, x: X) -> X:
    logits = logits_of(ops, head.output_of(model), x)
    return ops.reordered(logits, head.clusters.places) if head.clusters else logits
