"""The safetensors container.

The header is read here because the safetensors package only hands out copies: loading needs file offsets, so that a
tensor can be packed a few rows at a time without a second copy in memory.
"""

import math
from pathlib import Path
from typing import Any

from tokenloom.checkpoint.files import FETCH_AGAIN, parse_object, read_start
from tokenloom.checkpoint.tensor import MappedFile, Tensor, are_counts, check_apart, row_major
from tokenloom.errors import CheckpointError

MAX_HEADER_BYTES = 100_000_000

ELEMENT_TYPES = {
    "F64": ("float64", 8),
    "F32": ("float32", 4),
    "F16": ("float16", 2),
    "BF16": ("bfloat16", 2),
    "F8_E4M3": ("float8_e4m3", 1),
    "F8_E5M2": ("float8_e5m2", 1),
    "F8_E8M0": ("float8_e8m0", 1),
    "BOOL": ("bool", 1),
    **{f"I{bits}": (f"int{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"U{bits}": (f"uint{bits}", bits // 8) for bits in (8, 16, 32, 64)},
}


def _tensor(file: MappedFile, base: int, name: str, entry: Any) -> Tensor:
    fields = entry if isinstance(entry, dict) else {}
    code, shape, offsets = str(fields.get("dtype")), fields.get("shape", ""), fields.get("data_offsets", "")
    if not (are_counts(shape) and are_counts(offsets) and len(offsets) == 2):
        raise CheckpointError(f"{file.path} has a damaged header entry for {name!r}. {FETCH_AGAIN}")
    if code not in ELEMENT_TYPES:
        raise CheckpointError(f"{file.path}: {name!r} has the type {code!r}, which Tokenloom does not read")
    dtype, item_bytes = ELEMENT_TYPES[code]
    begin, end = offsets
    if end - begin != math.prod(shape) * item_bytes:
        raise CheckpointError(f"{file.path} is damaged: the size of {name!r} does not match its shape. {FETCH_AGAIN}")
    data = file.span(name, base + begin, base + end)
    return Tensor(name, file, data, dtype, item_bytes, tuple(shape), row_major(tuple(shape)))


def read_safetensors(path: Path) -> dict[str, Tensor]:
    start, size = read_start(path, 64)
    length = int.from_bytes(start[:8], "little")
    if size > 8 and (start[8:9] != b"{" or length > MAX_HEADER_BYTES):
        raise CheckpointError(f"{path} is not a safetensors file: it starts with {start[:16]!r}. {FETCH_AGAIN}")
    if size <= 8 or 8 + length > size:
        raise CheckpointError(f"{path} is cut off: its {size} bytes do not even hold its header. {FETCH_AGAIN}")
    file = MappedFile(path)
    header = parse_object(file.bytes[8 : 8 + length].tobytes(), f"The header of {path}")
    notes = header.pop("__metadata__", None)
    tensors = {name: _tensor(file, 8 + length, name, entry) for name, entry in header.items()}
    check_apart(path, [(header[name]["data_offsets"][0], len(tensor.data), name) for name, tensor in tensors.items()])
    # safetensors' save_model keeps one name of a tied tensor, and notes the others here.
    notes = notes if isinstance(notes, dict) else {}
    aliases = {name: str(kept) for name, kept in notes.items() if name.endswith(".weight")}
    return {name: tensors[kept] for name, kept in aliases.items() if kept in tensors} | tensors
