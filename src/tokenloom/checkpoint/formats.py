"""Recognises a checkpoint's format from its files alone, and reads Transformers' own format."""

import os
import re
from pathlib import Path

from tokenloom.checkpoint import folder as names
from tokenloom.checkpoint.checkpoint import Checkpoint
from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.containers import read_shards
from tokenloom.checkpoint.gguf_choice import has_gguf
from tokenloom.checkpoint.gguf_file import gguf_parts, is_gguf, read_gguf_file
from tokenloom.checkpoint.layout import find_layout, local_files
from tokenloom.checkpoint.packings import packing_for, read_settings
from tokenloom.checkpoint.pooling import read_folder
from tokenloom.checkpoint.tensor import Tensor
from tokenloom.checkpoint.weights import Weights
from tokenloom.errors import CheckpointError


def _generation(folder: Path, config: Config) -> Config:
    """Reads the generation config, which older checkpoints keep inside their config."""
    return Config.read(path) if (path := folder / names.GENERATION_CONFIG).exists() else config


def read_unpacked(folder: Path, paths: list[Path]) -> tuple[Checkpoint, dict[str, Tensor]]:
    """Reads a Transformers checkpoint without its packing, and returns its tensors too, just as they are stored."""
    config, tensors = Config.read(folder / names.CONFIG), read_shards(paths)
    weights = Weights(paths[0] if len(paths) == 1 else folder, tensors)
    return Checkpoint(config, _generation(folder, config), weights, folder), tensors


def _settings_in(folder: Path) -> Config:
    return read_settings(Config.read(folder / names.CONFIG, optional=True), folder)


def settings_folder(folder: Path, file: Path | None) -> Path:
    """Finds the quantisation settings: beside a file that was named, or what it links to, or else in `folder`."""
    places = [file.parent, Path(os.path.realpath(file)).parent] if file else []
    return next((place for place in places if _settings_in(place).values), folder)


def read_transformers(folder: Path, file: Path | None, paths: list[Path]) -> Checkpoint:
    config = Config.read(folder / names.CONFIG)
    settings = _settings_in(place := settings_folder(folder, file))
    config = Config(config.path, {**config.values, "quantization_config": settings.values})
    generation = _generation(folder, config)
    pooling, modules = read_folder(folder, config)
    tensors = read_shards(paths) | modules
    own_settings = file is None or place != folder or os.path.samefile(file.parent, folder)
    origin, packing = paths[0] if len(paths) == 1 else folder, packing_for(settings, tensors, own_settings)
    weights = packing.open(origin, tensors) if packing else Weights(origin, tensors)
    return Checkpoint(config, generation, weights, folder, pooling=pooling)


def find_files(folder: Path, file: Path | None = None, choice: str | None = None) -> tuple[str, list[Path]]:
    """Returns the format's name, and the files that hold the weights."""
    if file is None:
        layout = find_layout(folder, local_files(folder), choice)
        return layout.kind, [folder / name for name in layout.files]
    if is_gguf(file):
        return "gguf", [file]
    if file.suffix == ".json" or re.search(r"-\d{5}-of-\d{5}\.|^consolidated\.\d\d\.", file.name):
        raise CheckpointError(f"{file} is only a part of a model. Name its folder instead")
    if not (folder / names.CONFIG).exists() and not (folder / names.PARAMS).exists():
        raise CheckpointError(
            f"{folder} has no {names.CONFIG} to go with {file.name}. Name the folder of the model that it was made "
            "from, and give the file as <opt:weights_file>"
        )
    return "transformers" if (folder / names.CONFIG).exists() else "meta", [file]


def find_tokenizer(folder: Path, file: Path | None = None, choice: str | None = None) -> Path | Config:
    """Returns the tokenizer's folder, or the GGUF metadata that holds it. The weights need not be there."""
    if file is None:
        files = local_files(folder)
        if choice is not None or (not names.has_tokenizer(files) and has_gguf(files)):
            file = folder / find_layout(folder, files, choice).files[0]
    if file and is_gguf(file):
        return read_gguf_file(file.with_name(gguf_parts(file.name)[0])).metadata
    return folder
