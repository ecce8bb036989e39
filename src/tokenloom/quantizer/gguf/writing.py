"""Writes a GGUF file with the gguf package, a run of rows at a time."""

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import gguf
import numpy as np

from tokenloom.checkpoint.gguf_types import TYPES, TensorType
from tokenloom.quantizer.calibration import StepProgress

NUMBERS = {kind.number: kind for kind in TYPES.values() if kind.number}
_CODES = {kind.name: code for code, kind in TYPES.items()}
_ARCHITECTURE = "general.architecture"


@dataclass(frozen=True)
class GgufEntry:
    """A tensor to write. The package takes it for an array, by its `nbytes` and `tofile`."""

    type: TensorType
    shape: tuple[int, ...]
    chunks: Callable[[], Iterable[Any]]  # contiguous, in row-major order

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) // self.type.block * self.type.block_bytes

    def tofile(self, file: BinaryIO) -> None:
        written = sum(map(file.write, self.chunks()))
        assert written == self.nbytes


def _usual_types(value: Any) -> list[int]:
    """llama.cpp wants its counts unsigned, and the package would make them signed."""
    if isinstance(value, list):
        return [gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.get_type(value[0])]
    return [gguf.GGUFValueType.UINT32 if type(value) is int and value >= 0 else gguf.GGUFValueType.get_type(value)]


def _encoded(value: Any) -> Any:
    if isinstance(value, list):
        return [_encoded(each) for each in value]
    return value.encode(errors="surrogateescape") if isinstance(value, str) else value


def write_gguf(
    path: Path,
    metadata: Mapping[str, Any],
    tensors: Mapping[str, GgufEntry],
    progress: StepProgress,
    value_types: Mapping[str, Sequence[int]] = {},
) -> None:
    """`value_types` are those that a key had in the file that it is copied from."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, metadata[_ARCHITECTURE])
    for key, value in metadata.items():
        if key != _ARCHITECTURE and value not in (None, []):
            kinds = map(gguf.GGUFValueType, value_types.get(key, [])[:2] or _usual_types(value))
            writer.add_key_value(key, _encoded(value), *kinds)
    for name, entry in tensors.items():
        kind = gguf.GGMLQuantizationType(_CODES[entry.type.name])
        writer.add_tensor_info(name, entry.shape, np.dtype(np.float32), entry.nbytes, kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        done, total = 0, sum(entry.nbytes for entry in tensors.values())
        for entry in tensors.values():
            progress(done, total)
            writer.write_tensor_data(entry)  # type: ignore[arg-type]
            done += entry.nbytes
        writer.flush()
        os.fsync((writer.fout or [])[0].fileno())
    finally:
        writer.close()
    progress(total, total)
