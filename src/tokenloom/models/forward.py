"""The forward pass, written once for every family and back end."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

from tokenloom.checkpoint.matrix import Matrix
from tokenloom.models.architecture import Architecture, Attention, Layer, Linear, Norm

X = TypeVar("X")


class Ops(Protocol[X]):
    """What a back end provides. An X is [rows, width], with a row for each token of the step, or each wanted one."""

    def embed(self, table: Matrix, positions: Matrix | None) -> X: ...

    def norm(self, x: X, norm: Norm) -> X: ...

    def linear(self, x: X, parts: Sequence[Linear], activation: str = "none", residual: X | None = None) -> X:
        """The parts' outputs side by side, activated, plus the residual."""

    def gated(self, x: X, gate: Linear, up: Linear, activation: str) -> X: ...

    def attention(self, qkv: X, attention: Attention, wanted_only: bool) -> X:
        """Caches every token's keys and values, then attends."""

    def wanted(self, x: X) -> X:
        """The rows whose logits are wanted."""


def embed(ops: Ops[X], model: Architecture) -> X:
    x = ops.embed(model.embedding, model.positions)
    return ops.norm(x, model.embedding_norm) if model.embedding_norm else x


def run_layer(ops: Ops[X], layer: Layer, x: X, wanted_only: bool = False) -> X:
    h = ops.norm(x, layer.attention_norm)
    residual = h if layer.residual_after_norm else x
    h = ops.attention(ops.linear(h, layer.attention.qkv), layer.attention, wanted_only)  # [rows, heads * head_dim]
    x = ops.linear(h, [layer.attention.output], residual=ops.wanted(residual) if wanted_only else residual)

    mlp = layer.mlp
    h = ops.norm(x, layer.mlp_norm)
    residual = h if layer.residual_after_norm else x
    h = ops.gated(h, mlp.gate, mlp.up, mlp.activation) if mlp.gate else ops.linear(h, [mlp.up], mlp.activation)
    return ops.linear(h, [mlp.down], residual=residual)


def forward(ops: Ops[X], model: Architecture, parts: range, x: X | None = None) -> X:
    """Runs some of `model.parts` on the hidden states before them. The head gives logits, [wanted, vocabulary].

    Of the last layer, tokens that are not wanted need only their keys and values.
    """
    x = embed(ops, model) if x is None else x
    for layer in model.layers[max(parts.start - 1, 0) : parts.stop - 1]:
        x = run_layer(ops, layer, x, wanted_only=layer is model.layers[-1])
    return ops.linear(ops.norm(x, model.final_norm), [model.head]) if parts.stop == model.parts.stop else x
