"""From GGUF's metadata and tensor names to those of Transformers, a family at a time."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tokenloom.checkpoint import row_orders
from tokenloom.checkpoint.config import Config


@dataclass(frozen=True)
class Family:
    """`row_orders` says which tensors llama.cpp's converter reorders: how to undo it, and the config's head count."""

    config: Callable[[Config, Mapping[str, Any]], dict[str, Any]]  # from the metadata and the tensors
    names: Mapping[str, str]
    layer_prefix: str
    layer_names: Mapping[str, str]
    row_orders: Mapping[str, tuple[Callable[[int, int], list[int]], str]]


def _llama(metadata: Config, tensors: Mapping[str, Any]) -> dict[str, Any]:
    width, heads = metadata.count("llama.embedding_length"), metadata.count("llama.attention.head_count")
    head_dim = metadata.count("llama.attention.key_length", default=width // heads)
    for name in ("llama.attention.value_length", "llama.rope.dimension_count"):
        if metadata.count(name, default=head_dim) != head_dim:
            metadata.refuse(name, f"the head size, {head_dim}")
    for name in ("llama.expert_count", "llama.attention.scale"):
        if metadata.get(name):
            metadata.refuse(name, "absent or 0")
    scaled = metadata.choice("llama.rope.scaling.type", among=("none", "linear"), default="linear") == "linear"
    factor = metadata.number("llama.rope.scaling.factor", "llama.rope.scale_linear", default=1) if scaled else 1
    return {
        "hidden_size": width,
        "intermediate_size": metadata.count("llama.feed_forward_length"),
        "num_hidden_layers": metadata.count("llama.block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": metadata.count("llama.attention.head_count_kv", default=heads),
        "head_dim": head_dim,
        "max_position_embeddings": metadata.count("llama.context_length"),
        "rms_norm_eps": metadata.number("llama.attention.layer_norm_rms_epsilon"),
        "attention_bias": "blk.0.attn_q.bias" in tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
        "rope_parameters": {
            "rope_theta": metadata.number("llama.rope.freq_base", default=10000, low=1),
            "rope_type": "linear",
            "factor": factor or 1,
        },
    }


def _layer_normed(metadata: Config, name: str) -> dict[str, Any]:
    return {
        "hidden_size": metadata.count(f"{name}.embedding_length"),
        "n_inner": metadata.count(f"{name}.feed_forward_length"),
        "n_layer": metadata.count(f"{name}.block_count"),
        "n_head": metadata.count(f"{name}.attention.head_count"),
        "layer_norm_epsilon": metadata.number(f"{name}.attention.layer_norm_epsilon"),
    }


def _gpt2(metadata: Config, tensors: Mapping[str, Any]) -> dict[str, Any]:
    """The converter takes its context length from n_ctx, which Transformers ignores."""
    learned = tensors.get("position_embd.weight")
    return _layer_normed(metadata, "gpt2") | {"n_positions": learned.shape[0] if learned else None}


def _bloom(metadata: Config, tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Where a config gives no window, the converter writes the width in its place."""
    config, window = _layer_normed(metadata, "bloom"), metadata.count("bloom.context_length")
    return config | {"seq_length": None if window == config["hidden_size"] else window}


FAMILIES = {
    "llama": Family(
        _llama,
        {"token_embd": "embed_tokens", "output_norm": "norm", "rope_freqs": "rope_divisors"},
        "layers",
        {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm", "attn_output": "self_attn.o_proj"}
        | {f"attn_{name}": f"self_attn.{name}_proj" for name in "qkv"}
        | {f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
        {
            "attn_q": (row_orders.from_rotary_pairs, "num_attention_heads"),
            "attn_k": (row_orders.from_rotary_pairs, "num_key_value_heads"),
        },
    ),
    "gpt2": Family(
        _gpt2,
        {"token_embd": "wte", "position_embd": "wpe", "output_norm": "ln_f"},
        "h",
        {"attn_norm": "ln_1", "attn_qkv": "attn.c_attn", "attn_output": "attn.c_proj"}
        | {"ffn_norm": "ln_2", "ffn_up": "mlp.c_fc", "ffn_down": "mlp.c_proj"},
        {},
    ),
    "bloom": Family(
        _bloom,
        {"token_embd": "word_embeddings", "token_embd_norm": "word_embeddings_layernorm", "output_norm": "ln_f"},
        "h",
        {
            "attn_norm": "input_layernorm",
            "attn_qkv": "self_attention.query_key_value",
            "attn_output": "self_attention.dense",
        }
        | {"ffn_norm": "post_attention_layernorm", "ffn_up": "mlp.dense_h_to_4h", "ffn_down": "mlp.dense_4h_to_h"},
        {"attn_qkv": (row_orders.from_thirds, "n_head")},
    ),
}
