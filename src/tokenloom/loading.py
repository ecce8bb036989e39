"""From a source and load options to a Model."""

import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn, TypeAlias

from tokenloom import _native, checks, host, models
from tokenloom.backends.cpu import packing
from tokenloom.backends.cpu.backend import CpuBackend
from tokenloom.backends.cpu.runtime import Runtime, choose_isa
from tokenloom.checkpoint import hub
from tokenloom.checkpoint.folder import read_checkpoint, read_config
from tokenloom.engine.engine import Engine
from tokenloom.errors import ArgumentError, CheckpointError
from tokenloom.model import Model
from tokenloom.models.architecture import Architecture
from tokenloom.options import OptionReader
from tokenloom.results import ModelInfo
from tokenloom.text.reader import read_codec
from tokenloom.tokenizer import Tokenizer

Source: TypeAlias = str | os.PathLike[str]


def load(
    source: Source,
    *,
    weights_file: Source | None = None,
    revision: str | None = None,
    precision: str = "fast",
    bits: int | None = None,
    group_size: int | None = None,
    threads: int | None = None,
    device: str = "cpu",
    backend: str | None = None,
    context_length: int | None = None,
    cache_bytes: int | None = None,
    chat_template: str | None = None,
    **unknown: NoReturn,
) -> Model:
    """Loads a hub id, a folder, or a weights file beside its config. docs/python.md describes the options."""
    checks.known_names(unknown, load.__kwdefaults__ or {})
    exact = checks.one_of("precision", precision, ("fast", "exact")) == "exact"
    checks.one_of("device", device, ("cpu",))
    checks.one_of("backend", "native" if backend is None else backend, ("native",))
    rounding = _rounding(bits, group_size)
    most_threads = min(host.usable_cpus(), _native.MAX_THREADS)
    threads = most_threads if threads is None else checks.integer("threads", threads, 1, _native.MAX_THREADS)
    if context_length is not None:
        context_length = checks.integer("context_length", context_length, 1, _native.MAX_SIZE)
    if cache_bytes is not None:
        cache_bytes = checks.integer("cache_bytes", cache_bytes, 1)
    if chat_template is not None and "{" not in checks.text("chat_template", chat_template):
        checks.refuse("chat_template", chat_template, "the text of a Jinja template")
    runtime = Runtime(threads, choose_isa())

    file = None if weights_file is None else _path("weights_file", weights_file)
    folder, named_file = _locate(source, revision, weights=file is None, vet=lambda f: models.family_of(read_config(f)))
    if file and named_file:
        raise ArgumentError(f"{named_file} is itself a file. With weights_file, name the folder that holds the config")
    if file and not os.path.exists(file) and os.path.exists(folder / file):
        file = folder / file
    checkpoint = read_checkpoint(folder, file or named_file)
    architecture = models.describe(checkpoint.config, checkpoint.weights)
    codec = read_codec(folder, chat_template)
    options = OptionReader(architecture.vocab_size, checkpoint.generation)
    end_ids = {id for id in checkpoint.end_ids | codec.end_ids if 0 <= id < architecture.vocab_size}
    context_length = _context_length(architecture, context_length)

    cpu = CpuBackend(
        architecture, runtime, exact=exact, rounding=rounding, context_length=context_length, cache_bytes=cache_bytes
    )
    info = ModelInfo(
        family=models.family_of(checkpoint.config),
        parameters=cpu.parameters,
        vocab_size=architecture.vocab_size,
        context_length=context_length,
        has_chat_template=codec.template is not None,
        bits=rounding.bits if rounding else 8 * architecture.layers[0].mlp.up.weight.item_bytes,
        group_size=rounding.group_size if rounding else None,
        weight_bytes=cpu.weight_bytes,
        decode_bytes=cpu.decode_bytes,
        cache_bytes=cpu.limits.pages * cpu.page_bytes,
        precision=precision,
        backend="native",
        device=device,
        kernels=runtime.isa,
        threads=threads,
    )
    return Model(Engine(cpu), codec, options, end_ids, info, cpu.limits.pages * cpu.limits.page_tokens)


def load_tokenizer(source: Source, *, revision: str | None = None) -> Tokenizer:
    """A model's tokenizer and chat template, without its weights."""
    codec = read_codec(_locate(source, revision, weights=False, vet=lambda folder: None)[0])
    return Tokenizer(codec, codec.size)


def _path(name: str, value: object) -> Path:
    if (
        not isinstance(value, str | os.PathLike)
        or not isinstance(text := os.fspath(value), str)
        or not text
        or "\0" in text
    ):
        checks.refuse(name, value, "a path or a hub id" if name == "source" else "a path")
    return Path(os.path.expanduser(text))


def _locate(
    source: Source, revision: str | None, *, weights: bool, vet: Callable[[Path], object]
) -> tuple[Path, Path | None]:
    """The model's folder, and the weights file if `source` names one."""
    path = _path("source", source)
    if os.path.exists(path):
        if revision is not None:
            raise ArgumentError(f"revision is for models on the hub, but {path} is on this machine")
        return (path, None) if path.is_dir() else (path.parent, path)
    if not isinstance(source, str) or not hub.is_repository_id(source):
        raise CheckpointError(f"{path} does not exist. Give a model's folder, or a hub id such as owner/name")
    return hub.fetch(
        source, None if revision is None else checks.text("revision", revision), weights=weights, vet=vet
    ), None


def _rounding(bits: int | None, group_size: int | None) -> packing.Rounding | None:
    if bits is None:
        if group_size is not None:
            raise ArgumentError("group_size needs bits: it is the number of weights that share a scale when rounded")
        return None
    if isinstance(bits, float) or bits not in tuple(packing.GRIDS):
        checks.refuse("bits", bits, "2, 3, 4 or 8")
    if group_size is None:
        return packing.Rounding(int(bits))
    size = checks.integer("group_size", group_size, packing.WHOLE_ROW)
    if size != packing.WHOLE_ROW and (not size or size % packing.GROUP_MULTIPLE):
        checks.refuse("group_size", size, f"a multiple of {packing.GROUP_MULTIPLE}, or -1 for whole rows")
    return packing.Rounding(int(bits), size)


def _context_length(architecture: Architecture, asked: int | None) -> int:
    own = architecture.context_length
    if asked is None:
        return min(own, _native.MAX_SIZE)
    if asked > own and architecture.positions:
        raise ArgumentError(f"context_length is {asked}, but this model has learned only {own} positions")
    if asked > own:
        warnings.warn(
            f"context_length {asked} is past this model's window of {own}: expect worse text there", stacklevel=3
        )
    return asked
