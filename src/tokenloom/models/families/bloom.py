"""BLOOM."""

import math

from tokenloom.checkpoint import row_orders
from tokenloom.checkpoint.gguf_metadata import ConfigFields, Metadata
from tokenloom.models import parts
from tokenloom.models.architecture import Architecture, Attention, Layer, Mlp
from tokenloom.models.family import Family


class Bloom(Family, model_type="bloom", gguf="bloom"):
    covers = "ALiBi for any head count, residuals before or after the norm"
    tensor_names = {
        "token_embd": "word_embeddings",
        "token_embd_norm": "word_embeddings_layernorm",
        "output_norm": "ln_f",
    }
    layer_names = (
        {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
        | {"attn_qkv": "self_attention.query_key_value", "attn_output": "self_attention.dense"}
        | {"ffn_up": "mlp.dense_h_to_4h", "ffn_down": "mlp.dense_4h_to_h"}
    )
    layer_prefix = "h"
    gguf_row_orders = {"attn_qkv": (row_orders.from_thirds, "n_head")}

    @classmethod
    def gguf_config(cls, metadata: Metadata) -> ConfigFields:
        config, window = metadata.gpt2_sizes(), metadata.count("context_length")
        metadata.require("attention.max_alibi_bias", 8, "BLOOM's")
        # Where a config gives no window, the converter writes the width in its place.
        return config | {"seq_length": None if window == config["hidden_size"] else window}

    def model(self) -> Architecture:
        config, weights = self.config, self.weights
        width, heads = config.count("n_embed", "hidden_size"), config.count("n_head", "num_attention_heads")
        head_dim = parts.divide(config, width, heads, "the heads must share the width evenly")
        epsilon = config.number("layer_norm_epsilon", default=1e-5)
        root = weights.prefix("transformer.")

        def layer(name: str) -> Layer:
            qkv = parts.linear(weights, f"{name}.self_attention.query_key_value", 3 * width, width, bias=True)
            output = parts.linear(weights, f"{name}.self_attention.dense", width, width, bias=True)
            return Layer(
                parts.layer_norm(weights, f"{name}.input_layernorm", width, epsilon),
                Attention(
                    (qkv,), output, heads, heads, head_dim, 1 / math.sqrt(head_dim), interleaved=True, alibi=True
                ),
                parts.layer_norm(weights, f"{name}.post_attention_layernorm", width, epsilon),
                Mlp(
                    up=parts.linear(weights, f"{name}.mlp.dense_h_to_4h", 4 * width, width, bias=True),
                    down=parts.linear(weights, f"{name}.mlp.dense_4h_to_h", width, 4 * width, bias=True),
                    activation="gelu_tanh",
                ),
                residual_after_norm=config.flag("apply_residual_connection_post_layernorm", default=False),
            )

        embedding = weights.table(f"{root}word_embeddings", config.count("vocab_size"), width)
        return Architecture(
            embedding=embedding,
            embedding_norm=parts.layer_norm(weights, f"{root}word_embeddings_layernorm", width, epsilon),
            layers=tuple(layer(f"{root}h.{i}") for i in range(config.count("n_layer", "num_hidden_layers"))),
            final_norm=parts.layer_norm(weights, f"{root}ln_f", width, epsilon),
            head=parts.head(config, weights, embedding, tied_by_default=True),
            context_length=config.count("seq_length", default=2048),  # most configs are silent; it was trained on 2,048
        )
