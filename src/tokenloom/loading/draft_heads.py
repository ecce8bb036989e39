"""Finds a model's drafting head, and adds it to the model's stage if there is room."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tokenloom import models
from tokenloom.backends import Limits
from tokenloom.backends.cpu.backend import CpuStage
from tokenloom.backends.cpu.config import BackendConfig
from tokenloom.backends.cpu.draft_head import StageWithHead
from tokenloom.backends.stages import Stage
from tokenloom.checkpoint import hub, hub_cache
from tokenloom.checkpoint.checkpoint import Checkpoint
from tokenloom.checkpoint.gguf_choice import choose_head
from tokenloom.checkpoint.layout import local_files
from tokenloom.engine.draft_head import HeadDrafter
from tokenloom.errors import ArgumentError, CheckpointError, OutOfMemoryError, TokenloomError, TokenloomWarning
from tokenloom.inputs.sizes import format_bytes
from tokenloom.loading.memory import CacheSize, DeviceMemory
from tokenloom.loading.options import LoadOptions
from tokenloom.loading.sources import ResolvedSource, is_local
from tokenloom.models.architecture import Architecture
from tokenloom.models.draft_head import DraftHead


@dataclass(frozen=True)
class HeadSource:
    """How to read a model's head. One that was `given` as `draft_model` must work, and any other may be left out."""

    read: Callable[[Architecture], DraftHead | None]
    given: bool

    def added_to(self, stages: list[Stage], config: BackendConfig, limits: Limits, memory: DeviceMemory) -> list[Stage]:
        """Returns unloaded stages that have the head. The model's cache is already sized, and loses nothing to it."""
        try:
            if len(stages) == 1 and isinstance(stages[0], CpuStage):
                head = self.read(config.model)
                return [_with_head(head, stages[0].mapped, config, limits, memory)] if head else stages
            if self.given:
                raise ArgumentError(NOT_NATIVE)
        except TokenloomError as error:
            if self.given:
                raise error.within("<opt:draft_model>") from None
            message = f"The model's drafting head is left out, which changes only its speed. {error.marked}"
            warnings.warn(TokenloomWarning(message), stacklevel=5)
        return stages


NOT_NATIVE = "A drafting head needs the whole model on the native back end. Leave it unset, or run on the CPU alone"


def _with_head(head: DraftHead, mapped: bool, config: BackendConfig, limits: Limits, memory: DeviceMemory) -> Stage:
    stage = StageWithHead(config, mapped, head, limits)
    need = stage.head.cache_bytes + stage.head.working_bytes + (0 if mapped else stage.head.weight_bytes)
    if need > (spare := memory.spare - CacheSize(limits.pages, limits.window_pages, limits.states).bytes_in(memory)):
        raise OutOfMemoryError(
            f"It needs {format_bytes(need)} of memory, but only {format_bytes(spare)} is available beside the model "
            f"and its cache. Lower <opt:cache_bytes> or <opt:context_length>"
        )
    stage.head.read_weights(limits, mapped)
    return stage


def drafter_of(backend: object, vocab_size: int) -> HeadDrafter | None:
    return HeadDrafter(backend.head, vocab_size) if isinstance(backend, StageWithHead) else None


def own_head(options: LoadOptions, files: ResolvedSource, checkpoint: Checkpoint) -> HeadSource:
    """The head inside a checkpoint, or else in a GGUF file beside it."""

    def read(model: Architecture) -> DraftHead | None:
        weights = (checkpoint.read_draft_weights or checkpoint.weights.anew)()
        if head := models.family_for(checkpoint.config, weights).draft_head(model):
            return head
        path = _file_beside(options, files) if files.layout[0] == "gguf" else None
        return _from_gguf(path, checkpoint, model) if path else None

    return HeadSource(read, given=False)


def _file_beside(options: LoadOptions, files: ResolvedSource) -> Path | None:
    folder, model = files.file.parent if files.file else files.folder, files.layout[1][0].name
    on_hub = not files.file and not is_local(str(options.source))
    if not (parts := choose_head((on_hub and hub_cache.noted_listing(folder)) or local_files(folder), model)):
        return None
    repository, again = str(options.source).partition(":")[0], options.revision is not None
    return folder / parts[0] if not on_hub or hub.fetch_optional(repository, folder, parts, again) else None


def _from_gguf(path: Path, checkpoint: Checkpoint, model: Architecture) -> DraftHead:
    from tokenloom.checkpoint.gguf import read_draft_file

    family = models.family_for(checkpoint.config, checkpoint.weights.anew())
    weights = read_draft_file(path, family.gguf, type(family), family.config)
    if not (head := models.family_for(checkpoint.config, weights).draft_head(model)):
        raise CheckpointError(f"{path} has no layer to follow this model's {len(model.layers)}. It may be for another")
    return head
