"""Models on the Hugging Face hub, in its usual cache."""

import contextlib
import glob
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from tokenloom.checkpoint import folder as names
from tokenloom.checkpoint.layout import find_layout, has_gguf, local_files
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
    names.TOOL_TEMPLATE,
    names.PROCESSOR_TEMPLATE,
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


def _listing_path(snapshot: Path) -> Path:
    """The commit's file names are noted beside the cache's own notes of absent files, and deleted with them."""
    return snapshot.parents[1] / ".no_exist" / snapshot.name / "tokenloom-files.json"


def _noted_listing(snapshot: Path) -> list[str] | None:
    try:
        return [str(name) for name in json.loads(_listing_path(snapshot).read_bytes())]
    except (OSError, ValueError, TypeError):
        return None


def small_files(files: list[str]) -> list[str]:
    wanted = [*_SMALL_FILES, *(() if names.TOKENIZER in files else names.OTHER_TOKENIZERS)]
    wanted += () if names.CONFIG in files else (names.ADAPTER_CONFIG,)  # to say which model it is for
    return [name for name in files if name in wanted or (name.endswith(".index.json") and "/" not in name)]


def _needs_weights(files: list[str], choice: str | None, weights: bool) -> bool:
    """A GGUF file holds its own tokenizer."""
    return weights or choice is not None or (not names.has_tokenizer(files) and has_gguf(files))


def _is_complete(snapshot: Path, files: list[str] | None, choice: str | None, weights: bool) -> bool:
    """Without the repository's list of files, whether what is there looks like a whole model."""
    try:
        listed = local_files(snapshot) if files is None else files
        needed = small_files(listed)
        layout = find_layout(snapshot, listed, choice) if _needs_weights(listed, choice, weights) else None
    except CheckpointError:
        return False
    has_tokenizer = names.has_tokenizer(listed) or (layout is not None and layout.kind == "gguf")
    needed += layout.files if layout else []
    return (files is not None or has_tokenizer) and all((snapshot / name).exists() for name in needed)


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
    """For small files, so with no progress bars."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class Silent(tqdm):
        def __init__(self, *args: object, **options: object) -> None:
            super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]

    with _asking(repository):
        patterns = [glob.escape(name) for name in files] or [names.CONFIG]  # none could be read as "all"
        return Path(
            snapshot_download(
                repository, revision=revision, allow_patterns=patterns, cache_dir=_cache(), tqdm_class=Silent
            )
        )


def fetch_pair(repository: str, config: str, weights: Sequence[str]) -> Path:
    """The folder of a repository's `config` and the first of `weights` that it has. A cached copy is used as it is."""
    cached = _snapshot(repository, "main")
    if cached and (cached / config).exists() and any((cached / name).exists() for name in weights):
        return cached
    for name in weights:
        snapshot = _download(repository, "main", [config, name])
        if (snapshot / name).exists():
            break
    return snapshot


def fetch(
    repository: str,
    revision: str | None = None,
    choice: str | None = None,
    *,
    weights: bool = True,
    vet: Callable[[Path], object] = lambda folder: None,
    vet_format: Callable[[str], object] = lambda kind: None,
) -> Path:
    """The folder of a repository's files. `vet_format`, then `vet` if it is Transformers, may raise to save a download.

    A cached copy is used as it is, unless a branch or tag is named, which asks the hub whether it has moved. The hub
    is also asked once about a copy that another program made, which serves if the hub does not answer.
    """
    snapshot = _snapshot(repository, revision or "main")
    noted = _noted_listing(snapshot) if snapshot else None
    cached = snapshot if snapshot and _is_complete(snapshot, noted, choice, weights) else None
    settled = noted is not None and (revision is None or _COMMIT.fullmatch(revision))
    if cached and (settled or os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE")):
        return cached

    from huggingface_hub import hf_hub_download, list_repo_files

    try:
        with _asking(repository):
            files = list_repo_files(repository, revision=revision)
    except CheckpointError:
        if cached:
            return cached
        raise
    snapshot = _download(repository, revision or "main", small_files(files))
    with contextlib.suppress(OSError):
        _listing_path(snapshot).parent.mkdir(parents=True, exist_ok=True)
        _listing_path(snapshot).write_text(json.dumps(files))
    if not _needs_weights(files, choice, weights):
        return snapshot
    layout = find_layout(snapshot, files, choice, where=repository)
    vet_format(layout.kind)
    if layout.kind == "transformers":
        vet(snapshot)
        names.check_not_only_tekken(repository, files)
    with _asking(repository):  # on this thread: snapshot_download makes Ctrl-C wait for the end of the file
        for name in layout.files:
            hf_hub_download(repository, name, revision=snapshot.name, cache_dir=_cache())
    return snapshot
