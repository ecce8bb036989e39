"""Which devices can be used, and which each part of a model goes to: the embedding, each layer and the head."""

import re
import shutil
import warnings
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby

from tokenloom.backends import devices
from tokenloom.backends.devices import AUTO, CPU, INSTALL_TORCH, is_gpu
from tokenloom.errors import ArgumentError, mention
from tokenloom.inputs import checks
from tokenloom.inputs.sizes import format_bytes
from tokenloom.loading.options import LoadOptions
from tokenloom.models.architecture import Architecture, Attention
from tokenloom.system import host


def check_devices(options: LoadOptions) -> None:
    """Refuses a device that is absent, or that the back end cannot use."""
    backend, mapped = options.backend, options.device_map
    used = {options.device} if mapped is None else set(mapped.values())
    if backend == "native" and (gpus := sorted(filter(is_gpu, {*used, *options.budgets}))):
        raise ArgumentError(f"<opt:backend='native'> runs only on the CPU, not on {gpus[0]}. Leave <opt:backend> unset")
    if backend in ("torch", "transformers") and not devices.has_torch():
        raise ArgumentError(f"<opt:backend={backend!r}> needs PyTorch. {INSTALL_TORCH}")
    for each in sorted(used):
        _check_present("device" if mapped is None else "device_map", each)
    for each in filter(is_gpu, options.budgets):
        _check_present("max_memory", each)
        if options.device != AUTO and each not in used:
            raise ArgumentError(
                f"<opt:max_memory> has a budget for {each}, which is not in use. Set <opt:device='auto'>"
            )


def _check_present(name: str, device: str) -> None:
    if not is_gpu(device) or int(device.removeprefix("cuda:")) < (count := devices.gpu_count()):
        return
    if not devices.has_torch():
        raise ArgumentError(f"{mention(name)} names {device}, and GPUs need PyTorch. {INSTALL_TORCH}. Or use the CPU")
    if count:
        gpus = ", ".join(f"cuda:{i} ({format_bytes(devices.free_memory(f'cuda:{i}'))} free)" for i in range(count))
        raise ArgumentError(
            f"{mention(name)} names {device}, but the GPUs are {gpus}. Choose one of those, or <opt:device='auto'>"
        )
    import torch

    why = (
        "PyTorch finds no GPU. Check the driver and CUDA_VISIBLE_DEVICES"
        if torch.backends.cuda.is_built()  # type: ignore[no-untyped-call]
        else f"PyTorch {torch.__version__} is built without CUDA. Install a CUDA build"
    )
    raise ArgumentError(f"{mention(name)} names {device}, but {why}, or use <opt:device='cpu'> or 'auto'")


def auto_gpus(options: LoadOptions) -> list[str]:
    """Returns the GPUs that `device="auto"` fills, in order."""
    if options.backend == "native":
        return []
    if options.budgets:
        return list(filter(is_gpu, options.budgets))
    count = devices.gpu_count()
    if not count and shutil.which("nvidia-smi"):
        warnings.warn(f"Running on the CPU, as no GPU can be reached through PyTorch. {INSTALL_TORCH}", stacklevel=6)
    return [f"cuda:{index}" for index in range(count)]


def budget(options: LoadOptions, device: str) -> int:
    """Returns the bytes that a model may take on a device."""
    free = devices.free_memory(device) if is_gpu(device) else host.available_memory()
    given = options.budgets.get(device, free)
    if given > free and is_gpu(device):
        raise ArgumentError(
            f"<opt:max_memory> gives {device} {format_bytes(given)}, but it has only {format_bytes(free)} free. "
            "Lower it, or leave it unset"
        )
    return min(given, free)


def spans(places: Sequence[str]) -> list[tuple[str, range]]:
    """Groups each part's device into runs of consecutive parts, which become stages."""
    runs = [(device, [part for part, _ in run]) for device, run in groupby(enumerate(places), lambda pair: pair[1])]
    return [(device, range(parts[0], parts[-1] + 1)) for device, parts in runs]


