"""Lists and deletes the models in the Hugging Face cache, through its library."""

import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from huggingface_hub import CachedFileInfo, CachedRepoInfo, DeleteCacheStrategy, HFCacheInfo, scan_cache_dir

from tokenloom.checkpoint import folder as names
from tokenloom.checkpoint.gguf_choice import choose_gguf, gguf_models
from tokenloom.checkpoint.gguf_file import gguf_parts
from tokenloom.checkpoint.hub_cache import cache_folder
from tokenloom.checkpoint.layout import WEIGHTS_SUFFIXES
from tokenloom.errors import ArgumentError, literal

_UNFINISHED = "blobs/*.incomplete"


@dataclass(frozen=True)
class Download:
    name: str  # as a command takes it
    format: str
    bytes: int
    modified: int  # in seconds since 1970


@dataclass(frozen=True)
class Removal:
    """What deleting a model would take. `folder` is its repository's, and `is_whole` says that all of that goes."""

    files: dict[str, int]  # their sizes, over all revisions
    folder: Path
    is_whole: bool
    _plan: DeleteCacheStrategy

    def execute(self) -> None:
        self._plan.execute()  # it only logs what it cannot delete
        if left := next(filter(os.path.lexists, (*self._plan.repos, *self._plan.blobs)), None):
            raise PermissionError(f"{left} could not be deleted. Check who owns it")


def _scan() -> HFCacheInfo | None:
    return scan_cache_dir(cache_folder()) if cache_folder().is_dir() else None


def _models(cache: HFCacheInfo | None) -> list[CachedRepoInfo]:
    repositories = [each for each in (cache.repos if cache else ()) if each.repo_type == "model"]
    return sorted(repositories, key=lambda each: each.repo_id.casefold())


def _damaged(cache: HFCacheInfo | None) -> dict[str, Path]:
    """Finds the models' folders that the library passes over, as for a broken link."""
    folders = sorted({*cache_folder().glob("models--*/")} - {each.repo_path for each in _models(cache)})
    return {folder.name.removeprefix("models--").replace("--", "/"): folder for folder in folders}


def _bytes_in(folder: Path, pattern: str = "blobs/*") -> int:
    return sum(path.stat().st_size for path in folder.glob(pattern) if path.is_file())


def _files(repository: CachedRepoInfo) -> dict[str, list[CachedFileInfo]]:
    """Returns the copies of each file, one for each revision that has it."""
    found: dict[str, list[CachedFileInfo]] = {}
    for revision in repository.revisions:
        for file in revision.files:
            found.setdefault(file.file_path.relative_to(revision.snapshot_path).as_posix(), []).append(file)
    return dict(sorted(found.items()))


def _size(copies: Collection[CachedFileInfo]) -> int:
    return sum({file.blob_path: file.size_on_disk for file in copies}.values())


def _newest(repository: CachedRepoInfo) -> Path:
    newest = max(repository.revisions, key=lambda revision: revision.last_modified, default=None)
    return newest.snapshot_path if newest else repository.repo_path


def _format(files: Collection[str]) -> str:
    if names.ADAPTER_CONFIG in files:
        return "adapter"
    if any(name.endswith(".safetensors") for name in files):
        return "safetensors"
    return "pytorch" if any(name.endswith(WEIGHTS_SUFFIXES) for name in files) else "other"


def _downloads_of(repository: CachedRepoInfo) -> Iterator[Download]:
    def download(name: str, format: str, parts: Collection[str]) -> Download:
        copies = [copy for part in parts for copy in files.pop(part, ())]
        modified = max((copy.blob_last_modified for copy in copies), default=0)
        return Download(name, format, _size(copies), int(modified))

    files = _files(repository)
    for first in (models := gguf_models(_newest(repository), list(files))):
        yield download(f"{repository.repo_id}:{first}", "gguf", gguf_parts(first))
    if (format := _format(files)) != "other" or not models:
        whole = download(repository.repo_id, format, list(files))
        yield replace(whole, bytes=whole.bytes + _bytes_in(repository.repo_path, _UNFINISHED))


def list_downloads() -> list[Download]:
    """Lists each repository, or each of its GGUF models."""
    cache = _scan()
    downloads = [download for repository in _models(cache) for download in _downloads_of(repository)]
    for name, folder in _damaged(cache).items():
        downloads.append(Download(name, "damaged", _bytes_in(folder), int(folder.stat().st_mtime)))
    return downloads


def plan_removal(name: str) -> Removal:
    """Finds what `owner/name` or `owner/name:TYPE` takes up. A repository goes whole with its last model."""
    wanted, _, choice = name.partition(":")
    cache = _scan()
    if cache and (folder := _damaged(cache).get(wanted)):
        plan = replace(cache.delete_revisions(), repos=frozenset([folder]))
        return Removal({"a damaged download": _bytes_in(folder)}, folder, True, plan)
    if not (cache and (repository := next((each for each in _models(cache) if each.repo_id == wanted), None))):
        raise ArgumentError(
            f"{literal(wanted)} is not in {literal(str(cache_folder()))}. `tokenloom list` shows what is"
        )
    files, plan = _files(repository), cache.delete_revisions()  # its own plans go by commits, which forks share
    parts = choose_gguf(_newest(repository), files, choice, wanted) if choice else list(files)
    others = (each for each in _downloads_of(repository) if each.name.partition(":")[2] not in parts)
    if is_whole := not (choice and any(others)):
        plan = replace(plan, repos=frozenset([repository.repo_path]))
    else:
        kept = {copy.blob_path for part, copies in files.items() if part not in parts for copy in copies}
        files = {part: files[part] for part in parts if part in files}
        paths = {path for copies in files.values() for copy in copies for path in (copy.file_path, copy.blob_path)}
        plan = replace(plan, blobs=frozenset(paths - kept))
    sizes = {part: _size(copies) for part, copies in files.items()}
    if is_whole and (unfinished := _bytes_in(repository.repo_path, _UNFINISHED)):
        sizes["unfinished downloads"] = unfinished
    return Removal(sizes, repository.repo_path, is_whole, plan)
