"""Writes safetensors files a piece of a tensor at a time."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy.typing as npt

from tokenloom.checkpoint.safetensors import ELEMENT_TYPES
from tokenloom.quantizer.calibration import StepProgress
from tokenloom.quantizer.workspace import write_file

SHARD_BYTES = 4_000_000_000
_CODES = {dtype: code for code, (dtype, _) in ELEMENT_TYPES.items()}


@dataclass(frozen=True)
class TensorEntry:
    dtype: str
    item_bytes: int
    shape: tuple[int, ...]
    chunks: Callable[[], Iterator[npt.NDArray[Any]]]  # contiguous, in row-major order

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.item_bytes


def json_bytes(value: object) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()


def _divide(entries: Mapping[str, TensorEntry]) -> list[dict[str, TensorEntry]]:
    """Divides the tensors into shards, keeping each layer's together."""
    shards, size, last = [dict[str, TensorEntry]()], 0, ""
    for name in sorted(entries):
        layer = name.rpartition(".")[0]
        if size and layer != last and size + entries[name].bytes > SHARD_BYTES:
            shards.append({})
            size = 0
        shards[-1][name] = entries[name]
        size, last = size + entries[name].bytes, layer
    return shards


def _contents(entries: Mapping[str, TensorEntry], wrote: Callable[[], None]) -> Iterator[Any]:
    names = sorted(entries, key=lambda name: -entries[name].item_bytes)  # which keeps every tensor aligned
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name in names:
        entry = entries[name]
        header[name] = {
            "dtype": _CODES[entry.dtype],
            "shape": entry.shape,
            "data_offsets": [offset, offset + entry.bytes],
        }
        offset += entry.bytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for name in names:
        yield from entries[name].chunks()
        wrote()


def write_shards(folder: Path, entries: Mapping[str, TensorEntry], progress: StepProgress) -> None:
    shards, done = _divide(entries), iter(range(1, len(entries) + 1))
    files = [f"model-{index:05}-of-{len(shards):05}.safetensors" for index in range(1, len(shards) + 1)]
    progress(0, len(entries))
    for file, shard in zip(files if len(shards) > 1 else ["model.safetensors"], shards, strict=True):
        write_file(folder / file, _contents(shard, lambda: progress(next(done), len(entries))))
    if len(shards) > 1:
        index = {
            "metadata": {"total_size": sum(entry.bytes for entry in entries.values())},
            "weight_map": {name: file for file, shard in zip(files, shards, strict=True) for name in shard},
        }
        write_file(folder / "model.safetensors.index.json", [json_bytes(index)])
