"""From the sources on a command line to the models that are served, and their names."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tokenloom.checkpoint import ollama
from tokenloom.checkpoint.folder import CONFIG, PARAMS
from tokenloom.checkpoint.gguf_choice import gguf_models
from tokenloom.checkpoint.layout import WEIGHTS_SUFFIXES
from tokenloom.errors import ArgumentError, CheckpointError, literal, mention
from tokenloom.loading.options import LoadOptions

_DEPTH = 3  # of folders, enough for LM Studio's publisher/repository/type/file.gguf
_OF_ONE_MODEL = ("weights_file", "adapter", "adapters", "draft_model", "revision", "chat_template")


def name_key(name: str) -> str:
    """What two spellings of a model's name have in common. Ollama's clients add a tag."""
    return name.casefold().removeprefix(ollama.PREFIX).removesuffix(":latest").removesuffix(".gguf")


def name_models(sources: Sequence[str], names: Sequence[str], options: Mapping[str, Any]) -> dict[str, LoadOptions]:
    """Returns each model's options by its name. Options that describe one model's files go to the first."""
    listed = [_models_of(source) for source in sources]
    own = [name for name in _OF_ONE_MODEL if name in options]
    if own and len(listed[0]) > 1:
        raise ArgumentError(f"{mention(own[0])} is for one model, and {literal(sources[0])} has several. Name it first")
    found = [pair for pairs in listed for pair in pairs]
    if names and len(names) != len(found):
        raise ArgumentError(f"There are {len(found)} models. Give --served-name once for each, in order, or not at all")
    names = names or [name for name, _ in found]
    _check_apart([*names, *options.get("adapters", ())])
    shared = {name: value for name, value in options.items() if name not in own}
    return {
        name: LoadOptions(source, **(shared if index else options))
        for index, (name, (_, source)) in enumerate(zip(names, found, strict=True))
    }


def _check_apart(names: Sequence[str]) -> None:
    seen = set()
    for name in names:
        if (key := name_key(name)) in seen:
            raise ArgumentError(f"Two models would be called {literal(name)}. Name each with --served-name")
        seen.add(key)


def _models_of(source: str) -> list[tuple[str, str]]:
    """Lists the names and sources of a folder's models, if it has several. Any other source is one model."""
    path = Path(os.path.expanduser(source))
    if not os.path.exists(path):
        return [(source, source)]
    inside = list(_models_in(path, _DEPTH)) if path.is_dir() else []
    if inside in ([], [path]) or (len(inside) == 1 and inside[0].parent == path and inside[0].is_file()):
        return [(os.path.basename(os.path.abspath(path)), source)]
    return [(re.sub(r"-\d{5}-of-\d{5}", "", each.relative_to(path).as_posix()), str(each)) for each in inside]


def _models_in(folder: Path, depth: int) -> Iterator[Path]:
    try:
        entries = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except OSError as error:
        if depth < _DEPTH:  # such as lost+found
            return
        raise CheckpointError(f"Cannot list {folder}: {error.strerror}") from None
    files = gguf_models(folder, entries)
    if (CONFIG in entries or PARAMS in entries) and (len(files) < 2 or any(map(_is_weights, entries))):
        yield folder
        return
    yield from (folder / name for name in files)
    for name in entries if depth else ():
        if os.path.isdir(folder / name):
            yield from _models_in(folder / name, depth - 1)


def _is_weights(name: str) -> bool:
    return name.endswith(WEIGHTS_SUFFIXES)
