"""Parts that several families read in the same way."""

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.matrix import Matrix
from tokenloom.checkpoint.weights import Weights
from tokenloom.errors import CheckpointError
from tokenloom.models.architecture import Linear, Norm
from tokenloom.models.support import native_choice

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "relu2": "relu2",
}


def activation(config: Config, name: str, default: str) -> str:
    return _ACTIVATIONS[native_choice(config, name, among=_ACTIVATIONS, default=default)]


def divide(config: Config, total: int, parts: int, what: str) -> int:
    if total % parts:
        raise CheckpointError(f"{config.path}: {what}, but {total} is not a multiple of {parts}")
    return total // parts


def linear(weights: Weights, name: str, outputs: int, inputs: int, bias: bool, unrounded: bool = False) -> Linear:
    matrix = weights.matrix(name, outputs, inputs, unrounded=unrounded)
    return Linear(matrix, weights.bias(name, outputs, expected=bias))


def layer_norm(weights: Weights, name: str, width: int, epsilon: float) -> Norm:
    return Norm(weights.take(f"{name}.weight", width), epsilon, weights.take(f"{name}.bias", width), centred=True)


def head(config: Config, weights: Weights, embedding: Matrix, tied_by_default: bool, name: str = "lm_head") -> Linear:
    """Reads the output head. As in transformers, a stored one that differs from the embedding wins over tying."""
    tied = config.flag("tie_word_embeddings", default=tied_by_default)
    if tied and not weights.has_layer(name):
        return Linear(embedding)
    stored = linear(weights, name, *embedding.shape, bias=False).weight
    return Linear(embedding if tied and stored.equals(embedding) else stored)
