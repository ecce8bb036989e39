"""GPT-NeoX and Pythia."""

import math

from tokenloom.checkpoint import row_orders
from tokenloom.checkpoint.gguf_metadata import ConfigFields, Metadata
from tokenloom.models import gguf_keys, parts
from tokenloom.models.architecture import Architecture, Attention, Layer, Mlp
from tokenloom.models.family import Family
from tokenloom.models.rope_config import read_rotary


class GptNeox(Family, model_type="gpt_neox", gguf="gptneox"):
    covers = "GPT-NeoX and Pythia: partial rotary, parallel or serial layers"
    implemented = {**Family.implemented, "per_layer_config": ({},)}
    tensor_names = {"token_embd": "embed_in", "output_norm": "final_layer_norm", "output": "embed_out"}
    layer_names = (
        {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
        | {"attn_qkv": "attention.query_key_value", "attn_output": "attention.dense"}
        | {"ffn_up": "mlp.dense_h_to_4h", "ffn_down": "mlp.dense_4h_to_h"}
    )
    gguf_row_orders = {"attn_qkv": (row_orders.from_thirds, "num_attention_heads")}

    @classmethod
    def gguf_config(cls, metadata: Metadata) -> ConfigFields:
        width, heads = metadata.count("embedding_length"), metadata.count("attention.head_count")
        return {
            "hidden_size": width,
            "intermediate_size": metadata.count("feed_forward_length"),
            "num_hidden_layers": metadata.layers(),
            "num_attention_heads": heads,
            "max_position_embeddings": metadata.count("context_length"),
            "layer_norm_eps": metadata.number("attention.layer_norm_epsilon"),
            "use_parallel_residual": metadata.flag("use_parallel_residual", default=True),
            "rope_parameters": metadata.partial_rope(width // heads),
        }

    def gguf_keys(self, model: Architecture) -> gguf_keys.Keys:
        return super().gguf_keys(model) | {"use_parallel_residual": model.layers[0].parallel}

    def model(self) -> Architecture:
        config, weights = self.config, self.weights
        width, heads = config.count("hidden_size"), config.count("num_attention_heads")
        head_dim = parts.divide(config, width, heads, "the heads must share the width evenly")
        inner, context_length = config.count("intermediate_size"), config.count("max_position_embeddings", default=2048)
        older = {
            "rope_theta": config.number("rotary_emb_base", default=10000, low=1),
            "partial_rotary_factor": config.number("rotary_pct", default=0.25, high=1),
        }
        rotary = read_rotary(config.with_defaults(older), head_dim, context_length, partial=True)
        epsilon, bias = config.number("layer_norm_eps", default=1e-5), config.flag("attention_bias", default=True)
        activation, scale = parts.activation(config, "hidden_act", "gelu"), 1 / math.sqrt(head_dim)
        root = weights.prefix("gpt_neox.")
        weights.ignore(r"\.attention\.((masked_)?bias|rotary_emb\.inv_freq)$")

        def layer(name: str) -> Layer:
            qkv = parts.linear(weights, f"{name}.attention.query_key_value", 3 * width, width, bias)
            output = parts.linear(weights, f"{name}.attention.dense", width, width, bias)
            return Layer(
                parts.layer_norm(weights, f"{name}.input_layernorm", width, epsilon),
                Attention((qkv,), output, heads, heads, head_dim, scale, interleaved=True, rotary=rotary),
                parts.layer_norm(weights, f"{name}.post_attention_layernorm", width, epsilon),
                Mlp(
                    up=parts.linear(weights, f"{name}.mlp.dense_h_to_4h", inner, width, bias=True),
                    down=parts.linear(weights, f"{name}.mlp.dense_4h_to_h", width, inner, bias=True),
                    activation=activation,
                ),
                parallel=config.flag("use_parallel_residual", default=True),
            )

        embedding = weights.table(f"{root}embed_in", config.count("vocab_size"), width)
        head = "lm_head" if weights.has_layer("lm_head") else "embed_out"
        return Architecture(
            embedding=embedding,
            layers=tuple(layer(f"{root}layers.{i}") for i in range(config.count("num_hidden_layers"))),
            final_norm=parts.layer_norm(weights, f"{root}final_layer_norm", width, epsilon),
            head=parts.head(config, weights, embedding, tied_by_default=False, name=head),
            context_length=rotary.long_rope.original if rotary.long_rope else context_length,
        )
