"""Reads a LoRA adapter's folder, and refuses what Tokenloom does not apply."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.containers import read_tensors
from tokenloom.checkpoint.folder import ADAPTER_CONFIG
from tokenloom.checkpoint.tensor import FLOAT_TYPES, Tensor
from tokenloom.errors import CheckpointError
from tokenloom.models.lora import targets

CONFIG = ADAPTER_CONFIG
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
MERGE = "Merge the adapter into its model with PEFT's merge_and_unload, and load the result"

_NAME = re.compile(r"(?:base_model\.model\.)?(.{1,200})\.(lora_A|lora_B)(?:\.default)?\.weight")
_COPY = re.compile(
    r"(?:base_model\.model\.)?((?:.{1,200}\.)?(?:lm_head|embed_(?:out|in|tokens|tokens_per_layer)|wte|word_embeddings))"
    r"(?:\.base_layer)?\.weight"
)
_ROUTER = re.compile(r"(^|\.)(gate|router|router\.proj)\.weight$")
_READ = (
    *("peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
)
# They matter only in training. fan_in_fan_out is about the base's layout.
_IDLE = (
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "inference_mode", "runtime_config"),
    *("fan_in_fan_out", "merge_weights"),
    *("lora_dropout", "megatron_config", "megatron_core", "qalora_group_size", "ensure_weight_tying"),
    *("eva_config", "corda_config", "loftq_config", "lora_ga_config", "astra_config"),
)
# Other ways to start, such as PiSSA, change the base's weights.
_ALLOWED = {
    "bias": ("none",),
    "task_type": ("CAUSAL_LM",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}


@dataclass(frozen=True)
class LoraPair:
    """One module's low-rank pair, which adds `scale * b @ a` to its matrix."""

    a: Tensor
    b: Tensor
    scale: float

    @property
    def shape(self) -> tuple[int, int]:
        return self.b.shape[0], self.a.shape[1]


@dataclass(frozen=True)
class Lora:
    """An adapter's tensors, by module name.

    `copies` are the base's head and embeddings, which PEFT may save too. `left_out` has the field of the config by
    which PEFT would pass over an update.
    """

    config: Config
    updates: Mapping[str, LoraPair]
    copies: Mapping[str, Tensor]
    left_out: Mapping[str, str]

    def refuse(self, problem: str) -> NoReturn:
        raise CheckpointError(f"The adapter {self.config.path.parent} {problem}")


def _check_fields(config: Config) -> None:
    """Refuses variants of LoRA. A field that is not known is taken to be a new one, unless it is off."""
    config.choice("peft_type", among=("LORA",))
    for name, value in config.values.items():
        if value and name not in (*_READ, *_IDLE) and value not in _ALLOWED.get(name, ()):
            _refuse_field(config, name)
    if not all(map(_ROUTER.search, targets.names_in(config, "target_parameters"))):
        _refuse_field(config, "target_parameters")


def _refuse_field(config: Config, name: str) -> NoReturn:
    value = repr(config.get(name))[:80]
    raise CheckpointError(f"{config.path}: {name[:80]} is {value}, which Tokenloom does not apply. {MERGE}")


def _overrides(config: Config, field: str, names: Collection[str]) -> dict[str, tuple[Config, str]]:
    """Finds each name's entry in `rank_pattern` or `alpha_pattern`: the first whose key matches the name's end."""
    own = config.section(field)
    keys = list(own.values)
    found = targets.matching(config, field, [rf"(.*\.)?({key})" for key in keys], names)
    return {name: (own, keys[index]) for name, (index, _) in found.items()}


def _by_module(path: Path) -> tuple[dict[str, dict[str, Tensor]], dict[str, Tensor]]:
    """Reads each module's lora_A and lora_B, and the copies of the base's head and embeddings."""
    modules: dict[str, dict[str, Tensor]] = {}
    copies = {}
    for name, tensor in read_tensors(path).items():
        if not (match := _NAME.fullmatch(name) or _COPY.fullmatch(name)):
            raise CheckpointError(
                f"{path} has {name[:200]!r}. Tokenloom applies only the lora_A and lora_B of linear layers, and so no "
                f"embeddings, biases or whole modules. {MERGE}"
            )
        if tensor.dtype not in FLOAT_TYPES or not tensor.size or (match.re is _COPY and len(tensor.shape) != 2):
            raise CheckpointError(f"{path}: {name!r} is {tensor.dtype} {list(tensor.shape)}, and no matrix of floats")
        if match.re is _COPY:
            copies[match[1]] = tensor
        else:
            modules.setdefault(match[1], {})[match[2]] = tensor
    return modules, copies


def read_lora(folder: Path) -> Lora:
    path = next((folder / name for name in WEIGHTS if (folder / name).exists()), None)
    if path is None or not (folder / CONFIG).exists():
        raise CheckpointError(f"{folder} is no PEFT adapter: that is a folder with {CONFIG} and {' or '.join(WEIGHTS)}")
    _check_fields(config := Config.read(folder / CONFIG))
    modules, copies = _by_module(path)
    parameters, updates = targets.by_parameter(config, modules), {}
    names = {f"{module}.weight" if module in parameters else module: module for module in modules}
    ranks, alphas = (_overrides(config, field, names) for field in ("rank_pattern", "alpha_pattern"))
    for name, module in names.items():
        if not (a := modules[module].get("lora_A")) or not (b := modules[module].get("lora_B")):
            raise CheckpointError(f"{path} lacks the lora_A or the lora_B of {module!r}. Save the adapter again")
        if len(a.shape) != 2 or len(b.shape) != 2:
            raise CheckpointError(f"{path} adapts {module!r}, which is not a linear layer. {MERGE}")
        rank = Config.count(*ranks.get(name, (config, "r")), default=8)
        alpha = Config.number(*alphas.get(name, (config, "lora_alpha")), default=8, low=-1e30)
        if (a.shape[0], b.shape[1]) != (rank, rank):
            raise CheckpointError(
                f"{config.path} gives {name!r} the rank {rank}, but its matrices are {list(a.shape)} and "
                f"{list(b.shape)}. The config and the weights may belong to different adapters"
            )
        updates[module] = LoraPair(
            a, b, alpha / (math.sqrt(rank) if config.flag("use_rslora", default=False) else rank)
        )
    return Lora(config, updates, copies, targets.left_out(config, modules))
