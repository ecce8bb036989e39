"""Finds a model's drafting head, and adds it to the model's stage if there is room."""

import warnings
from collections.abc import Collection
from pathlib import Path

from tokenloom import models
from tokenloom.backends import Limits
from tokenloom.backends.cpu.backend import CpuStage
from tokenloom.backends.cpu.config import BackendConfig
from tokenloom.backends.cpu.draft_head import StageWithHead
from tokenloom.backends.stages import Chain, Stage
from tokenloom.checkpoint import hub, hub_cache
from tokenloom.checkpoint.checkpoint import Checkpoint
from tokenloom.checkpoint.gguf_choice import ASSISTANT, choose_head
from tokenloom.checkpoint.layout import local_files
from tokenloom.engine.draft_head import HeadDrafter
from tokenloom.errors import ArgumentError, CheckpointError, OutOfMemoryError, TokenloomError, TokenloomWarning
from tokenloom.inputs.sizes import format_bytes
from tokenloom.loading.assembly import Assembly
from tokenloom.loading.memory import CacheSize, DeviceMemory
from tokenloom.loading.options import LoadOptions
from tokenloom.loading.sources import ResolvedSource, Source, is_local, resolve
from tokenloom.model import Model
from tokenloom.models.architecture import Architecture
from tokenloom.models.draft_head import DraftHead
from tokenloom.models.reading import read_checkpoint

_NOT_NATIVE = "This is a drafting head, which needs the whole model on the native back end. Leave it unset"


def load_with_head(
    assembly: object, files: ResolvedSource, checkpoint: Checkpoint, special_ids: Collection[int]
) -> tuple[Stage | Chain, HeadDrafter | None]:
    """Loads a model with the head that `draft_model` names, which must work, or else with its own, if that does."""
    if not isinstance(assembly, Assembly):
        raise ArgumentError(_NOT_NATIVE).within("<opt:draft_model>")
    given = assembly.options.draft_model
    assert not isinstance(given, Model)

    def add_head(stages: list[Stage], config: BackendConfig, limits: Limits, memory: DeviceMemory) -> list[Stage]:
        try:
            if len(stages) == 1 and isinstance(stages[0], CpuStage):
                model = config.model
                head = _given(given, checkpoint, model) if given else _own(assembly.options, files, checkpoint, model)
                return [_with_head(head, stages[0].mapped, config, limits, memory)] if head else stages
            if given:
                raise ArgumentError(_NOT_NATIVE)
        except TokenloomError as error:
            if given:
                raise error.within("<opt:draft_model>") from None
            message = f"The model's drafting head is left out, which changes only its speed. {error.marked}"
            warnings.warn(TokenloomWarning(message), stacklevel=6)
        return stages

    backend = assembly.load(add_head)
    if not isinstance(backend, StageWithHead):
        return backend, None
    return backend, HeadDrafter(backend.head, assembly.vocab_size, special_ids)


def _with_head(head: DraftHead, mapped: bool, config: BackendConfig, limits: Limits, memory: DeviceMemory) -> Stage:
    """The model's cache is already sized, and loses nothing to the head."""
    stage = StageWithHead(config, mapped, head, limits)
    need = stage.head.cache_bytes + stage.head.working_bytes + (0 if mapped else stage.head.weight_bytes)
    if need > (spare := memory.spare - CacheSize(limits.pages, limits.window_pages, limits.states).bytes_in(memory)):
        raise OutOfMemoryError(
            f"It needs {format_bytes(need)} of memory, but only {format_bytes(spare)} is available beside the model "
            f"and its cache. Lower <opt:cache_bytes> or <opt:context_length>"
        )
    stage.head.read_weights(limits, mapped)
    return stage


def _own(options: LoadOptions, files: ResolvedSource, checkpoint: Checkpoint, model: Architecture) -> DraftHead | None:
    """Reads the head inside a checkpoint, or else in a GGUF file beside it."""
    weights = (checkpoint.read_draft_weights or checkpoint.weights.anew)()
    if head := models.family_for(checkpoint.config, weights).draft_head(model):
        return head
    path = file_beside(options, files) if files.layout[0] == "gguf" else None
    return _from_gguf(path, checkpoint, model) if path else None


def file_beside(options: LoadOptions, files: ResolvedSource) -> Path | None:
    folder, model = files.file.parent if files.file else files.folder, files.layout[1][0].name
    on_hub = not files.file and not is_local(str(options.source))
    if not (parts := choose_head((on_hub and hub_cache.noted_listing(folder)) or local_files(folder), model)):
        return None
    repository = str(options.source).partition(":")[0]
    return folder / parts[0] if not on_hub or hub.fetch_optional(repository, folder, parts) else None


def _given(source: Source, checkpoint: Checkpoint, model: Architecture) -> DraftHead:
    if not models.has_drafting_heads(checkpoint.config):
        raise ArgumentError(f"{source} is a drafting head for another family. Give a smaller model of this one")
    files = resolve(source)
    if files.layout[0] == "gguf":
        return _from_gguf(files.layout[1][0], checkpoint, model)
    return _assistant(read_checkpoint(files.folder, files.file), model)


def _assistant(checkpoint: Checkpoint, model: Architecture) -> DraftHead:
    from tokenloom.models.gemma4_assistant import Gemma4Assistant

    return Gemma4Assistant(checkpoint).draft_head(model)


def _from_gguf(path: Path, checkpoint: Checkpoint, model: Architecture) -> DraftHead:
    """Reads an assistant, or a file that has only the block that follows the model's."""
    from tokenloom.checkpoint import gguf
    from tokenloom.models.gemma4_assistant import Gemma4Assistant

    family = models.family_for(checkpoint.config, checkpoint.weights.anew())
    if not family.draft_names:
        file = gguf.read_parts(path, [ASSISTANT])
        return _assistant(gguf.checkpoint_of(file, {ASSISTANT: Gemma4Assistant}), model)
    weights = gguf.draft_weights(type(family), family.config, gguf.read_parts(path, [family.gguf]))
    if not (head := models.family_for(checkpoint.config, weights).draft_head(model)):
        raise CheckpointError(f"{path} has no layer to follow this model's {len(model.layers)}. It may be for another")
    return head
