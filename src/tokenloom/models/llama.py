"""Llama 1 to 3, and the models that share its layout, such as SmolLM2 and TinyLlama."""

import math

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.weights import Weights
from tokenloom.models import parts
from tokenloom.models.architecture import Architecture, Attention, Layer, Mlp, Norm
from tokenloom.models.positions import Rotary


def describe(config: Config, weights: Weights) -> Architecture:
    width, inner = config.count("hidden_size"), config.count("intermediate_size")
    heads = config.count("num_attention_heads")
    key_heads = config.count("num_key_value_heads", default=heads)
    parts.divide(config, heads, key_heads, "the heads must share the key heads evenly")
    head_dim = config.count("head_dim", default=width // heads)
    context_length = config.count("max_position_embeddings", "max_sequence_length", default=2048)
    rotary = Rotary.from_config(config, head_dim, context_length)
    if "rope_divisors.weight" in weights:
        rotary = rotary.divided_by(weights.take("rope_divisors.weight", head_dim // 2))
    epsilon = config.number("rms_norm_eps", default=1e-6)
    activation = parts.activation(config, "hidden_act", "silu")
    attention_bias, mlp_bias = config.flag("attention_bias", default=False), config.flag("mlp_bias", default=False)
    root = weights.prefix("model.")
    weights.ignore(r"rotary_emb\.(inv_freq|cos_cached|sin_cached)$")

    def norm(name: str) -> Norm:
        return Norm(weights.take(f"{name}.weight", width), epsilon)

    def layer(name: str) -> Layer:
        qkv = tuple(
            parts.linear(weights, f"{name}.self_attn.{letter}_proj", count * head_dim, width, attention_bias)
            for letter, count in (("q", heads), ("k", key_heads), ("v", key_heads))
        )
        output = parts.linear(weights, f"{name}.self_attn.o_proj", width, heads * head_dim, attention_bias)
        return Layer(
            norm(f"{name}.input_layernorm"),
            Attention(qkv, output, heads, key_heads, head_dim, 1 / math.sqrt(head_dim), rotary=rotary),
            norm(f"{name}.post_attention_layernorm"),
            Mlp(
                gate=parts.linear(weights, f"{name}.mlp.gate_proj", inner, width, mlp_bias),
                up=parts.linear(weights, f"{name}.mlp.up_proj", inner, width, mlp_bias),
                down=parts.linear(weights, f"{name}.mlp.down_proj", width, inner, mlp_bias),
                activation=activation,
            ),
        )

    embedding = weights.table(f"{root}embed_tokens", config.count("vocab_size"), width)
    return Architecture(
        embedding=embedding,
        layers=tuple(layer(f"{root}layers.{i}") for i in range(config.count("num_hidden_layers"))),
        final_norm=norm(f"{root}norm"),
        head=parts.head(config, weights, embedding, tied_by_default=False),
        context_length=context_length,
    )
