"""Models on the Hugging Face hub, in its usual cache."""

import glob
import os
import re
from collections.abc import Callable
from pathlib import Path

from tokenloom.checkpoint import folder as names
from tokenloom.errors import CheckpointError

_SMALL_FILES = [
    names.CONFIG,
    names.GENERATION_CONFIG,
    names.TOKENIZER,
    names.TOKENIZER_CONFIG,
    names.SPECIAL_TOKENS,
    names.CHAT_TEMPLATE,
    names.INDEX,
]
_COMMIT = re.compile(r"[0-9a-f]{40}")


def is_repository_id(source: str) -> bool:
    return re.fullmatch(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?", source, re.ASCII) is not None


def _cache() -> Path:
    home = os.environ.get("HF_HOME") or os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    hub = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or os.path.join(home, "hub")
    return Path(os.path.expandvars(os.path.expanduser(hub)))


def _cached(repository: str, revision: str, weights: bool) -> Path | None:
    """The snapshot, if the cache has what is needed. Asking huggingface_hub would add 0.3 seconds to start-up."""
    root = _cache() / f"models--{repository.replace('/', '--')}"
    try:
        commit = revision if _COMMIT.fullmatch(revision) else (root / "refs" / revision).read_text().strip()
    except (OSError, ValueError):
        return None
    snapshot = root / "snapshots" / commit
    needed = [names.TOKENIZER, *([names.CONFIG, *names.weight_files(snapshot)] if weights else [])]
    return snapshot if all((snapshot / name).exists() for name in needed) else None


def _download(repository: str, revision: str, files: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    patterns = [glob.escape(name) for name in files]
    try:
        return Path(snapshot_download(repository, revision=revision, allow_patterns=patterns, cache_dir=_cache()))
    except Exception as error:  # the client's failures share no base class
        reason = " ".join(str(error).split())
        raise CheckpointError(
            f"{repository!r} is not a file or folder, and could not be fetched from the Hugging Face hub. Check the "
            f"name and your connection, and log in if the model is gated. The hub's client said: {reason}"
        ) from error


def fetch(repository: str, revision: str | None, *, weights: bool, vet: Callable[[Path], object]) -> Path:
    """The folder of a repository's files. `vet` sees the small ones first, and may raise to save a large download.

    A cached copy is used as it is, unless a branch or tag is named: that asks the hub whether it has moved.
    """
    cached = _cached(repository, revision or "main", weights)
    settled = revision is None or _COMMIT.fullmatch(revision)
    if cached and settled and (cached / names.TOKENIZER_CONFIG).exists():
        return cached
    try:
        snapshot = _download(repository, revision or "main", _SMALL_FILES)
    except CheckpointError:
        if cached:
            return cached
        raise
    vet(snapshot)
    return _download(repository, snapshot.name, names.weight_files(snapshot)) if weights else snapshot
