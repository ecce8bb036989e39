"""Reads a source for whichever back end will run it: a native description if there is one, or else transformers."""

import contextlib
import importlib.util
import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from tokenloom import models
from tokenloom.backends.devices import INSTALL_TORCH, has_torch
from tokenloom.checkpoint.checkpoint import Checkpoint
from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.folder import CONFIG
from tokenloom.checkpoint.formats import find_files, read_unpacked
from tokenloom.checkpoint.packings import packing_for, read_settings
from tokenloom.checkpoint.tensor import Tensor
from tokenloom.errors import ArgumentError, CheckpointError
from tokenloom.loading.sources import Source, Vetting, locate
from tokenloom.models.architecture import Architecture
from tokenloom.models.own_code import without_own_code
from tokenloom.models.reading import read_checkpoint
from tokenloom.models.support import NotNativeError

TRANSFORMERS = "transformers"


def _has_transformers() -> bool:
    with contextlib.suppress(ValueError):
        return has_torch() and importlib.util.find_spec(TRANSFORMERS) is not None
    return False


def _check_fallback(reason: NotNativeError, backend: str | None, kind: str) -> None:
    if kind != TRANSFORMERS:
        raise CheckpointError(str(reason)) from None
    if backend is not None:
        raise CheckpointError(
            f"{reason.marked}. To run it through transformers, load it with <opt:backend> unset"
        ) from None
    if not _has_transformers():
        raise CheckpointError(f"{reason.marked}. Other models run through transformers. {INSTALL_TORCH}") from None


def _check_kind(backend: str | None, kind: str) -> None:
    if backend == TRANSFORMERS and kind != TRANSFORMERS:
        name = "GGUF" if kind == "gguf" else "Meta's"
        raise ArgumentError(f"<opt:backend='transformers'> does not read {name} files. Leave <opt:backend> unset")


def _vet(backend: str | None, ignore_own_code: bool, folder: Path) -> None:
    """Refuses what it can before any weights are downloaded."""
    config = Config.read(folder / CONFIG)
    config = without_own_code(config) if ignore_own_code else config
    models.check_own_code(config)
    if backend != TRANSFORMERS:
        try:
            models.family_of(config)
        except NotNativeError as reason:
            _check_fallback(reason, backend, TRANSFORMERS)
        else:
            packing_for(read_settings(config, folder))
            return

    from tokenloom.backends.transformers.config import read_config

    read_config(config)


def read_for(
    backend: str | None,
    source: Source,
    revision: str | None = None,
    weights_file: Source | None = None,
    ignore_own_code: bool = False,
) -> tuple[Checkpoint, Architecture | Mapping[str, Tensor]]:
    """A native description, or else the tensors for transformers. Either way, the weights stay in their files."""
    if backend == TRANSFORMERS and not _has_transformers():
        raise ArgumentError(f"<opt:backend='transformers'> needs the transformers package. {INSTALL_TORCH}")
    vetting = Vetting(partial(_check_kind, backend), partial(_vet, backend, ignore_own_code))
    place = locate(source, revision, weights_file, vet=vetting)
    kind, paths = find_files(place.folder, place.file, place.choice)
    _check_kind(backend, kind)

    def as_asked(checkpoint: Checkpoint) -> Checkpoint:
        return replace(checkpoint, config=without_own_code(checkpoint.config)) if ignore_own_code else checkpoint

    notice = None
    if backend != TRANSFORMERS:
        try:
            if kind == TRANSFORMERS:  # before the quantisation settings, which another family may have in any form
                models.family_of(Config.read(place.folder / CONFIG))
            checkpoint = as_asked(read_checkpoint(place.folder, place.file, place.choice))
            return checkpoint, models.describe(checkpoint.config, checkpoint.weights)
        except NotNativeError as reason:
            _check_fallback(reason, backend, kind)
            notice = f"{reason}. It runs through transformers instead, which is slower"
    _vet(TRANSFORMERS, ignore_own_code, place.folder)
    if notice:
        warnings.warn(notice, stacklevel=3)
    checkpoint, tensors = read_unpacked(place.folder, paths)
    return as_asked(checkpoint), tensors


def read_model(
    source: Source, revision: str | None = None, weights_file: Source | None = None, ignore_own_code: bool = False
) -> tuple[Checkpoint, Architecture]:
    """A native family's description."""
    checkpoint, architecture = read_for("native", source, revision, weights_file, ignore_own_code)
    assert isinstance(architecture, Architecture)
    return checkpoint, architecture
