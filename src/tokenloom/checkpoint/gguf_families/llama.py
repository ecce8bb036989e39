"""Llama, Mistral and Mixtral, which GGUF gives one name, and SmolLM3 and Phi-3."""

from dataclasses import replace

from tokenloom.checkpoint import row_orders
from tokenloom.checkpoint.gguf_families.decoder import FUSED, LAYER_NAMES, NAMES, decoder, experts
from tokenloom.checkpoint.gguf_families.family import Family, Settings
from tokenloom.checkpoint.gguf_families.metadata import Metadata

_NO_ROPE_PERIOD = 4
# Mistral 7B v0.1 is the one published model of this architecture with a window, which the converter does not store.
_FIRST_MISTRAL = {
    "embedding_length": 4096,
    "feed_forward_length": 14336,
    "context_length": 32768,
    "rope.freq_base": 1e4,
}
_FIRST_MISTRAL_WINDOW = 4096


def _window(metadata: Metadata) -> Settings:
    return {"sliding_window": metadata.size("attention.sliding_window") or None}


def _biased(metadata: Metadata, model_type: str) -> Settings:
    return decoder(metadata, model_type) | {"mlp_bias": "blk.0.ffn_up.bias" in metadata.tensors}


def _llama(metadata: Metadata) -> Settings:
    window = _window(metadata)
    if metadata.size("expert_count"):
        return decoder(metadata, "mixtral") | experts(metadata) | window
    if _FIRST_MISTRAL.items() <= metadata.values.items() and metadata.get("attention.sliding_window") is None:
        window = {"sliding_window": _FIRST_MISTRAL_WINDOW}
    return _biased(metadata, "mistral" if window["sliding_window"] else "llama") | window


def _smollm3(metadata: Metadata) -> Settings:
    key = "attention.rope_pattern"
    rotated = {"no_rope_layers": metadata.per_layer(key)} if metadata.get(key) is not None else {}
    return _biased(metadata, "smollm3") | {"no_rope_layer_interval": _NO_ROPE_PERIOD} | rotated


def _phi3(metadata: Metadata) -> Settings:
    original = metadata.count("rope.scaling.original_context_length", "context_length")
    return decoder(metadata, "phi3", partial=True) | _window(metadata) | {"original_max_position_embeddings": original}


_LLAMA = Family(
    _llama,
    NAMES | {"rope_freqs": "rope_divisors"},
    LAYER_NAMES
    | {"ffn_gate_inp": "block_sparse_moe.gate"}
    | {f"ffn_{name}_exps": f"block_sparse_moe.experts.{{}}.w{i}" for i, name in enumerate(("gate", "down", "up"), 1)},
    row_orders={
        "attn_q": (row_orders.from_rotary_pairs, "num_attention_heads"),
        "attn_k": (row_orders.from_rotary_pairs, "num_key_value_heads"),
    },
    fused=FUSED,
)
FAMILIES = {
    "llama": _LLAMA,
    "mistral3": replace(_LLAMA, config=lambda metadata: decoder(metadata, "mistral") | _window(metadata)),
    "smollm3": replace(_LLAMA, config=_smollm3),
    "phi3": Family(_phi3, NAMES, LAYER_NAMES | {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}),
}
