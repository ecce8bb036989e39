"""LoRA adapters, as PEFT saves them."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.containers import read_tensors
from tokenloom.checkpoint.tensor import FLOAT_TYPES, Tensor
from tokenloom.errors import CheckpointError

CONFIG = "adapter_config.json"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
MERGE = "Merge the adapter into its model with PEFT's merge_and_unload, and load the result"

_NAME = re.compile(r"(?:base_model\.model\.)?(.{1,200})\.(lora_A|lora_B|base_layer)(?:\.default)?\.weight")
_READ = ("peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern")
# They matter only in training, or only say what the tensors show. fan_in_fan_out is about the base's layout.
_IDLE = (
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "inference_mode", "runtime_config"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out", "merge_weights"),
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
class Update:
    """Adds `scale * b @ a` to a matrix."""

    a: Tensor
    b: Tensor
    scale: float

    @property
    def shape(self) -> tuple[int, int]:
        return self.b.shape[0], self.a.shape[1]


@dataclass(frozen=True)
class Lora:
    """By module name. `copies` are the base's own weights, which PEFT saves with an adapted head."""

    config: Config
    updates: Mapping[str, Update]
    copies: Mapping[str, Tensor]

    def refuse(self, problem: str) -> NoReturn:
        raise CheckpointError(f"The adapter {self.config.path.parent} {problem}")


def _check_fields(config: Config) -> None:
    """A field that is not known is taken to be a new variant, unless it is off."""
    config.choice("peft_type", among=("LORA",))
    for name, value in config.values.items():
        if value and name not in (*_READ, *_IDLE) and value not in _ALLOWED.get(name, ()):
            raise CheckpointError(
                f"{config.path}: {name[:80]} is {repr(value)[:80]}, which Tokenloom does not apply. {MERGE}"
            )


def _matches(config: Config, field: str, key: str, module: str) -> bool:
    """A key is a regular expression for the end of a name. One that could take for ever is refused."""
    try:
        if len(re.findall(r"[*+?{(]", key)) <= 3 and not re.search(r"\)[*+{]", key):
            return re.match(rf"(.*\.)?({key})$", module) is not None
    except (re.error, OverflowError):
        pass
    config.refuse(field, "keyed by module names, or by patterns with at most three groups and repeats, not nested")


def _source_of(config: Config, field: str, usual: str, module: str) -> tuple[Config, str]:
    """Where a module's own value is."""
    patterns = config.section(field)
    return next(((patterns, key) for key in patterns.values if _matches(config, field, key, module)), (config, usual))


def _update(config: Config, module: str, a: Tensor, b: Tensor) -> Update:
    ranks, rank_key = _source_of(config, "rank_pattern", "r", module)
    alphas, alpha_key = _source_of(config, "alpha_pattern", "lora_alpha", module)
    rank, alpha = ranks.count(rank_key, default=8), alphas.number(alpha_key, default=8, low=-1e30)
    if (a.shape[0], b.shape[1]) != (rank, rank):
        raise CheckpointError(
            f"{config.path} gives {module!r} the rank {rank}, but its matrices are {list(a.shape)} and "
            f"{list(b.shape)}. The config and the weights may belong to different adapters"
        )
    return Update(a, b, alpha / (math.sqrt(rank) if config.flag("use_rslora", default=False) else rank))


def _by_module(path: Path) -> dict[str, dict[str, Tensor]]:
    modules: dict[str, dict[str, Tensor]] = {}
    for name, tensor in read_tensors(path).items():
        if not (match := _NAME.fullmatch(name)):
            raise CheckpointError(
                f"{path} has {name[:200]!r}. Tokenloom applies only the lora_A and lora_B of linear layers, and so no "
                f"embeddings, biases or whole modules. {MERGE}"
            )
        if match[2] != "base_layer" and (tensor.dtype not in FLOAT_TYPES or not tensor.size):
            raise CheckpointError(f"{path}: {name!r} is {tensor.dtype} {list(tensor.shape)}, and no matrix of floats")
        modules.setdefault(match[1], {})[match[2]] = tensor
    return modules


def read_lora(folder: Path) -> Lora:
    path = next((folder / name for name in WEIGHTS if (folder / name).exists()), None)
    if path is None or not (folder / CONFIG).exists():
        raise CheckpointError(f"{folder} is no PEFT adapter: that is a folder with {CONFIG} and {' or '.join(WEIGHTS)}")
    _check_fields(config := Config.read(folder / CONFIG))
    updates, copies = {}, {}
    for module, parts in _by_module(path).items():
        if not {"lora_A", "lora_B"} <= parts.keys():
            raise CheckpointError(f"{path} lacks the lora_A or the lora_B of {module!r}. Save the adapter again")
        if any(len(tensor.shape) != 2 for tensor in parts.values()):
            raise CheckpointError(f"{path} adapts {module!r}, which is not a linear layer. {MERGE}")
        updates[module] = _update(config, module, parts["lora_A"], parts["lora_B"])
        if "base_layer" in parts:
            copies[module] = parts["base_layer"]
    return Lora(config, updates, copies)
