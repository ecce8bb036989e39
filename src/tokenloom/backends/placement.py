"""Which device each part of a model goes to. The parts are the embedding, each layer, and the head."""

import re
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from tokenloom import checks
from tokenloom.backends.devices import CPU
from tokenloom.errors import ArgumentError


class Span(NamedTuple):
    device: str
    parts: range


class Need(NamedTuple):
    """What a part takes on a GPU: its own bytes, cache included, and any that it shares with the embedding."""

    bytes: int
    tied: int = 0


def spans(devices: Sequence[str]) -> list[Span]:
    runs = [(device, [part for part, _ in run]) for device, run in groupby(enumerate(devices), lambda pair: pair[1])]
    return [Span(device, range(parts[0], parts[-1] + 1)) for device, parts in runs]


def fill(needs: Sequence[Need], room: Mapping[str, int]) -> list[str]:
    """Each part's device. A card that holds the whole model gets it. Else cards are filled in turn from the head.

    The head is the largest matrix and lets the card sample, while the embedding costs the CPU only a look-up. So the
    CPU gets the start of the model, and a step crosses once to each card.
    """
    whole = sum(need.bytes for need in needs) - needs[-1].tied
    if card := next((card for card, size in room.items() if size >= whole), None):
        return [card] * len(needs)
    devices, part = [CPU] * len(needs), len(needs) - 1
    for card, size in room.items():
        # A card is no use for the embedding alone, or for what lies before a layer that the CPU runs.
        while part >= 0 and needs[part].bytes <= size and (part or card in devices):
            size -= needs[part].bytes
            devices[part] = card
            part -= 1
    return devices


def _parts_named(key: object, layers: int) -> range:
    if key in ("embedding", "head"):
        return range(1) if key == "embedding" else range(layers + 1, layers + 2)
    text = key if isinstance(key, str) else str(key) if type(key) is int and abs(key) < 10**9 else ""
    if not (match := re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", text)):
        checks.refuse(
            "a key of device_map", key, "'embedding', 'head', a layer such as 3 or '0-15', or '' for the rest"
        )
    first, last = int(match[1]), int(match[2] or match[1])
    if not first <= last < layers:
        raise ArgumentError(f"device_map names the layers {text!r}, but this model's are 0 to {layers - 1}")
    return range(first + 1, last + 2)


def from_map(device_map: Mapping[object, str], layers: int) -> list[str]:
    """Each part's device. Unless they are named, or there is a rest, the ends go with the layers beside them."""
    named: dict[int, str] = {}
    for key, device in device_map.items():
        for part in () if key == "" else _parts_named(key, layers):
            if named.setdefault(part, device) != device:
                raise ArgumentError(f"device_map puts layer {part - 1} on both {named[part]} and {device}")
    if "" in device_map:
        return [named.get(part, device_map[""]) for part in range(layers + 2)]
    if missing := [layer for layer in range(layers) if layer + 1 not in named]:
        raise ArgumentError(
            f"device_map leaves out {len(missing)} of this model's {layers} layers, from layer {missing[0]}. "
            "Name them, or give '' a device for the rest"
        )
    return [named.get(part) or named[min(max(part, 1), layers)] for part in range(layers + 2)]


def to_map(placed: Sequence[Span]) -> dict[str, str]:
    """In the form that `from_map` reads."""
    if len(placed) == 1:
        return {"": placed[0].device}
    head = placed[-1].parts[-1]
    layers = {}
    for device, parts in placed:
        first, last = max(parts[0], 1) - 1, min(parts[-1], head - 1) - 1
        if first <= last:
            layers[str(first) if first == last else f"{first}-{last}"] = device
    return {"embedding": placed[0].device, **layers, "head": placed[-1].device}
