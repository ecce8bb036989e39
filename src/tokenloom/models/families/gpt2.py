"""GPT-2."""

import math

from tokenloom.checkpoint.gguf_metadata import ConfigFields, Metadata
from tokenloom.models import parts
from tokenloom.models.architecture import Architecture, Attention, Layer, Linear, Mlp
from tokenloom.models.family import Family


class Gpt2(Family, model_type="gpt2", gguf="gpt2"):
    covers = "learned positions, the attention scaling options"
    tensor_names = {"token_embd": "wte", "position_embd": "wpe", "output_norm": "ln_f"}
    layer_names = {"attn_norm": "ln_1", "attn_qkv": "attn.c_attn", "attn_output": "attn.c_proj"} | {
        "ffn_norm": "ln_2",
        "ffn_up": "mlp.c_fc",
        "ffn_down": "mlp.c_proj",
    }
    layer_prefix = "h"

    @classmethod
    def gguf_config(cls, metadata: Metadata) -> ConfigFields:
        learned = metadata.tensors.get("position_embd.weight")  # the stored length is n_ctx, which Transformers ignores
        return metadata.gpt2_sizes() | {"n_positions": learned.shape[0] if learned else None}

    def model(self) -> Architecture:
        config, weights = self.config, self.weights
        width, heads = config.count("n_embd", "hidden_size"), config.count("n_head", "num_attention_heads")
        head_dim = parts.divide(config, width, heads, "the heads must share the width evenly")
        inner = config.count("n_inner", default=4 * width)
        context_length = config.count("n_positions", "max_position_embeddings", default=1024)
        epsilon = config.number("layer_norm_epsilon", default=1e-5)
        activation = parts.activation(config, "activation_function", "gelu_new")
        scale = 1 / math.sqrt(head_dim) if config.flag("scale_attn_weights", default=True) else 1.0
        scale_by_depth = config.flag("scale_attn_by_inverse_layer_idx", default=False)
        if config.flag("add_cross_attention", default=False):
            config.refuse("add_cross_attention", "false")
        root = weights.prefix("transformer.")
        weights.ignore(r"\.attn\.(masked_)?bias$")  # the causal mask

        def conv(name: str, outputs: int, inputs: int) -> Linear:
            return Linear(weights.matrix(name, outputs, inputs, transposed=True), weights.take(f"{name}.bias", outputs))

        def layer(index: int) -> Layer:
            name = f"{root}h.{index}"
            qkv, output = conv(f"{name}.attn.c_attn", 3 * width, width), conv(f"{name}.attn.c_proj", width, width)
            return Layer(
                parts.layer_norm(weights, f"{name}.ln_1", width, epsilon),
                Attention((qkv,), output, heads, heads, head_dim, scale / (index + 1) if scale_by_depth else scale),
                parts.layer_norm(weights, f"{name}.ln_2", width, epsilon),
                Mlp(conv(f"{name}.mlp.c_fc", inner, width), conv(f"{name}.mlp.c_proj", width, inner), activation),
            )

        embedding = weights.table(f"{root}wte", config.count("vocab_size"), width)
        return Architecture(
            embedding=embedding,
            positions=weights.table(f"{root}wpe", context_length, width),
            layers=tuple(layer(i) for i in range(config.count("n_layer", "num_hidden_layers"))),
            final_norm=parts.layer_norm(weights, f"{root}ln_f", width, epsilon),
            head=parts.head(config, weights, embedding, tied_by_default=True),
            context_length=context_length,
        )
