"""What a checkpoint's config may ask of transformers, and what it says of the model's window."""

import json
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES

from tokenloom.backends.transformers.quiet import quietly
from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.folder import CONFIG
from tokenloom.checkpoint.packings import read_settings
from tokenloom.checkpoint.tensor import Tensor
from tokenloom.errors import CheckpointError
from tokenloom.models.own_code import own_class

# These name code, kernels or other files, or change what a forward call returns.
_DROPPED = re.compile(
    r"_?(attn|experts)_implementation\w*|auto_map|custom_pipelines|(fusion|kernel|distributed)_config|"
    r"configuration_files|transformers_weights|output_(attentions|hidden_states|router_logits)|return_dict|torchscript"
)
_LAYER_COUNT = re.compile(r"(\w+_)?layers?|num_blocks")
_MAX_LAYERS = 4096
_WINDOWS = ("max_position_embeddings", "max_target_positions", "max_seq_len", "context_length")
_UNSTATED_WINDOW = 2048
# Transformers has no causal class for these wrappers, and one of these text parts alone gives the logits of the whole.
# That is not so of all: a wrapper leaves out Gemma 2's cap and Cohere's scale.
_WRAPPERS = ("llava", "llava_next", "llava_onevision", "mistral3")
_WRAPPED = ("llama", "ministral", "ministral3", "mistral", "qwen2", "qwen3")
NOT_CAUSAL = "lets a token see those after it, as an encoder does, so it cannot generate. Choose a causal model"


def _cleaned(config: Config) -> dict[str, Any]:
    kept = {name: value for name, value in config.values.items() if not _DROPPED.fullmatch(name)}
    for name, value in kept.items():
        if _LAYER_COUNT.fullmatch(name) and type(value) is int and value > _MAX_LAYERS:
            config.refuse(name, f"at most {_MAX_LAYERS}")
        if name == "architecture" and ":" in str(value):  # timm would fetch it
            config.refuse(name, "a name, not an address")
        if isinstance(value, dict):
            kept[name] = _cleaned(config.section(name))
    return kept


def _refuse_own_code(config: Config, code: str) -> NoReturn:
    raise CheckpointError(
        f"{config.path}: this {config.get('model_type')!r} model needs its own code ({code}), and Tokenloom never "
        "runs code from a checkpoint. Look for a copy in transformers' own format, or upgrade transformers. If that "
        "code computes just what a stock class does, set <opt:ignore_own_code>"
    )


def _check_family(config: Config) -> None:
    family = config.get("model_type")
    if not isinstance(family, str):
        config.refuse("model_type", "the name of a family")
    for part in (config, config.section("text_config").with_defaults({"model_type": family})):
        if code := own_class(part, lambda name: name in map(str.lower, dir(transformers))):
            _refuse_own_code(part, code)
    if family not in (*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *_WRAPPERS):
        if config.section("auto_map").values:
            _refuse_own_code(config, "auto_map")
        known = family in transformers.CONFIG_MAPPING
        advice = "Choose a causal one" if known else "If it is a new one, upgrade transformers"
        raise CheckpointError(
            f"{config.path}: model_type is {family!r}, which transformers {transformers.__version__} does not have as "
            f"a causal language model. {advice}"
        )


def read_config(config: Config) -> Any:
    """Returns a config as transformers' own object, and refuses all that can be refused without the weights."""
    _check_family(config)
    family = config.get("model_type")
    for settings in (read_settings(part, config.path.parent) for part in (config, config.section("text_config"))):
        if settings.values:
            raise CheckpointError(
                f"{settings.path}: this {family!r} model is quantised ({settings.get('quant_method') or 'unnamed'}), "
                "and the transformers back end reads only float weights. Use the model that it was made from"
            )
    with tempfile.TemporaryDirectory() as folder, quietly(config.path, "read this config"):
        Path(folder, CONFIG).write_text(json.dumps(_cleaned(config)))
        own = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
        if getattr(own.get_text_config(decoder=True), "attn_logit_softcapping", None):
            own._attn_implementation = "eager"  # the default leaves the cap out
    if family in _WRAPPERS and (text := own.text_config.model_type) not in _WRAPPED:
        raise CheckpointError(
            f"{config.path}: text_config's model_type is {text!r}. Tokenloom runs a {family!r} model through "
            f"transformers only if that is one of {', '.join(_WRAPPED)}"
        )
    if own.is_encoder_decoder:
        raise CheckpointError(f"{config.path}: this {family!r} model is an encoder with a decoder. Choose a causal one")
    if family in MODEL_FOR_MASKED_LM_MAPPING_NAMES and getattr(own, "is_decoder", None) is False:
        raise CheckpointError(f"{config.path}: this {family!r} model {NOT_CAUSAL}")
    return own


def unwrapped(own: Any, tensors: Mapping[str, Tensor]) -> tuple[Any, Mapping[str, Tensor]]:
    """Returns the config and tensors of a multimodal model's text part, if only that has a causal class."""
    if own.model_type not in _WRAPPERS:
        return own, tensors
    renamed = {re.sub(r"^(model\.)(language_model\.)|^language_model\.", r"\1", n): t for n, t in tensors.items()}
    own.text_config.tie_word_embeddings = own.tie_word_embeddings and "lm_head.weight" not in renamed
    return own.text_config, renamed


def _rotaries(text: Any) -> list[dict[str, Any]]:
    """Returns a config's RoPE settings, of which there may be one for each kind of layer."""
    stated = getattr(text, "rope_parameters", None) or {}
    return [each for each in (stated, *stated.values()) if isinstance(each, dict) and "rope_type" in each]


def yarn_reach(model: Any) -> int:
    """Returns the window that YaRN stretches the original one to, or 0."""
    yarns = [each for each in _rotaries(model.config.get_text_config(decoder=True)) if each["rope_type"] == "yarn"]
    windows = [(each.get("factor") or 0) * (each.get("original_max_position_embeddings") or 0) for each in yarns]
    return int(max(windows, default=0))


def settle_window(model: Any, asked: int | None) -> tuple[int, bool]:
    """Returns the model's own window, and whether it can run past it. Fixes LongRoPE's factors in its config.

    Transformers would change them, and dynamic scaling, with the length of whatever else was in the call.
    """
    text = model.config.get_text_config(decoder=True)
    stated = next((n for name in _WINDOWS if type(n := getattr(text, name, None)) is int and n > 0), None)
    rotaries = _rotaries(text)
    if stated is None:
        return _UNSTATED_WINDOW, True
    for rotary in (each for each in rotaries if each["rope_type"] == "longrope"):
        original = rotary.get("original_max_position_embeddings") or stated
        if asked is None or asked <= original:
            return original, True
        rotary |= {f"short_{name}": rotary[f"long_{name}"] for name in ("factor", "mscale") if f"long_{name}" in rotary}
    for name, table in model.named_modules():
        if name.endswith(".position_embeddings") and getattr(table, "padding_idx", None) is not None:
            return stated - table.padding_idx - 1, False  # RoBERTa counts from there
    if any(rotary["rope_type"] == "dynamic" for rotary in rotaries):
        return stated, False
    return stated, bool(rotaries)
