"""Reads the native back end's tiles (docs/weights.md) into tensors.

Every matrix reaches a device this way, so each format is read, and each weight rounded, in one place only.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tokenloom.backends.torch.packed import STEP, Packed, PackedFormat, Planes, code_planes
from tokenloom.backends.torch.transfer import from_bytes

_LANES = 16
# For each width, the pieces of a step's quads: (quad, from which bit of the code, bits, plane, at which bit).
_FIELDS = {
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
    has_table = layout.get("table") is not None
    return PackedFormat(layout["bits"], layout["group"] // STEP, sub_steps, sub_bias, layout["offset"], has_table)


def packed_bytes(layout: Mapping[str, Any]) -> int:
    """Returns a packed matrix's size on a device, where zero points and sub-scales take a byte each."""
    f, steps = format_of(layout), -(-layout["columns"] // STEP)
    number = getattr(torch, layout["number"]).itemsize
    per_group = number + {"centre": 0, "zero_point": 1, "minimum": number}[f.offset]
    per_group += f.sub_steps and f.group_steps // f.sub_steps * (2 if f.offset == "minimum" else 1)
    return int(layout["rows"] * (steps * STEP * f.bits // 8 + -(-steps // f.group_steps) * per_group))


def read_floats(data: Tensor, layout: Mapping[str, Any]) -> Tensor:
    """Reads the bytes of float tiles as [rows, columns]."""
    tiles, pair = -(-layout["rows"] // _LANES), 2 if layout["number"] == "bfloat16" else 1
    values = data.view(getattr(torch, layout["number"])).view(tiles, -1, _LANES, pair).transpose(1, 2)
    return values.reshape(tiles * _LANES, -1)[: layout["rows"], : layout["columns"]]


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
    f, rows, number = format_of(layout), layout["rows"], getattr(torch, layout["number"])
    tiles, steps, small_bits = -(-rows // _LANES), -(-layout["columns"] // STEP), layout.get("small_bits") or 0
    groups, step_bytes = -(-steps // f.group_steps), _LANES * STEP * f.bits // 8
    floats, smalls = _LANES * number.itemsize, _LANES * small_bits // 8
    blocks = f.sub_steps and f.group_steps // f.sub_steps
    subs = blocks * (2 if f.offset == "minimum" else 1)
    offsets = {"centre": 0, "zero_point": smalls, "minimum": floats}[f.offset]
    sizes = [floats, offsets, -(-subs * smalls // 64) * 64, min(f.group_steps, steps) * step_bytes]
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
        return by_row(columns[:, :, first : first + blocks].flatten(1, 2))

    low, high = code_planes(by_row(_codes(codes.reshape(tiles, -1, step_bytes)[:, :steps], f.bits)), f)
    assert low is not None
    planes = Planes(
        low,
        read_numbers(scales),
        high,
        read_numbers(offset) if f.offset == "minimum" else read_zero_points(),
        read_subs(0),
        read_subs(blocks),
        from_bytes(layout["table"], torch.int8).float().to(data.device) if f.has_table else None,
    )
    return Packed(f, planes, layout["columns"])
