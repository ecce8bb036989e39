"""Writes the toys of toys.FAMILY_TOYS as GGUF, in llama.cpp's layout and with the gguf package's tensor names."""

import re

import gguf
import numpy as np
import torch

from support import gguf_files, gguf_hybrids, gguf_qwen4, toys, vocabularies
from support.formats import rotary_pairs
from tokenloom.models import FAMILIES

_NO_WINDOW = {"use_sliding_window": False, "sliding_window": None}
_GEMMA3_LAYERS = {"num_hidden_layers": 7, "layer_types": None}
# The toys have settings that the converter does not store.
STORABLE = {
    **dict.fromkeys(["qwen2", "qwen3", "smollm3"], _NO_WINDOW),
    "qwen3-moe": _NO_WINDOW | {"mlp_only_layers": []},
    "mistral": {"sliding_window": None},
    "ministral3": {"sliding_window": None},
    "qwen3-next": {"mlp_only_layers": [], "norm_topk_prob": True},
    "glm4-moe-lite": {"rope_interleave": True},
    "mixtral": {"sliding_window": None},
    **{name: {"conv_bias": False} for name in ("lfm2", "lfm3")},
    "lfm2-moe": {"conv_bias": False, "routed_scaling_factor": 1.0},
    "granite-hybrid": {"position_embedding_type": "nope", "time_step_limit": [0.0, 1e9]},
    "gemma2": {"query_pre_attn_scalar": 32},
    "gemma3": {"query_pre_attn_scalar": 32} | _GEMMA3_LAYERS,
}
_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "use_parallel_residual": "use_parallel_residual",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "expert_count": "num_experts num_local_experts n_routed_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size shared_intermediate_size",
    "expert_shared_count": "n_shared_experts",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_scale": "routed_scaling_factor",
    "expert_weights_norm": "norm_topk_prob",
    "leading_dense_block_count": "first_k_dense_replace",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
# Where the package's map needs the converter's help.
_PARTS = {
    "mlp.gate.weight": "ffn_gate_inp.weight",
    "block_sparse_moe.router.weight": "ffn_gate_inp.weight",
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    "mlp.e_score_correction_bias": "exp_probs_b.bias",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "self_attn.sinks": "attn_sinks.weight",
    "layer_scalar": "layer_output_scale.weight",
}
_FUSIONS = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    **{f"hc_{each}_down_inject": (f"hc_{each}_down", f"hc_{each}_inject") for each in ("attn", "ffn")},
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}


def _rope(config, head_dim):
    """The metadata, and the tensors."""
    rope = config["rope_parameters"].get("full_attention", config["rope_parameters"])
    kind, rotated = rope["rope_type"], int(head_dim * rope.get("partial_rotary_factor", 1))
    keys, tensors = {"rope.freq_base": rope["rope_theta"], "rope.dimension_count": rotated}, {}
    if local := config["rope_parameters"].get("sliding_attention"):
        keys["rope.freq_base_swa"] = local["rope_theta"]
    if kind in ("linear", "yarn"):
        keys |= {"rope.scaling.type": kind, "rope.scaling.factor": rope["factor"]}
    if kind in ("yarn", "longrope"):
        keys["rope.scaling.original_context_length"] = original = rope["original_max_position_embeddings"]
    if "llama_4_scaling_beta" in rope:
        keys["attention.temperature_scale"] = rope["llama_4_scaling_beta"]
        keys["rope.scaling.yarn_log_multiplier"] = rope["mscale_all_dim"]
    if kind == "longrope":
        stretch = config["max_position_embeddings"] / original
        keys["rope.scaling.attn_factor"] = float(np.sqrt(1 + np.log(stretch) / np.log(original)))
        tensors = {f"rope_factors_{length}.weight": rope[f"{length}_factor"] for length in ("short", "long")}
    if kind == "proportional":
        keys["rope.dimension_count"] = head_dim
        tensors = {"rope_freqs.weight": [1 if i < rotated else 1e30 for i in range(0, head_dim, 2)]}
    return keys, {name: np.float32(values) for name, values in tensors.items()}


