"""Reads a source for whichever back end will run it: a native description if there is one, or else transformers."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from tokenloom import models
from tokenloom.backends.devices import INSTALL_TORCH, has_torch, is_installed
from tokenloom.checkpoint.checkpoint import Checkpoint
from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.folder import CONFIG, MODULES
from tokenloom.checkpoint.formats import read_unpacked
from tokenloom.checkpoint.packings import packing_for, read_settings
from tokenloom.checkpoint.pooling import without_modules
from tokenloom.checkpoint.tensor import Tensor
from tokenloom.errors import ArgumentError, CheckpointError, mention
from tokenloom.loading.options import ONLY_NATIVE, LoadOptions
from tokenloom.loading.sources import ResolvedSource, read_adapter, resolve
from tokenloom.models.architecture import Architecture
from tokenloom.models.own_code import without_own_code
from tokenloom.models.reading import read_checkpoint
from tokenloom.models.support import NotNativeError

TRANSFORMERS = "transformers"


def _has_transformers() -> bool:
    return has_torch() and is_installed(TRANSFORMERS)


def _check_fallback(reason: NotNativeError, backend: str | None, kind: str) -> None:
    """Raises unless a model without a native family can run through transformers."""
    if kind != TRANSFORMERS:
        raise CheckpointError(reason.marked) from None
    if backend is not None:
        raise CheckpointError(
            f"{reason.marked}. To run it through transformers, load it with <opt:backend> unset"
        ) from None
    if not _has_transformers():
        raise CheckpointError(f"{reason.marked}. Other models run through transformers. {INSTALL_TORCH}") from None


def _check_format(backend: str | None, kind: str) -> None:
    if backend == TRANSFORMERS and kind != TRANSFORMERS:
        name = "GGUF" if kind == "gguf" else "Meta's"
        raise ArgumentError(f"<opt:backend='transformers'> does not read {name} files. Leave <opt:backend> unset")


def check_config(backend: str | None, ignore_own_code: bool, folder: Path) -> None:
    """Refuses a Transformers folder whose config alone shows that it cannot run."""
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


def _refuse_native_options(options: LoadOptions) -> None:
    """Refuses the options that the transformers back end cannot honour."""
    for name in ("adapter", "adapters"):
        if getattr(options, name):
            raise ArgumentError(
                f"The transformers back end takes no {mention(name)}. Merge it into its model with PEFT, and load the "
                "result"
            )
    if options.disk_cache is not None:
        raise ArgumentError("The transformers back end takes no <opt:disk_cache>. Leave it unset")
    for name in ("bits", "group_size"):
        if (value := getattr(options, name)) is not None:
            raise ArgumentError(
                f"{mention(name)} is {value}, but the transformers back end does not quantise. Leave it unset"
            )


def read_native(files: ResolvedSource, ignore_own_code: bool = False) -> tuple[Checkpoint, Architecture]:
    """Reads a checkpoint and describes its model. Raises NotNativeError if no native family can."""
    if files.layout[0] == TRANSFORMERS:  # before the quantisation settings, which another family may have in any form
        models.family_of(Config.read(files.folder / CONFIG))
    checkpoint = _as_stock(read_checkpoint(files.folder, files.file, files.choice), ignore_own_code)
    model = models.describe(checkpoint.config, checkpoint.weights, checkpoint.pooling)
    if model.pooler and not checkpoint.pooling:
        checkpoint = replace(checkpoint, pooling=without_modules(checkpoint.tokenizer, checkpoint.config))
    return checkpoint, model


def _as_stock(checkpoint: Checkpoint, ignore_own_code: bool) -> Checkpoint:
    return replace(checkpoint, config=without_own_code(checkpoint.config)) if ignore_own_code else checkpoint


def read_source(options: LoadOptions) -> tuple[ResolvedSource, Checkpoint, Architecture | Mapping[str, Tensor]]:
    """Resolves a source and reads it as an Architecture, or else as tensors for transformers. No weights are loaded."""
    backend, ignore_own_code = options.backend, options.ignore_own_code
    if backend == TRANSFORMERS:
        _refuse_native_options(options)
        if not _has_transformers():
            raise ArgumentError(f"<opt:backend='transformers'> needs the transformers package. {INSTALL_TORCH}")
    named = {name: read_adapter(source) for name, source in (options.adapters or {}).items()}
    files = resolve(
        options.source,
        options.revision,
        options.weights_file,
        options.adapter,
        check_format=partial(_check_format, backend),
        check_config=partial(check_config, backend, ignore_own_code),
    )
    files = replace(files, named_loras=named)
    (kind, paths), notice = files.layout, None
    _check_format(backend, kind)
    if backend != TRANSFORMERS:
        try:
            return files, *read_native(files, ignore_own_code)
        except NotNativeError as reason:
            _check_fallback(reason, backend, kind)
            notice = f"{reason}. It runs through transformers instead, which is slower"
    elif (files.folder / MODULES).exists():
        raise ArgumentError(ONLY_NATIVE)
    check_config(TRANSFORMERS, ignore_own_code, files.folder)
    if notice:
        warnings.warn(notice, stacklevel=4)
    _refuse_native_options(options)
    checkpoint, tensors = read_unpacked(files.folder, paths)
    return files, _as_stock(checkpoint, ignore_own_code), tensors
