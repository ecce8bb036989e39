"""From what a user names to files on this machine. A new kind of source is a branch in `_find`."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from tokenloom.checkpoint import hub
from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.formats import find_files, find_tokenizer
from tokenloom.errors import ArgumentError, CheckpointError
from tokenloom.inputs import checks
from tokenloom.text.adapter_tokenizer import with_adapter
from tokenloom.text.codec import Codec
from tokenloom.text.reader import read_parts

if TYPE_CHECKING:
    from tokenloom.models.lora.files import Lora

Source: TypeAlias = str | os.PathLike[str]
_path = partial(checks.path, wanted="a path or a hub id")


@dataclass(frozen=True)
class ResolvedSource:
    """A model's files on this machine, and its LoRA adapter."""

    folder: Path
    file: Path | None  # the weights, if a file was named
    choice: str | None  # picks among the folder's GGUF files
    lora: "Lora | None"

    @cached_property
    def layout(self) -> tuple[str, list[Path]]:
        """The checkpoint's format, and the files that hold its weights."""
        return find_files(self.folder, self.file, self.choice)

    @property
    def adapter_folder(self) -> Path | None:
        return self.lora.config.path.parent if self.lora else None

    def read_codec(self, tokenizer: Path | Config | None = None, template: str | None = None) -> Codec:
        """Reads the tokenizer, with the adapter's changes. `tokenizer` is the checkpoint's, if that has been read."""
        tokenizer = tokenizer or find_tokenizer(self.folder, self.file, self.choice)
        if isinstance(tokenizer, Path):
            parts = read_parts(tokenizer)
        else:
            from tokenloom.text.gguf import parts_from_gguf

            parts = parts_from_gguf(tokenizer)
        return Codec(with_adapter(parts, self.adapter_folder) if self.adapter_folder else parts, template)


def is_local(name: str) -> bool:
    """Whether a source names a file or a folder on this machine, perhaps with a choice of GGUF file after a colon."""
    path = os.path.expanduser(name)
    return os.path.exists(path) or os.path.isdir(path.rpartition(":")[0])


def resolve(
    source: Source,
    revision: str | None = None,
    weights_file: Source | None = None,
    adapter: Source | None = None,
    *,
    weights: bool = True,
    check_format: Callable[[str], object] = lambda kind: None,
    check_config: Callable[[Path], object] = lambda folder: None,
) -> ResolvedSource:
    """Finds or downloads a model's files: without `weights`, only its config and tokenizer.

    The two checks may refuse a model on the hub before its weights are downloaded.
    """
    lora = None if adapter is None else _read_adapter(adapter)
    if weights_file is None:
        fetch = partial(hub.fetch, weights=weights, vet=check_config, vet_format=check_format)
        return ResolvedSource(*_find(source, revision, fetch), lora)
    file = checks.path("weights_file", weights_file)
    folder, named, choice = _find(source, revision, partial(hub.fetch, weights=False))
    if named or choice:
        raise ArgumentError(
            f"{source} already names a file. With <opt:weights_file>, name the folder that holds the config"
        )
    is_beside = not os.path.exists(file) and os.path.exists(folder / file)
    return ResolvedSource(folder, folder / file if is_beside else file, None, lora)


def _find(
    source: Source, revision: str | None, fetch: Callable[[str, str | None, str | None], Path]
) -> tuple[Path, Path | None, str | None]:
    """Returns the folder, the file and the choice that a source names. `fetch` downloads from the hub."""
    path, choice = _path("source", source), None
    name, colon, after = os.fspath(source).rpartition(":")
    if colon and name and after and not after.startswith("//") and not os.path.exists(path):
        path, choice = _path("source", name), after
    else:
        name = os.fspath(source)
    if os.path.exists(path) and (choice is None or path.is_dir()):
        if revision is not None:
            raise ArgumentError(f"<opt:revision> is for models on the hub, but {path} is on this machine")
        return (path, None, choice) if path.is_dir() else (path.parent, path, None)
    is_file_name = name.endswith((".gguf", ".safetensors", ".pt", ".pth", ".bin"))
    if not isinstance(source, str) or not hub.is_repository_id(name) or (is_file_name and "/" not in name):
        raise CheckpointError(f"{source} does not exist. Give a model's folder or file, or a hub id such as owner/name")
    if revision is not None:
        checks.text("revision", revision)
    return fetch(name, revision, choice), None, choice


def _read_adapter(adapter: Source) -> "Lora":
    from tokenloom.models.lora.files import CONFIG, WEIGHTS, read_lora

    if os.path.exists(path := _path("adapter", adapter)):
        return read_lora(path)
    if not isinstance(adapter, str) or not hub.is_repository_id(adapter):
        raise CheckpointError(f"The adapter {adapter} does not exist. Give its folder, or a hub id such as owner/name")
    return read_lora(hub.fetch_adapter(adapter, CONFIG, WEIGHTS))
