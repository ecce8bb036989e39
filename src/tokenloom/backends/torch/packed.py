"""Quantised matrices as they lie on a device. Rows come last, so neighbouring threads read neighbouring words."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from tokenloom.backends.torch import unpacking

STEP = 16  # columns. Every format gives them one scale


@dataclass(frozen=True)
class PackedFormat:
    """A weight is `factor * (scale * (sub_scale - sub_bias) * (value - zero) + minimum * sub_minimum)`."""

    bits: int
    group_steps: int
    sub_steps: int = 0
    sub_bias: int = 0
    offset: str = "centre"
    has_table: bool = False
    coding: str = "plain"  # docs/weights.md describes the others

    @property
    def centre(self) -> int:
        return 1 << self.bits - 1

    @property
    def low_bits(self) -> int:
        """The width of a code's low part. Codes are split in two parts, whose widths each divide a word."""
        return 1 << self.bits.bit_length() - 1

    @property
    def high_bits(self) -> int:
        return self.bits - self.low_bits


class Planes(NamedTuple):
    """A packed matrix's tensors. A step's first column is in the lowest bits."""

    low: Tensor  # int32 [steps, low_bits / 2, rows]; int16 [steps, 1, rows] at 1 bit; or coded [groups, planes, rows]
    scales: Tensor  # [groups, rows]: floats, or uint8 places in `scale_table`
    high: Tensor | None = None  # int16 or int32 [steps, rows]
    offsets: Tensor | None = None  # [groups, rows]: uint8 zero points, or minimums
    sub_scales: Tensor | None = None  # uint8 [blocks, rows], or two to a byte in coded groups
    sub_minimums: Tensor | None = None
    table: Tensor | None = None  # float32 [16 or 256]
    scale_table: Tensor | None = None  # float32 [256]
    codebook: Tensor | None = None  # int32 [entries]
    factor: Tensor | None = None  # float32 [1]. In the format, each new value would compile a kernel

    @property
    def by_row(self) -> Sequence[Tensor | None]:
        """The tensors whose last axis is the rows. All rows share the others."""
        return self[: self._fields.index("table")]


@dataclass(frozen=True, eq=False)
class Packed:
    format: PackedFormat
    planes: Planes
    columns: int  # the last step may have room for more

    @property
    def rows(self) -> int:
        return self.planes.low.shape[-1]

    def _with(self, change: Callable[[Tensor], Tensor]) -> Self:
        changed: list[Any] = [plane if plane is None else change(plane) for plane in self.planes.by_row]
        return type(self)(self.format, Planes._make([*changed, *self.planes[len(changed) :]]), self.columns)

    def __getitem__(self, rows: slice | Tensor) -> Self:
        return self._with(lambda plane: plane[..., rows])

    def resized(self, rows: int) -> Self:
        """Returns an unfilled matrix of this format."""
        return self._with(lambda plane: plane.new_empty(*plane.shape[:-1], rows))

    def fill(self, first: int, source: Self) -> None:
        for ours, theirs in zip(self.planes.by_row, source.planes.by_row, strict=True):
            if ours is not None and theirs is not None:
                ours[..., first : first + source.rows] = theirs

    def _codes(self) -> Tensor:
        """Unpacks the codes, as int32 [steps, 16, rows]."""
        f, p = self.format, self.planes
        if p.codebook is not None:
            found = unpacking.from_codebook(p.low, p.codebook, f.coding, has_signs=f.bits > 1)
        elif f.coding == "trits":
            found = unpacking.from_trits(p.low)
        else:
            found = unpacking.fields(p.low.int(), f.low_bits, STEP // p.low.shape[1])
        found = found.reshape(-1, STEP, self.rows)
        if p.high is not None:
            found |= unpacking.fields(p.high.int(), f.high_bits, STEP) << f.low_bits
        return found

    def decode(self) -> Tensor:
        """Dequantises the matrix to float32 [columns, rows]."""
        f, p = self.format, self.planes
        steps = -(-self.columns // STEP)

        def per_step(values: Tensor, run: int) -> Tensor:
            return values[torch.arange(steps, device=values.device) // run, None].float()

        values = self._codes().float() if p.table is None else p.table[self._codes()]
        scales = per_step(p.scales if p.scale_table is None else p.scale_table[p.scales.int()], f.group_steps)
        if p.sub_scales is not None and f.coding != "plain":
            scales = scales * (2 * per_step(unpacking.fields(p.sub_scales.int(), 4, 2).flatten(0, 1), f.sub_steps) + 1)
        elif p.sub_scales is not None:
            scales = scales * (per_step(p.sub_scales, f.sub_steps) - f.sub_bias)
        if p.offsets is None:
            weights = (values if f.has_table else values.sub_(f.centre)).mul_(scales)
        elif f.offset == "zero_point":
            weights = values.sub_(per_step(p.offsets, f.group_steps)).mul_(scales)
        else:
            minimums = per_step(p.offsets, f.group_steps)
            if p.sub_minimums is not None:
                minimums = minimums * per_step(p.sub_minimums, f.sub_steps)
            weights = values.mul_(scales).add_(minimums)
        weights = weights if p.factor is None else weights.mul_(p.factor)
        return weights.reshape(steps * STEP, self.rows)[: self.columns]


def code_planes(codes: Tensor, format: PackedFormat) -> Sequence[Tensor | None]:
    """Packs uint8 codes [steps, rows, 16] into the `low` and `high` planes."""

    def words(fields: Tensor, bits: int, dtype: torch.dtype) -> Tensor:
        fields = fields.unflatten(-1, (-1, 8 // bits))
        merged = fields[..., 0].clone(memory_format=torch.contiguous_format)
        for index in range(1, 8 // bits):
            merged |= fields[..., index] << index * bits
        return merged.view(dtype).transpose(1, 2)

    low = words(codes & 2**format.low_bits - 1, format.low_bits, torch.int32 if format.bits > 1 else torch.int16)
    if not format.high_bits:
        return low, None
    high = words(codes >> format.low_bits, format.high_bits, (torch.int16, torch.int32)[format.high_bits - 1])
    return low, high[:, 0]
