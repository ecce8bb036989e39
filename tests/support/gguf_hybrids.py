"""What gguf_families.py needs for the families that have convolutions or Mamba-2 layers."""

import re

from support.formats import rotary_pairs

MODEL_TYPES = ("lfm2", "lfm2_moe", "lfm3", "granitemoehybrid", "nemotron_h")
_OUTSIDE = {"embed_tokens": "token_embd", "embeddings": "token_embd", "lm_head": "output"}
# Patterns of a layer's tensors, without ".weight" or ".bias", and their names in GGUF. The first that fits counts.
_NAMES = {
    r"operator_norm|input_layernorm|norm": "attn_norm",
    r"ffn_norm|post_attention_layernorm": "ffn_norm",
    r"post_operator_norm": "post_attention_norm",
    r"post_ffn_norm": "post_ffw_norm",
    r"conv\.(\w+)": r"shortconv.\1",
    r"\w+\.([qkv])_proj": r"attn_\1",
    r"self_attn\.([qk])_\w*norm": r"attn_\1_norm",
    r"self_attn\.out_proj|\w+\.o_proj": "attn_output",
    r"self_attn\.g_proj": "attn_gate",
    r"\w+\.(in|out)_proj": r"ssm_\1",
    r"\w+\.(conv1d|norm)": r"ssm_\1",
    r"\w+\.A_log": "ssm_a",
    r"\w+\.D": "ssm_d",
    r"\w+\.dt_bias": "ssm_dt.bias",
    r"feed_forward\.w1": "ffn_gate",
    r"feed_forward\.w3|mixer\.up_proj": "ffn_up",
    r"feed_forward\.w2|mixer\.down_proj": "ffn_down",
    r"\w+\.(gate|router)": "ffn_gate_inp",
    r".*(expert|correction)_bias": "exp_probs_b.bias",
    r"\w+\.experts\.(up|down)_proj": r"ffn_\1_exps.weight",
    r"mixer\.shared_experts\.(up|down)_proj": r"ffn_\1_shexp",
    r"mixer\.fc1_latent_proj": "ffn_latent_down",
    r"mixer\.fc2_latent_proj": "ffn_latent_up",
}


def architecture(config):
    if config.model_type == "nemotron_h":
        return "nemotron_h_moe" if "moe" in config.layer_types else "nemotron_h"
    return {"lfm2_moe": "lfm2moe", "granitemoehybrid": "granitehybrid"}.get(config.model_type, config.model_type)


def _mamba(heads, head_dim, state_size, groups, taps):
    sizes = {"time_step_rank": heads, "inner_size": heads * head_dim, "state_size": state_size, "group_count": groups}
    return {f"ssm.{name}": size for name, size in (sizes | {"conv_kernel": taps}).items()}


def metadata(model, usual):
    """Changes the `usual` keys, which are those of Llama's layout."""
    config = model.config
    kinds = config.layer_types
    attends = [kind in ("full_attention", "sliding_attention") for kind in kinds]
    keys = usual | {"block_count": len(kinds)}
    keys["attention.head_count_kv"] = [config.num_key_value_heads * each for each in attends]
    if config.model_type == "granitemoehybrid":
        keys |= _mamba(
            *(getattr(config, f"mamba_{name}") for name in ["n_heads", "d_head", "d_state", "n_groups", "d_conv"])
        )
        return keys | {"rope.scaling.finetuned": config.position_embedding_type == "rope"}
    if config.model_type == "nemotron_h":
        keys = {key: value for key, value in keys.items() if "moe" in kinds or not key.startswith("expert")}
        inner = {"mlp": config.intermediate_size, "moe": config.moe_intermediate_size}
        keys["feed_forward_length"] = [inner.get(kind, 0) for kind in kinds]
        keys["attention.layer_norm_epsilon"] = config.layer_norm_epsilon
        keys["rope.dimension_count"] = config.hidden_size // config.num_attention_heads
        if "moe" in kinds:
            keys["expert_shared_feed_forward_length"] = config.moe_shared_expert_intermediate_size
            keys["moe_latent_size"] = config.moe_latent_size or 0
        sizes = config.ssm_state_size, config.n_groups, config.conv_kernel
        return keys | _mamba(config.mamba_num_heads, config.mamba_head_dim, *sizes)
    keys |= {"shortconv.l_cache": config.conv_L_cache, "attention.layer_norm_rms_epsilon": config.norm_eps}
    keys["feed_forward_length"] = model.model.layers[0].feed_forward.w1.out_features
    if config.model_type == "lfm2_moe":
        keys |= {"leading_dense_block_count": config.num_dense_layers, "expert_gating_func": 2}
    if config.model_type == "lfm3":
        keys["attention.sliding_window_pattern"] = [kind == "sliding_attention" for kind in kinds]
    return keys


def _parts(config, part, tensor):
    stem, suffix = re.fullmatch(r"(.*?)(\.weight|\.bias|)", part).groups()
    shared = "_shexp" if getattr(config, "num_local_experts", 0) else ""
    if stem.endswith("gate_up_proj"):
        return dict(zip(("ffn_gate_exps.weight", "ffn_up_exps.weight"), tensor.chunk(2, 1), strict=True))
    if stem == "shared_mlp.input_linear":
        return dict(zip((f"ffn_gate{shared}.weight", f"ffn_up{shared}.weight"), tensor.chunk(2), strict=True))
    if stem == "shared_mlp.output_linear":
        return {f"ffn_down{shared}.weight": tensor}
    name = next(match.expand(stored) for pattern, stored in _NAMES.items() if (match := re.fullmatch(pattern, stem)))
    if name in ("attn_q", "attn_k") and not config.model_type.startswith("lfm"):
        tensor = rotary_pairs(tensor, config.num_attention_heads if name == "attn_q" else config.num_key_value_heads)
    elif name in ("ssm_a", "ssm_d"):
        tensor = tensor[:, None]
    elif name == "ssm_norm":
        tensor = tensor.reshape(getattr(config, "mamba_n_groups", None) or config.n_groups, -1)
    elif name in ("ssm_conv1d", "shortconv.conv"):
        tensor = tensor.squeeze()
    return {name + suffix: tensor}


def rearranged(config, name, tensor):
    if match := re.search(r"layers\.(\d+)\.(.*)", name):
        return {f"blk.{match[1]}.{stored}": each for stored, each in _parts(config, match[2], tensor).items()}
    final_norm = "token_embd_norm" if config.model_type.startswith("lfm2") else "output_norm"
    return {f"{_OUTSIDE.get(name.split('.')[-2], final_norm)}.weight": tensor}
