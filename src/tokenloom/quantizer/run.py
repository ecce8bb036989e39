"""One run of the quantiser, from checked options to a published folder."""

import hashlib
import io
import json
import shutil
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from tokenloom.backends.cpu.runtime import Runtime, choose_isa
from tokenloom.checkpoint.matrix import Matrix
from tokenloom.inputs import checks
from tokenloom.loading.sources import Source
from tokenloom.models.inventory import Inventory
from tokenloom.quantizer import output
from tokenloom.quantizer.calibration import TokenWindows, read_windows
from tokenloom.quantizer.grids import Grid
from tokenloom.quantizer.nearest import round_nearest
from tokenloom.quantizer.original import FloatModel
from tokenloom.quantizer.own_text import write_windows
from tokenloom.quantizer.settings import QuantizeConfig
from tokenloom.quantizer.store import MatrixStore
from tokenloom.quantizer.workspace import Workspace, write_file

if TYPE_CHECKING:
    from tokenloom.quantizer.layers import Calibration

T = TypeVar("T")


@dataclass
class Quantizer:
    original: FloatModel
    settings: QuantizeConfig
    workspace: Workspace
    device: str
    threads: int
    progress: Callable[[str, int, int], None]

    def run(self, calibration: Source | None, encoding: str | None) -> tuple[dict[Matrix, Grid], int, int]:
        """Writes the folder. Returns the grids, the calibration tokens used and the number of matrices resumed."""
        original, settings, workspace = self.original, self.settings, self.workspace
        texts = [] if calibration is None else [checks.path("calibration", calibration)]
        workspace.check_output([*original.paths, *texts])
        grid = settings.grid(matrix.shape[1] for matrix in original.matrices)
        grids, windows = dict.fromkeys(original.matrices, grid), None
        length = settings.length(original.model.context_length)
        if calibration is not None:
            windows = read_windows(original, calibration, settings.samples, length, settings.seed, encoding)
        original.check_finite()
        with workspace.claim(self._digest(grid, length, windows)):
            store = self._open_store(grids)
            if windows is None and settings.method == "gptq":
                windows = self._own_windows(length)
            if windows is not None and settings.target_bits is not None:
                grids = self._choose_bits(grids, windows, settings.target_bits)
                store = self._open_store(grids)
            resumed = sum(matrix in store for matrix in grids)
            if windows is None:
                self._round_nearest(store)
            elif resumed < len(grids):
                self._gptq(windows, store)
            output.write_folder(workspace.staged, store, settings, partial(self.progress, "Writing"))
            workspace.publish()
        return grids, 0 if windows is None else windows.size, resumed

    def _digest(self, grid: Grid, length: int, windows: TokenWindows | None) -> str:
        """Hashes all that shapes the result, so that no run resumes different work. Device and threads do not count."""
        files = [(path.resolve(), path.stat().st_size, path.stat().st_mtime_ns) for path in self.original.paths]
        settings = replace(self.settings, group_size=grid.group_size, sample_length=length)
        text = None if windows is None else hashlib.sha256(windows.tobytes()).hexdigest()
        return hashlib.sha256(repr((output.WRITER, settings, files, text)).encode()).hexdigest()

    def _open_store(self, grids: Mapping[Matrix, Grid]) -> MatrixStore:
        """Opens the store for these grids, and checks for disk space before the time is spent."""
        store = MatrixStore(self.workspace.kept, self.original, grids)
        self.workspace.check_space(output.disk_needed(store))
        return store

    def _own_windows(self, length: int) -> TokenWindows:
        path, scratch = self.workspace.kept / "windows.npy", self.workspace.scratch
        if not path.exists():
            progress, data = partial(self.progress, "Writing calibration text"), io.BytesIO()
            shape = self.settings.samples, length
            np.save(data, write_windows(self.original, shape, self.settings.seed, self.threads, scratch, progress))
            shutil.rmtree(scratch, ignore_errors=True)
            write_file(path, [data.getvalue()])
        return np.asarray(np.load(path), np.int64)

    def _choose_bits(self, grids: dict[Matrix, Grid], windows: TokenWindows, target: float) -> dict[Matrix, Grid]:
        path = self.workspace.kept / "bits.json"
        if not path.exists():
            from tokenloom.quantizer.sensitivity import choose_bits

            progress = partial(self.progress, "Measuring sensitivity")
            chosen = self._in_torch(grids, windows, lambda calibration: choose_bits(calibration, target, progress))
            write_file(path, [json.dumps([chosen[matrix].bits for matrix in grids]).encode()])
        widths = json.loads(path.read_bytes())
        return {matrix: replace(grids[matrix], bits=bits) for matrix, bits in zip(grids, widths, strict=True)}

    def _gptq(self, windows: TokenWindows, store: MatrixStore) -> None:
        from tokenloom.quantizer.gptq import quantise

        act_order, finished = self.settings.act_order, self._finished_layers(store)

        def progress(done: int, total: int) -> None:
            """Reports finished layers as a task of their own: they are only run again, and would distort the rate."""
            if finished and done <= finished:
                self.progress("Resuming", done, finished)
            if done >= finished:
                self.progress("Quantising", done, total)

        self._in_torch(store.grids, windows, lambda calibration: quantise(calibration, act_order, store, progress))

    def _finished_layers(self, store: MatrixStore) -> int:
        model = self.original.model
        for index in range(len(model.layers)):
            matrices = Inventory(model, model.parts[index + 1 : index + 2]).matrices
            if any(matrix in store.grids and matrix not in store for matrix in matrices):
                return index
        return len(model.layers)

    def _in_torch(self, grids: Mapping[Matrix, Grid], windows: TokenWindows, call: "Callable[[Calibration], T]") -> T:
        import torch

        from tokenloom.backends.torch.guard import TorchGuard
        from tokenloom.quantizer.layers import Calibration

        guard, runtime = TorchGuard(self.device, self.threads), Runtime(self.threads, choose_isa())
        work = partial(call, Calibration(self.original.model, grids, windows, runtime, guard.device))
        with torch.autocast("cpu", enabled=False), torch.autocast(guard.device.type, enabled=False):
            return guard.run(work, lambda: "while quantising", "Lower <opt:samples> or <opt:sample_length>")

    def _round_nearest(self, store: MatrixStore) -> None:
        grids, missing = store.grids, [matrix for matrix in store.grids if matrix not in store]
        with ThreadPoolExecutor(self.threads) as pool:
            for done, matrix in enumerate(missing, len(grids) - len(missing)):
                self.progress("Rounding", done, len(grids))
                store[matrix] = round_nearest(matrix, grids[matrix], pool)
        self.progress("Rounding", len(grids), len(grids))
