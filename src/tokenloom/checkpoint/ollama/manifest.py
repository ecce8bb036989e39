"""Reads a manifest, and the small blobs that it names. The sizes that it states are never used."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.files import parse_object, read_start
from tokenloom.checkpoint.gguf_file import MAGIC
from tokenloom.checkpoint.ollama import PREFIX
from tokenloom.checkpoint.ollama.store import find_manifest
from tokenloom.errors import CheckpointError
from tokenloom.inputs.sizes import format_bytes
from tokenloom.inputs.strict_json import parse_json

MAX_SMALL_BYTES = 2**22
_MEDIA_TYPE = "application/vnd.ollama.image."
_DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")
_SURROGATE = re.compile("[\ud800-\udfff]")
_SETTINGS = ("template", "system", "messages", "params")
_PASSED_OVER = ("license", "draft", "embed")  # Ollama itself ignores the last
_ROLES = ("system", "user", "assistant")
_PULL_AGAIN = "Pull or create the model again"


def _read_text(path: Path) -> str:
    data, size = read_start(path, MAX_SMALL_BYTES)
    if size > MAX_SMALL_BYTES:
        raise CheckpointError(f"{path} is {format_bytes(size)}, over the limit of {format_bytes(MAX_SMALL_BYTES)}")
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{path} is not UTF-8 text (byte {error.start}). {_PULL_AGAIN}") from None


def _read_object(path: Path) -> Config:
    return Config(path, parse_object(_read_text(path), path))


@dataclass(frozen=True)
class OllamaModel:
    name: str  # as it was given
    weights: Path
    settings: Mapping[str, Path]  # the other blobs that shape a reply, by their kind
    renderer: str | None  # the code inside Ollama that writes its prompts, in place of a template
    projector: Path | None = None  # its mmproj file

    def text(self, kind: str) -> str:
        return _read_text(self.settings[kind]) if kind in self.settings else ""

    def parameters(self) -> Config:
        return _read_object(self.settings["params"]) if "params" in self.settings else Config(self.weights, {})

    def messages(self) -> tuple[tuple[str, str], ...]:
        """Reads the role and the text of each stored message."""
        path = self.settings.get("messages")
        stored = parse_json(self.text("messages") or "[]", str(path), error=CheckpointError, lenient=True)
        if not isinstance(stored, list) or not all(map(_is_plain_message, stored)):
            raise CheckpointError(f"{path} must list {self.name}'s messages, each with only a role and a text")
        return tuple((each["role"], each["content"]) for each in stored)


def _is_plain_message(message: Any) -> bool:
    match message:
        case {"role": role, "content": str(content), **others}:
            return role in _ROLES and not _SURROGATE.search(content) and not any(others.values())
    return False


def _blob(layer: Config) -> Path:
    if not isinstance(digest := layer.get("digest"), str) or not (match := _DIGEST.fullmatch(digest)):
        layer.refuse("digest", "sha256: and 64 hexadecimal digits")
    return layer.path.parents[4] / "blobs" / f"sha256-{match[1]}"


def _layers(manifest: Config) -> dict[str, list[Path]]:
    """Returns the blobs of each kind."""
    layers = manifest.get("layers") or []
    if not isinstance(layers, list) or not all(isinstance(layer, dict) for layer in layers):
        manifest.refuse("layers", "a list of objects")
    blobs: dict[str, list[Path]] = {}
    for layer in (Config(manifest.path, values) for values in layers):
        if not isinstance(media_type := layer.get("mediaType"), str):
            layer.refuse("mediaType", "text")
        kind = media_type.removeprefix(_MEDIA_TYPE)
        blobs.setdefault("template" if kind == "prompt" else kind, []).append(_blob(layer))
    return blobs


def _check_runs(name: str, config: Config, blobs: Mapping[str, list[Path]]) -> None:
    if config.get("remote_host"):
        raise CheckpointError(f"{name} runs on a remote server: its weights are not on this machine")
    if "tensor" in blobs or config.get("model_format") not in (None, "", "gguf"):
        raise CheckpointError(f"{name} is not stored as GGUF, as Ollama's MLX models are not. Pull a tag that is")
    if "adapter" in blobs:
        raise CheckpointError(
            f"{name} has an adapter in GGUF, which Tokenloom does not apply. Name the model that it was made from, "
            "and give the adapter's PEFT folder as <opt:adapter>"
        )
    if unknown := sorted(blobs.keys() - {"model", "projector", *_SETTINGS, *_PASSED_OVER}):
        raise CheckpointError(f"{name} has a layer of a kind that Tokenloom does not know, {unknown[0]!r:.80}")
    if (count := len(blobs.get("model", ()))) != 1:
        raise CheckpointError(f"{name} lists {count} files of weights, and must list one. {_PULL_AGAIN}")
    if not blobs["model"][0].exists() or not read_start(blobs["model"][0], 64)[0].startswith(MAGIC):
        raise CheckpointError(f"{name}'s weights, {blobs['model'][0]}, are missing or are not GGUF. {_PULL_AGAIN}")


def read_model(name: str) -> OllamaModel:
    """Finds the model that a name such as "ollama:gemma3:4b" means."""
    manifest = _read_object(find_manifest(name.removeprefix(PREFIX)))
    entry, blobs = manifest.section("config"), _layers(manifest)
    config = _read_object(_blob(entry)) if entry.get("digest") else entry
    _check_runs(name, config, blobs)
    if not isinstance(renderer := config.get("renderer") or None, str | None):
        config.refuse("renderer", "a name")
    settings = {kind: blobs[kind][-1] for kind in _SETTINGS if kind in blobs}
    settings |= {"config": config.path} if renderer else {}
    return OllamaModel(name, blobs["model"][0], settings, renderer, next(iter(blobs.get("projector", ())), None))
