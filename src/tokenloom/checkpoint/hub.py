"""Models on the Hugging Face hub, in its usual cache."""

import contextlib
import glob
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from tokenloom.checkpoint import folder as names
from tokenloom.checkpoint.layout import find_layout, local_files
from tokenloom.checkpoint.packings import SETTINGS_FILES
from tokenloom.errors import CheckpointError

_SMALL_FILES = [
    names.CONFIG,
    names.GENERATION_CONFIG,
    names.PARAMS,
    names.TOKENIZER,
    names.TOKENIZER_CONFIG,
    names.SPECIAL_TOKENS,
    names.CHAT_TEMPLATE,
    *SETTINGS_FILES,
]
_COMMIT = re.compile(r"[0-9a-f]{40}")


def is_repository_id(source: str) -> bool:
    return re.fullmatch(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?", source, re.ASCII) is not None


def _cache() -> Path:
    home = os.environ.get("HF_HOME") or os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    hub = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or os.path.join(home, "hub")
    return Path(os.path.expandvars(os.path.expanduser(hub)))


def _snapshot(repository: str, revision: str) -> Path | None:
    """Asking huggingface_hub for this would add 0.3 seconds to start-up."""
    root = _cache() / f"models--{repository.replace('/', '--')}"
    try:
        commit = revision if _COMMIT.fullmatch(revision) else (root / "refs" / revision).read_text().strip()
    except (OSError, ValueError):
        return None
    return root / "snapshots" / commit


def _absence(snapshot: Path, name: str) -> Path:
    """Where the cache notes that a commit has no such file."""
    return snapshot.parents[1] / ".no_exist" / snapshot.name / name


def _is_complete(snapshot: Path, choice: str | None, weights: bool) -> bool:
    try:
        files = local_files(snapshot)
        if not weights and choice is None and names.has_tokenizer(files):
            return True
        layout = find_layout(snapshot, files, choice)
    except CheckpointError:
        return False
    return all((snapshot / name).exists() for name in layout.files) and (
        layout.kind == "gguf" or names.has_tokenizer(files)
    )


@contextlib.contextmanager
def _asking(repository: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client's failures share no base class
        reason = " ".join(str(error).split())
        raise CheckpointError(
            f"{repository!r} is not a file or folder, and could not be fetched from the Hugging Face hub. Check the "
            f"name and your connection, and log in if the model is gated. The hub's client said: {reason}"
        ) from error


def _download(repository: str, revision: str, files: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    with _asking(repository):
        patterns = [glob.escape(name) for name in files]
        return Path(snapshot_download(repository, revision=revision, allow_patterns=patterns, cache_dir=_cache()))


def fetch(
    repository: str,
    revision: str | None = None,
    choice: str | None = None,
    *,
    weights: bool = True,
    vet: Callable[[Path], object] = lambda folder: None,
) -> Path:
    """The folder of a repository's files. `vet` sees a Transformers config first, and may raise to save a download.

    A cached copy is used as it is, unless a branch or tag is named, which asks the hub whether it has moved. The hub
    is also asked when the cache cannot show that nothing is missing; then the copy serves if the hub does not answer.
    """
    snapshot = _snapshot(repository, revision or "main")
    cached = snapshot if snapshot and _is_complete(snapshot, choice, weights) else None
    settled = revision is None or _COMMIT.fullmatch(revision)
    if cached and os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE"):
        return cached
    if (
        cached
        and settled
        and (choice or all((cached / n).exists() or _absence(cached, n).exists() for n in _SMALL_FILES))
    ):
        return cached

    from huggingface_hub import list_repo_files

    try:
        with _asking(repository):
            files = list_repo_files(repository, revision=revision)
    except CheckpointError:
        if cached:
            return cached
        raise
    small = [*_SMALL_FILES, *(() if names.TOKENIZER in files else names.OTHER_TOKENIZERS)]
    small += [name for name in files if name.endswith(".index.json") and "/" not in name]
    snapshot = _download(repository, revision or "main", small)
    with contextlib.suppress(OSError):
        for name in set(_SMALL_FILES) - set(files) if names.has_tokenizer(files) else ():
            _absence(snapshot, name).parent.mkdir(parents=True, exist_ok=True)
            _absence(snapshot, name).touch()
    if not weights and choice is None and names.has_tokenizer(files):
        return snapshot
    layout = find_layout(snapshot, files, choice, where=repository)
    if layout.kind == "transformers":
        vet(snapshot)
    return _download(repository, snapshot.name, layout.files)
