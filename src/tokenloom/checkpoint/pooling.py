"""How a checkpoint's hidden states become vectors or scores: sentence-transformers' files, or GGUF's keys."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from tokenloom.checkpoint import folder as names
from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.containers import read_tensors
from tokenloom.checkpoint.files import read_text
from tokenloom.checkpoint.gguf_file import GgufFile
from tokenloom.checkpoint.tensor import Tensor
from tokenloom.errors import CheckpointError
from tokenloom.inputs.strict_json import json_or_none

_MODES = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_ACTIVATIONS = {
    "Identity": "none",
    "Tanh": "tanh",
    "ReLU": "relu",
    "GELU": "gelu",
    "SiLU": "silu",
    "Sigmoid": "sigmoid",
}
_GGUF_MODES = {1: "mean", 2: "cls", 3: "lasttoken"}
_GGUF_RANK = 4
_NO_LIMIT = 2**31  # tokenizers with no limit state a huge one
_MOST_MODULES = 16


class DenseModule(NamedTuple):
    name: str  # of its layer among the checkpoint's tensors
    outputs: int
    bias: bool = False
    activation: str = "none"


class NormModule(NamedTuple):
    name: str
    epsilon: float = 1e-5


@dataclass(frozen=True)
class PoolingSettings:
    """The defaults are those of sentence-transformers for an encoder that has none of its files."""

    modes: tuple[str, ...] = ("mean",)
    modules: tuple[DenseModule | NormModule, ...] = ()
    normalise: bool = False
    pools_prompt: bool = True
    prompts: Mapping[str, str] | None = field(default_factory=dict)  # None if the format cannot hold them
    default_prompt: str = ""
    lower_case: bool = False
    cuts_left: bool = False
    longest: int | None = None  # tokens
    dimensions: int | None = None
    scores: bool = False  # it gives a score for a query and a document, and no vectors
    sigmoid: bool = True  # of that score
    answers: tuple[int, ...] | None = None  # of a model that scores by its logits: the ids of "yes" and "no", if stated

    @property
    def pools(self) -> bool:
        return self.answers is None


def _activation(config: Config, name: str, default: str) -> str:
    """Reads the name of one of PyTorch's classes, which is never imported."""
    match = re.fullmatch(r"torch\.nn\.[\w.]*?(\w+)", str(config.get(name) or f"torch.nn.{default}"))
    if not match or match[1] not in _ACTIVATIONS:
        config.refuse(name, f"PyTorch's {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[match[1]]


def _modes(config: Config) -> tuple[str, ...]:
    if (stated := config.get("pooling_mode")) is None:
        return tuple(mode for key, mode in _MODES.items() if config.flag(f"pooling_mode_{key}", default=False))
    listed = stated if isinstance(stated, list) else [stated]
    if len(listed) > len(_MODES):
        config.refuse("pooling_mode", f"at most {len(_MODES)} modes")
    return tuple(
        Config(config.path, {"pooling_mode": each}).choice("pooling_mode", among=_MODES.values()) for each in listed
    )


def _listed_modules(folder: Path) -> list[tuple[str, str]]:
    """Returns the kind and the folder of each module after the transformer."""
    if not (path := folder / names.MODULES).exists():
        return []
    listed = json_or_none(read_text(path))
    if (
        not isinstance(listed, list)
        or len(listed) > _MOST_MODULES
        or not all(isinstance(each, dict) for each in listed)
    ):
        raise CheckpointError(f"{path} must be a JSON list of up to {_MOST_MODULES} modules")
    modules = []
    for index, module in enumerate(Config(path, each) for each in listed):
        kinds = ("Pooling", "Dense", "LayerNorm", "Normalize", "Dropout", "LogitScore") if index else ("Transformer",)
        package, _, kind = str(module.get("type")).rpartition(".")
        if not package.startswith("sentence_transformers.") or kind not in kinds:
            module.refuse("type", f"sentence-transformers' own {', '.join(kinds)}: Tokenloom runs no other module")
        if not isinstance(place := module.get("path"), str) or not re.fullmatch(r"[\w-]+" if index else "", place):
            module.refuse("path", "the name of a folder beside this file" if index else "empty")
        modules.append((kind, place))
    return [module for module in modules[1:] if module[0] != "Dropout"]


def _text_settings(folder: Path, config: Config) -> PoolingSettings:
    own, first = (Config.read(folder / name, optional=True) for name in (names.SENTENCE_CONFIG, names.SENTENCE_BERT))
    for name in ("config_args", "config_kwargs"):
        if first.get(name):
            first.refuse(name, f"empty: move these settings into {names.CONFIG}")
    prompts = {name: prompt or "" for name, prompt in own.section("prompts").values.items()}
    if not all(isinstance(prompt, str) for prompt in prompts.values()):
        own.refuse("prompts", "an object of texts")
    tokenizer = Config.read(folder / names.TOKENIZER_CONFIG, optional=True)
    stated = tokenizer.get("model_max_length")
    longest = stated if type(stated) is int and 0 < stated < _NO_LIMIT else None
    holders = own, config.section("sentence_transformers"), config
    keys = "activation_fn", "activation_fn", "sbert_ce_default_activation_function"
    holder, key = next(((each, key) for each, key in zip(holders, keys, strict=True) if each.get(key)), (own, keys[0]))
    if (activation := _activation(holder, key, "Sigmoid")) not in ("none", "sigmoid"):
        holder.refuse(key, "PyTorch's Identity or Sigmoid")
    return PoolingSettings(
        prompts=prompts,
        default_prompt=prompts[own.choice("default_prompt_name", among=prompts)]
        if own.get("default_prompt_name")
        else "",
        lower_case=first.flag("do_lower_case", default=False),
        cuts_left=tokenizer.get("truncation_side") == "left",
        longest=first.count("max_seq_length") if first.get("max_seq_length") else longest,
        dimensions=own.count("truncate_dim") if own.get("truncate_dim") else None,
        scores=own.get("model_type") == "CrossEncoder",
        sigmoid=activation == "sigmoid",
    )


def _module_tensors(folder: Path, place: str) -> dict[str, Tensor]:
    paths = [folder / place / name for name in names.MODULE_WEIGHTS]
    found = read_tensors(next((path for path in paths if path.exists()), paths[0]))
    return {f"{place}.{name}": tensor for name, tensor in found.items()}


def _dense(own: Config, place: str) -> DenseModule:
    if own.get("use_residual"):
        own.refuse("use_residual", "false: Tokenloom does not implement it")
    if own.get("module_input_name") not in (None, "sentence_embedding"):
        own.refuse("module_input_name", "sentence_embedding")
    activation = _activation(own, "activation_function", "Tanh")
    return DenseModule(f"{place}.linear", own.count("out_features"), own.flag("bias", default=True), activation)


def _labels(config: Config) -> object:
    """Counts a classifier's labels. Any other model has none."""
    classes, labels = config.get("architectures"), config.get("id2label")
    if not (isinstance(classes, list) and str(classes[:1]).endswith("ForSequenceClassification']")):
        return 0
    return len(labels) if isinstance(labels, dict) else config.get("num_labels") or 2


def is_classifier(config: Config) -> bool:
    """Whether the model ends in a layer that gives one score."""
    return _labels(config) == 1


def read_folder(folder: Path, config: Config) -> tuple[PoolingSettings | None, dict[str, Tensor]]:
    """Returns the settings, if the folder has modules or a classifier, and the modules' tensors."""
    modules, tensors = _listed_modules(folder), dict[str, Tensor]()
    if not modules:
        return (replace(_text_settings(folder, config), scores=True) if is_classifier(config) else None), tensors
    settings, kinds = _text_settings(folder, config), " ".join(kind for kind, _ in modules)
    if not re.fullmatch(r"LogitScore|Pooling( Dense| LayerNorm)*( Normalize)?", kinds):
        raise CheckpointError(
            f"{folder / names.MODULES} has the modules {kinds}. Tokenloom runs Pooling, then any Dense and LayerNorm, "
            "and then any Normalize"
        )
    for kind, place in modules:
        own = Config.read(folder / place / names.CONFIG, optional=kind in ("Normalize", "LayerNorm"))
        if kind == "Pooling":
            modes, pools_prompt = _modes(own) or ("mean",), own.flag("include_prompt", default=True)
            settings = replace(settings, modes=modes, pools_prompt=pools_prompt)
        elif kind == "LogitScore":
            no = own.token_ids("false_token_id")[:1]
            settings = replace(settings, scores=True, answers=(own.count("true_token_id", low=0), *no))
        elif kind == "Normalize":
            settings = replace(settings, normalise=True)
        else:
            module = _dense(own, place) if kind == "Dense" else NormModule(f"{place}.norm")
            settings = replace(settings, modules=(*settings.modules, module))
            tensors |= _module_tensors(folder, place)
    return settings, tensors


def without_modules(tokenizer: Path | Config, config: Config) -> PoolingSettings:
    """Returns the settings of an encoder whose files name no pooling."""
    if labels := _labels(config):
        raise CheckpointError(
            f"{config.path} is of a classifier with {labels} labels. Only a reranker, with 1, can run"
        )
    return _text_settings(tokenizer, config) if isinstance(tokenizer, Path) else PoolingSettings(prompts=None)


def read_gguf(file: GgufFile, own: Config) -> PoolingSettings | None:
    """GGUF does not say whether vectors are normalised. They are, as in llama.cpp's server and Ollama."""
    kind = own.count("pooling_type", default=0, low=0)
    if kind == _GGUF_RANK or "cls.output.weight" in file.tensors:
        return PoolingSettings(prompts=None, scores=True)
    if not kind:
        return None
    if kind not in _GGUF_MODES:
        own.refuse("pooling_type", f"from 0 to {_GGUF_RANK}")
    dense = {name: file.tensors.get(f"{name}.weight") for name in ("dense_2", "dense_3")}
    modules = tuple(
        DenseModule(name, each.shape[0], f"{name}.bias" in file.tensors) for name, each in dense.items() if each
    )
    return PoolingSettings((_GGUF_MODES[kind],), modules, own.flag("normalize_embeddings", default=True), prompts=None)
