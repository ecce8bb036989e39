"""`load`, and the calls that read only a part of a model."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any, ParamSpec, TypeAlias, cast

from tokenloom.backends.cpu.runtime import Runtime, choose_isa
from tokenloom.checkpoint import hub
from tokenloom.checkpoint.checkpoint import Checkpoint, DraftHeadError
from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.files import read_bytes
from tokenloom.checkpoint.folder import ADAPTER_CONFIG, GENERATION_CONFIG
from tokenloom.checkpoint.layout import local_files
from tokenloom.checkpoint.tensor import Tensor
from tokenloom.engine.draft_model import DraftModel
from tokenloom.engine.engine import Engine
from tokenloom.engine.speculation.speculator import Drafter
from tokenloom.errors import ArgumentError, errors_within
from tokenloom.inputs import checks
from tokenloom.loading.abilities import abilities_of, capabilities_of
from tokenloom.loading.assembly import Assembly
from tokenloom.loading.gguf_headers import check_tokenizer
from tokenloom.loading.options import LoadOptions
from tokenloom.loading.placement import check_devices
from tokenloom.loading.routing import read_source
from tokenloom.loading.sources import ResolvedSource, Source, resolve
from tokenloom.model import Model, pipeline_of
from tokenloom.models import has_drafting_heads
from tokenloom.models.architecture import Architecture
from tokenloom.models.inventory import Inventory
from tokenloom.models.reading import read_config
from tokenloom.options import OptionReader
from tokenloom.pipeline.abilities import Abilities
from tokenloom.pipeline.pipeline import Pipeline
from tokenloom.pipeline.prompts import PromptEncoder
from tokenloom.results import ModelInfo
from tokenloom.system import address_space
from tokenloom.text.codec import Codec
from tokenloom.text.compatibility import check_tokenizer_fits, check_vocabulary
from tokenloom.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tokenloom.backends.stages import Chain, Stage
    from tokenloom.backends.transformers.backend import TransformersBackend
    from tokenloom.loading.transformers_assembly import TransformersAssembly

P = ParamSpec("P")
_TextSettings: TypeAlias = tuple[Codec, OptionReader, set[int]]  # with the end tokens
# At 4 bits a draft model is a quarter faster than at 8, and 4% fewer of its drafts are accepted. That pays unless the
# main model has so many times its bytes.
_TINY_DRAFT = 20


def _with_parameters_of(kind: Callable[P, object]) -> Callable[[Any], Callable[P, Model]]:
    """Shows a function to `help` and to type checkers with the parameters of `kind`."""

    def decorate(function: Any) -> Any:
        function.__signature__ = inspect.signature(kind).replace(return_annotation=Model)
        return function

    return decorate


@_with_parameters_of(LoadOptions)
def load(source: Source, **options: Any) -> Model:
    """Loads a hub id, a folder, a file or "ollama:NAME". docs/python.md describes the options."""
    checks.known_names(options, [field.name for field in fields(LoadOptions) if field.kw_only])
    return Model(load_pipeline(LoadOptions(source, **options)))


def load_pipeline(options: LoadOptions, runtime: Runtime | None = None) -> Pipeline:
    """Takes a source to a running model. Whatever can be refused is refused before the weights are read.

    Models that are given one `runtime` take turns on its threads.
    """
    address_space.prepare()
    check_devices(options)
    folder = None
    if options.disk_cache is not None:
        from tokenloom.loading import disk_cache

        folder = disk_cache.open_folder(options)
    runtime = runtime or Runtime(options.thread_count, choose_isa())
    files, checkpoint, described = read_source(options)
    if files.ollama:
        from tokenloom.checkpoint.ollama.parameters import with_parameters

        checkpoint = with_parameters(checkpoint, files.ollama)
    checkpoint = checkpoint.with_generation_of(files.adapter_folder) if files.adapter_folder else checkpoint
    checkpoint.check_generation()
    codec = files.read_codec(checkpoint.tokenizer, options.chat_template)
    assembly = assemble(options, checkpoint, described, runtime, files)
    vocab_size = assembly.vocab_size
    text = _text_settings(options, checkpoint, codec, vocab_size)
    adapted = dict(_adapters_text_settings(options, files, checkpoint, codec, vocab_size))
    draft: Drafter | Assembly | None = None
    try:
        with errors_within("<opt:draft_model>"):
            draft = _read_draft(options, runtime, codec, vocab_size, assembly.parameters * assembly.bits // 8)
        with_head = isinstance(assembly, Assembly) and options.speculate and not draft
        with_head = with_head and has_drafting_heads(checkpoint.config)
    except DraftHeadError:
        with_head = True

    backend: Stage | Chain | TransformersBackend
    if with_head:
        from tokenloom.loading.draft_heads import load_with_head

        backend, draft = load_with_head(assembly, files, checkpoint, codec.control_tokens)
    else:
        backend = assembly.load()
    if draft and not backend.limits.drafting_sequences:
        raise ArgumentError("<opt:draft_model> cannot be used: this model's cache cannot take back a wrong draft")
    if isinstance(draft, Assembly):
        with errors_within("<opt:draft_model>"):
            draft = _load_draft(draft, backend.device.rpartition("+")[2], vocab_size, codec)
    info = ModelInfo(
        family=checkpoint.config.get("model_type"),
        parameters=assembly.parameters,
        vocab_size=vocab_size,
        context_length=assembly.context_length,
        usable_context_length=min(assembly.context_length, backend.limits.longest_text),
        has_chat_template=codec.template is not None,
        bits=assembly.bits,
        group_size=assembly.group_size,
        weight_bytes=backend.weight_bytes,
        decode_bytes=backend.decode_bytes,
        cache_bytes=backend.cache_bytes,
        cache_bits=assembly.cache_bits,
        precision=options.precision,
        backend=backend.name,
        device=backend.device,
        kernels=backend.kernels,
        threads=options.thread_count,
        device_map=assembly.device_map,
        adapters=tuple(adapted),
        capabilities=capabilities_of(checkpoint, assembly, files)
        if isinstance(assembly, Assembly)
        else ("completion",),
    )
    disk = None
    if folder and isinstance(assembly, Assembly):
        disk = disk_cache.open_disk_cache(folder, assembly, cast("Stage | Chain", backend))
    abilities = (
        abilities_of(checkpoint, assembly, files, codec, info) if isinstance(assembly, Assembly) else Abilities()
    )
    pipeline = Pipeline(Engine(backend, draft, backend.states, disk), *text, info, abilities)
    for name, own in adapted.items():
        pipeline.add_adapter(name, *own)
    return pipeline


def _text_settings(options: LoadOptions, checkpoint: Checkpoint, codec: Codec, vocab_size: int) -> _TextSettings:
    reader = OptionReader(vocab_size, checkpoint.generation, options.speculate)
    check_tokenizer_fits(checkpoint, codec, vocab_size)
    return codec, reader, {id for id in checkpoint.end_ids | codec.end_ids if 0 <= id < vocab_size}


def _adapters_text_settings(
    options: LoadOptions, files: ResolvedSource, checkpoint: Checkpoint, codec: Codec, vocab_size: int
) -> Iterator[tuple[str, _TextSettings]]:
    """Reads each named adapter's tokenizer and generation config. Those with the same files share a tokenizer."""
    codecs: dict[tuple[tuple[str, bytes], ...], Codec] = {(): codec}
    for name, lora in files.named_loras.items():
        folder = lora.config.path.parent
        own = checkpoint.with_generation_of(folder)
        own.check_generation()
        names = sorted({*hub.small_files(local_files(folder))} - {ADAPTER_CONFIG, GENERATION_CONFIG})
        if (content := tuple((each, read_bytes(folder / each)) for each in names)) not in codecs:
            codecs[content] = files.read_codec(checkpoint.tokenizer, options.chat_template, folder)
        yield name, _text_settings(options, own, codecs[content], vocab_size)


