"""Places a described model on its devices, checks that it fits, and loads it."""

from collections.abc import Iterable, Sequence

from tokenloom.backends import Limits, Running, memory, placement
from tokenloom.backends.cpu.backend import CpuStage
from tokenloom.backends.devices import AUTO, CPU, DISK, Where, is_gpu
from tokenloom.backends.head_outliers import with_head_outliers
from tokenloom.backends.placement import Span
from tokenloom.backends.setup import Setup
from tokenloom.backends.stages import Chain, Stage


def _torch_stage(setup: Setup, span: Span) -> Stage:
    from tokenloom.backends.torch.stage import TorchStage

    return TorchStage(setup, span.device, span.parts)


def _fill_gpus(setup: Setup, where: Where, gpus: Sequence[str]) -> list[str]:
    parts = setup.model.parts
    whole = _torch_stage(setup, Span(gpus[0], parts))
    cache = memory.reserved_size(whole, setup.context_length, setup.cache_bytes)

    def need(held: range) -> int:
        stage = whole if held == parts else _torch_stage(setup, Span(gpus[0], held))
        return stage.weight_bytes + cache.bytes_in(stage)

    room = {gpu: where.budget(gpu) - whole.working_bytes for gpu in gpus}
    return placement.fill(parts, placement.together(setup.model), need, room)


def _place(setup: Setup, where: Where) -> list[Span]:
    if where.device_map is not None:
        devices = placement.from_map(where.device_map, len(setup.model.layers))
        placement.check_together(devices, placement.together(setup.model))
        return placement.spans(devices)
    if where.device == AUTO and (gpus := where.gpus()):
        return placement.spans(_fill_gpus(setup, where, gpus))
    return [Span(CPU if where.device == AUTO else where.device, setup.model.parts)]


def _pool(device: str, stages: Sequence[Stage], where: Where) -> memory.Pool:
    """Decides, for the host, whether its native weights are mapped from a file."""
    budgeted = device in (where.budgets or ())
    available, working = where.budget(device), max(stage.working_bytes for stage in stages)
    held = [stage for stage in stages if not (isinstance(stage, CpuStage) and stage.mapped)]
    if is_gpu(device):
        way_out = ", or use <opt:device='auto'> or fewer bits, such as <opt:bits=4>"
    else:
        native = [stage for stage in held if isinstance(stage, CpuStage)]
        others = [stage for stage in held if stage not in native]
        beside = working + sum(stage.weight_bytes for stage in others)
        if native and memory.should_map(sum(stage.weight_bytes for stage in native), available, beside):
            for stage in native:
                stage.mapped = True
            held = others
        way_out = ", or use fewer bits, such as <opt:bits=4>" if held else ""
    return memory.Pool(
        device,
        available,
        taken=working + sum(stage.weight_bytes for stage in held),
        page_bytes=sum(stage.page_bytes for stage in stages),
        way_out=("Raise <opt:max_memory>" if budgeted else "Free some") + way_out,
        window=max(stage.window for stage in stages),
        window_page_bytes=sum(stage.window_page_bytes for stage in stages),
        state_bytes=sum(stage.state_bytes for stage in stages),
    )


def _joined(names: Iterable[str]) -> str:
    return "+".join(dict.fromkeys(names))


def assemble(setup: Setup, where: Where) -> Running:
    setup = with_head_outliers(setup)
    spans = _place(setup, where)
    stages = [
        _torch_stage(setup, span)
        if is_gpu(span.device) or (span.device == CPU and where.backend == "torch")
        else CpuStage(setup, span.parts, mapped=span.device == DISK)
        for span in spans
    ]
    sharing: dict[str, list[Stage]] = {}
    for span, stage in zip(spans, stages, strict=True):
        sharing.setdefault(CPU if span.device == DISK else span.device, []).append(stage)
    pools = [_pool(device, sharers, where) for device, sharers in sharing.items()]
    size = memory.cache_size(pools, setup.context_length, setup.cache_bytes)
    limits = Limits(
        step_tokens=min(stage.step_tokens for stage in stages),
        step_rows=min(stage.step_rows for stage in stages),
        pages=size.pages,
        page_tokens=memory.PAGE_TOKENS,
        window=max(stage.window for stage in stages),
        window_pages=size.window_pages,
        states=size.states,
    )
    for stage in stages:
        stage.load(limits)
    placed = [
        span._replace(device=DISK) if isinstance(stage, CpuStage) and stage.mapped else span
        for span, stage in zip(spans, stages, strict=True)
    ]
    return Running(
        backend=stages[0] if len(stages) == 1 else Chain(stages),
        name=_joined(stage.backend for stage in stages),
        device=_joined(sharing),
        device_map=placement.to_map(placed),
        kernels=_joined(stage.kernels for stage in stages),
        weight_bytes=sum(stage.weight_bytes for stage in stages),
        cache_bytes=sum(map(size.bytes_in, stages)),
    )