def together(model: Architecture) -> list[range]:
    """Returns the runs of parts that no stage may split: from a layer whose KV cache is shared to its last reader."""
    parts = {layer.mixer: part for part, layer in enumerate(model.layers, 1)}
    last = {parts[mixer.source]: part for mixer, part in parts.items() if isinstance(mixer, Attention) and mixer.source}
    runs: list[range] = []
    for source, reader in sorted(last.items()):
        earlier = runs.pop() if runs and source in runs[-1] else range(source, source)
        runs.append(range(earlier.start, max(earlier.stop, reader + 1)))
    return runs


def check_together(places: Sequence[str], runs: Sequence[range]) -> None:
    for run in runs:
        if (apart := next((part for part in run if places[part] != places[run[0]]), None)) is not None:
            first, last = run[0] - 1, run[-1] - 1
            raise ArgumentError(
                f"<opt:device_map> puts layer {first} on {places[run[0]]} and layer {apart - 1} on {places[apart]}, "
                f"but layers {first} to {last} share a cache. Give '{first}-{last}' one device"
            )


def fill(parts: range, runs: Sequence[range], need: Callable[[range], int], room: Mapping[str, int]) -> list[str]:
    """Chooses each part's device: one GPU that holds the whole model, or else each GPU in turn, from the head down.

    The head is the largest matrix and lets the GPU sample, while the embedding costs the CPU only a look-up. So the
    CPU gets the start of the model, and a step crosses once to each GPU. `need` is what a stage would take on a GPU,
    which is not a sum over its parts: they may share tables. None of `runs` is divided.
    """
    whole = need(parts)
    if gpu := next((gpu for gpu, size in room.items() if size >= whole), None):
        return [gpu] * len(parts)
    places, stop = [CPU] * len(parts), parts.stop
    for gpu, size in room.items():
        starts = [part for part in range(stop) if not any(part in run[1:] for run in runs)]
        fitting = starts[bisect_left(starts, True, key=lambda start: need(range(start, stop)) <= size) :]
        if fitting and stop > 1:  # a GPU is no use for the embedding alone
            places[fitting[0] : stop] = [gpu] * (stop - fitting[0])
            stop = fitting[0]
    return places


def _parts_named(key: object, layers: int) -> range:
    if key in ("embedding", "head"):
        return range(1) if key == "embedding" else range(layers + 1, layers + 2)
    text = key if isinstance(key, str) else str(key) if type(key) is int and abs(key) < 10**9 else ""
    if not (match := re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", text)):
        checks.refuse(
            "a key of <opt:device_map>", key, "'embedding', 'head', a layer such as 3 or '0-15', or '' for the rest"
        )
    first, last = int(match[1]), int(match[2] or match[1])
    if not first <= last < layers:
        raise ArgumentError(f"<opt:device_map> names the layers {text!r}, but this model's are 0 to {layers - 1}")
    return range(first + 1, last + 2)


def from_map(device_map: Mapping[object, str], layers: int) -> list[str]:
    """Returns each part's device. An unnamed embedding or head goes with "", or else with the layer beside it."""
    named: dict[int, str] = {}
    for key, device in device_map.items():
        for part in () if key == "" else _parts_named(key, layers):
            if named.setdefault(part, device) != device:
                raise ArgumentError(f"<opt:device_map> puts layer {part - 1} on both {named[part]} and {device}")
    if "" in device_map:
        return [named.get(part, device_map[""]) for part in range(layers + 2)]
    if missing := [layer for layer in range(layers) if layer + 1 not in named]:
        raise ArgumentError(
            f"<opt:device_map> leaves out {len(missing)} of this model's {layers} layers, from layer {missing[0]}. "
            "Name them, or give '' a device for the rest"
        )
    return [named.get(part) or named[min(max(part, 1), layers)] for part in range(layers + 2)]


def to_map(places: Sequence[str], runs: Sequence[range]) -> dict[str, str]:
    """Returns the `device_map` that puts each run of parts on its device."""
    if len(places) == 1:
        return {"": places[0]}
    head, layers = runs[-1][-1], {}
    for device, parts in zip(places, runs, strict=True):
        first, last = max(parts[0], 1) - 1, min(parts[-1], head - 1) - 1
        if first <= last:
            layers[str(first) if first == last else f"{first}-{last}"] = device
    return {"embedding": places[0], **layers, "head": places[-1]}
