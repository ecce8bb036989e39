"""The values that a quantised matrix can take."""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from tokenloom.checkpoint.matrix import WHOLE_ROW

BITS = (2, 3, 4, 8)


@dataclass(frozen=True)
class Grid:
    bits: int
    group_size: int
    symmetric: bool

    def group_width(self, columns: int) -> int:
        return columns if self.group_size == WHOLE_ROW else min(self.group_size, columns)


@dataclass(frozen=True, eq=False)
class Rounded:
    """A quantised matrix: weight = scale * (code - zero). Groups are runs of columns, and the last may be short.

    A scale can be negative. A zero is never 0, which GPTQ's first format cannot store.
    """

    grid: Grid
    codes: npt.NDArray[np.uint8]  # [rows, columns]
    scales: npt.NDArray[np.float16]  # [rows, groups]
    zeros: npt.NDArray[np.uint8]

    def weights(self) -> npt.NDArray[np.float32]:
        columns = self.codes.shape[1]
        group = np.arange(columns) // self.grid.group_width(columns)
        return (self.codes.astype(np.float32) - self.zeros[:, group]) * self.scales[:, group]
