"""What the families with Llama's layout share."""

import math
from collections.abc import Mapping

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.gguf_families.family import Settings, Unfuse
from tokenloom.checkpoint.gguf_families.metadata import Metadata

SLIDING, FULL = "sliding_attention", "full_attention"
NAMES = {"token_embd": "embed_tokens", "output_norm": "norm"}
LAYER_NAMES = (
    {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm", "attn_output": "self_attn.o_proj"}
    | {f"attn_{name}": f"self_attn.{name}_proj" for name in "qkv"}
    | {f"attn_{name}_norm": f"self_attn.{name}_norm" for name in "qk"}
    | {f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")}
)


def expert_names(experts: str, router: str) -> dict[str, str]:
    stacked = {f"ffn_{name}_exps": f"{experts}.{{}}.{name}_proj" for name in ("gate", "up", "down")}
    return stacked | {"ffn_gate_inp": router}


def qkv_rows(rows: int, key_rows: int) -> Mapping[str, int]:
    return {"attn_q": rows - 2 * key_rows, "attn_k": key_rows, "attn_v": key_rows}


def unfuse_qkv(config: Config, layer: int, rows: int) -> Mapping[str, int]:
    return qkv_rows(rows, config.count("num_key_value_heads") * config.count("head_dim"))


def halves(first: str, second: str) -> Unfuse:
    return lambda config, layer, rows: {first: rows // 2, second: rows - rows // 2}


FUSED = {"attn_qkv": unfuse_qkv, "ffn_gate_up_exps": halves("ffn_gate_exps", "ffn_up_exps")}


def _yarn(metadata: Metadata, factor: float, truncate: bool) -> Settings:
    """The converter writes two fields of a config under one key, which llama.cpp never reads.

    Transformers takes `attention_factor` as the gain, which YaRN makes more than 1. It ignores `attn_factor`, which
    other engines multiply the gain by, to lessen it.
    """
    stored = metadata.number("rope.scaling.yarn_attn_factor", default=1)
    magnitude = stored if stored > 1 else 1 + 0.1 * math.log(max(factor, 1))
    return {
        "original_max_position_embeddings": metadata.count("rope.scaling.original_context_length", "context_length"),
        "attention_factor": magnitude * metadata.number("rope.scaling.attn_factor", default=1),
        "beta_fast": metadata.number("rope.scaling.yarn_beta_fast", default=32),
        "beta_slow": metadata.number("rope.scaling.yarn_beta_slow", default=1),
        "truncate": metadata.flag("rope.scaling.yarn_truncate", default=truncate),
    }


def _longrope(metadata: Metadata) -> Settings:
    return {
        "rope_type": "longrope",
        "original_max_position_embeddings": metadata.count("rope.scaling.original_context_length"),
        "attention_factor": metadata.number("rope.scaling.attn_factor", default=1),
        **{f"{length}_factor": metadata.floats(f"rope_factors_{length}.weight") for length in ("short", "long")},
    }


def rope(metadata: Metadata, truncate: bool = True) -> Settings:
    """`truncate` is the family's own choice for YaRN, which older files do not store."""
    base = {"rope_theta": metadata.number("rope.freq_base", default=10000, low=1)}
    kind = metadata.choice("rope.scaling.type", among=("none", "linear", "yarn", "longrope"), default="linear")
    factor = metadata.number("rope.scaling.factor", "rope.scale_linear", default=1) or 1
    if kind == "longrope" or "rope_factors_long.weight" in metadata.tensors:
        return base | _longrope(metadata)
    if kind == "yarn":
        return base | {"rope_type": kind, "factor": factor} | _yarn(metadata, factor, truncate)
    return base | ({"rope_type": "default"} if kind == "none" or factor == 1 else {"rope_type": kind, "factor": factor})


def partial_rotary(metadata: Metadata, head_dim: int) -> Settings:
    """The fraction is taken a little high, since its product with the head size is rounded down."""
    rotated = metadata.count("rope.dimension_count", default=head_dim)
    if rotated > head_dim or rotated % 2:
        metadata.refuse("rope.dimension_count", f"even, and at most the head size, {head_dim}")
    return {"partial_rotary_factor": min((rotated + 0.25) / head_dim, 1)}


def sizes(metadata: Metadata) -> Settings:
    width, heads = metadata.count("embedding_length"), metadata.count("attention.head_count")
    head_dim = metadata.count("attention.key_length", default=width // heads)
    metadata.require("attention.value_length", head_dim, "the head size")
    return {
        "hidden_size": width,
        "num_hidden_layers": metadata.layers(),
        "num_attention_heads": heads,
        "head_dim": head_dim,
        "max_position_embeddings": metadata.count("context_length"),
        "rms_norm_eps": metadata.number("attention.layer_norm_rms_epsilon"),
    }


def decoder(metadata: Metadata, model_type: str, *, partial: bool = False) -> Settings:
    """With `partial`, only the start of a head may be rotated."""
    config = sizes(metadata)
    if not partial:
        metadata.require("rope.dimension_count", config["head_dim"], "the head size")
    return config | {
        "model_type": model_type,
        "intermediate_size": metadata.size("feed_forward_length") or None,
        "num_key_value_heads": metadata.count("attention.head_count_kv", default=config["num_attention_heads"]),
        "attention_bias": "blk.0.attn_output.bias" in metadata.tensors,
        "rope_parameters": rope(metadata) | (partial_rotary(metadata, config["head_dim"]) if partial else {}),
    }


def experts(metadata: Metadata) -> Settings:
    count = metadata.count("expert_count")
    return {
        "num_experts": count,
        "num_local_experts": count,
        "num_experts_per_tok": metadata.count("expert_used_count"),
    }


def windows(metadata: Metadata, period: int, default: int = 0) -> Settings:
    """Unless the file has a pattern of its own, the last of every `period` layers has no window."""
    key = "attention.sliding_window_pattern"
    window = default if metadata.get("attention.sliding_window") is None else metadata.size("attention.sliding_window")
    sliding = metadata.per_layer(key, period)
    if not isinstance(metadata.get(key), list):
        sliding = [not each or (i + 1) % each for i, each in enumerate(sliding)]
    return {"sliding_window": window or None, "layer_types": [SLIDING if window and each else FULL for each in sliding]}