def metadata(model, architecture):
    config = model.config.to_dict()
    keys = {key: config[name] for key, names in _KEYS.items() for name in names.split() if config.get(name) is not None}
    if architecture == "gemma4":
        layers = model.model.layers
        dims = {layer.self_attn.is_sliding: layer.self_attn.head_dim for layer in layers}
        keys |= {f"attention.{part}_length": dims[False] for part in ("key", "value")}
        keys |= {f"attention.{part}_length_swa": dims[True] for part in ("key", "value")}
        keys["rope.dimension_count_swa"] = dims[True]
        keys["attention.sliding_window_pattern"] = [layer.self_attn.is_sliding for layer in layers]
        heads = config["num_attention_heads"]
        keys["attention.head_count_kv"] = [heads // layer.self_attn.num_key_value_groups for layer in layers]
        keys["feed_forward_length"] = [layer.mlp.up_proj.out_features for layer in layers]
    elif architecture in ("gpt-oss", "minimax-m2"):
        keys["expert_feed_forward_length"] = config["intermediate_size"]
    elif architecture == "deepseek2":
        rank, rotated = config["kv_lora_rank"], config["qk_rope_head_dim"]
        lengths = {"key_length": rank + rotated, "value_length": rank, "value_length_mla": config["v_head_dim"]}
        lengths |= {"key_length_mla": config["qk_nope_head_dim"] + rotated, "head_count_kv": 1}
        lengths |= {"kv_lora_rank": rank, "q_lora_rank": config["q_lora_rank"] or 0}
        keys |= {f"attention.{name}": length for name, length in lengths.items()}
        keys["rope.scaling.yarn_log_multiplier"] = 0.1 * config["rope_parameters"].get("mscale_all_dim", 0)
        return keys | _rope(config, rotated)[0], {}
    elif architecture == "smollm3":
        keys["attention.rope_pattern"] = [bool(each) for each in config["no_rope_layers"]]
    elif architecture.startswith(("qwen35", "qwen3next")):
        keys["ssm.inner_size"] = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        keys["full_attention_interval"] = config["layer_types"].index("full_attention") + 1
    if config["model_type"] in gguf_hybrids.MODEL_TYPES:
        keys = gguf_hybrids.metadata(model, keys)
    if architecture.startswith("nemotron_h"):
        return keys, {}
    rope, tensors = _rope(
        config, keys.get("attention.key_length", config["hidden_size"] // keys["attention.head_count"])
    )
    return keys | rope, tensors


def _tiled(config, name, tensor):
    """Value heads go from runs for each key head to rounds of all key heads."""
    tensor, axis = tensor.squeeze(), int("out_proj" in name)
    size = config.linear_num_value_heads * (
        1 if re.search(r"proj_[ab]|A_log|dt_", name) else config.linear_value_head_dim
    )
    order = torch.arange(tensor.shape[axis])
    heads = order[-size:].reshape(config.linear_num_key_heads, -1, size // config.linear_num_value_heads)
    return tensor.index_select(axis, torch.cat([order[:-size], heads.transpose(0, 1).flatten()]))


def _experts(architecture, name, tensor):
    suffix, is_down = "bias" if name.endswith("bias") else "weight", "down_proj" in name
    if architecture == "gpt-oss":
        tensor = tensor.transpose(1, 2) if suffix == "weight" else tensor
        halves = tensor[:, ::2], tensor[:, 1::2]
    else:
        halves = tensor.chunk(2, 1)
    parts = {"down": tensor} if is_down else dict(zip(("gate", "up"), halves, strict=True))
    return {f"ffn_{part}_exps.{suffix}": values for part, values in parts.items()}


def rearranged(config, architecture, names, name, tensor, fused=False):
    """By their GGUF names. Elements only move."""
    if config.model_type in gguf_hybrids.MODEL_TYPES:
        return gguf_hybrids.rearranged(config, name, tensor)
    layer, part = match.groups() if (match := re.search(r"layers\.(\d+)\.(.*)", name)) else (None, name)
    if (
        architecture == gguf_qwen4.ARCHITECTURE
        and (own := gguf_qwen4.rearranged(config, layer, part, tensor)) is not None
    ):
        return own
    if re.match(r"(mlp\.|block_sparse_moe\.)?experts\.", part):
        return {f"blk.{layer}.{each}": values for each, values in _experts(architecture, part, tensor).items()}
    if part == "self_attn.kv_b_proj.weight" and not fused:
        heads = tensor.unflatten(0, (config.num_attention_heads, -1))
        keys, values = heads.tensor_split([config.qk_nope_head_dim], 1)
        return {f"blk.{layer}.attn_k_b.weight": keys.mT.contiguous(), f"blk.{layer}.attn_v_b.weight": values}
    if part == "shared_mlp.input_linear.weight":
        return {f"blk.{layer}.ffn_{each}_shexp.weight": tensor.chunk(2)[i] for i, each in enumerate(("gate", "up"))}
    if architecture.startswith(("llama", "smollm3", "mistral3", "granite")) and re.search("[qk]_proj", part):
        tensor = rotary_pairs(tensor, config.num_attention_heads if "q_proj" in part else config.num_key_value_heads)
    elif "query_key_value" in part:
        tensor = torch.cat(tensor.reshape(config.num_attention_heads, 3, -1).unbind(1)).reshape(tensor.shape)
    elif architecture == "qwen3next" and "linear_attn" in part:  # as in the first files, which kept in_proj_qkvz whole
        tensor = tensor.squeeze()
    elif "linear_attn" in part and "norm" not in part:
        tensor = _tiled(config, part, tensor)
    elif "shared_expert_gate" in part:
        tensor = tensor.flatten()
    stored = f"blk.{layer}.{_PARTS[part]}" if part in _PARTS else names.get_name(name, (".weight", ".bias"))
    assert stored, name
    return {stored: tensor}


def _converted(architecture, name, tensor):
    adds_one = architecture in ("gemma2", "gemma3", "qwen35", "qwen35moe", "qwen3next") and "linear_attn" not in name
    adds_one |= architecture == gguf_qwen4.ARCHITECTURE and "linear_attn" not in name
    if adds_one and re.search(r"norm(_key|_query|_conv)?\.weight", name):
        return tensor + 1
    return -tensor.exp() if name.endswith("A_log") else tensor


def _fuse(tensors):
    """As the converter does when asked to, and for Qwen3.5 unasked."""
    for fused, parts in _FUSIONS.items():
        for name in [name for name in tensors if f".{parts[0]}." in name]:
            names = [name.replace(parts[0], part) for part in parts]
            if all(each in tensors for each in names):
                data, kinds = zip(*map(tensors.pop, names), strict=True)
                tensors[name.replace(parts[0], fused)] = np.concatenate(data, int("exps" in fused)), kinds[0]


def write(folder, path, kind="F32", *, fused=False, edit=lambda writer: None):
    """Returns transformers' model, with the weights that the file has once its large matrices are of that `kind`."""
    model, rng = toys.oracle(folder), np.random.default_rng(0)
    config = model.config
    architecture = "llama" if config.model_type == "mistral" else FAMILIES[config.model_type].gguf
    if config.model_type in gguf_hybrids.MODEL_TYPES:
        architecture, names = gguf_hybrids.architecture(config), None
    else:
        like = "qwen35moe" if architecture == gguf_qwen4.ARCHITECTURE else architecture
        (known,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == like)
        names = gguf.get_tensor_name_map(known, config.num_hidden_layers)
    keys, vectors = metadata(model, architecture)
    tensors = {name: (values, gguf.GGMLQuantizationType.F32) for name, values in vectors.items()}
    for name, tensor in model.state_dict().items():
        if name == "lm_head.weight" and config.tie_word_embeddings:
            continue
        flat = _converted(architecture, name, tensor).flatten()
        places = torch.arange(tensor.numel()).reshape(tensor.shape)
        for stored, at in rearranged(config, architecture, names, name, places, fused).items():
            is_large = (
                at.ndim > 1 and stored.endswith(".weight") and not re.search(r"conv(1d)?\.weight|gate_inp|norm", stored)
            )
            own = gguf.GGMLQuantizationType[kind if is_large else "F32"]
            data = gguf_files.encode(flat[at].numpy(), own.name, rng)
            tensors[stored] = data, own
            if is_large:
                tensor.view(-1)[at] = torch.tensor(gguf.dequantize(data, own))
    if fused:
        _fuse(tensors)

    writer = gguf.GGUFWriter(path, architecture)
    for key, value in keys.items():
        writer.add_key_value(f"{architecture}.{key}", value, gguf.GGUFValueType.get_type(value))
    if architecture == gguf_qwen4.ARCHITECTURE:
        keys, multipliers = gguf_qwen4.metadata(model)
        for key, value in keys.items():
            writer.add_key_value(f"{architecture}.{key}", value, gguf.GGUFValueType.get_type(value))
        kinds = gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT64
        writer.add_key_value(f"{architecture}.ple.layer_multipliers", multipliers, *kinds)
    toys.write_tokenizer(folder, sentencepiece_style=False)
    vocabularies.add_gguf_tokenizer(writer, folder)
    for name, (data, own) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=own)
    edit(writer)
    gguf_files.finish(writer)
    return model
