"""Quantised matrices in GPTQ's layout, a file for each, kept until the whole model can be written."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from tokenloom.checkpoint.matrix import Matrix
from tokenloom.checkpoint.packings.groups import unpack, words_for
from tokenloom.errors import CheckpointError
from tokenloom.quantizer.folder.shards import TensorEntry
from tokenloom.quantizer.grids import Grid, Rounded
from tokenloom.quantizer.original import FloatModel
from tokenloom.quantizer.workspace import write_file


def stores_true_zeros(grids: Mapping[Matrix, Grid]) -> bool:
    """Whether to write GPTQ's second format.

    The first, which stores each zero point less one, has more readers. But GPTQModel refuses it for asymmetric grids,
    and its releases disagree on what it means at 3 bits and at mixed widths.
    """
    widths = {grid.bits for grid in grids.values()}
    return len(widths) > 1 or 3 in widths or not all(grid.symmetric for grid in grids.values())


def _pack(fields: npt.NDArray[np.uint8], bits: int) -> npt.NDArray[np.uint32]:
    """Packs each row of codes into one stream of bits. Eight fields fill `bits` bytes."""
    rows, count = fields.shape
    eights = np.pad(fields, ((0, 0), (0, -count % 32))).reshape(rows, -1, 8)
    joined = np.zeros(eights.shape[:2], "<u8")
    for place in range(8):
        joined |= eights[..., place].astype(np.uint64) << np.uint64(place * bits)
    stream = np.ascontiguousarray(joined[..., None].view(np.uint8)[..., :bits]).reshape(rows, -1)
    return stream.view(np.uint32)[:, : words_for(count, bits)]


class MatrixStore:
    def __init__(self, folder: Path, original: FloatModel, grids: Mapping[Matrix, Grid]) -> None:
        self.original = original
        self.grids = grids
        self._paths = {matrix: folder / f"matrix-{index}" for index, matrix in enumerate(original.matrices)}
        self._zero_offset = np.uint8(0 if stores_true_zeros(grids) else 1)

    def __contains__(self, matrix: Matrix) -> bool:
        path = self._paths[matrix]
        return path.is_file() and path.stat().st_size == sum(part.bytes for part in self._parts(matrix).values())

    def put(self, matrix: Matrix, runs: Iterable[Rounded]) -> None:
        rounded = Rounded.stacked(list(runs))
        assert rounded.grid == self.grids[matrix]
        if not np.isfinite(rounded.scales).all():
            raise CheckpointError(f"{self.original.name(matrix)} has weights too large for GPTQ's float16 scales")
        bits = rounded.grid.bits
        parts = _pack(rounded.codes, bits).T, _pack(rounded.zeros.T - self._zero_offset, bits), rounded.scales.T
        write_file(self._paths[matrix], map(np.ascontiguousarray, parts))

    def runs(self, matrix: Matrix) -> Iterator[Rounded]:
        grid, (rows, columns) = self.grids[matrix], matrix.shape
        codes, zeros, scales = (next(part.chunks()) for part in self._parts(matrix).values())
        yield Rounded(
            grid,
            np.ascontiguousarray(unpack(codes.T, grid.bits, columns)),
            np.ascontiguousarray(scales.T),
            np.ascontiguousarray(unpack(zeros, grid.bits, rows).T) + self._zero_offset,
        )

    def entries(self) -> dict[str, TensorEntry]:
        """Returns the GPTQ tensors of every layer. Their sizes are known before any matrix has been quantised."""
        return {
            f"{layer}.{name}": entry
            for layer, matrices in self.original.layers.items()
            for name, entry in (self._joined(matrices) | {"g_idx": self._group_index(matrices[0])}).items()
        }

    def _joined(self, matrices: Sequence[Matrix]) -> dict[str, TensorEntry]:
        """Returns the tensors of a fused layer, which holds these matrices in turn. They share an input and a grid."""
        every = [self._parts(matrix) for matrix in matrices]
        if len(every) == 1:
            return every[0]
        bits, counts = self.grids[matrices[0]].bits, [matrix.shape[0] for matrix in matrices]

        def read(name: str) -> Iterator[npt.NDArray[Any]]:
            pieces = [next(parts[name].chunks()) for parts in every]
            if name == "qzeros":  # a matrix may end within a word
                zeros = np.hstack([unpack(piece, bits, count) for piece, count in zip(pieces, counts, strict=True)])
                pieces = [_pack(zeros, bits)]
            yield np.ascontiguousarray(np.hstack(pieces))

        widths = {"qweight": sum(counts), "qzeros": words_for(sum(counts), bits), "scales": sum(counts)}
        return {
            name: replace(first, shape=(first.shape[0], widths[name]), chunks=partial(read, name))
            for name, first in every[0].items()
        }

    def _group_index(self, matrix: Matrix) -> TensorEntry:
        columns = matrix.shape[1]
        width = self.grids[matrix].group_width(columns)
        return TensorEntry("int32", 4, (columns,), lambda: iter([np.arange(columns, dtype=np.int32) // width]))

    def _parts(self, matrix: Matrix) -> dict[str, TensorEntry]:
        """Returns a matrix's qweight, qzeros and scales, in the order that they have in its file."""
        grid, (rows, columns) = self.grids[matrix], matrix.shape
        groups = -(-columns // grid.group_width(columns))

        def read(dtype: str, shape: tuple[int, int], offset: int) -> Iterator[npt.NDArray[Any]]:
            yield np.fromfile(self._paths[matrix], dtype, math.prod(shape), offset=offset).reshape(shape)

        parts, offset = {}, 0
        for name, dtype, shape in (
            ("qweight", "int32", (words_for(columns, grid.bits), rows)),
            ("qzeros", "int32", (groups, words_for(rows, grid.bits))),
            ("scales", "float16", (groups, rows)),
        ):
            parts[name] = TensorEntry(dtype, np.dtype(dtype).itemsize, shape, partial(read, dtype, shape, offset))
            offset += parts[name].bytes
        return parts
