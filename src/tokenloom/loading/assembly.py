"""Assembles the native and torch back ends: places a model's parts, checks that they fit, and loads them."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

from tokenloom.backends import Limits
from tokenloom.backends.cpu.backend import CpuStage
from tokenloom.backends.cpu.config import BackendConfig
from tokenloom.backends.cpu.packing import DEFAULT_GROUP, GRIDS, Rounding
from tokenloom.backends.cpu.runtime import Runtime
from tokenloom.backends.devices import AUTO, CPU, DISK, is_gpu
from tokenloom.backends.stages import PAGE_TOKENS, Chain, Stage
from tokenloom.checkpoint.checkpoint import Checkpoint
from tokenloom.checkpoint.matrix import Matrix
from tokenloom.errors import ArgumentError, TokenloomWarning, mention
from tokenloom.inputs import checks
from tokenloom.loading import memory, placement
from tokenloom.loading.head_outliers import with_head_outliers
from tokenloom.loading.options import ONLY_NATIVE, LoadOptions, check_group_size
from tokenloom.loading.sources import ResolvedSource
from tokenloom.models.architecture import Architecture
from tokenloom.models.inventory import Inventory

# Given a model's unloaded stages, once their cache is sized, and the first one's memory: the stages to load instead.
Amend: TypeAlias = Callable[[list[Stage], BackendConfig, Limits, memory.DeviceMemory], list[Stage]]


class Assembly:
    """A model whose shape and types are settled, and whose weights are unread. `load` also sets `device_map`."""

    def __init__(
        self, options: LoadOptions, checkpoint: Checkpoint, model: Architecture, runtime: Runtime, files: ResolvedSource
    ) -> None:
        settings: object = checkpoint.config.values
        for index, lora in [*enumerate(files.named_loras.values()), (None, files.lora)]:
            if lora:
                from tokenloom.models.lora.apply import adapt

                model, settings = adapt(model, checkpoint.weights, lora, index), (settings, lora.config.values)
        model = model.for_context(options.context_length)
        rounding = _rounding(model.typical_matrix, options.bits, options.group_size)
        rounding = rounding and replace(rounding, many_tokens=model.pooler is not None)
        held = rounding or model.typical_matrix
        self.options, self.vocab_size = options, model.vocab_size
        self.parameters = Inventory(model, model.parts).parameters
        self.bits, self.group_size = held.bits, held.group_size
        self.context_length = options.context_window(model.context_length, not model.positions, model.longest_context)
        if options.context_length is None and checkpoint.pooling and model.pooler:
            self.context_length = min(self.context_length, checkpoint.pooling.longest or self.context_length)
        self.cache_bits = options.cache_bits or (32 if options.exact else 16)
        self.config = BackendConfig(
            runtime, options.exact, rounding, self.context_length, self.cache_bits, model, settings
        )

    def load(self, amend: Amend | None = None) -> Stage | Chain:
        config, options = with_head_outliers(self.config), self.options
        spans = placement.spans(_place(config, options))
        stages = [_stage(config, device, parts, options.backend) for device, parts in spans]
        devices = dict.fromkeys(stage.device for stage in stages)
        pools = [_memory(each, [stage for stage in stages if stage.device == each], options) for each in devices]
        if options.needs_room and not options.cache_bytes:
            size = memory.cache_beside_others(pools, config.context_length, options.reclaimable)
        else:
            size = memory.cache_size(pools, config.context_length, options.cache_bytes)
        limits = Limits(
            step_tokens=min(stage.step_tokens for stage in stages),
            step_rows=min(stage.step_rows for stage in stages),
            pages=size.pages,
            page_tokens=PAGE_TOKENS,
            window=max(stage.window for stage in stages),
            window_pages=size.window_pages,
            states=size.states,
            longest_block=config.longest_block,
        )
        stages = amend(stages, config, limits, pools[0]) if amend else stages
        for stage in stages:
            stage.load(limits)
        places = [DISK if stage.mapped else stage.device for stage in stages]
        self.device_map = placement.to_map(places, [parts for _, parts in spans])
        return stages[0] if len(stages) == 1 else Chain(stages)


def _rounding(stored: Matrix, bits: int | None, group_size: int | None) -> Rounding | None:
    """Returns the quantisation to do while loading, if the options ask for one that the checkpoint allows."""
    if stored.encoding.bits:
        for name, asked, actual in (("bits", bits, stored.bits), ("group_size", group_size, stored.group_size)):
            if asked not in (None, actual):
                raise ArgumentError(
                    f"{mention(name)} is {asked}, but this model is already quantised with {actual}. Leave it unset"
                )
        return None
    if bits is None:
        if group_size is not None:
            raise ArgumentError(
                "<opt:group_size> needs <opt:bits>: it is the number of weights that share a scale when rounded"
            )
        return None
    if bits not in GRIDS:
        checks.refuse("bits", bits, "2, 3, 4 or 8")
    return Rounding(bits, DEFAULT_GROUP if group_size is None else check_group_size(group_size))


def _stage(config: BackendConfig, device: str, parts: range, backend: str | None = None) -> Stage:
    if device == DISK or (device == CPU and backend != "torch"):
        return CpuStage(config, parts, mapped=device == DISK)
    from tokenloom.backends.torch.stage import TorchStage

    return TorchStage(config, device, parts)


def _place(config: BackendConfig, options: LoadOptions) -> list[str]:
    """Returns each part's device."""
    model, parts = config.model, config.model.parts
    if model.pooler:
        if options.backend == "torch":
            raise ArgumentError(ONLY_NATIVE)
        if is_gpu(options.device) or options.device_map:
            warnings.warn(
                TokenloomWarning("Models that embed or rerank run on the CPU, so this one does"), stacklevel=1
            )
        return [CPU] * len(parts)
    if options.device_map is not None:
        devices = placement.from_map(options.device_map, len(model.layers))
        placement.check_together(devices, placement.together(model))
        return devices
    if options.device != AUTO or not (gpus := placement.auto_gpus(options)):
        return [CPU if options.device == AUTO else options.device] * len(parts)
    whole = _stage(config, gpus[0], parts)
    cache = memory.reserved_size(whole, config.context_length, options.cache_bytes)

    def need(held: range) -> int:
        stage = whole if held == parts else _stage(config, gpus[0], held)
        return stage.weight_bytes + cache.bytes_in(stage)

    room = {gpu: placement.budget(options, gpu) - whole.working_bytes for gpu in gpus}
    return placement.fill(parts, placement.together(model), need, room)


