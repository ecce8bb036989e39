"""Quantised matrices in GGUF's blocks, a file for each, kept until the whole model can be written."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from tokenloom.checkpoint.matrix import Matrix
from tokenloom.quantizer.gguf.blocks import Bytes, pack, unpack
from tokenloom.quantizer.grids import Grid, Rounded
from tokenloom.quantizer.workspace import write_file

_RUN_WEIGHTS = 2**22


class BlockStore:
    def __init__(self, folder: Path, grids: Mapping[Matrix, Grid]) -> None:
        self.grids = grids
        self._paths = {matrix: folder / f"matrix-{index}" for index, matrix in enumerate(grids)}

    def bytes(self, matrix: Matrix) -> int:
        return round(matrix.size * self.grids[matrix].counted_bits / 8)

    def __contains__(self, matrix: Matrix) -> bool:
        path = self._paths[matrix]
        return path.is_file() and path.stat().st_size == self.bytes(matrix)

    def put(self, matrix: Matrix, runs: Iterable[Rounded]) -> None:
        write_file(self._paths[matrix], map(pack, runs))

    def packed(self, matrix: Matrix) -> Iterator[Bytes]:
        """Yields runs of rows, [rows, bytes]."""
        row_bytes, run = self.bytes(matrix) // matrix.shape[0], max(1, _RUN_WEIGHTS // matrix.shape[1])
        with self._paths[matrix].open("rb") as file:
            while data := file.read(run * row_bytes):
                yield np.frombuffer(data, np.uint8).reshape(-1, row_bytes)

    def runs(self, matrix: Matrix) -> Iterator[Rounded]:
        return (unpack(run, self.grids[matrix]) for run in self.packed(matrix))
