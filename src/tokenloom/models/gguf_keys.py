"""Describes a model in GGUF's metadata, as llama.cpp's converter would. A family adds what is its own.

What GGUF cannot say is left out, so whoever writes these must read the file again to see that it is the same model.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from tokenloom.checkpoint.config import Config
from tokenloom.models.architecture import Architecture, Attention, Layer, MoeBlock
from tokenloom.models.experts import GGUF_SIGMOID
from tokenloom.models.positions import Rope
from tokenloom.models.recurrent import DeltaNet, Mamba2, ShortConv
from tokenloom.models.rope_config import rope_section, yarn_gain

Keys: TypeAlias = dict[str, Any]  # without the architecture's prefix
_STOPPED = 1e30  # the divisor of a frequency that is zero


def one_or_each(values: Iterable[int]) -> int | list[int]:
    each = list(values)
    return each if len(set(each)) > 1 else each[0]


def inner_width(layer: Layer) -> int:
    """Returns the width of a layer's dense MLP, or else of its experts."""
    return layer.mlps[0].down.weight.shape[1] if layer.mlp else 0


def widest_attention(model: Architecture) -> Attention:
    """Returns a layer of full attention, if there is one."""
    return min(model.attentions, key=lambda each: bool(each.window))


def sizes(model: Architecture) -> Keys:
    first, norm = widest_attention(model), model.layers[0].mixer_norm or model.layers[0].mlp_norm
    assert norm
    dense = [layer for layer in model.layers if layer.mlp and not isinstance(layer.mlp, MoeBlock)]
    return {
        "block_count": len(model.layers),
        "context_length": model.context_length,
        "embedding_length": model.width,
        "feed_forward_length": inner_width((dense or model.layers)[0]),
        "attention.head_count": first.heads,
        "attention.head_count_kv": first.key_heads,
        f"attention.layer_norm_{'' if norm.centred else 'rms_'}epsilon": norm.epsilon,
    }


def key_heads_by_layer(model: Architecture) -> Keys:
    counts = [layer.mixer.key_heads if isinstance(layer.mixer, Attention) else 0 for layer in model.layers]
    return {"attention.head_count_kv": counts}


def sliding_layers(model: Architecture) -> Keys:
    slides = [isinstance(layer.mixer, Attention) and bool(layer.mixer.window) for layer in model.layers]
    return {"attention.sliding_window_pattern": slides}


def windows(model: Architecture) -> Keys:
    """Gives the window. Which layers have it is usually the architecture's own rule."""
    return {"attention.sliding_window": window} if (window := max(each.window for each in model.attentions)) else {}


def local_rope(model: Architecture) -> Keys:
    rotary = next((each.rotary for each in model.attentions if each.window), None)
    return {"rope.freq_base_swa": float(rotary.base)} if rotary else {}


def _full_rope(model: Architecture) -> Rope | None:
    return next((each.rotary for each in (widest_attention(model), *model.attentions) if each.rotary), None)


def rope(model: Architecture, config: Config) -> Keys:
    if not (rotary := _full_rope(model)):
        return {}
    keys: Keys = {"rope.freq_base": float(rotary.base), "rope.dimension_count": rotary.dim}
    if rotary.long_rope:
        scaling: Keys = {"original_context_length": rotary.long_rope.original, "attn_factor": rotary.gain}
        keys["context_length"] = rotary.long_rope.longest
    elif rotary.blended:
        stated, gain = rope_section(config), rotary.gain / yarn_gain(rotary.factor)
        scaling = {"type": "yarn", "factor": float(rotary.factor)}
        scaling |= {"original_context_length": round(rotary.reach / rotary.factor)}
        scaling |= {f"yarn_{name}": float(stated.get(name)) for name in ("beta_fast", "beta_slow") if stated.get(name)}
        scaling |= {"yarn_truncate": stated.flag("truncate", default=True)}
        scaling |= {} if gain == 1 else {"attn_factor": gain}
    else:
        scaling = {} if rotary.ramp or rotary.factor == 1 else {"type": "linear", "factor": float(rotary.factor)}
    return keys | {f"rope.scaling.{name}": value for name, value in scaling.items()}


def with_log_multiplier(keys: Keys, config: Config, unit: float) -> Keys:
    """States YaRN's gain by `mscale_all_dim`, for the architectures from which llama.cpp expects that."""
    if not (strength := rope_section(config).number("mscale_all_dim", default=0)) or "rope.scaling.type" not in keys:
        return keys
    kept = {name: value for name, value in keys.items() if name != "rope.scaling.attn_factor"}
    return kept | {"rope.scaling.yarn_log_multiplier": unit * strength}


def plain_powers(base: float, exponents: Sequence[float]) -> list[float]:
    return [base**each for each in exponents]


def rope_tensors(model: Architecture) -> dict[str, Sequence[float]]:
    """Returns the divisors of the frequencies, by their tensors' names."""
    rotary = _full_rope(model)
    if rotary and rotary.long_rope:
        return {"rope_factors_short": rotary.divisors or (), "rope_factors_long": rotary.long_rope.divisors}
    if not rotary or not (rotary.ramp or rotary.turning is not None):
        return {}
    plain = replace(rotary, factor=1 if rotary.ramp else rotary.factor, ramp=None, turning=None)
    pairs = zip(plain.frequencies(plain_powers), rotary.frequencies(plain_powers), strict=True)
    return {"rope_freqs": [whole / scaled if scaled else _STOPPED for whole, scaled in pairs]}


def experts(model: Architecture) -> Keys:
    blocks = [(layer, layer.mlp) for layer in model.layers if isinstance(layer.mlp, MoeBlock)]
    if not blocks:
        return {}
    layer, block = blocks[0]
    keys: Keys = {"expert_count": len(block.experts.mlps), "expert_used_count": block.experts.chosen}
    keys["expert_feed_forward_length"] = inner = inner_width(layer)
    if block.shared and not block.after_shared:
        keys["expert_shared_feed_forward_length"] = block.shared.down.weight.shape[1]
    if routing := block.experts.sigmoid:
        keys |= {"expert_gating_func": GGUF_SIGMOID, "expert_weights_norm": block.experts.normalised}
        keys |= {"expert_weights_scale": float(routing.scale), "leading_dense_block_count": model.layers.index(layer)}
        keys |= {"expert_group_count": routing.groups, "expert_group_used_count": routing.chosen_groups}
        keys |= {"expert_shared_count": block.shared.down.weight.shape[1] // inner} if block.shared else {}
    return keys | ({"moe_latent_size": block.to_latent.weight.shape[0]} if block.to_latent else {})


def recurrences(model: Architecture) -> Keys:
    for mixer in (layer.mixer for layer in model.layers):
        if isinstance(mixer, ShortConv):
            return {"shortconv.l_cache": mixer.taps}
        if isinstance(mixer, DeltaNet | Mamba2):
            is_delta = isinstance(mixer, DeltaNet)
            own = mixer.numbers
            names = ("key_dim", "key_heads", "value_heads") if is_delta else ("state_size", "groups", "heads")
            keys = dict(
                zip(("state_size", "group_count", "time_step_rank"), (own[name] for name in names), strict=True)
            )
            keys |= {"conv_kernel": mixer.taps, "inner_size": mixer.output_width}
            return {f"ssm.{name}": size for name, size in keys.items()}
    return {}
