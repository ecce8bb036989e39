"""Opens a model's disk cache, under a digest of all that its pages' bits depend on."""

import hashlib
import os
from pathlib import Path

from tokenloom import _native
from tokenloom.backends.cpu.config import BackendConfig
from tokenloom.backends.stages import Chain, Stage
from tokenloom.engine.cache.disk import DiskCache
from tokenloom.engine.cache.entry_folder import DEFAULT_BYTES, EntryFolder
from tokenloom.inputs import checks
from tokenloom.loading.assembly import Assembly
from tokenloom.loading.options import LoadOptions
from tokenloom.models.inventory import Inventory

_COMPUTING = ("backends", "checkpoint", "loading", "models")  # the packages whose code shapes a page


def open_folder(options: LoadOptions) -> EntryFolder:
    return EntryFolder(checks.path("disk_cache", options.disk_cache), options.disk_cache_bytes or DEFAULT_BYTES)


def _build() -> bytes:
    root, digest = Path(__file__).parents[1], hashlib.sha256()
    for path in [Path(_native.__file__), *sorted(each for name in _COMPUTING for each in (root / name).rglob("*.py"))]:
        digest.update(path.read_bytes())
    return digest.digest()


def _model(config: BackendConfig) -> object:
    """Files count by their path, size and times. Reading them all would take longer than most prompts."""
    held = Inventory(config.model, config.model.parts)
    files = [file for matrix in (*held.matrices, *held.shards) for file in matrix.files]
    files += [vector.file for vector in held.vectors]
    stamps = [(os.path.realpath(file.path), file.stamp) for file in dict.fromkeys(files)]
    return stamps, config.settings, config.exact, config.rounding, config.context_length, config.cache_bits


def open_disk_cache(folder: EntryFolder, assembly: Assembly, backend: Stage | Chain) -> DiskCache:
    running: list[object] = [backend.name, backend.kernels, assembly.device_map, backend.slot_bytes("paged")]
    if "torch" in backend.name:
        import torch

        running.append(torch.__version__)
    return DiskCache(
        folder, hashlib.sha256(_build() + repr((_model(assembly.config), running)).encode()).digest(), backend
    )
