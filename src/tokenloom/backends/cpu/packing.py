"""Planning and filling the packed matrices. docs/weights.md describes the formats."""

import math
from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cache
from typing import Any

from tokenloom import _native
from tokenloom.backends.cpu.runtime import Runtime
from tokenloom.checkpoint.matrix import GROUP_MULTIPLE, WHOLE_ROW, Matrix, View
from tokenloom.errors import CheckpointError
from tokenloom.system.mapping import avoid_huge_pages, prefer_huge_pages, reserve, touch_from

GRIDS: dict[int, dict[str, Any]] = {
    2: {"offset": "zero_point", "small_bits": 4},
    3: {"offset": "zero_point", "small_bits": 4},
    4: {"offset": "centre", "table": _native.ROUNDING_TABLE},
    8: {"offset": "centre"},
}
DEFAULT_GROUP = 32
# Huge pages read a little faster, but a virtual machine can take five times as long to supply them. A small model
# would feel that in its start-up, so it gets them later.
HUGE_PAGES_FIRST = 512 * 2**20


@dataclass(frozen=True)
class Rounding:
    """How float weights are quantised while loading. Sixteen bits means float16."""

    bits: int
    group_size: int = DEFAULT_GROUP
    many_tokens: bool = False  # are always multiplied at once, as in an encoder

    def format(self, columns: int) -> dict[str, Any]:
        if self.bits == 16:
            return {"bits": 0, "number": "float16"}
        row = -(-columns // GROUP_MULTIPLE) * GROUP_MULTIPLE
        group = row if self.group_size == WHOLE_ROW else min(self.group_size, row)
        paired = {"small_pairs": True} if self.many_tokens and self.bits == 8 else {}
        return {"bits": self.bits, "number": "float16", "group": group, **GRIDS[self.bits], **paired}


@cache
def _with_table(stored: bytes, factor: float) -> dict[str, Any]:
    """Rescales float levels so that they lie closest to 8-bit integers, which `fast` precision multiplies instead."""
    levels = array("f", stored)
    peak = max(map(abs, levels)) or 1.0
    steps = (peak / largest for largest in range(96, 128))
    step = min(steps, key=lambda step: sum(math.remainder(level, step) ** 2 for level in levels))
    rescaled = array("f", [level / step for level in levels])
    return {"levels": rescaled.tobytes(), "table": array("b", map(round, rescaled)).tobytes(), "factor": factor * step}


class PackedMatrix:
    """A matrix in the native format. `args` describes it to native code, and gains its "data" when it is placed."""

    def __init__(self, source: Matrix, rounding: Rounding | None) -> None:
        self.source = source
        rows, columns = source.shape[0], source.packed_columns
        format = asdict(source.encoding)
        if source.encoding.levels:
            format |= _with_table(source.encoding.levels, source.encoding.factor)
        elif rounding and not source.encoding.bits:
            format = rounding.format(columns) | {"factor": source.encoding.factor}
        self.args: dict[str, Any] = {"rows": rows, "columns": columns, **format}
        try:
            self._tile_bytes = _native.tile_bytes(self.args)
        except ValueError as error:
            raise beyond_limits(error) from None
        self.bytes = -(-self._bytes_for(rows) // 64) * 64
        self.tiles = -(-rows // _native.TILE_ROWS)
        self.stacked = (0, self.tiles)  # the tiles before it in its product, and all of that product's

    def read_by(self, workers: range, threads: int) -> memoryview:
        """Returns the rows that some consecutive workers start on in decoding, to within one task.

        The pool gives each worker an equal run of a product's tasks, and those go through its rows in order.
        """
        before, total = self.stacked
        first, end = (min(max(total * at // threads - before, 0), self.tiles) for at in (workers.start, workers.stop))
        memory: memoryview = self.args["data"]
        return memory[first * self._tile_bytes : end * self._tile_bytes]

    def _bytes_for(self, rows: int) -> int:
        return -(-rows // _native.TILE_ROWS) * self._tile_bytes

    def pack(self, runtime: Runtime, memory: memoryview) -> None:
        for rows, views in self.source.chunks(_native.TILE_ROWS):
            self._pack_rows(runtime, rows, views, memory)
            memory = memory[self._bytes_for(rows) :]

    def runs(self, runtime: Runtime) -> Iterator[tuple[int, memoryview]]:
        """Packs a few rows at a time, each run into memory of its own, and yields it with its number of rows."""
        for rows, views in self.source.chunks(_native.TILE_ROWS):
            memory = reserve(self._bytes_for(rows), "the weights")
            self._pack_rows(runtime, rows, views, memory)
            yield rows, memory

    def _pack_rows(self, runtime: Runtime, rows: int, views: Mapping[str, View], memory: memoryview) -> None:
        source = self.source
        args: dict[str, Any] = {name: view._asdict() for name, view in views.items()}
        args |= {"to": self.args | {"rows": rows, "data": memory}, "order": source.order}
        if blocks := source.blocks:
            args |= {name: gather._asdict() for name, gather in blocks.gathers.items()}
            args |= {"block_columns": blocks.columns, "block_bytes": blocks.bytes, "parity": blocks.parity}
        if source.encoding.bits:
            runtime.run("pack_codes", args | {"code_bits": source.code_bits})
        else:
            runtime.run("pack_floats", args | {"from": args["floats"], "number": source.encoding.number})


def beyond_limits(error: ValueError) -> CheckpointError:
    return CheckpointError(f"This model's shape is beyond the native back end's limits ({error})")


def stack(matrices: Sequence[PackedMatrix]) -> None:
    """Notes that one product goes through these matrices in turn, as if they were one."""
    before, total = 0, sum(matrix.tiles for matrix in matrices)
    for matrix in matrices:
        matrix.stacked = (before, total)
        before += matrix.tiles


def place(matrices: list[PackedMatrix], memory: memoryview) -> None:
    """Gives the matrices consecutive parts of `memory`, in the order that a step reads them."""
    for matrix in matrices:
        matrix.args["data"], memory = memory[: matrix.bytes], memory[matrix.bytes :]


def _spread_over_nodes(matrices: list[PackedMatrix], runtime: Runtime) -> None:
    """Puts each row's memory on the NUMA node of the workers that read it. Packing divides rows in another way."""
    first = 0
    for group in runtime.groups:
        workers = range(first, first + group.workers)
        touch_from(group.cpus, [matrix.read_by(workers, runtime.threads) for matrix in matrices], group.workers)
        first = workers.stop


def pack_in_memory(matrices: list[PackedMatrix], runtime: Runtime) -> None:
    memory = reserve(sum(matrix.bytes for matrix in matrices), "the weights")
    place(matrices, memory)
    if several_nodes := len(runtime.groups) > 1:
        avoid_huge_pages(memory)  # a node's rows of a matrix are often smaller than one
        _spread_over_nodes(matrices, runtime)
    elif len(memory) >= HUGE_PAGES_FIRST:
        prefer_huge_pages(memory)
    for matrix in matrices:
        matrix.pack(runtime, matrix.args["data"])
    if not several_nodes:
        prefer_huge_pages(memory)
