"""Fetches models and adapters from the Hugging Face hub, into its usual cache."""

import contextlib
import glob
import os
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TypeAlias

from tokenloom.checkpoint import folder as names
from tokenloom.checkpoint import hub_cache
from tokenloom.checkpoint.gguf_choice import SeveralModelsError, has_gguf, usual_gguf
from tokenloom.checkpoint.gguf_file import GgufFile
from tokenloom.checkpoint.layout import Layout, find_layout, local_files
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
    names.MODULES,
    names.SENTENCE_CONFIG,
    names.SENTENCE_BERT,
    *SETTINGS_FILES,
]
_MODULE_FILE = re.compile(r"\d+_\w+/(config\.json|model\.safetensors|pytorch_model\.bin)")

# From a commit's folder, which has its small files, and the names of all its files: the others to download.
_Choose: TypeAlias = Callable[[Path, list[str]], list[str]]
_FETCHED: set[Path] = set()  # the snapshots for which this process has had to ask the hub


class _HubError(Exception):
    """The hub did not answer, or a download failed."""


def is_repository_id(source: str) -> bool:
    return re.fullmatch(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?", source, re.ASCII) is not None


def small_files(files: list[str]) -> list[str]:
    wanted = [*_SMALL_FILES, *(() if names.TOKENIZER in files else names.OTHER_TOKENIZERS)]
    wanted += () if names.CONFIG in files else (names.ADAPTER_CONFIG,)  # to say which model it is for
    return [name for name in files if name in wanted or (name.endswith(".index.json") and "/" not in name)]


def module_files(files: list[str]) -> list[str]:
    """Lists the files of sentence-transformers' modules. Weights are taken in one format."""
    found = [name for name in files if names.MODULES in files and _MODULE_FILE.fullmatch(name)]
    return [
        name for name in found if not name.endswith(".bin") or name.replace(*names.MODULE_WEIGHTS[::-1]) not in found
    ]


def _needs_weights(files: list[str], choice: str | None, weights: bool) -> bool:
    """Whether weights must be fetched, as they must for the tokenizer alone when a GGUF file holds it."""
    return weights or choice is not None or (not names.has_tokenizer(files) and has_gguf(files))


def _layout(snapshot: Path, files: list[str], choice: str | None, where: object = None) -> tuple[Layout, str | None]:
    """Finds the weights. Of several GGUF files and no choice it takes the usual one, and returns its name too."""
    try:
        return find_layout(snapshot, files, choice, where), None
    except SeveralModelsError:
        if choice is not None or not (usual := usual_gguf(snapshot, files)):
            raise
        return find_layout(snapshot, files, usual, where), usual


def _is_complete(snapshot: Path, files: list[str] | None, choice: str | None, weights: bool) -> bool:
    """Whether a snapshot has all that is needed. Without the repository's `files`, it need only look whole."""
    try:
        listed = local_files(snapshot) if files is None else files
        needed = small_files(listed)
        layout = _layout(snapshot, listed, choice)[0] if _needs_weights(listed, choice, weights) else None
    except CheckpointError:
        return False
    has_tokenizer = names.has_tokenizer(listed) or (layout is not None and layout.kind == "gguf")
    needed += layout.files if layout else []
    needed += module_files(listed) if layout and layout.kind == "transformers" else []
    return (files is not None or has_tokenizer) and all((snapshot / name).exists() for name in needed)


@contextlib.contextmanager
def _asking(repository: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client's failures share no base class
        reason = " ".join(str(error).split())
        raise _HubError(
            f"{repository!r} is not a file or folder, and could not be fetched from the Hugging Face hub. Check the "
            f"name and your connection, and log in if the model is gated. The hub's client said: {reason}"
        ) from error


def _download(repository: str, commit: str, files: list[str]) -> Path:
    """Downloads small files, with no progress bars, and returns the snapshot's folder."""
    if not files:  # the client warns of patterns that match nothing, and takes no patterns to mean every file
        snapshot = hub_cache.snapshots(repository, commit)[0]
        with _asking(repository):
            snapshot.mkdir(parents=True, exist_ok=True)
        return snapshot
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class Silent(tqdm):
        def __init__(self, *args: object, **options: object) -> None:
            super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]

    with _asking(repository):
        patterns = [glob.escape(name) for name in files]
        cache = hub_cache.cache_folder()
        return Path(
            snapshot_download(repository, revision=commit, allow_patterns=patterns, cache_dir=cache, tqdm_class=Silent)
        )


def _latest(repository: str, revision: str) -> tuple[str, list[str]]:
    """Asks the hub which commit the revision stands for, and for that commit's files."""
    from huggingface_hub import model_info

    with _asking(repository):
        info = model_info(repository, revision=revision)
        if not hub_cache.COMMIT.fullmatch(str(info.sha)):  # it names a folder
            raise ValueError(f"{info.sha!r:.80} is no commit")
    return str(info.sha), [each.rfilename for each in info.siblings or ()]


def _update(repository: str, revision: str, commit: str, files: list[str], choose: _Choose) -> Path:
    """Downloads the commit's small files, and then those that `choose` picks.

    They are asked for by commit, so that the cache's branch stays with the copy that it has until this one is whole.
    """
    from huggingface_hub import hf_hub_download

    snapshot = _download(repository, commit, small_files(files))
    hub_cache.note_listing(snapshot, files)
    for name in choose(snapshot, files):
        with _asking(repository):  # on this thread: snapshot_download makes Ctrl-C wait for the end of the file
            hf_hub_download(repository, name, revision=commit, cache_dir=hub_cache.cache_folder())
    hub_cache.move_ref(snapshot, revision)
    _FETCHED.add(snapshot)
    return snapshot


def _cached_or_fetched(
    repository: str,
    revision: str | None,
    is_complete: Callable[[Path, list[str] | None], bool],
    choose: _Choose,
) -> Path:
    """Returns a complete snapshot. A cached one is used as it is, unless a branch or tag is named and has moved.

    The hub is also asked once about a copy that another program made, which serves if the hub fails.
    """
    copies = ((each, hub_cache.noted_listing(each)) for each in hub_cache.snapshots(repository, revision or "main"))
    cached, noted = next((copy for copy in copies if is_complete(*copy)), (None, None))
    wants_latest = revision is not None and not hub_cache.COMMIT.fullmatch(revision)
    offline = os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE")
    if cached and (offline or (noted is not None and not wants_latest)):
        return cached
    latest = None
    try:
        latest = _latest(repository, revision or "main")
        return _update(repository, revision or "main", *latest, choose)
    except _HubError as error:
        if cached and not (wants_latest and latest):  # an update that was asked for must not fail unseen
            return cached
        raise CheckpointError(str(error)) from error.__cause__


def was_fetched(snapshot: Path) -> bool:
    """Whether this process has checked a snapshot against the hub."""
    return snapshot in _FETCHED


def fetch_optional(repository: str, snapshot: Path, files: Sequence[str]) -> bool:
    """Adds files that a model can do without to its snapshot, and returns whether they are there.

    A cached model must load without the network, so they come only along with the model or an update of it.
    """
    if all((snapshot / name).exists() for name in files):
        return True
    if snapshot not in _FETCHED:
        return False
    _FETCHED.discard(snapshot)
    fetch_missing(repository, snapshot, files)
    return True


def fetch_missing(repository: str, snapshot: Path, files: Sequence[str]) -> None:
    for name in (name for name in files if not (snapshot / name).exists()):
        from huggingface_hub import hf_hub_download

        try:
            hf_hub_download(repository, name, revision=snapshot.name, cache_dir=hub_cache.cache_folder())
        except Exception as error:  # the client's failures share no base class
            reason = " ".join(str(error).split())
            raise CheckpointError(
                f"{name} could not be fetched. Give <opt:revision='main'> to try again. The hub's client said: {reason}"
            ) from error


def fetch_adapter(repository: str, config: str, weights: Sequence[str], revision: str | None = None) -> Path:
    """Returns a folder with a repository's small files, `config`, and the first of `weights` that it has."""

    def choose(snapshot: Path, files: list[str]) -> list[str]:
        return [name for name in files if name == config] + [n for n in weights if n in files][:1]

    def is_complete(snapshot: Path, files: list[str] | None) -> bool:
        needed = [config, *small_files(files or [])]
        return all((snapshot / n).exists() for n in needed) and any((snapshot / n).exists() for n in weights)

    return _cached_or_fetched(repository, revision, is_complete, choose)


def _vet_headers(repository: str, snapshot: Path, parts: list[str], vet: Callable[[list[GgufFile]], object]) -> None:
    """If the headers cannot be had by themselves, the files are judged once they are here."""
    from tokenloom.checkpoint.hub_ranges import NoRangeError, read_header

    if not all((snapshot / name).exists() for name in parts):
        with contextlib.suppress(NoRangeError):
            vet([read_header(repository, snapshot.name, name) for name in parts])


def fetch(
    repository: str,
    revision: str | None = None,
    choice: str | None = None,
    *,
    weights: bool = True,
    vet: Callable[[Path], object] = lambda folder: None,
    vet_format: Callable[[str], object] = lambda kind: None,
    vet_gguf: Callable[[list[GgufFile]], object] = lambda parts: None,
    take_usual: Callable[[str], object] = lambda name: None,
) -> Path:
    """Returns a model's folder. `take_usual` is told, perhaps twice, which GGUF file was taken for want of a choice.

    To save a download, `vet_format` may raise, and then `vet` for Transformers' format or `vet_gguf` for GGUF headers.
    """

    def find(snapshot: Path, files: list[str]) -> Layout:
        layout, usual = _layout(snapshot, files, choice, where=repository)
        if usual:
            take_usual(usual)
        return layout

    def choose(snapshot: Path, files: list[str]) -> list[str]:
        if not _needs_weights(files, choice, weights):
            return []
        layout = find(snapshot, files)
        vet_format(layout.kind)
        if layout.kind == "transformers":
            vet(snapshot)
            names.check_not_only_tekken(repository, files)
            return [*module_files(files), *(name for name in names.PICTURE_CONFIGS if name in files), *layout.files]
        if layout.kind == "gguf":
            _vet_headers(repository, snapshot, layout.files, vet_gguf)
        return layout.files

    folder = _cached_or_fetched(repository, revision, partial(_is_complete, choice=choice, weights=weights), choose)
    files = hub_cache.noted_listing(folder) or local_files(folder)
    if choice is None and has_gguf(files) and _needs_weights(files, choice, weights):
        find(folder, files)
    return folder
