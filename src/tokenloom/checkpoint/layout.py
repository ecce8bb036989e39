"""Finds which of a folder's or a repository's files hold the model."""

import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import Literal, NamedTuple

from tokenloom.checkpoint import folder as names
from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.containers import CONTAINERS
from tokenloom.checkpoint.gguf_choice import choose_gguf, has_gguf
from tokenloom.checkpoint.packings import read_settings
from tokenloom.errors import CheckpointError

WEIGHTS_SUFFIXES = (*(suffix for each in CONTAINERS for suffix in each.suffixes), ".pth")  # the last is Meta's
_INDEX = ".index.json"
# What trainers and other programs leave beside a model's weights.
_NOT_WEIGHTS = re.compile(
    r"^(\.|(training_args|optimizer|scheduler|scaler|rng_state|adapter_model)[._])"
    r"|(^|[-._])(mtp|eagle3|dflash|dspark|mmproj)[-._]"
)


class AdapterError(CheckpointError):
    """What was named as a model is an adapter."""


class Layout(NamedTuple):
    kind: Literal["transformers", "meta", "gguf"]
    files: list[str]


def local_files(folder: Path) -> list[str]:
    """Lists the folder's files, and the GGUF files one level down, where repositories keep large ones."""
    try:
        return [path.relative_to(folder).as_posix() for path in (*folder.iterdir(), *folder.glob("*/*.gguf"))]
    except OSError as error:
        raise CheckpointError(f"Cannot list {folder}: {error.strerror}") from None


def _shards(index: Config) -> list[str]:
    shards = index.section("weight_map").values.values()
    if not shards or not all(isinstance(name, str) and name.isprintable() for name in shards):
        index.refuse("weight_map", "an object that maps tensors to file names")
    for name in set(shards):
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise CheckpointError(f"{index.path} names the shard {name!r}, which is outside its folder")
    return sorted(set(shards))


def _mlx_shards(files: Collection[str]) -> list[str]:
    """Finds a whole set of shards. mlx-lm reads no index, and mlx-vlm used to copy in that of the source model."""
    found = sorted(name for name in files if re.fullmatch(r"model-\d{5}-of-\d{5}\.safetensors", name))
    return found if all(name.endswith(f"-of-{len(found):05}.safetensors") for name in found) else []


def _transformers(folder: Path, files: Collection[str]) -> list[str]:
    """Finds the weights of a Transformers folder. Only a quantised one may give them names of its own."""
    settings = read_settings(Config.read(folder / names.CONFIG), folder)
    if settings.get("quant_method") == "mlx" and "model.safetensors" not in files and (shards := _mlx_shards(files)):
        return shards
    stem = settings.get("model_file_base_name")
    for _, usual, suffixes, _ in CONTAINERS:
        endings = tuple(suffix + index for suffix in suffixes for index in ("", _INDEX))
        found = [name for base in (stem, usual, "model") for end in endings if (name := f"{base}{end}") in files][:1]
        if not found and settings.values:
            found = sorted(n for n in files if n.endswith(endings) and not _NOT_WEIGHTS.search(n))
            found = [name for name in found if name.endswith(_INDEX)] or found
        if len(found) > 1:
            raise CheckpointError(
                f"{folder} has several weights files. Name one as the model, or as <opt:weights_file>: "
                f"{', '.join(found)}"
            )
        if found:
            return _shards(Config.read(folder / found[0])) if found[0].endswith(_INDEX) else found
    return []


def _meta(files: Collection[str]) -> list[str]:
    numbers = [int(match[1]) for name in files if (match := re.fullmatch(r"consolidated\.(\d\d)\.pth", name))]
    if "state_dict.pth" in files:
        return ["state_dict.pth"]
    return [f"consolidated.{number:02}.pth" for number in range(max(numbers, default=-1) + 1)]


def find_layout(folder: Path, files: Collection[str], choice: str | None = None, where: object = None) -> Layout:
    """Finds the format and the weights among `files`, of which `folder` need hold only the JSON ones.

    `choice` picks among GGUF files. `where` names the folder in errors.
    """
    where = where or folder
    if choice is None and names.CONFIG in files and (weights := _transformers(folder, files)):
        return Layout("transformers", weights)
    if choice is None and names.PARAMS in files and (weights := _meta(files)):
        return Layout("meta", weights)
    if choice is not None or has_gguf(files):
        return Layout("gguf", choose_gguf(folder, files, choice, where))
    if names.PARAMS in files:
        raise CheckpointError(f"{where} has {names.PARAMS}, but neither consolidated.00.pth nor state_dict.pth")
    if names.ADAPTER_CONFIG in files:
        base = Config.read(folder / names.ADAPTER_CONFIG, optional=True).get("base_model_name_or_path")
        model = f"its base, {str(base)[:200]!r}," if base else "the one that it was trained on"
        raise AdapterError(
            f"{where} is an adapter, not a model. Name {model} as the model, and give this as the adapter option"
        )
    if names.CONFIG not in files:
        raise CheckpointError(
            f"{where} has no {names.CONFIG}, {names.PARAMS} or GGUF file of a model. Name the model's own folder"
        )
    others = sorted(name for name in files if name.endswith(WEIGHTS_SUFFIXES))
    advice = "give that as <opt:weights_file>, or name that file itself as the model, if it holds the weights"
    hint = f". It has {others[0]}: {advice}" if others else ""
    raise CheckpointError(f"{where} has neither model.safetensors nor pytorch_model.bin, nor an index of shards{hint}")
