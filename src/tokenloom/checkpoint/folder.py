"""A Transformers folder."""

from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.safetensors import read_safetensors
from tokenloom.checkpoint.tensor import Tensor
from tokenloom.checkpoint.weights import Weights
from tokenloom.errors import CheckpointError

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
CHAT_TEMPLATE = "chat_template.jinja"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"


@dataclass(frozen=True)
class Checkpoint:
    config: Config
    generation: Config  # generation_config.json, or else the config, where older checkpoints keep those settings
    weights: Weights

    @property
    def end_ids(self) -> set[int]:
        return {*self.config.token_ids("eos_token_id"), *self.generation.token_ids("eos_token_id")}


def weight_files(folder: Path) -> list[str]:
    """The names of the files that should hold the weights."""
    if (folder / WEIGHTS).exists() or not (folder / INDEX).exists():
        return [WEIGHTS]
    index = Config.read(folder / INDEX)
    names = index.section("weight_map").values.values()
    if not names or not all(isinstance(name, str) and name.isprintable() for name in names):
        index.refuse("weight_map", "an object that maps tensors to file names")
    for name in set(names):
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise CheckpointError(f"{index.path} names the shard {name!r}, which is outside its folder")
    return sorted(set(names))


def _read_weights(folder: Path) -> Weights:
    names = weight_files(folder)
    if names == [WEIGHTS] and not (folder / WEIGHTS).exists():
        others = sorted(
            p.name for p in folder.iterdir() if p.suffix in (".safetensors", ".bin", ".pt", ".pth", ".gguf")
        )
        found = f" It has {others[0]}; give a safetensors file of another name as weights_file." if others else ""
        raise CheckpointError(f"{folder} has neither {WEIGHTS} nor {INDEX}.{found} Tokenloom reads safetensors weights")
    tensors: dict[str, Tensor] = {}
    for name in names:
        shard = read_safetensors(folder / name)
        if repeated := shard.keys() & tensors.keys():
            raise CheckpointError(f"{folder / name} repeats {min(repeated)!r} from another shard. They may be mixed up")
        tensors |= shard
    return Weights(folder / (INDEX if len(names) > 1 else names[0]), tensors)


def read_config(folder: Path) -> Config:
    if not (folder / CONFIG).exists():
        raise CheckpointError(f"{folder} has no {CONFIG}. Name the folder that holds the model's config and weights")
    config = Config.read(folder / CONFIG)
    if config.get("quantization_config") is not None:
        method = config.section("quantization_config").get("quant_method")
        raise CheckpointError(
            f"{folder} is quantised with {method!r}, which Tokenloom does not read. "
            "Load the unquantised model with bits=4"
        )
    return config


def read_checkpoint(folder: Path, weights_file: Path | None) -> Checkpoint:
    config = read_config(folder)
    generation = Config.read(folder / GENERATION_CONFIG) if (folder / GENERATION_CONFIG).exists() else config
    weights = Weights(weights_file, read_safetensors(weights_file)) if weights_file else _read_weights(folder)
    return Checkpoint(config, generation, weights)
