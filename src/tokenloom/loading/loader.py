"""From a source and load options to a Model."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from tokenloom import _native
from tokenloom.backends.assembly import assemble
from tokenloom.backends.cpu import packing
from tokenloom.backends.cpu.runtime import Runtime, choose_isa
from tokenloom.backends.devices import Where, is_gpu, read_where
from tokenloom.backends.setup import Setup
from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.formats import find_tokenizer
from tokenloom.checkpoint.matrix import WHOLE_ROW
from tokenloom.engine.engine import Engine
from tokenloom.engine.speculation.draft_model import DraftModel
from tokenloom.errors import ArgumentError, TokenloomError
from tokenloom.inputs import checks
from tokenloom.loading import plans
from tokenloom.loading.routing import TRANSFORMERS, read_for, read_model
from tokenloom.loading.sources import Source, locate, locate_adapter
from tokenloom.model import Model, pipeline_of
from tokenloom.models.architecture import Architecture
from tokenloom.models.reading import read_config
from tokenloom.options import OptionReader
from tokenloom.pipeline.pipeline import Pipeline
from tokenloom.pipeline.prompts import PromptEncoder
from tokenloom.results import ModelInfo
from tokenloom.system import host
from tokenloom.text.adapted import with_adapter
from tokenloom.text.belonging import check_belongs, check_vocabulary
from tokenloom.text.codec import Codec
from tokenloom.text.reader import read_parts
from tokenloom.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tokenloom.models.lora.files import Lora


def load(
    source: Source,
    *,
    weights_file: Source | None = None,
    adapter: Source | None = None,
    revision: str | None = None,
    precision: str = "fast",
    bits: int | None = None,
    group_size: int | None = None,
    threads: int | None = None,
    device: str = "cpu",
    device_map: Mapping[Any, Any] | None = None,
    max_memory: Mapping[Any, int | str] | None = None,
    backend: str | None = None,
    context_length: int | None = None,
    cache_bytes: int | None = None,
    cache_bits: int | None = None,
    chat_template: str | None = None,
    speculate: bool = True,
    draft_model: Source | Model | None = None,
    ignore_own_code: bool = False,
    **unknown: NoReturn,
) -> Model:
    """Loads a hub id, a folder or a file. docs/python.md describes the options."""
    checks.known_names(unknown, load.__kwdefaults__ or {})
    exact = checks.one_of("precision", precision, ("fast", "exact")) == "exact"
    where = read_where(backend, device, device_map, max_memory)
    if bits is not None:
        bits = checks.integer("bits", bits, 2, 32)
    if group_size is not None:
        group_size = checks.integer("group_size", group_size, WHOLE_ROW)
    most_threads = min(host.usable_cpus(), _native.MAX_THREADS)
    threads = most_threads if threads is None else checks.integer("threads", threads, 1, _native.MAX_THREADS)
    if context_length is not None:
        context_length = checks.integer("context_length", context_length, 1, _native.MAX_SIZE)
    if cache_bytes is not None:
        cache_bytes = checks.integer("cache_bytes", cache_bytes, 1)
    if cache_bits is not None and (cache_bits := checks.integer("cache_bits", cache_bits, 1)) not in (8, 16, 32):
        checks.refuse("cache_bits", cache_bits, "8, 16 or 32")
    if chat_template is not None and "{" not in checks.text("chat_template", chat_template):
        checks.refuse("chat_template", chat_template, "the text of a Jinja template")
    checks.boolean("speculate", speculate)
    checks.boolean("ignore_own_code", ignore_own_code)
    if not isinstance(draft_model, str | os.PathLike | Model | None):
        checks.refuse("draft_model", draft_model, "a path, a hub id or a Model")
    lora = None if adapter is None else _read_adapter(adapter)
    asked = plans.Asked(where, Runtime(threads, choose_isa()), exact, bits, group_size, cache_bytes, cache_bits, lora)
    if where.backend == TRANSFORMERS:
        plans.refuse_native_options(asked)

    checkpoint, described = read_for(where.backend, source, revision, weights_file, ignore_own_code)
    adapter_folder = lora.config.path.parent if lora else None
    checkpoint = checkpoint.with_generation_of(adapter_folder) if adapter_folder else checkpoint
    checkpoint.check_generation()
    codec = _codec(checkpoint.tokenizer, chat_template, adapter_folder)
    if isinstance(described, Architecture):
        plan = plans.native(checkpoint, described, asked, context_length)
    else:
        plan = plans.through_transformers(checkpoint, described, asked, context_length)
    options = OptionReader(plan.vocab_size, checkpoint.generation, speculate)
    check_belongs(checkpoint, codec, plan.vocab_size)
    end_ids = {id for id in checkpoint.end_ids | codec.end_ids if 0 <= id < plan.vocab_size}
    with _about_the_draft_model():
        draft = _read_draft(draft_model, asked.runtime, codec, plan.vocab_size, plan.bits, cache_bytes)

    running = plan.load()
    if draft and not running.backend.limits.drafting_sequences:
        raise ArgumentError("<opt:draft_model> cannot be used: this model's cache cannot take back a wrong draft")
    if isinstance(draft, Setup):
        with _about_the_draft_model():
            draft = _load_draft(draft, running.device.rpartition("+")[2], plan.vocab_size)
    info = ModelInfo(
        family=checkpoint.config.get("model_type"),
        parameters=plan.parameters,
        vocab_size=plan.vocab_size,
        context_length=plan.context_length,
        usable_context_length=min(plan.context_length, running.backend.limits.longest_text),
        has_chat_template=codec.template is not None,
        bits=plan.bits,
        group_size=plan.group_size,
        weight_bytes=running.weight_bytes,
        decode_bytes=running.backend.decode_bytes,
        cache_bytes=running.cache_bytes,
        cache_bits=plan.cache_bits,
        precision=precision,
        backend=running.name,
        device=running.device,
        kernels=running.kernels,
        threads=threads,
        device_map=running.device_map,
    )
    engine = Engine(running.backend, draft, running.states)
    return Model(Pipeline(engine, codec, options, end_ids, info))


def _read_adapter(adapter: Source) -> "Lora":
    from tokenloom.models.lora import files as lora

    return lora.read_lora(locate_adapter(adapter, lora.CONFIG, lora.WEIGHTS))


@contextmanager
def _about_the_draft_model() -> Iterator[None]:
    try:
        yield
    except TokenloomError as error:
        raise error.within("<opt:draft_model>") from None


def _read_draft(
    given: Source | Model | None, runtime: Runtime, codec: Codec, vocab_size: int, bits: int, cache_bytes: int | None
) -> DraftModel | Setup | None:
    """It shares the main model's threads. Float weights are rounded: a draft need only be quick and usually right."""
    if given is None:
        return None
    if isinstance(given, Model):
        loaded, info = pipeline_of(given), given.info
        check_vocabulary(loaded.codec, info.vocab_size, codec, vocab_size)
        return DraftModel(loaded.engine, info.usable_context_length, vocab_size, info.decode_bytes)
    checkpoint, draft = read_model(given, ignore_own_code=True)  # a wrong guess changes no reply
    check_vocabulary(_codec(checkpoint.tokenizer, None), draft.vocab_size, codec, vocab_size)
    rounding = None if draft.typical_matrix.encoding.bits else packing.Rounding(4 if bits <= 4 else 8)
    return Setup(
        draft,
        runtime,
        False,
        rounding,
        plans.window(draft.context_length, None),
        cache_bytes,
        16,
        checkpoint.config.values,
    )


