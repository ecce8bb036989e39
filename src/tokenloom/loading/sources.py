"""From what a user names to files on this machine."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from tokenloom.checkpoint import hub
from tokenloom.errors import ArgumentError, CheckpointError
from tokenloom.inputs import checks

Source: TypeAlias = str | os.PathLike[str]


@dataclass(frozen=True)
class Vetting:
    """What may refuse a model on the hub before its weights are downloaded."""

    format: Callable[[str], object] = lambda kind: None
    config: Callable[[Path], object] = lambda folder: None


@dataclass(frozen=True)
class Location:
    folder: Path
    file: Path | None = None  # the weights, if a file was named
    choice: str | None = None  # picks among the folder's GGUF files


def is_local(name: str) -> bool:
    """Whether it names a file or a folder here, perhaps with a choice after a colon."""
    path = os.path.expanduser(name)
    return os.path.exists(path) or os.path.isdir(path.rpartition(":")[0])


def _path(name: str, value: object) -> Path:
    return checks.path(name, value, "a path or a hub id")


def _find(source: Source, revision: str | None, weights: bool, vet: Vetting) -> Location:
    path, choice = _path("source", source), None
    name, colon, after = os.fspath(source).rpartition(":")
    if colon and name and after and not after.startswith("//") and not os.path.exists(path):
        path, choice = _path("source", name), after
    else:
        name = os.fspath(source)
    if os.path.exists(path) and (choice is None or path.is_dir()):
        if revision is not None:
            raise ArgumentError(f"<opt:revision> is for models on the hub, but {path} is on this machine")
        return Location(path, None, choice) if path.is_dir() else Location(path.parent, path)
    is_file_name = name.endswith((".gguf", ".safetensors", ".pt", ".pth", ".bin"))
    if not isinstance(source, str) or not hub.is_repository_id(name) or (is_file_name and "/" not in name):
        raise CheckpointError(f"{source} does not exist. Give a model's folder or file, or a hub id such as owner/name")
    if revision is not None:
        checks.text("revision", revision)
    return Location(
        hub.fetch(name, revision, choice, weights=weights, vet=vet.config, vet_format=vet.format), None, choice
    )


def locate(
    source: Source,
    revision: str | None = None,
    weights_file: Source | None = None,
    *,
    weights: bool = True,
    vet: Vetting | None = None,
) -> Location:
    """Downloads what is needed, which without `weights` is the config and tokenizer."""
    if weights_file is None:
        return _find(source, revision, weights, vet or Vetting())
    file, found = checks.path("weights_file", weights_file), _find(source, revision, False, Vetting())
    if found.file or found.choice:
        raise ArgumentError(
            f"{source} already names a file. With <opt:weights_file>, name the folder that holds the config"
        )
    beside = found.folder / file
    return Location(found.folder, beside if not os.path.exists(file) and os.path.exists(beside) else file)


def locate_adapter(adapter: Source, config: str, weights: Sequence[str]) -> Path:
    if os.path.exists(path := _path("adapter", adapter)):
        return path
    if not isinstance(adapter, str) or not hub.is_repository_id(adapter):
        raise CheckpointError(f"The adapter {adapter} does not exist. Give its folder, or a hub id such as owner/name")
    return hub.fetch_adapter(adapter, config, weights)
