"""The forward pass, written once for every family and back end."""

import math
from array import array
from collections.abc import Sequence
from functools import cache
from typing import Protocol, TypeVar

from tokenloom.checkpoint.matrix import Matrix
from tokenloom.models.architecture import (
    Architecture,
    Attention,
    Experts,
    HyperConnection,
    Layer,
    Linear,
    Mlp,
    MoeBlock,
    NgramInput,
    Norm,
    Recurrence,
    Update,
)
from tokenloom.models.ngrams import NgramTable

X = TypeVar("X")


class Ops(Protocol[X]):
    """What a back end provides. An X is [rows, width], with a row for each token of the step, or each wanted one.

    An activation is none, silu, gelu, gelu_tanh, gelu_quick (x * sigmoid(1.702 x)), relu, relu2 (its square), sigmoid
    or tanh.
    """

    def embed(self, table: Matrix, positions: Matrix | None) -> X: ...

    def ngrams(self, table: NgramTable) -> X: ...

    def norm(self, x: X, norm: Norm, residual: X | None = None) -> X: ...

    def linear(self, x: X, parts: Sequence[Linear], activation: str = "none", residual: X | None = None) -> X:
        """Returns the parts' outputs side by side, activated, plus the residual."""

    def gated(self, x: X, gate: Linear, up: Linear, activation: str) -> X: ...

    def updated(self, x: X, out: X, updates: Sequence[Update]) -> X:
        """Adds each row's own adapter to `out`, which is a product of `x` and may be changed in place."""

    def attention(self, qkv: X, attention: Attention, wanted_only: bool) -> X:
        """Caches every token's keys and values, then attends."""

    def latent_attention(self, queries: X, key: X, attention: Attention, wanted_only: bool) -> X:
        """The same, with the matrices of each head before and after it."""

    def recur(self, inputs: X, mixer: Recurrence) -> X:
        """Takes each sequence's state through its tokens."""

    def experts(self, x: X, scores: X, experts: Experts, residual: X | None = None) -> X:
        """Runs the experts that the router's `scores` choose, and adds their outputs in the order of their indices."""

    def combine(
        self, x: X, activation: str = "none", times: X | None = None, plus: X | None = None, scale: float = 1.0
    ) -> X:
        """Returns `(activation(x) * times + plus) * scale`. Each column of a narrower `x` stands for a run."""

    def columns(self, x: X, start: int, count: int) -> X: ...

    def reordered(self, x: X, columns: "array[int]") -> X: ...

    def joined(self, left: X, right: X) -> X:
        """Returns the two side by side."""

    def wanted(self, x: X) -> X:
        """Keeps the rows whose logits are wanted."""


class StepOps(Ops[X], Protocol[X]):
    """What a back end that runs steps provides besides."""

    def port(self, x: X, index: int) -> X:
        """Lets a picture's rows in, and hidden states out. Port 0 follows the embedding, the last the final norm."""


def _linear(ops: Ops[X], x: X, parts: Sequence[Linear], activation: str = "none", residual: X | None = None) -> X:
    adapter, updates = parts[0].adapter, parts[0].updates
    if not (adapter or updates):
        return ops.linear(x, parts, activation, residual)
    if activation != "none":
        return ops.combine(_linear(ops, x, parts), activation, plus=residual)
    out = ops.linear(x, parts, residual=residual)
    if adapter:
        out = ops.linear(ops.linear(x, [adapter.a]), [adapter.b], residual=out)
    return ops.updated(x, out, updates) if updates else out


@cache
def _repeats(width: int, times: int) -> "array[int]":
    return array("i", range(width)) * times


def _from_streams(ops: Ops[X], connection: HyperConnection | None, h: X) -> X:
    if not connection:
        return h
    streams, width = connection.streams, connection.up.weight.shape[0] // connection.streams
    inner = ops.combine(ops.combine(_linear(ops, h, [connection.down]), scale=1 / streams), "silu")
    weighted = ops.combine(_linear(ops, inner, [connection.up]), "sigmoid", times=h, scale=1 / streams)
    total = ops.columns(weighted, 0, width)
    for start in range(width, streams * width, width):
        total = ops.combine(ops.columns(weighted, start, width), plus=total)
    return total


