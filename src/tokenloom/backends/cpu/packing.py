"""Planning and filling the packed matrices. docs/weights.md describes the formats."""

from dataclasses import dataclass
from typing import Any

from tokenloom import _native
from tokenloom.backends.cpu.memory import prefer_huge_pages, reserve
from tokenloom.backends.cpu.runtime import Runtime
from tokenloom.checkpoint.tensor import Tensor

GRIDS: dict[int, dict[str, Any]] = {
    2: {"offset": "zero_point", "small_bits": 4},
    3: {"offset": "zero_point", "small_bits": 4},
    4: {"offset": "centre", "table": _native.ROUNDING_TABLE},
    8: {"offset": "centre"},
}
DEFAULT_GROUP = 32
GROUP_MULTIPLE = _native.TILE_ROWS
WHOLE_ROW = -1
# Huge pages read a little faster, but a virtual machine can take five times as long to supply them. A small model
# would feel that in its start-up, so it gets them later.
HUGE_PAGES_FIRST = 512 * 2**20


@dataclass(frozen=True)
class Rounding:
    """Quantisation while loading."""

    bits: int
    group_size: int = DEFAULT_GROUP

    def format(self, columns: int) -> dict[str, Any]:
        row = -(-columns // GROUP_MULTIPLE) * GROUP_MULTIPLE
        group = row if self.group_size == WHOLE_ROW else min(self.group_size, row)
        return {"bits": self.bits, "number": "float16", "group": group, **GRIDS[self.bits]}


class PackedMatrix:
    """`args` describes the matrix to native code. It gains its "data" when the matrix is packed."""

    def __init__(self, tensor: Tensor, rounding: Rounding | None) -> None:
        self.tensor = tensor
        rows, columns = tensor.shape
        format = rounding.format(columns) if rounding else {"bits": 0, "number": tensor.dtype}
        self.args: dict[str, Any] = {"rows": rows, "columns": columns, **format}
        self._tile_bytes = _native.tile_bytes(self.args)
        self.bytes = -(-rows // _native.TILE_ROWS) * self._tile_bytes

    def fill(self, runtime: Runtime) -> None:
        for first, chunk in self.tensor.chunks(_native.TILE_ROWS):
            data = self.args["data"][first // _native.TILE_ROWS * self._tile_bytes :]
            source = {"data": chunk.data, "row_stride": chunk.strides[0], "column_stride": chunk.strides[1]}
            target = self.args | {"rows": chunk.shape[0], "data": data}
            runtime.run("pack_floats", {"from": source, "number": chunk.dtype, "to": target})


def pack(matrices: list[PackedMatrix], runtime: Runtime) -> None:
    """Packs them one after another, in the order that a step reads them."""
    sizes = [-(-matrix.bytes // 64) * 64 for matrix in matrices]
    free = reserve(sum(sizes), "the weights")
    if len(free) >= HUGE_PAGES_FIRST:
        prefer_huge_pages(free)
    for matrix, size in zip(matrices, sizes, strict=True):
        matrix.args["data"], free = free[:size], free[size:]
        matrix.fill(runtime)
    prefer_huge_pages(free)
