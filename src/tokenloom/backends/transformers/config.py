"""What a checkpoint's config may ask of transformers, and what it says of the model's window."""

import contextlib
import json
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES

from tokenloom.backends.torch.guard import is_out_of_memory
from tokenloom.backends.transformers.quiet import quietly
from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.folder import CONFIG
from tokenloom.checkpoint.packings import read_settings
from tokenloom.errors import CheckpointError, TokenloomError

# These name code, kernels or other files, or change what a forward call returns.
_DROPPED = re.compile(
    r"_?(attn|experts)_implementation\w*|auto_map|custom_pipelines|(fusion|kernel|distributed)_config|"
    r"configuration_files|transformers_weights|output_(attentions|hidden_states|router_logits)|return_dict|torchscript"
)
_LAYER_COUNT = re.compile(r"(\w+_)?layers?|num_blocks")
_MAX_LAYERS = 4096
_WINDOWS = ("max_position_embeddings", "max_target_positions", "max_seq_len", "context_length")
_UNSTATED_WINDOW = 2048
NOT_CAUSAL = "lets a token see those after it, as an encoder does, so it cannot generate. Choose a causal model"


@contextlib.contextmanager
def blaming(path: Path, doing: str) -> Iterator[None]:
    try:
        yield
    except (TokenloomError, MemoryError):
        raise
    except Exception as error:  # a model's code fails on a bad config in any way at all
        if is_out_of_memory(error):
            raise
        reason = " ".join(str(error).split())[:500]
        raise CheckpointError(
            f"{path}: transformers {transformers.__version__} could not {doing}. {type(error).__name__}: {reason}"
        ) from error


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


def _check_family(config: Config) -> None:
    family, own = config.get("model_type"), config.section("auto_map")
    if not isinstance(family, str):
        config.refuse("model_type", "the name of a family")
    code, known = own.get("AutoModelForCausalLM") or own.get("AutoModel"), MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    # Many checkpoints still carry the code of a model that transformers has since taken in.
    adopted = not code or str(code).rpartition(".")[2].lower() in map(str.lower, dir(transformers))
    if own.values and not (family in known and adopted):
        raise CheckpointError(
            f"{config.path}: this {family!r} model needs its own code ({code or 'auto_map'}), and Tokenloom never "
            "runs code from a checkpoint. Look for a copy in transformers' own format, or upgrade transformers"
        )
    if family not in known:
        raise CheckpointError(
            f"{config.path}: model_type is {family!r}, which transformers {transformers.__version__} does not have as "
            "a causal language model. If it is a new one, upgrade transformers"
        )


def read_config(config: Config) -> Any:
    """Transformers' own form of it. Refuses all that can be refused without the weights."""
    _check_family(config)
    family = config.get("model_type")
    for settings in (read_settings(part, config.path.parent) for part in (config, config.section("text_config"))):
        if settings.values:
            raise CheckpointError(
                f"{settings.path}: this {family!r} model is quantised ({settings.get('quant_method') or 'unnamed'}), "
                "and the transformers back end reads only float weights. Use the model that it was made from"
            )
    with tempfile.TemporaryDirectory() as folder, quietly(), blaming(config.path, "read this config"):
        Path(folder, CONFIG).write_text(json.dumps(_cleaned(config)))
        own = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
        if getattr(own.get_text_config(decoder=True), "attn_logit_softcapping", None):
            own._attn_implementation = "eager"  # the default leaves the cap out
    if own.is_encoder_decoder:
        raise CheckpointError(f"{config.path}: this {family!r} model is an encoder with a decoder. Choose a causal one")
    if family in MODEL_FOR_MASKED_LM_MAPPING_NAMES and getattr(own, "is_decoder", None) is False:
        raise CheckpointError(f"{config.path}: this {family!r} model {NOT_CAUSAL}")
    return own


def _rotaries(text: Any) -> list[dict[str, Any]]:
    """There may be one for each kind of layer."""
    stated = getattr(text, "rope_parameters", None) or {}
    return [each for each in (stated, *stated.values()) if isinstance(each, dict) and "rope_type" in each]


def settle_window(model: Any, asked: int | None) -> tuple[int, bool]:
    """The model's own window, and whether it can run past it. Fixes LongRoPE's factors in the model's config.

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
