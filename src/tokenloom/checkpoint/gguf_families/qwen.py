"""Qwen2, Qwen3 and Qwen3.5, dense and with experts."""

import math
from collections.abc import Mapping
from dataclasses import replace

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.gguf_families import decoder
from tokenloom.checkpoint.gguf_families.decoder import FULL, FUSED, LAYER_NAMES, NAMES
from tokenloom.checkpoint.gguf_families.family import Family, Settings
from tokenloom.checkpoint.gguf_families.metadata import Metadata

_LINEAR = "linear_attention"


def _experts(metadata: Metadata) -> Settings:
    inner = metadata.size("expert_feed_forward_length")
    return decoder.experts(metadata) | {
        "moe_intermediate_size": inner or metadata.count("feed_forward_length") // metadata.count("expert_used_count"),
        "norm_topk_prob": metadata.flag("expert_weights_norm", default=True),
    }


def _qwen3_moe(metadata: Metadata) -> Settings:
    return decoder.decoder(metadata, "qwen3_moe") | _experts(metadata)


def _qwen35(metadata: Metadata, model_type: str = "qwen3_5_text") -> Settings:
    """The converter adds 1 to the norms, takes -exp of A_log, and tiles the value heads over the key heads."""
    recurrent = metadata.per_layer("attention.recurrent_layers", 0)
    if metadata.get("attention.recurrent_layers") is None:
        period = metadata.count("full_attention_interval", default=4)
        recurrent = [(i + 1) % period for i in range(len(recurrent))]
    value_heads = metadata.count("ssm.time_step_rank")
    return decoder.decoder(metadata, model_type, partial=True) | {
        "layer_types": [_LINEAR if each else FULL for each in recurrent],
        "linear_conv_kernel_dim": metadata.count("ssm.conv_kernel"),
        "linear_num_key_heads": metadata.count("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": metadata.count("ssm.state_size"),
        "linear_value_head_dim": metadata.count("ssm.inner_size") // value_heads,
        "_from_gguf": True,
    }


def _qwen35_moe(metadata: Metadata) -> Settings:
    shared = metadata.count("expert_shared_feed_forward_length", "feed_forward_length")
    return _qwen35(metadata, "qwen3_5_moe_text") | _experts(metadata) | {"shared_expert_intermediate_size": shared}


def _unfuse_qkv(config: Config, layer: int, rows: int) -> Mapping[str, int]:
    """A recurrent layer's has this name too, and stays whole."""
    return decoder.unfuse_qkv(config, layer, rows) if config.get("layer_types")[layer : layer + 1] == [FULL] else {}


def _unfuse_gate(config: Config, layer: int, rows: int) -> Mapping[str, int]:
    gates = config.count("linear_num_value_heads") * config.count("linear_value_head_dim")
    return {"attn_qkv": rows - gates, "attn_gate": gates}


_QWEN = Family(_qwen3_moe, NAMES, LAYER_NAMES | decoder.expert_names("mlp.experts", "mlp.gate"), fused=FUSED)
_RECURRENT = {
    "attn_qkv": "in_proj_qkv",
    "attn_gate": "in_proj_z",
    "ssm_beta": "in_proj_b",
    "ssm_alpha": "in_proj_a",
    "ssm_conv1d": "conv1d",
    "ssm_a": "A_log",
    "ssm_dt.bias": "dt_bias",
    "ssm_norm": "norm",
    "ssm_out": "out_proj",
}
_QWEN35 = Family(
    _qwen35,
    NAMES,
    {**_QWEN.layer_names, "post_attention_norm": "post_attention_layernorm"}
    | {theirs: f"linear_attn.{ours}" for theirs, ours in _RECURRENT.items()}
    | {f"ffn_{name}_shexp": f"mlp.shared_expert.{name}_proj" for name in ("gate", "up", "down")}
    | {"ffn_gate_inp_shexp": "mlp.shared_expert_gate"},
    fused=FUSED
    | {"attn_qkv": _unfuse_qkv, "attn_qkv_gate": _unfuse_gate}
    | {"ssm_beta_alpha": decoder.halves("ssm_beta", "ssm_alpha")},
    reshaped={
        "ssm_conv1d": lambda shape: (shape[0], 1, math.prod(shape[1:])),
        "ffn_gate_inp_shexp": lambda shape: (1, math.prod(shape)),
    },
)
FAMILIES = {
    "qwen2": replace(_QWEN, config=lambda metadata: decoder.decoder(metadata, "qwen2")),
    "qwen3": replace(_QWEN, config=lambda metadata: decoder.decoder(metadata, "qwen3")),
    "qwen3moe": _QWEN,
    "qwen35": _QWEN35,
    "qwen35moe": replace(_QWEN35, config=_qwen35_moe),
}
