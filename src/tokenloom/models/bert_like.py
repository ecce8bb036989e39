"""The layout that encoders share with BERT: attention in both directions, and a layer norm after each residual."""

import math
from collections.abc import Mapping
from typing import ClassVar

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.gguf_metadata import ConfigFields, Metadata
from tokenloom.checkpoint.matrix import Matrix
from tokenloom.checkpoint.pooling import is_classifier
from tokenloom.checkpoint.weights import Weights
from tokenloom.models import parts
from tokenloom.models.architecture import Architecture, Attention, Dense, Layer, Linear, Mlp, Norm, Pooler
from tokenloom.models.family import Family

# Layers for other tasks, such as filling in masked words, and buffers that older versions saved.
_UNUSED = r"^(cls|lm_head|vocab_\w+|qa_outputs|(pre_)?classifier)\.|(^|\.)pooler\.|\.(position|token_type)_ids$"
GGUF_CLASSIFIER = {"architectures": ["ForSequenceClassification"], "num_labels": 1}


def gguf_encoder(metadata: Metadata) -> ConfigFields:
    if metadata.flag("attention.causal", default=False):
        metadata.refuse("attention.causal", "false")
    return (GGUF_CLASSIFIER if "cls.output.weight" in metadata.tensors else {}) | {
        "hidden_size": metadata.count("embedding_length"),
        "intermediate_size": metadata.count("feed_forward_length"),
        "num_hidden_layers": metadata.layers(),
        "num_attention_heads": metadata.count("attention.head_count"),
        "max_position_embeddings": metadata.count("context_length"),
        "layer_norm_eps": metadata.number("attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon"),
    }


class BertLike(Family):
    """A subclass renames tensors in `tensor_names` and `layer_names`, whether or not it has GGUF files."""

    implemented: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "is_decoder": (False,),
        "add_cross_attention": (False,),
        "position_embedding_type": ("absolute",),
    }
    defaults = {"max_position_embeddings": 512, "layer_norm_eps": 1e-12}
    root_name = "bert."
    layer_prefix = "encoder.layer"
    tensor_names = {
        "token_embd": "embeddings.word_embeddings",
        "position_embd": "embeddings.position_embeddings",
        "token_types": "embeddings.token_type_embeddings",
        "token_embd_norm": "embeddings.LayerNorm",
        "cls": "pooler.dense",
        "cls.output.weight": "classifier.weight",
        "cls.output.bias": "classifier.bias",
    }
    layer_names: ClassVar[Mapping[str, str]] = {
        "attn_q": "attention.self.query",
        "attn_k": "attention.self.key",
        "attn_v": "attention.self.value",
        "attn_output": "attention.output.dense",
        "attn_output_norm": "attention.output.LayerNorm",
        "ffn_up": "intermediate.dense",
        "ffn_down": "output.dense",
        "layer_output_norm": "output.LayerNorm",
    }

    def __init__(self, config: Config, weights: Weights) -> None:
        super().__init__(config, weights)
        config = self.config
        self.width = config.count("hidden_size", "n_embd", "dim")
        self.heads = config.count("num_attention_heads", "n_head", "n_heads")
        self.head_dim = parts.divide(config, self.width, self.heads, "the heads must share the width evenly")
        self.inner = config.count("intermediate_size", "n_inner", "hidden_dim")
        self.epsilon = config.number("layer_norm_epsilon", "layer_norm_eps")
        self.root = weights.prefix(self.root_name)

    def model(self) -> Architecture:
        config, positions = self.config, self.positions()
        depth = config.count("num_hidden_layers", "n_layer", "n_layers")
        model = Architecture(
            embedding=self.table("token_embd", config.count("vocab_size")),
            positions=positions,
            segments=self.segments(),
            embedding_norm=self.norm(self.root + self.tensor_names["token_embd_norm"]),
            layers=tuple(self.layer(f"{self.root}{self.layer_prefix}.{index}") for index in range(depth)),
            final_norm=None,
            head=None,
            context_length=positions.shape[0] if positions else config.count("max_position_embeddings"),
            pooler=Pooler(("cls",), self.classifier()) if is_classifier(config) else None,
        )
        self.weights.ignore(_UNUSED)
        return model

    def table(self, name: str, rows: int) -> Matrix:
        return self.weights.table(self.root + self.tensor_names[name], rows, self.width)

    def positions(self) -> Matrix | None:
        return self.table("position_embd", self.config.count("max_position_embeddings"))

    def positions_after(self, padding: int) -> Matrix:
        """RoBERTa's positions start after the padding token's id."""
        if (rows := self.config.count("max_position_embeddings")) <= padding + 1:
            self.config.refuse("max_position_embeddings", f"more than {padding + 1}")
        return self.table("position_embd", rows).rows(range(padding + 1, rows))

    def segments(self) -> Matrix | None:
        """GGUF stores a table of one row as a vector."""
        name = f"{self.root}{self.tensor_names['token_types']}.weight"
        if len(getattr(self.weights.stored().get(name), "shape", ())) == 1:
            return Matrix.of(self.weights.take(name, self.width).reshaped(1, self.width))
        return self.table("token_types", self.config.count("type_vocab_size", default=2))

    def norm(self, name: str) -> Norm:
        weight, bias = ("gamma", "beta") if f"{name}.gamma" in self.weights else ("weight", "bias")
        take = self.weights.take
        return Norm(take(f"{name}.{weight}", self.width), self.epsilon, take(f"{name}.{bias}", self.width), True)

    def linear(self, layer: str, part: str, outputs: int, inputs: int, bias: bool = True) -> Linear:
        return parts.linear(self.weights, f"{layer}.{self.layer_names[part]}", outputs, inputs, bias)

    def layer(self, name: str) -> Layer:
        return Layer(
            mixer=self.attention(name),
            after_mixer=self.norm(f"{name}.{self.layer_names['attn_output_norm']}"),
            mlp=self.mlp(name),
            after_mlp=self.norm(f"{name}.{self.layer_names['layer_output_norm']}"),
            post_norm=True,
        )

    def attention(self, name: str) -> Attention:
        *qkv, output = (self.linear(name, f"attn_{part}", self.width, self.width) for part in (*"qkv", "output"))
        return self.both_ways(tuple(qkv), output)

    def both_ways(self, qkv: tuple[Linear, ...], output: Linear) -> Attention:
        scale = 1 / math.sqrt(self.head_dim)
        return Attention(qkv, output, self.heads, self.heads, self.head_dim, scale, lookahead="text")

    def mlp(self, name: str) -> Mlp:
        up = self.linear(name, "ffn_up", self.inner, self.width)
        field = "activation" if self.config.get("activation") else "hidden_act"
        return Mlp(
            up, self.linear(name, "ffn_down", self.width, self.inner), parts.activation(self.config, field, "gelu")
        )

    def classifier(self) -> tuple[Dense, ...]:
        return self.two_layers(f"{self.root}pooler.dense", "tanh", "classifier")

    def two_layers(self, first: str, activation: str, last: str) -> tuple[Dense, ...]:
        inner = parts.linear(self.weights, first, self.width, self.width, bias=True, unrounded=True)
        return Dense(inner, activation), Dense(parts.linear(self.weights, last, 1, self.width, True, unrounded=True))
