"""What a job's results depend on. It is stored beside them, so that two different jobs are never mixed."""

import hashlib
import json
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, fields
from datetime import datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tokenloom.checkpoint import hub
from tokenloom.checkpoint.folder import CONFIG
from tokenloom.checkpoint.formats import settings_folder
from tokenloom.checkpoint.gguf_file import gguf_parts
from tokenloom.checkpoint.layout import local_files
from tokenloom.checkpoint.packings import SETTINGS_FILES
from tokenloom.errors import ArgumentError, CheckpointError
from tokenloom.loading.options import LoadOptions
from tokenloom.loading.routing import read_source
from tokenloom.loading.sources import Source
from tokenloom.models.lora import files as lora
from tokenloom.options import OPTIONS

FORMAT, VERSION = "tokenloom batch job", 3

# Options that leave the results as they are, and then those that count through the files that they name.
_FREE = (
    *("threads", "cache_bytes", "max_memory", "draft_model", "ignore_own_code", "disk_cache", "disk_cache_bytes"),
    *(name for name, option in OPTIONS.items() if not option.affects_output),
    *("revision", "weights_file", "adapter"),
)
_USUAL = {"precision": "fast", "device": "cpu", "chat": False, "row_options": (), "prefix": ""}
_LIMITS = ("max_tokens", "context_length", "truncate")  # which may have failed rows, and so may change to retry them


def release() -> str:
    return version("tokenloom")


def model_digests(source: Source, loading: Mapping[str, Any]) -> dict[str, str]:
    """Hashes a model's files by their content, so that it may move or be copied to other machines."""
    with warnings.catch_warnings(action="ignore"):  # loading it will give them
        place, checkpoint, _ = read_source(LoadOptions(source, **loading))
    kind, weights = place.layout
    if kind == "gguf":
        files = {"weights": [weights[0].with_name(name) for name in gguf_parts(weights[0].name)]}
    else:
        files = {"weights": weights}
        for each in (checkpoint.tokenizer, place.folder):
            if isinstance(each, Path):
                files |= {name: [each / name] for name in hub.small_files(local_files(each))}
        modules = [path.relative_to(place.folder).as_posix() for path in place.folder.glob("[0-9]*_*/*")]
        files |= {name: [place.folder / name] for name in hub.module_files([*local_files(place.folder), *modules])}
        if (beside := settings_folder(place.folder, place.file)) != place.folder:
            settings = [beside / name for name in (CONFIG, *SETTINGS_FILES)]
            files["quantisation settings"] = [path for path in settings if path.exists()]
    if place.ollama:
        files |= {f"Ollama {kind}": [path] for kind, path in place.ollama.settings.items()}
    if folder := place.adapter_folder:
        files["adapter"] = [folder / name for name in (lora.CONFIG, *lora.WEIGHTS) if (folder / name).exists()]
        files |= {f"adapter's {name}": [folder / name] for name in hub.small_files(local_files(folder))}
    return {name: digest_of(paths) for name, paths in sorted(files.items())}


def digest_of(paths: Iterable[Path]) -> str:
    whole = hashlib.sha256()
    for path in paths:
        try:
            with path.open("rb") as file:
                whole.update(hashlib.file_digest(file, "sha256").digest())
        except OSError as error:
            raise CheckpointError(f"Cannot read {path}: {error.strerror}") from None
    return whole.hexdigest()


def spell_options(options: Mapping[str, Any]) -> dict[str, str]:
    """Spells as JSON each option that is set and shapes the results. The order of a schema's properties counts."""
    return {
        name: json.dumps(value)
        for name, value in sorted(options.items())
        if name not in _FREE and value is not None and value != _USUAL.get(name)
    }


def differing(one: Mapping[str, str], other: Mapping[str, str]) -> list[str]:
    return sorted(name for name in one.keys() | other.keys() if one.get(name) != other.get(name))


@dataclass(frozen=True)
class Identity:
    """The contents of a `.job` file. `started` is the ISO time that chat templates see, so a prompt's date is fixed."""

    release: str
    started: str
    rows: int
    input: str
    model: dict[str, str]
    options: dict[str, str]
    version: int = VERSION  # of the stored format
    results: str = "tokenloom"  # their format, or "openai"
    table: str = ""  # the digest of the last one that the job wrote

    @property
    def is_from_another_release(self) -> bool:
        return (self.release, self.version) != (release(), VERSION)

    @property
    def has_checksums(self) -> bool:
        return self.version >= 3

    def encode(self) -> bytes:
        return json.dumps({"format": FORMAT, "version": self.version, **asdict(self)}, indent=2).encode() + b"\n"

    @classmethod
    def decode(cls, data: bytes) -> "Identity":
        """Parses a `.job` file. An error's message is worded to follow the file's name."""
        try:
            stored = json.loads(data)
            if stored["format"] == FORMAT and stored["version"] > VERSION:
                raise ArgumentError(f"is from the later release {stored['release']}. Upgrade Tokenloom")
            identity = cls(**{each.name: stored[each.name] for each in fields(cls) if each.name in stored})
            texts = [
                identity.release,
                identity.input,
                identity.table,
                *identity.model.values(),
                *identity.options.values(),
            ]
            numbers = type(identity.rows) is int and identity.version in range(1, VERSION + 1)
            datetime.fromisoformat(identity.started)
            if stored["format"] == FORMAT and numbers and all(type(each) is str for each in texts):
                return identity
        except ArgumentError:
            raise
        except (ValueError, RecursionError, LookupError, TypeError, AttributeError):
            pass
        raise ArgumentError("is damaged, or is not a batch job's")

    def change_from(self, earlier: "Identity", retries: bool) -> str | None:
        """Describes what `earlier` was started with that may not differ, and does. Checksums vouch for the rows."""
        if self.options.get("task") != earlier.options.get("task"):
            return f"tokenloom {'embed' if earlier.options.get('task') else 'batch'}"
        if self.input != earlier.input and not earlier.has_checksums:
            return "another input"
        files = differing(self.model, earlier.model)
        if earlier.is_from_another_release:  # which may not have read every file that this one does
            files = [name for name in files if name in earlier.model or name == "adapter"]
        if files:
            return f"another model (see its {', '.join(files)})"
        free = {"prefix", *(_LIMITS if retries else ()), *["encoding"] * (self.input != earlier.input)}
        changes = [
            f"--{name.replace('_', '-')} was {earlier.options.get(name, 'unset'):.80} and is now "
            f"{self.options.get(name, 'unset'):.80}"
            for name in differing(self.options, earlier.options)
            if name not in free
        ]
        if changes:
            return f"other options ({'; '.join(changes)})"
        is_same = self.rows == earlier.rows or self.input != earlier.input
        return None if is_same else f"{earlier.rows:,} rows, where this release finds {self.rows:,}"