def assemble(
    options: LoadOptions,
    checkpoint: Checkpoint,
    described: Architecture | Mapping[str, Tensor],
    runtime: Runtime,
    files: ResolvedSource,
) -> "Assembly | TransformersAssembly":
    if isinstance(described, Architecture):
        return Assembly(options, checkpoint, described, runtime, files)
    from tokenloom.loading import transformers_assembly

    return transformers_assembly.TransformersAssembly(options, checkpoint, described)


def _read_draft(
    main: LoadOptions, runtime: Runtime, codec: Codec, vocab_size: int, weight_bytes: int
) -> DraftModel | Assembly | None:
    """Reads and checks the draft model. It shares the main model's threads, and is quantised, as it only guesses."""
    if (given := main.draft_model) is None:
        return None
    if isinstance(given, Model):
        loaded, info = pipeline_of(given), given.info
        loaded.abilities.check_generates()
        check_vocabulary(loaded.codec, info.vocab_size, codec, vocab_size)
        window = info.usable_context_length
        return DraftModel(loaded.engine, window, vocab_size, info.decode_bytes, info.vocab_size, codec.control_tokens)
    files, checkpoint, draft = read_source(LoadOptions(given, backend="native", ignore_own_code=True))
    assert isinstance(draft, Architecture)
    if draft.pooler:
        raise ArgumentError("It embeds or reranks. Choose a model that generates")
    check_vocabulary(files.read_codec(checkpoint.tokenizer), draft.vocab_size, codec, vocab_size)
    tiny = _TINY_DRAFT * Inventory(draft, draft.parts).parameters <= weight_bytes
    rounded = None if draft.typical_matrix.encoding.bits else 8 if tiny else 4
    return Assembly(LoadOptions(given, bits=rounded, cache_bytes=main.cache_bytes), checkpoint, draft, runtime, files)


def _load_draft(draft: Assembly, device: str, vocab_size: int, codec: Codec) -> DraftModel:
    draft.options = replace(draft.options, device=device)
    backend = draft.load()
    window = min(draft.context_length, backend.limits.longest_text)
    return DraftModel(Engine(backend), window, vocab_size, backend.decode_bytes, draft.vocab_size, codec.control_tokens)


def load_tokenizer(source: Source, *, revision: str | None = None) -> Tokenizer:
    """Loads a model's tokenizer and chat template, without its weights."""
    codec = resolve(source, revision, weights=False, check_gguf=check_tokenizer).read_codec()
    return Tokenizer(PromptEncoder(codec, codec.size))


def has_chat_template(
    source: Source, revision: str | None, weights_file: Source | None, adapter: Source | None
) -> bool:
    """Whether `load` would find a chat template. The weights are not read."""
    return resolve(source, revision, weights_file, adapter, weights=False).read_codec().template is not None


def read_source_config(source: Source, revision: str | None = None) -> Config:
    """Reads a model's config as Transformers would have it, without loading the model."""
    files = resolve(source, revision, weights=False)
    return read_config(files.folder, files.file, files.choice)