def _load_draft(setup: Setup, beside: str, vocab_size: int) -> DraftModel:
    backend = assemble(setup, Where(device=beside) if is_gpu(beside) else Where()).backend
    window = min(setup.context_length, backend.limits.longest_text)
    return DraftModel(Engine(backend), window, vocab_size, backend.decode_bytes)


def load_tokenizer(source: Source, *, revision: str | None = None) -> Tokenizer:
    """A model's tokenizer and chat template, without its weights."""
    place = locate(source, revision, weights=False)
    codec = _codec(find_tokenizer(place.folder, place.file, place.choice), None)
    return Tokenizer(PromptEncoder(codec, codec.size))


def has_chat_template(
    source: Source, revision: str | None, weights_file: Source | None, adapter: Source | None
) -> bool:
    """Whether `load` would find one, without loading the weights."""
    place = locate(source, revision, weights_file, weights=False)
    folder = None if adapter is None else _read_adapter(adapter).config.path.parent
    return _codec(find_tokenizer(place.folder, place.file, place.choice), None, folder).template is not None


def read_source_config(source: Source) -> Config:
    """A model's config as Transformers would have it, without loading the model."""
    place = locate(source, weights=False)
    return read_config(place.folder, place.file, place.choice)


def _codec(tokenizer: Path | Config, template: str | None, adapter: Path | None = None) -> Codec:
    if isinstance(tokenizer, Path):
        parts = read_parts(tokenizer)
    else:
        from tokenloom.text.gguf import parts_from_gguf

        parts = parts_from_gguf(tokenizer)
    return (with_adapter(parts, adapter) if adapter else parts).codec(template)