def _memory(device: str, stages: Sequence[Stage], options: LoadOptions) -> memory.DeviceMemory:
    """Accounts for one device's memory. If that is short, sets its native stages to map their weights from a file."""
    available, working = placement.budget(options, device), max(stage.working_bytes for stage in stages)
    if native := [stage for stage in stages if isinstance(stage, CpuStage) and not stage.mapped]:
        beside = working + sum(stage.weight_bytes for stage in stages if not isinstance(stage, CpuStage))
        if memory.should_map(sum(stage.weight_bytes for stage in native), available, beside, options.needs_room):
            for stage in native:
                stage.mapped = True
    held = [stage for stage in stages if not stage.mapped]
    advice = "Raise <opt:max_memory>" if device in options.budgets else "Free some"
    if is_gpu(device):
        advice += ", or use <opt:device='auto'> or fewer bits, such as <opt:bits=4>"
    elif held:
        advice += ", or use fewer bits, such as <opt:bits=4>"
    pool = memory.DeviceMemory(
        device,
        available,
        taken=working + sum(stage.weight_bytes for stage in held),
        page_bytes=sum(stage.page_bytes for stage in stages),
        advice=advice,
        window=max(stage.window for stage in stages),
        window_page_bytes=sum(stage.window_page_bytes for stage in stages),
        state_bytes=sum(stage.state_bytes for stage in stages),
    )
    return memory.within_address_space(pool, sum(stage.weight_bytes for stage in stages if stage.mapped))
