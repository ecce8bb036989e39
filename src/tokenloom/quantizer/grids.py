"""The values that a quantised matrix can take."""

from array import array
from dataclasses import dataclass
from typing import Self

import numpy as np
import numpy.typing as npt

from tokenloom.checkpoint.gguf_types import TYPES, TensorType
from tokenloom.checkpoint.matrix import WHOLE_ROW

BITS = (2, 3, 4, 8)


@dataclass(frozen=True)
class Grid:
    """GPTQ's grid, or that of a GGUF `type`. One that is not symmetric has zero points in GPTQ, and offsets in GGUF.

    A K type has a scale for each `block` of groups, and each group's is a multiple of that, of `small_bits` bits.
    """

    bits: int
    group_size: int
    symmetric: bool
    type: TensorType | None = None
    block: int = 0
    small_bits: int = 0
    table: tuple[int, ...] = ()  # the levels, if they are uneven

    @classmethod
    def of(cls, name: str) -> Self:
        (kind,) = (each for each in TYPES.values() if each.name == name)
        assert kind.blocks
        code, small_bits = kind.blocks.encoding, kind.blocks.encoding.small_bits or 0
        group, table = code.sub_block or kind.block, tuple(array("b", code.table or b""))
        return cls(code.bits, group, code.offset == "centre", kind, kind.block if small_bits else 0, small_bits, table)

    @property
    def name(self) -> str:
        return self.type.name if self.type else str(self.bits)

    @property
    def top(self) -> int:
        return (1 << self.bits) - 1

    @property
    def has_offsets(self) -> bool:
        return self.type is not None and not self.symmetric

    @property
    def counted_bits(self) -> float:
        """The bits of a weight, as each format's users count them: GGUF's with the scales, and GPTQ's without."""
        return 8 * self.type.block_bytes / self.type.block if self.type else self.bits

    def group_width(self, columns: int) -> int:
        return columns if self.group_size == WHOLE_ROW else min(self.group_size, columns)


@dataclass(frozen=True, eq=False)
class Rounded:
    """A quantised matrix: weight = scale * sub_scale * level + offset * sub_minimum, of those parts that it has.

    A level is the code's entry in the table, or else the code less its zero. Groups are runs of columns, and the last
    may be short. A scale can be negative. In GPTQ a zero is never 0, which its first format cannot store.
    """

    grid: Grid
    codes: npt.NDArray[np.uint8]  # [rows, columns]
    scales: npt.NDArray[np.float16]  # [rows, blocks or else groups]
    zeros: npt.NDArray[np.uint8]  # [rows, groups]
    offsets: npt.NDArray[np.float16] | None = None  # like `scales`
    sub_scales: npt.NDArray[np.int8] | None = None  # these two are like `zeros`
    sub_minimums: npt.NDArray[np.int8] | None = None

    @classmethod
    def stacked(cls, parts: list[Self]) -> Self:
        arrays = zip(*(part._arrays() for part in parts), strict=True)
        return cls(parts[0].grid, *(None if each[0] is None else np.vstack(each) for each in arrays))  # type: ignore[arg-type]

    def _arrays(self) -> list[npt.NDArray[np.generic] | None]:
        return [self.codes, self.scales, self.zeros, self.offsets, self.sub_scales, self.sub_minimums]

    def take(self, rows: slice | npt.NDArray[np.intp]) -> Self:
        return type(self)(self.grid, *(each if each is None else each[rows] for each in self._arrays()))  # type: ignore[arg-type]

    def _by_group(self, large: npt.NDArray[np.float16], small: npt.NDArray[np.int8] | None) -> npt.NDArray[np.float32]:
        spread = large.astype(np.float32).repeat(self.zeros.shape[1] // large.shape[1], 1)
        return (spread if small is None else spread * small)[..., None]

    def levels(self) -> npt.NDArray[np.float32]:
        """Returns [rows, groups, width], with a short last group filled up."""
        (rows, columns), table = self.codes.shape, np.array(self.grid.table, np.float32)
        width = self.grid.group_width(columns)
        codes = np.pad(self.codes, ((0, 0), (0, -columns % width))).reshape(rows, -1, width)
        return table[codes] if table.size else np.subtract(codes, self.zeros[..., None], dtype=np.float32)

    def weights(self) -> npt.NDArray[np.float32]:
        (rows, columns), values = self.codes.shape, self.levels()
        values *= self._by_group(self.scales, self.sub_scales)
        if self.offsets is not None:
            values += self._by_group(self.offsets, self.sub_minimums)
        return np.ascontiguousarray(values.reshape(rows, -1)[:, :columns])
