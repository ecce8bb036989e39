"""The model families. Each turns a config and its tensors into an Architecture."""

from collections.abc import Callable
from importlib import import_module
from typing import TypeAlias

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.weights import Weights
from tokenloom.errors import CheckpointError
from tokenloom.models.architecture import Architecture
from tokenloom.models.own_code import is_stock, named_class
from tokenloom.models.support import NotNativeError

Describe: TypeAlias = Callable[[Config, Weights], Architecture]


def _family(module: str, builder: str | None = None) -> Describe:
    """The `describe` of a module, or of a class in it, which is imported only if it is needed."""

    def describe(config: Config, weights: Weights) -> Architecture:
        found = import_module(f"{__name__}.families.{module}")
        function: Describe = (getattr(found, builder) if builder else found).describe
        return function(config, weights)

    return describe


FAMILIES: dict[str, Describe] = {
    "bloom": _family("bloom"),
    "gemma2": _family("gemma", "Gemma2"),
    "gemma3_text": _family("gemma", "Gemma3"),
    "gemma4_text": _family("gemma4", "Gemma4"),
    "gemma4_unified_text": _family("gemma4", "Gemma4Unified"),
    "gpt2": _family("gpt2"),
    "gpt_neox": _family("gpt_neox"),
    "gpt_oss": _family("gpt_oss", "GptOss"),
    "llama": _family("llama", "Llama"),
    "ministral": _family("mistral", "Mistral"),
    "mistral": _family("mistral", "Mistral"),
    "mixtral": _family("mistral", "Mixtral"),
    "phi3": _family("phi3", "Phi3"),
    "qwen2": _family("qwen", "Qwen2"),
    "qwen3": _family("qwen", "Qwen3"),
    "qwen3_5_moe_text": _family("qwen3_5", "Qwen35Moe"),
    "qwen3_5_text": _family("qwen3_5", "Qwen35"),
    "qwen3_moe": _family("qwen", "Qwen3Moe"),
    "smollm3": _family("smollm3", "SmolLm3"),
}
# The usual family of each one's text part.
MULTIMODAL = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
}
TOWERS = r"^(model\.)?(visual|vision_tower|vision_embedder|audio_tower|multi_modal_projector|embed_(vision|audio))\."


def _text_part(config: Config) -> Config:
    """The config itself, unless the model is multimodal."""
    if not isinstance(name := config.get("model_type"), str) or name not in MULTIMODAL:
        return config
    text = {"model_type": MULTIMODAL[name], **config.section("text_config").values}
    if config.flag("tie_word_embeddings", default=not name.startswith("qwen")):
        text["tie_word_embeddings"] = True
    return Config(config.path, text)


def check_own_code(config: Config) -> None:
    """Refuses a model of a native family that names a class of its own, which may compute anything."""
    text = _text_part(config)
    if not isinstance(family := text.get("model_type"), str) or family not in FAMILIES:
        return
    names = {family, family.removesuffix("_text"), config.get("model_type")}
    for code in filter(None, map(named_class, (config, text))):
        if not is_stock(config, code, names):
            raise CheckpointError(
                f"{config.path}: this {family!r} model needs its own code ({code}), and Tokenloom never runs code from "
                "a checkpoint. If that code computes just what the stock class does, set <opt:ignore_own_code>, or "
                "remove "
                "auto_map from this file"
            )


def family_of(config: Config) -> str:
    text = _text_part(config)
    if isinstance(name := text.get("model_type"), str) and name not in FAMILIES:
        field = "model_type" if text is config else "text_config's model_type"
        raise NotNativeError(f"{config.path}: {field} is {name[:80]!r}, which is not a native family")
    return text.choice("model_type", among=FAMILIES)


def describe(config: Config, weights: Weights) -> Architecture:
    check_own_code(config)
    if (text := _text_part(config)) is not config:
        weights.ignore(TOWERS)
    architecture = FAMILIES[family_of(config)](text, weights)
    weights.finish()
    return architecture
