"""Finds a checkpoint's family, which turns its config and tensors into an Architecture."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from importlib import import_module
from itertools import pairwise

from tokenloom.checkpoint.checkpoint import DraftHeadError
from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.pooling import PoolingSettings
from tokenloom.checkpoint.weights import Weights
from tokenloom.errors import CheckpointError
from tokenloom.models import families
from tokenloom.models.architecture import Architecture
from tokenloom.models.family import Family
from tokenloom.models.own_code import is_stock, named_class
from tokenloom.models.pooling import with_pooler
from tokenloom.models.support import NotNativeError

TOWERS = (
    r"^(model\.)?(visual|vision_(tower|embedder|model)|connector|audio_tower|multi_modal_projector"
    r"|embed_(vision|audio))\."
)


def _search(name: str = "") -> Iterator[type[Family]]:
    """Yields every family, importing one module at a time, and first the module whose name is most like `name`."""

    def likeness(module: str) -> tuple[int, int]:
        """A module's words may lie apart in the name, as those of granite_hybrid do in granitemoehybrid."""
        stem, wanted = (each.replace("_", "").replace("-", "") for each in (module, name))
        fits = re.match(module.replace("_", ".*"), wanted)
        return len(stem) if fits else 0, len({*pairwise(stem)} & {*pairwise(wanted)})

    files = sorted(file for folder in families.__path__ for file in os.listdir(folder))
    modules = [file.removesuffix(".py") for file in files if file.endswith(".py") and file[0].isalpha()]
    for module in sorted(modules, key=likeness, reverse=True):
        members = vars(import_module(f"{families.__name__}.{module}")).values()
        yield from (each for each in members if isinstance(each, type) and issubclass(each, Family))


class _Index(Mapping[str, type[Family]]):
    """The families by some of their names. Only a miss or a listing imports them all."""

    def __init__(self, names: Callable[[type[Family]], list[str]]) -> None:
        self._names = names

    def __getitem__(self, name: str) -> type[Family]:
        for family in _search(name):
            if name and name in self._names(family):
                return family
        raise KeyError(name)

    def __iter__(self) -> Iterator[str]:
        return iter(sorted({name for family in _search() for name in self._names(family) if name}))

    def __len__(self) -> int:
        return sum(1 for _ in self)


FAMILIES = _Index(lambda family: [family.model_type])
GGUF_FAMILIES = _Index(lambda family: [family.gguf])
_WITH_MULTIMODAL = _Index(lambda family: [family.model_type, family.multimodal])


def _text_part(config: Config) -> Config:
    """Returns the config of a multimodal model's text part. Any other config is returned as it is."""
    name = config.get("model_type")
    if not isinstance(name, str) or not (family := _WITH_MULTIMODAL.get(name)) or name == family.model_type:
        return config
    own = family if family.model_type else family.__mro__[1]
    text = {"model_type": getattr(own, "model_type", None), **config.section("text_config").values}
    if config.flag("tie_word_embeddings", default=family.multimodal_ties_head):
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
                "remove auto_map from this file"
            )


def family_of(config: Config) -> str:
    """Returns the `model_type` of the text model, or raises NotNativeError."""
    if config.get("model_type") in ("gemma4_assistant", "gemma4_unified_assistant"):
        raise DraftHeadError.at(config.path.parent)
    text = _text_part(config)
    if isinstance(name := text.get("model_type"), str) and name not in FAMILIES:
        field = "model_type" if text is config else "text_config's model_type"
        raise NotNativeError(f"{config.path}: {field} is {name[:80]!r}, which is not a native family")
    return text.choice("model_type", among=FAMILIES)


def has_drafting_heads(config: Config) -> bool:
    return FAMILIES[family_of(config)].drafting_heads


def family_for(config: Config, weights: Weights) -> Family:
    return FAMILIES[family_of(config)](_text_part(config), weights)


def describe(config: Config, weights: Weights, pooling: PoolingSettings | None = None) -> Architecture:
    check_own_code(config)
    if _text_part(config) is not config:
        weights.ignore(TOWERS)
    if pooling and pooling.pools:  # then the head is not used, and often not stored
        weights.ignore(r"^(language_model\.)?lm_head\.")
        config = Config(config.path, {**config.values, "tie_word_embeddings": True})
    architecture = family_for(config, weights).model()
    if pooling.pools if pooling else architecture.is_encoder:
        architecture = with_pooler(architecture, weights, pooling or PoolingSettings())
    weights.finish()
    return architecture
