"""Runs a vision tower on the CPU."""

import math
from array import array
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import numpy.typing as npt

from tokenloom import _native
from tokenloom.backends.cpu.config import KernelConfig
from tokenloom.backends.cpu.decoding import decoded
from tokenloom.backends.cpu.packing import PackedMatrix, Rounding, beyond_limits, pack_in_memory
from tokenloom.backends.cpu.recorder import Recorder, Rows
from tokenloom.errors import OutOfMemoryError
from tokenloom.inputs.sizes import format_bytes
from tokenloom.models.architecture import Dense, Linear
from tokenloom.models.towers.tower import Tower, run_tower
from tokenloom.system import host
from tokenloom.system.mapping import reserve

Floats = npt.NDArray[np.float32]


class _TowerRecorder(Recorder):
    """The last two MLPs' outputs and the projector stay floats: up to a quarter of SigLIP's inputs are outliers."""

    def __init__(self, tower: Tower, config: KernelConfig) -> None:
        super().__init__(config)
        last = [mlp.down for layer in tower.layers[-2:] for mlp in layer.mlps]
        last += [step.linear for step in tower.projector if isinstance(step, Dense)]
        for matrix in (part.weight for part in last if not (config.exact or part.weight.unrounded)):
            self.matrices[matrix] = PackedMatrix(matrix, Rounding(16))

    def merged(self, x: Rows, run: int, averages: bool) -> Rows:
        return self._record("merge", Rows(x.width * (1 if averages else run), True), {"in": x, "run": run})

    def linear(self, x: Rows, parts: Sequence[Linear], activation: str = "none", residual: Rows | None = None) -> Rows:
        if not any(part.bounds for part in parts):
            return super().linear(x, parts, activation, residual)
        out = self._bounded(x, parts[0])
        for part in parts[1:]:
            out = self.joined(out, self._bounded(x, part))
        return out if activation == "none" and not residual else self.combine(out, activation, plus=residual)

    def gated(self, x: Rows, gate: Linear, up: Linear, activation: str) -> Rows:
        if not (gate.bounds or up.bounds):
            return super().gated(x, gate, up, activation)
        return self.combine(self._bounded(x, gate), activation, times=self._bounded(x, up))

    def _bounded(self, x: Rows, part: Linear) -> Rows:
        if not part.bounds:
            return super().linear(x, [part])
        out = super().linear(self._clamped(x, *part.bounds[:2]), [replace(part, bounds=None)])
        return self._clamped(out, *part.bounds[2:])

    def _clamped(self, x: Rows, low: float, high: float) -> Rows:
        return self._record("clamp", Rows(x.width, x.wanted_only), {"in": x, "low": low, "high": high})


def _stretched(table: Floats, length: int) -> Floats:
    """Interpolates linearly along the first axis, with the ends kept in place."""
    places = np.arange(length, dtype=np.float32) * np.float32(len(table) - 1) / np.float32(max(length - 1, 1))
    before = places.astype(np.int64)
    share = (places - np.floor(places))[:, None, None]
    stretched: Floats = table[before] * (1 - share) + table[np.minimum(before + 1, len(table) - 1)] * share
    return stretched


class CpuTower:
    """Making one packs the weights. Each tile's working memory is given back when it is done."""

    def __init__(self, tower: Tower, levels: Floats, config: KernelConfig) -> None:
        self._tower, self._levels, self._recorder = tower, levels, _TowerRecorder(tower, config)
        self._inputs = Rows(3 * tower.patch**2, False, pinned=True), Rows(tower.width, False, pinned=True)
        self._outputs = run_tower(self._recorder, tower, *self._inputs)
        for rows in self._outputs:
            rows.pinned = True
        if (need := self._recorder.weight_bytes) > (available := host.available_memory()):
            raise OutOfMemoryError(
                f"Pictures need {format_bytes(need)} for the model's vision tower, and {format_bytes(available)} is "
                "available. Free some, or lower <opt:cache_bytes>"
            )
        pack_in_memory(list(self._recorder.matrices.values()), config.runtime)
        self._tables = [decoded(table, None, config.runtime) for table in tower.positions]

    def _positions(self, rows: int, columns: int) -> Floats:
        if len(self._tables) == 2:
            across, down = self._tables
            if max(rows, columns) > len(across):
                raise beyond_limits(ValueError(f"its tower has learned only {len(across)} positions along a side"))
            return across[None, :columns] + down[:rows, None]
        side = math.isqrt(len(self._tables[0]))
        grid = _stretched(self._tables[0].reshape(side, side, -1), rows)
        return _stretched(grid.swapaxes(0, 1), columns).swapaxes(0, 1)

    def _by_token(self, grid: npt.NDArray[np.generic]) -> npt.NDArray[np.generic]:
        """Lists the entries of [rows, columns, ...] so that each token's patches are together."""
        (rows, columns), merge = grid.shape[:2], self._tower.merge
        return (
            grid.reshape(rows // merge, merge, columns // merge, merge, -1).swapaxes(1, 2).reshape(rows * columns, -1)
        )

    def encode(self, pixels: npt.NDArray[np.uint8]) -> list[memoryview]:
        """Takes a tile, [height, width, 3], to its tokens' float32 rows for each port."""
        tower, patch = self._tower, self._tower.patch
        rows, columns = len(pixels) // patch, pixels.shape[1] // patch
        count, tokens = rows * columns, rows * columns // tower.merge**2
        values = self._levels[pixels[: rows * patch, : columns * patch], np.arange(3)]
        order = (0, 2, 1, 3, 4) if tower.channels_last else (0, 2, 4, 1, 3)
        patches = values.reshape(rows, patch, columns, patch, 3).transpose(order)
        places = np.indices((1, rows, columns), np.int32)[:, 0].transpose(1, 2, 0)
        pages = -(-count // _native.PAGE_TOKENS)
        try:
            for cache in self._recorder.caches.values():
                cache.data = reserve(pages * cache.page_bytes, "a picture")
            program = self._recorder.link(count, tokens)
            for buffer, given in zip(self._inputs, (patches, self._positions(rows, columns)), strict=True):
                np.frombuffer(buffer.memory, np.float32, count * buffer.width)[:] = self._by_token(given).ravel()
            sequence = {"tokens": array("i", [0]) * count, "pages": array("i", range(pages)), "start": 0}
            sequence |= {"blocks": array("i", [0, count]), "positions": self._by_token(places).tobytes()}
            program.run({"sequences": [sequence | {"count": count, "wanted": tokens}]})
            return [memoryview(bytes(each.memory[: 4 * tokens * each.width])) for each in self._outputs]
        finally:
            self._recorder.unlink()
