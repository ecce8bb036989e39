"""GPT-2, BLOOM and GPT-NeoX."""

from tokenloom.checkpoint import row_orders
from tokenloom.checkpoint.gguf_families.decoder import partial_rotary, rope
from tokenloom.checkpoint.gguf_families.family import Family, Settings
from tokenloom.checkpoint.gguf_families.metadata import Metadata


def _sizes(metadata: Metadata) -> Settings:
    return {
        "hidden_size": metadata.count("embedding_length"),
        "n_inner": metadata.count("feed_forward_length"),
        "n_layer": metadata.layers(),
        "n_head": metadata.count("attention.head_count"),
        "layer_norm_epsilon": metadata.number("attention.layer_norm_epsilon"),
    }


def _gpt2(metadata: Metadata) -> Settings:
    """The converter takes its context length from n_ctx, which Transformers ignores."""
    learned = metadata.tensors.get("position_embd.weight")
    return _sizes(metadata) | {"model_type": "gpt2", "n_positions": learned.shape[0] if learned else None}


def _bloom(metadata: Metadata) -> Settings:
    """Where a config gives no window, the converter writes the width in its place."""
    config, window = _sizes(metadata), metadata.count("context_length")
    metadata.require("attention.max_alibi_bias", 8, "BLOOM's")
    return config | {"model_type": "bloom", "seq_length": None if window == config["hidden_size"] else window}


def _gpt_neox(metadata: Metadata) -> Settings:
    width, heads = metadata.count("embedding_length"), metadata.count("attention.head_count")
    return {
        "model_type": "gpt_neox",
        "hidden_size": width,
        "intermediate_size": metadata.count("feed_forward_length"),
        "num_hidden_layers": metadata.layers(),
        "num_attention_heads": heads,
        "max_position_embeddings": metadata.count("context_length"),
        "layer_norm_eps": metadata.number("attention.layer_norm_epsilon"),
        "use_parallel_residual": metadata.flag("use_parallel_residual", default=True),
        "rope_parameters": rope(metadata) | partial_rotary(metadata, width // heads),
    }


def _layer_names(attention: str) -> dict[str, str]:
    return {
        "attn_norm": "input_layernorm",
        "attn_qkv": f"{attention}.query_key_value",
        "attn_output": f"{attention}.dense",
        "ffn_norm": "post_attention_layernorm",
        "ffn_up": "mlp.dense_h_to_4h",
        "ffn_down": "mlp.dense_4h_to_h",
    }


FAMILIES = {
    "gpt2": Family(
        _gpt2,
        {"token_embd": "wte", "position_embd": "wpe", "output_norm": "ln_f"},
        {"attn_norm": "ln_1", "attn_qkv": "attn.c_attn", "attn_output": "attn.c_proj"}
        | {"ffn_norm": "ln_2", "ffn_up": "mlp.c_fc", "ffn_down": "mlp.c_proj"},
        "h",
    ),
    "bloom": Family(
        _bloom,
        {"token_embd": "word_embeddings", "token_embd_norm": "word_embeddings_layernorm", "output_norm": "ln_f"},
        _layer_names("self_attention"),
        "h",
        {"attn_qkv": (row_orders.from_thirds, "n_head")},
    ),
    "gptneox": Family(
        _gpt_neox,
        {"token_embd": "embed_in", "output_norm": "final_layer_norm", "output": "embed_out"},
        _layer_names("attention"),
        row_orders={"attn_qkv": (row_orders.from_thirds, "num_attention_heads")},
    ),
}