def _into_streams(ops: Ops[X], connection: HyperConnection, h: X, out: X, residual: X) -> X:
    assert connection.inject
    streams, width = connection.inject.weight.shape
    gates = ops.combine(ops.combine(_linear(ops, h, [connection.inject]), scale=1 / streams), "sigmoid", scale=2)
    return ops.combine(gates, times=ops.reordered(out, _repeats(width // streams, streams)), plus=residual)


def embed(ops: Ops[X], model: Architecture, segments: X | None = None) -> X:
    x = ops.embed(model.embedding, model.positions)
    x = x if segments is None else ops.combine(x, plus=segments)
    if (outliers := model.head_outliers) and outliers.placement:
        x = ops.linear(ops.embed(outliers.columns.weight, None), [outliers.placement], residual=x)
    x = x if model.embedding_scale == 1 else ops.combine(x, scale=model.embedding_scale)
    x = ops.reordered(x, _repeats(model.width, model.merge.streams)) if model.merge else x
    return ops.norm(x, model.embedding_norm) if model.embedding_norm else x


def layer_inputs(ops: Ops[X], model: Architecture, embedded: X | None) -> X | None:
    """Returns the per-layer embeddings, [rows, layers * width], or else those of n-grams, if the model has any."""
    if model.ngrams:
        return ops.ngrams(model.ngrams)
    if not (own := model.layer_embedding):
        return None
    projected = _linear(ops, embed(ops, model) if embedded is None else embedded, [own.projection])
    looked_up = ops.combine(ops.embed(own.table, None), scale=math.sqrt(own.width))
    summed = ops.norm(ops.combine(projected, scale=1 / math.sqrt(model.width)), own.norm, looked_up)
    return ops.combine(summed, scale=math.sqrt(0.5))


def _with_ngrams(ops: Ops[X], own: NgramInput, x: X, embedded: X) -> X:
    both, (keys, value) = _linear(ops, embedded, own.gate.inputs), (part.weight.shape[0] for part in own.gate.inputs)
    matches = ops.combine(ops.norm(ops.columns(both, 0, keys), own.key_norm), times=ops.norm(x, own.query_norm))
    return ops.combine(ops.recur(ops.joined(matches, ops.columns(both, keys, value)), own.gate), plus=x)


def _mlp(ops: Ops[X], mlp: Mlp, x: X, residual: X | None) -> X:
    if not mlp.gate:
        h = _linear(ops, x, [mlp.up], mlp.activation)
    elif any(part.adapter or part.updates for part in (mlp.gate, mlp.up)):
        h = ops.combine(_linear(ops, x, [mlp.gate]), mlp.activation, times=_linear(ops, x, [mlp.up]))
    else:
        h = ops.gated(x, mlp.gate, mlp.up, mlp.activation)
    return _linear(ops, h, [mlp.down], residual=residual)


def _mixture(ops: Ops[X], mix: MoeBlock, x: X, h: X, residual: X | None) -> X:
    """Runs an MoE block on `h`, which is the layer's norm of `x`."""
    if mix.shared and mix.shared_gate:
        gate = _linear(ops, h, [mix.shared_gate])
        residual = ops.combine(gate, "sigmoid", times=_mlp(ops, mix.shared, h, None), plus=residual)
    elif mix.shared and mix.after_shared:
        residual = ops.norm(_mlp(ops, mix.shared, h, None), mix.after_shared, residual)
    elif mix.shared:
        residual = _mlp(ops, mix.shared, h, residual)
    scores = _linear(ops, ops.norm(x, mix.router_norm) if mix.router_norm else h, [mix.experts.router])
    h = ops.norm(x, mix.experts_norm) if mix.experts_norm else h
    if mix.to_latent and mix.from_latent:
        routed = ops.experts(_linear(ops, h, [mix.to_latent]), scores, mix.experts)
        return _linear(ops, routed, [mix.from_latent], residual=residual)
    if mix.after_experts:
        return ops.norm(ops.experts(h, scores, mix.experts), mix.after_experts, residual)
    return ops.experts(h, scores, mix.experts, residual)


def _attend(ops: Ops[X], attention: Attention, h: X, wanted_only: bool) -> X:
    qkv = _linear(ops, h, attention.qkv)
    if latent := attention.latent:
        queries, key = attention.qkv[0].weight.shape[0], attention.head_dim
        h = ops.columns(qkv, 0, queries)
        if latent.query_norm and latent.queries:
            h = _linear(ops, ops.norm(h, latent.query_norm), [latent.queries])
        return ops.latent_attention(h, ops.columns(qkv, queries, key), attention, wanted_only)
    if attention.joint_norms:
        queries, keys = attention.heads * attention.head_dim, attention.key_heads * attention.head_dim
        normed = ops.norm(ops.columns(qkv, 0, queries), attention.joint_norms[0])
        normed = ops.joined(normed, ops.norm(ops.columns(qkv, queries, keys), attention.joint_norms[1]))
        qkv = ops.joined(normed, ops.columns(qkv, queries + keys, keys))
    out = ops.attention(qkv, attention, wanted_only)  # [rows, heads * head_dim]
    if not attention.head_gate:
        return out
    return ops.combine(_linear(ops, ops.wanted(h) if wanted_only else h, [attention.head_gate]), "sigmoid", times=out)


def run_layer(ops: Ops[X], layer: Layer, x: X, wanted_only: bool = False, inputs: X | None = None) -> X:
    """Runs one layer. `inputs` come from `layer_inputs`, and `wanted_only` drops rows whose logits are not wanted."""

    def kept(rows: X) -> X:
        return ops.wanted(rows) if wanted_only else rows

    if layer.ngram_input and inputs is not None:
        x = _with_ngrams(ops, layer.ngram_input, x, inputs)

    if mixer := layer.mixer:
        normed = ops.norm(x, layer.mixer_norm) if layer.mixer_norm else x
        residual = kept(normed if layer.residual_after_norm else x)
        h = _from_streams(ops, connection := layer.mixer_connection, normed)
        if isinstance(mixer, Attention):
            h = _attend(ops, mixer, h, wanted_only)
        else:
            h = _linear(ops, h, mixer.inputs)
            h = kept(ops.recur(ops.reordered(h, mixer.order) if mixer.order else h, mixer))
        added = None if (layer.after_mixer and not layer.post_norm) or connection else residual
        x = _linear(ops, h, [mixer.output], residual=added)
        x = _into_streams(ops, connection, kept(normed), x, residual) if connection else x
        x = ops.norm(x, layer.after_mixer, None if layer.post_norm else residual) if layer.after_mixer else x
    else:
        x = residual = kept(x)

    if mlp := layer.mlp:
        h = residual if layer.parallel else x
        normed = ops.norm(h, layer.mlp_norm) if layer.mlp_norm else h
        residual = normed if layer.residual_after_norm else x
        h = _from_streams(ops, connection := layer.mlp_connection, normed)
        added = None if (layer.after_mlp and not layer.post_norm) or connection else residual
        x = _mlp(ops, mlp, h, added) if isinstance(mlp, Mlp) else _mixture(ops, mlp, x, h, added)
        x = _into_streams(ops, connection, normed, x, residual) if connection else x
        x = ops.norm(x, layer.after_mlp, None if layer.post_norm else residual) if layer.after_mlp else x

    if (own := layer.own_input) and inputs is not None:
        width = own.gate.weight.shape[0]
        h = ops.combine(
            _linear(ops, x, [own.gate]), own.activation, kept(ops.columns(inputs, own.index * width, width))
        )
        x = ops.norm(_linear(ops, h, [own.output]), own.norm, x)
    return x if layer.scale == 1 else ops.combine(x, scale=layer.scale)


def final(ops: Ops[X], model: Architecture, x: X) -> X:
    """Turns the last layer's output into the head's input."""
    return _from_streams(ops, model.merge, ops.norm(x, model.final_norm) if model.final_norm else x)


def head(ops: Ops[X], model: Architecture, x: X) -> X:
    return logits_of(ops, model, final(ops, model, x))


def logits_of(ops: Ops[X], model: Architecture, x: X) -> X:
    """Projects final hidden states onto the vocabulary."""
    assert model.head
    logits = _linear(ops, x, [model.head])
    if model.head_outliers:
        logits = ops.linear(x, [model.head_outliers.columns], residual=logits)
    if not model.soft_cap:
        return logits
    return ops.combine(ops.combine(logits, scale=1 / model.soft_cap), "tanh", scale=model.soft_cap)


def _before_head(
    ops: StepOps[X], model: Architecture, parts: range, x: X | None, wanted_only: bool, segments: X | None = None
) -> X:
    first, last = max(parts.start - 1, 0), len(model.layers)
    layers = model.layers[first : parts.stop - 1]
    needed = any(layer.own_input or layer.ngram_input for layer in layers)
    embedded = ops.port(embed(ops, model, segments), 0) if x is None or (needed and model.layer_embedding) else None
    inputs = layer_inputs(ops, model, embedded) if needed else None
    x = embedded if x is None else x
    assert x is not None
    for index, layer in enumerate(layers, first + 1):
        x = run_layer(ops, layer, x, wanted_only and index == last, inputs)
        x = ops.port(x, index) if index < last else x
    return x


def final_hidden(ops: StepOps[X], model: Architecture, wanted_only: bool, segments: X | None = None) -> X:
    """Runs a whole model up to its final norm, which gives the hidden states that the head or the pooler takes."""
    x = _before_head(ops, model, model.parts, None, wanted_only, segments)
    return ops.port(final(ops, model, x), len(model.layers))


def forward(ops: StepOps[X], model: Architecture, parts: range, x: X | None = None) -> X:
    """Runs some of `model.parts` on the hidden states before them. The head gives logits, [wanted, vocabulary].

    Of the last layer, tokens that are not wanted need only their keys and values.
    """
    x = _before_head(ops, model, parts, x, wanted_only=True)
    if parts.stop < model.parts.stop:
        return x
    return logits_of(ops, model, ops.port(final(ops, model, x), len(model.layers)))
