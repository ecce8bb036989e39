"""Which device each part of a model goes to. The parts are the embedding, each layer, and the head."""

import re
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby

from tokenloom.backends.devices import CPU
from tokenloom.errors import ArgumentError
from tokenloom.inputs import checks
from tokenloom.models.architecture import Architecture, Attention


def spans(devices: Sequence[str]) -> list[tuple[str, range]]:
    """Groups each part's device into runs of consecutive parts, which become stages."""
    runs = [(device, [part for part, _ in run]) for device, run in groupby(enumerate(devices), lambda pair: pair[1])]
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


def check_together(devices: Sequence[str], runs: Sequence[range]) -> None:
    for run in runs:
        if (apart := next((part for part in run if devices[part] != devices[run[0]]), None)) is not None:
            first, last = run[0] - 1, run[-1] - 1
            raise ArgumentError(
                f"<opt:device_map> puts layer {first} on {devices[run[0]]} and layer {apart - 1} on {devices[apart]}, "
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
    devices, stop = [CPU] * len(parts), parts.stop
    for gpu, size in room.items():
        starts = [part for part in range(stop) if not any(part in run[1:] for run in runs)]
        fitting = starts[bisect_left(starts, True, key=lambda start: need(range(start, stop)) <= size) :]
        if fitting and stop > 1:  # a GPU is no use for the embedding alone
            devices[fitting[0] : stop] = [gpu] * (stop - fitting[0])
            stop = fitting[0]
    return devices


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


def to_map(devices: Sequence[str], runs: Sequence[range]) -> dict[str, str]:
    """Returns the `device_map` that puts each run of parts on its device."""
    if len(devices) == 1:
        return {"": devices[0]}
    head, layers = runs[-1][-1], {}
    for device, parts in zip(devices, runs, strict=True):
        first, last = max(parts[0], 1) - 1, min(parts[-1], head - 1) - 1
        if first <= last:
            layers[str(first) if first == last else f"{first}-{last}"] = device
    return {"embedding": devices[0], **layers, "head": devices[-1]}
