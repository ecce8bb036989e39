"""Gemma 2, 3 and 4."""

from collections.abc import Mapping
from dataclasses import replace

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.gguf_families import decoder
from tokenloom.checkpoint.gguf_families.decoder import FULL, SLIDING
from tokenloom.checkpoint.gguf_families.family import Family, Settings
from tokenloom.checkpoint.gguf_families.metadata import Metadata
from tokenloom.errors import CheckpointError

_UNROTATED = 1e29  # a frequency's divisor from here up


def _cap(metadata: Metadata, name: str, default: float = 0) -> Settings:
    return {name: metadata.number(name, default=default) or None}


def _local_rope(metadata: Metadata) -> Settings:
    return {"rope_type": "default", "rope_theta": metadata.number("rope.freq_base_swa", default=10000, low=1)}


def _with_ones_added(metadata: Metadata, model_type: str, layers_of_27b: int) -> Settings:
    """The converter adds 1 to the norms. It stores no query scale, which differs only in the 27B model."""
    config = decoder.decoder(metadata, model_type)
    is_27b = config["num_hidden_layers"] == layers_of_27b
    scalar = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    return config | {"query_pre_attn_scalar": scalar, "_from_gguf": True}


def _gemma2(metadata: Metadata) -> Settings:
    caps = _cap(metadata, "attn_logit_softcapping", 50) | _cap(metadata, "final_logit_softcapping", 30)
    return _with_ones_added(metadata, "gemma2", 46) | decoder.windows(metadata, period=2, default=4096) | caps


def _gemma3(metadata: Metadata) -> Settings:
    config = _with_ones_added(metadata, "gemma3_text", 62) | decoder.windows(metadata, period=6)
    base = metadata.number("rope.freq_base", low=1)  # no default: a file that lacks it lacks its scaling too
    ropes = {FULL: config["rope_parameters"] | {"rope_theta": base}, SLIDING: _local_rope(metadata)}
    return config | {"rope_parameters": ropes} | _cap(metadata, "final_logit_softcapping")


def _proportional_rope(metadata: Metadata) -> Settings:
    """The converter stops the later frequencies by dividing them by 1e30."""
    divisors = metadata.floats("rope_freqs.weight")
    rotated = divisors.count(1)
    if not rotated or not all(divisor >= _UNROTATED for divisor in divisors[rotated:]):
        raise CheckpointError(f"{metadata.path}: 'rope_freqs.weight' must be ones and then 1e30s, as in Gemma 4")
    base, fraction = metadata.number("rope.freq_base", low=1), min((rotated + 0.25) / len(divisors), 1)
    return {"rope_type": "proportional", "rope_theta": base, "partial_rotary_factor": fraction}


def _shared_by(metadata: Metadata, name: str, values: list[int]) -> int | None:
    if len(set(values)) > 1:
        metadata.refuse(name, "the same in layers of the same kind")
    return values[0] if values else None


def _gemma4_heads(metadata: Metadata, full_dim: int, kinds: list[str]) -> Settings:
    local_dim = metadata.count("attention.key_length_swa")
    metadata.require("rope.dimension_count", full_dim, "the head size")
    for name in ("attention.value_length_swa", "rope.dimension_count_swa"):
        metadata.require(name, local_dim, "the head size")
    key = "attention.head_count_kv"
    counts = list(zip(metadata.per_layer(key), kinds, strict=True))
    local, full = (_shared_by(metadata, key, [n for n, each in counts if each == kind]) for kind in (SLIDING, FULL))
    first_full = f"blk.{kinds.index(FULL) if FULL in kinds else 0}"
    return {
        "head_dim": local_dim,
        "global_head_dim": full_dim,
        "num_key_value_heads": local or full,
        "num_global_key_value_heads": full,
        "attention_k_eq_v": all(f"{first_full}.attn_{part}.weight" not in metadata.tensors for part in ("v", "qkv")),
    }


def _gemma4_mlps(metadata: Metadata) -> Settings:
    inner, count = metadata.per_layer("feed_forward_length"), metadata.size("expert_count")
    config = {"intermediate_size": inner[0], "use_double_wide_mlp": inner[-1] == 2 * inner[0]}
    if not count:
        return config
    chosen, width = metadata.count("expert_used_count"), metadata.count("expert_feed_forward_length")
    experts = {"num_experts": count, "top_k_experts": chosen, "moe_intermediate_size": width}
    return config | experts | {"enable_moe_block": True}


def _gemma4(metadata: Metadata) -> Settings:
    config = decoder.sizes(metadata) | decoder.windows(metadata, period=6)
    table = metadata.tensors.get("per_layer_token_embd.weight")
    return config | {
        "model_type": "gemma4_text",
        "num_kv_shared_layers": metadata.size("attention.shared_kv_layers"),
        "hidden_size_per_layer_input": metadata.size("embedding_length_per_layer_input"),
        "vocab_size_per_layer_input": table.shape[0] if table else None,
        "rope_parameters": {FULL: _proportional_rope(metadata), SLIDING: _local_rope(metadata)},
        **_gemma4_heads(metadata, config["head_dim"], config["layer_types"]),
        **_gemma4_mlps(metadata),
        **_cap(metadata, "final_logit_softcapping"),
    }


def _unfuse_qkv(config: Config, layer: int, rows: int) -> Mapping[str, int]:
    if config.get("layer_types")[layer : layer + 1] != [FULL]:
        return decoder.unfuse_qkv(config, layer, rows)
    return decoder.qkv_rows(rows, config.count("num_global_key_value_heads") * config.count("global_head_dim"))


_LAYER_NAMES = decoder.LAYER_NAMES | {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_GEMMA2 = Family(_gemma2, decoder.NAMES, _LAYER_NAMES, fused=decoder.FUSED)
_GEMMA4 = Family(
    _gemma4,
    decoder.NAMES
    | {"per_layer_token_embd": "embed_tokens_per_layer", "per_layer_model_proj": "per_layer_model_projection"}
    | {"per_layer_proj_norm": "per_layer_projection_norm"},
    _LAYER_NAMES
    | {"inp_gate": "per_layer_input_gate", "proj": "per_layer_projection", "post_norm": "post_per_layer_input_norm"}
    | {"layer_output_scale.weight": "layer_scalar", "pre_ffw_norm_2": "pre_feedforward_layernorm_2"}
    | {f"post_ffw_norm_{i}": f"post_feedforward_layernorm_{i}" for i in (1, 2)}
    | {"ffn_gate_inp.scale": "router.scale", "ffn_down_exps.scale": "router.per_expert_scale"}
    | decoder.expert_names("experts", "router.proj"),
    fused=decoder.FUSED | {"attn_qkv": _unfuse_qkv},
)
FAMILIES = {"gemma2": _GEMMA2, "gemma3": replace(_GEMMA2, config=_gemma3), "gemma4": _GEMMA4}
