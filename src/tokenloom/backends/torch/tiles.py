"""Reads the native back end's tiles (docs/weights.md) into tensors.

Every matrix reaches a device this way, so each format is read, and each weight rounded, in one place only.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from tokenloom.backends.torch.packed import STEP, Packed, PackedFormat, Planes, code_planes
from tokenloom.backends.torch.transfer import from_bytes
from tokenloom.backends.torch.unpacking import planes_in_group

_LANES = 16
# For each width, the pieces of a step's quads: (quad, from which bit of the code, bits, plane, at which bit).
_FIELDS = {
    1: [(quad, 0, 1, 0, quad) for quad in range(4)],
    2: [(quad, 0, 2, 0, 2 * quad) for quad in range(4)],
    3: [(0, 0, 3, 0, 0), (1, 0, 3, 0, 3), (2, 0, 2, 0, 6), (2, 2, 1, 1, 3), (3, 0, 3, 1, 0)],
    4: [(quad, 0, 4, quad // 2, quad % 2 * 4) for quad in range(4)],
    5: [(0, 0, 5, 0, 0), (1, 2, 3, 0, 5), (1, 0, 2, 2, 0), (2, 0, 5, 1, 0), (3, 2, 3, 1, 5), (3, 0, 2, 2, 2)],
    6: [*((quad, 0, 6, quad, 0) for quad in range(3)), *((3, 2 * plane, 2, plane, 6) for plane in range(3))],
    8: [(quad, 0, 8, quad, 0) for quad in range(4)],
}


def format_of(layout: Mapping[str, Any]) -> PackedFormat:
    sub_steps = (layout.get("sub_block") or 0) // STEP
    sub_bias = 2 ** (layout["small_bits"] - 1) if sub_steps and layout["offset"] == "centre" else 0
    has_table, coding = layout.get("table") is not None or bool(layout.get("e4m3")), layout.get("coding", "plain")
    return PackedFormat(
        layout["bits"], layout["group"] // STEP, sub_steps, sub_bias, layout["offset"], has_table, coding
    )


def _number(layout: Mapping[str, Any]) -> torch.dtype:
    return torch.uint8 if layout["number"] == "e4m3" else getattr(torch, layout["number"])


def _code_bytes(layout: Mapping[str, Any], steps: int) -> int:
    """Returns the size of the codes in that many steps of one row."""
    f, book = format_of(layout), layout.get("codebook")
    if f.coding == "plain":
        return steps * STEP * f.bits // 8
    entries = 0 if book is None else memoryview(book).nbytes // 4
    return steps // f.group_steps * 4 * planes_in_group(f.coding, entries, has_signs=f.bits > 1)


def packed_bytes(layout: Mapping[str, Any]) -> int:
    """Returns a packed matrix's size on a device, where zero points and plain sub-scales take a byte each."""
    f, steps = format_of(layout), -(-layout["columns"] // STEP)
    number = _number(layout).itemsize
    per_group = number + {"centre": 0, "zero_point": 1, "minimum": number}[f.offset]
    subs = f.sub_steps and f.group_steps // f.sub_steps * (2 if f.offset == "minimum" else 1)
    per_group += subs if f.coding == "plain" else subs // 2
    return int(layout["rows"] * (_code_bytes(layout, steps) + -(-steps // f.group_steps) * per_group))


def read_floats(data: Tensor, layout: Mapping[str, Any]) -> Tensor:
    """Reads the bytes of float tiles as [rows, columns]. With a factor, they become float32."""
    tiles, pair = -(-layout["rows"] // _LANES), 2 if layout["number"] == "bfloat16" else 1
    values = data.view(getattr(torch, layout["number"])).view(tiles, -1, _LANES, pair).transpose(1, 2)
    values = values.reshape(tiles * _LANES, -1)[: layout["rows"], : layout["columns"]]
    return values if layout.get("factor", 1) == 1 else values.float() * layout["factor"]


@lru_cache(64)
def _table(data: bytes, stored: torch.dtype, device: torch.device) -> Tensor:
    """Uploads a table once for all the matrices that have it: as float32, unless it is a codebook's words."""
    values = from_bytes(data, stored)
    return (values if stored == torch.int32 else values.float()).to(device)


def _shared_planes(layout: Mapping[str, Any], device: torch.device) -> dict[str, Tensor | None]:
    def upload(name: str, stored: torch.dtype) -> Tensor | None:
        return None if layout.get(name) is None else _table(bytes(layout[name]), stored, device)

    def e4m3(is_used: object) -> Tensor | None:
        return _table(bytes(range(256)), torch.float8_e4m3fn, device) if is_used else None

    tables = e4m3(layout.get("e4m3")), upload("levels", torch.float32), upload("table", torch.int8)
    factor = layout.get("factor", 1)
    return {
        "table": next((table for table in tables if table is not None), None),
        "scale_table": e4m3(layout["number"] == "e4m3"),
        "codebook": upload("codebook", torch.int32),
        "factor": None if factor == 1 else torch.tensor([factor], dtype=torch.float32, device=device),
    }


def _nibbles(data: Tensor) -> Tensor:
    return torch.cat([data & 15, data >> 4], -1)


def _codes(steps: Tensor, bits: int) -> Tensor:
    """Unpacks each step's bytes into codes [..., 16 rows, 16 columns]."""
    planes = [_nibbles(plane) if plane.shape[-1] < 64 else plane for plane in steps.split(64, -1)]
    quads = steps.new_zeros(*steps.shape[:-1], _LANES, 4, 4)
    for quad, start, width, plane, at in _FIELDS[bits]:
        quads[..., quad, :] |= ((planes[plane] >> at & 2**width - 1) << start).unflatten(-1, (_LANES, 4))
    return quads.flatten(-2)


def read_packed(data: Tensor, layout: Mapping[str, Any]) -> Packed:
    """Reads the bytes of quantised tiles. The planes are views, in no useful order in memory."""
    f, rows, number = format_of(layout), layout["rows"], _number(layout)
    tiles, steps, small_bits = -(-rows // _LANES), -(-layout["columns"] // STEP), layout.get("small_bits") or 0
    groups, step_bytes = -(-steps // f.group_steps), _LANES * STEP * f.bits // 8
    floats, smalls = _LANES * number.itemsize, _LANES * small_bits // 8
    blocks = f.sub_steps and f.group_steps // f.sub_steps
    subs = blocks * (2 if f.offset == "minimum" else 1)
    offsets = {"centre": 0, "zero_point": smalls, "minimum": floats}[f.offset]
    sizes = [floats, offsets, -(-subs * smalls // 64) * 64, _LANES * _code_bytes(layout, min(f.group_steps, steps))]
    data = data.view(tiles, -1)
    whole = torch.nn.functional.pad(data, (0, groups * sum(sizes) - data.shape[1]))  # the last group may be short
    scales, offset, sub_planes, codes = whole.view(tiles, groups, -1).split(sizes, -1)

    def by_row(values: Tensor) -> Tensor:
        """Reshapes [tiles, n, lanes, ...] to [n, rows, ...]."""
        return values.transpose(0, 1).flatten(1, 2)[:, :rows]

    def read_numbers(part: Tensor) -> Tensor:
        return by_row(part.clone(memory_format=torch.contiguous_format).view(number))

    def read_zero_points() -> Tensor | None:
        return by_row(_nibbles(offset) if small_bits == 4 else offset) if offsets else None

    def read_subs(first: int) -> Tensor | None:
        """Sub-scales and then sub-minimums are packed like the columns of steps."""
        if first >= subs:
            return None
        padded = torch.nn.functional.pad(sub_planes, (0, -sub_planes.shape[-1] % (STEP * smalls)))
        columns = _codes(padded.unflatten(-1, (-1, STEP * smalls)), small_bits).transpose(-1, -2).flatten(2, 3)
        found = by_row(columns[:, :, first : first + blocks].flatten(1, 2))
        return found if f.coding == "plain" else found[0::2] | found[1::2] << 4

    def read_codes() -> Sequence[Tensor | None]:
        if f.coding != "plain":
            words = codes.clone(memory_format=torch.contiguous_format).view(torch.int32).unflatten(-1, (-1, _LANES))
            return by_row(words.transpose(2, 3)).transpose(1, 2), None
        stored = codes.reshape(tiles, -1, step_bytes)[:, :steps]
        found = stored.unflatten(-1, (STEP, _LANES)).transpose(2, 3) if layout.get("e4m3") else _codes(stored, f.bits)
        return code_planes(by_row(found), f)

    low, high = read_codes()
    assert low is not None
    planes = Planes(
        low,
        read_numbers(scales),
        high,
        read_numbers(offset) if f.offset == "minimum" else read_zero_points(),
        read_subs(0),
        read_subs(blocks),
        **_shared_planes(layout, data.device),
    )
    return Packed(f, planes, layout["columns"])
