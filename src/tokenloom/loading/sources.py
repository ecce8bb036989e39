"""From what a user names to files on this machine. A source is a path, a hub id or the name of an Ollama model."""

import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from tokenloom.checkpoint import hub, ollama
from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.formats import find_files, find_tokenizer
from tokenloom.checkpoint.gguf_choice import USUAL_TYPE
from tokenloom.checkpoint.gguf_file import GgufFile
from tokenloom.errors import ArgumentError, CheckpointError, TokenloomWarning
from tokenloom.inputs import checks
from tokenloom.loading.gguf_headers import check_model
from tokenloom.text.adapter_tokenizer import with_adapter
from tokenloom.text.codec import Codec, Opening
from tokenloom.text.reader import read_parts

if TYPE_CHECKING:
    from tokenloom.checkpoint.ollama.manifest import OllamaModel
    from tokenloom.models.lora.files import Lora

Source: TypeAlias = str | os.PathLike[str]
_path = partial(checks.path, wanted="a path or a hub id")


@dataclass(frozen=True)
class ResolvedSource:
    """A model's files on this machine, and its LoRA adapters: one for every request, and those that requests name."""

    folder: Path
    file: Path | None  # the weights, if a file was named
    choice: str | None  # picks among the folder's GGUF files
    lora: "Lora | None" = None
    ollama: "OllamaModel | None" = None
    named_loras: "Mapping[str, Lora]" = field(default_factory=dict)

    @cached_property
    def layout(self) -> tuple[str, list[Path]]:
        """The checkpoint's format, and the files that hold its weights."""
        return find_files(self.folder, self.file, self.choice)

    @property
    def adapter_folder(self) -> Path | None:
        return self.lora.config.path.parent if self.lora else None

    def read_codec(
        self, tokenizer: Path | Config | None = None, template: str | None = None, named: Path | None = None
    ) -> Codec:
        """Reads the tokenizer, with the changes of the adapter and of one in the folder `named`.

        `tokenizer` is the checkpoint's, if that has been read.
        """
        tokenizer = tokenizer or find_tokenizer(self.folder, self.file, self.choice)
        if isinstance(tokenizer, Path):
            parts = read_parts(tokenizer)
        else:
            from tokenloom.text.gguf import parts_from_gguf

            parts = parts_from_gguf(tokenizer)
        opening = None
        if self.ollama and isinstance(tokenizer, Config):
            from tokenloom.loading.ollama_chat import with_templates

            parts = with_templates(parts, self.ollama, tokenizer)
            opening = Opening(self.ollama.text("system"), self.ollama.messages())
        return Codec(reduce(with_adapter, filter(None, (self.adapter_folder, named)), parts), template, opening)


def _split_choice(source: str) -> tuple[str, str]:
    """Splits at the last colon, unless that is a drive's. With none, the first part is empty."""
    drive, rest = os.path.splitdrive(source)
    name, colon, after = rest.rpartition(":")
    return drive + name if colon else "", after


def is_local(name: str) -> bool:
    """Whether a source names a file or a folder on this machine, perhaps with a choice of GGUF file after a colon."""
    path = os.path.expanduser(name)
    return not name.startswith(ollama.PREFIX) and (os.path.exists(path) or os.path.isdir(_split_choice(path)[0]))


def resolve(
    source: Source,
    revision: str | None = None,
    weights_file: Source | None = None,
    adapter: Source | None = None,
    *,
    weights: bool = True,
    check_format: Callable[[str], object] = lambda kind: None,
    check_config: Callable[[Path], object] = lambda folder: None,
    check_gguf: Callable[[list[GgufFile]], object] = check_model,
) -> ResolvedSource:
    """Finds or downloads a model's files: without `weights`, only its config and tokenizer.

    The three checks may refuse a model on the hub before its weights are downloaded.
    """
    lora = None if adapter is None else read_adapter(adapter)
    if weights_file is None:
        fetch = partial(hub.fetch, weights=weights, vet=check_config, vet_format=check_format, vet_gguf=check_gguf)
        return replace(_find(source, revision, fetch), lora=lora)
    file = checks.path("weights_file", weights_file)
    found = _find(source, revision, partial(hub.fetch, weights=False, vet_gguf=check_gguf))
    folder = found.folder
    if found.file or found.choice:
        raise ArgumentError(
            f"{source} already names a file. With <opt:weights_file>, name the folder that holds the config"
        )
    is_beside = not os.path.exists(file) and os.path.exists(folder / file)
    return ResolvedSource(folder, folder / file if is_beside else file, None, lora)


def _check_no_revision(revision: str | None, source: object) -> None:
    if revision is not None:
        raise ArgumentError(f"<opt:revision> is for models on the hub, but {source} is on this machine")


def _find(source: Source, revision: str | None, fetch: Callable[..., Path]) -> ResolvedSource:
    """Finds the files that a source names. `fetch` downloads from the hub."""
    path, choice = _path("source", source), None
    if isinstance(source, str) and source.startswith(ollama.PREFIX):
        from tokenloom.checkpoint.ollama.manifest import read_model

        _check_no_revision(revision, source)
        model = read_model(source)
        return ResolvedSource(model.weights.parent, model.weights, None, ollama=model)
    name, after = _split_choice(os.fspath(source))
    if name and after and not after.startswith("//") and not os.path.exists(path):
        path, choice = _path("source", name), after
    else:
        name = os.fspath(source)
    if os.path.exists(path) and (choice is None or path.is_dir()):
        _check_no_revision(revision, path)
        return ResolvedSource(path, None, choice) if path.is_dir() else ResolvedSource(path.parent, path, None)
    is_file_name = name.endswith((".gguf", ".safetensors", ".pt", ".pth", ".bin"))
    if not isinstance(source, str) or not hub.is_repository_id(name) or (is_file_name and "/" not in name):
        raise CheckpointError(f"{source} does not exist. Give a model's folder or file, or a hub id such as owner/name")
    if revision is not None:
        checks.text("revision", revision)
    return _from_hub(name, revision, choice, fetch)


def _from_hub(repository: str, revision: str | None, choice: str | None, fetch: Callable[..., Path]) -> ResolvedSource:
    def take_usual(name: str) -> None:
        nonlocal choice
        if choice != name:
            message = f"{repository} has several GGUF files. Taking {name}: add :{USUAL_TYPE} or another type to choose"
            warnings.warn(TokenloomWarning(message), stacklevel=1)
        choice = name

    folder = fetch(repository, revision, choice, take_usual=take_usual)
    return ResolvedSource(folder, None, choice)


def read_adapter(adapter: Source) -> "Lora":
    from tokenloom.models.lora.files import CONFIG, WEIGHTS, read_lora

    if os.path.exists(path := _path("adapter", adapter)):
        return read_lora(path)
    if not isinstance(adapter, str) or not hub.is_repository_id(adapter):
        raise CheckpointError(f"The adapter {adapter} does not exist. Give its folder, or a hub id such as owner/name")
    return read_lora(hub.fetch_adapter(adapter, CONFIG, WEIGHTS))
