"""The model families. Each module turns a config and its tensors into an Architecture."""

from collections.abc import Callable

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.weights import Weights
from tokenloom.models import bloom, gpt2, llama
from tokenloom.models.architecture import Architecture
from tokenloom.models.support import NotNativeError

FAMILIES: dict[str, Callable[[Config, Weights], Architecture]] = {
    "bloom": bloom.describe,
    "gpt2": gpt2.describe,
    "llama": llama.describe,
}


def family_of(config: Config) -> str:
    if isinstance(name := config.get("model_type"), str) and name not in FAMILIES:
        raise NotNativeError(f"{config.path}: model_type is {name[:80]!r}, which is not a native family")
    return config.choice("model_type", among=FAMILIES)


def describe(config: Config, weights: Weights) -> Architecture:
    architecture = FAMILIES[family_of(config)](config, weights)
    weights.finish()
    return architecture
