"""One run of the quantiser, from checked options to a published folder."""

import hashlib
import io
import json
import shutil
import time
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from tokenloom.backends.cpu.runtime import Runtime, choose_isa
from tokenloom.checkpoint.matrix import Matrix
from tokenloom.inputs import checks
from tokenloom.loading.sources import Source
from tokenloom.models.inventory import Inventory
from tokenloom.quantizer import output
from tokenloom.quantizer.api import Progress, Quantized
from tokenloom.quantizer.calibration import Windows, read_windows
from tokenloom.quantizer.grids import Grid
from tokenloom.quantizer.nearest import round_nearest
from tokenloom.quantizer.original import Original
from tokenloom.quantizer.own_text import write_windows
from tokenloom.quantizer.settings import Settings
from tokenloom.quantizer.store import Store
from tokenloom.quantizer.workspace import Workspace, folder_bytes, write_file

if TYPE_CHECKING:
    import torch

T = TypeVar("T")


@dataclass
class Run:
    original: Original
    settings: Settings
    workspace: Workspace
    device: str
    threads: int
    progress: Progress

    def __call__(self, calibration: Source | None, encoding: str | None) -> Quantized:
        started, original, settings, workspace = time.monotonic(), self.original, self.settings, self.workspace
        texts = [] if calibration is None else [checks.path("calibration", calibration)]
        workspace.check_output([*self._sources, *texts])
        grid = settings.grid(matrix.shape[1] for matrix in original.matrices)
        grids, windows = dict.fromkeys(original.matrices, grid), None
        length = settings.length(original.model.context_length)
        if calibration is not None:
            windows = read_windows(original, calibration, settings.samples, length, settings.seed, encoding)
        original.check_finite()
        with workspace.claim(self._job(grid, length, windows)):
            store = self._prepare(grids, final=settings.target_bits is None)
            if windows is None and settings.method == "gptq":
                windows = self._own_windows(length)
            if windows is not None and settings.target_bits is not None:
                grids = self._choose_bits(grids, windows, settings.target_bits)
                store = self._prepare(grids, final=True)
            resumed = sum(matrix in store for matrix in grids)
            if windows is None:
                self._round_nearest(grids, store)
            elif resumed < len(grids):
                self._gptq(grids, windows, store)
            output.write_folder(workspace.staged, original, grids, store, settings, partial(self.progress, "Writing"))
            workspace.publish()
        return Quantized(
            path=str(workspace.output),
            method=settings.method,
            bits=sum(matrix.size * grids[matrix].bits for matrix in grids) / sum(matrix.size for matrix in grids),
            group_size=grid.group_size,
            symmetric=grid.symmetric,
            bytes=folder_bytes(workspace.output),
            source_bytes=sum(path.stat().st_size for path in self._sources),
            calibration_tokens=0 if windows is None else windows.size,
            resumed=resumed,
            seconds=time.monotonic() - started,
        )

    @cached_property
    def _sources(self) -> list[Path]:
        return [self.original.checkpoint.config.path, *self.original.files.layout[1], *self.original.small_files]

    def _job(self, grid: Grid, length: int, windows: Windows | None) -> str:
        """Differs between any two runs whose work must not be mixed. They may differ in device and threads."""
        files = [(path.resolve(), path.stat().st_size, path.stat().st_mtime_ns) for path in self._sources]
        settings = replace(self.settings, group_size=grid.group_size, sample_length=length)
        text = None if windows is None else hashlib.sha256(windows.tobytes()).hexdigest()
        return hashlib.sha256(repr((output.WRITER, settings, files, text)).encode()).hexdigest()

    def _prepare(self, grids: Mapping[Matrix, Grid], final: bool) -> Store:
        """Says what is wrong with these grids before the time is spent."""
        store = Store(self.workspace.kept, self.original, grids)
        self.workspace.check_space(output.disk_needed(self.original, store))
        for notice in output.reader_notices(self.original, grids) if final else ():
            warnings.warn(notice, stacklevel=4)
        return store

    def _own_windows(self, length: int) -> Windows:
        path, scratch, settings = self.workspace.kept / "windows.npy", self.workspace.scratch, self.settings
        if not path.exists():
            progress, data = partial(self.progress, "Writing calibration text"), io.BytesIO()
            np.save(
                data,
                write_windows(self.original, settings.samples, length, settings.seed, self.threads, scratch, progress),
            )
            shutil.rmtree(scratch, ignore_errors=True)
            write_file(path, [data.getvalue()])
        return np.asarray(np.load(path), np.int64)

    def _choose_bits(self, grids: dict[Matrix, Grid], windows: Windows, target: float) -> dict[Matrix, Grid]:
        path = self.workspace.kept / "bits.json"
        if not path.exists():
            from tokenloom.quantizer.sensitivity import choose_bits

            model, progress = self.original.model, partial(self.progress, "Measuring sensitivity")
            chosen = self._in_torch(
                lambda runtime, device: choose_bits(model, grids, windows, runtime, device, target, progress)
            )
            write_file(path, [json.dumps([chosen[matrix].bits for matrix in grids]).encode()])
        widths = json.loads(path.read_bytes())
        return {matrix: replace(grids[matrix], bits=bits) for matrix, bits in zip(grids, widths, strict=True)}

    def _gptq(self, grids: dict[Matrix, Grid], windows: Windows, store: Store) -> None:
        from tokenloom.quantizer.gptq import quantise

        model, act_order, finished = self.original.model, self.settings.act_order, self._finished_layers(grids, store)

        def progress(done: int, total: int) -> None:
            """Finished layers are only run again. That is quick, so they must not count towards the rate."""
            if finished and done <= finished:
                self.progress("Resuming", done, finished)
            if done >= finished:
                self.progress("Quantising", done, total)

        self._in_torch(
            lambda runtime, device: quantise(model, grids, windows, runtime, device, act_order, store, progress)
        )

    def _finished_layers(self, grids: Mapping[Matrix, Grid], store: Store) -> int:
        model = self.original.model
        for index in range(len(model.layers)):
            matrices = Inventory(model, model.parts[index + 1 : index + 2]).matrices
            if any(matrix in grids and matrix not in store for matrix in matrices):
                return index
        return len(model.layers)

    def _in_torch(self, call: "Callable[[Runtime, torch.device], T]") -> T:
        import torch

        from tokenloom.backends.torch.guard import Guard

        guard, runtime = Guard(self.device, self.threads), Runtime(self.threads, choose_isa())
        with torch.autocast("cpu", enabled=False), torch.autocast(guard.device.type, enabled=False):
            return guard.run(
                lambda: call(runtime, guard.device),
                lambda: "while quantising",
                "Lower <opt:samples> or <opt:sample_length>",
            )

    def _round_nearest(self, grids: Mapping[Matrix, Grid], store: Store) -> None:
        missing = [matrix for matrix in grids if matrix not in store]
        with ThreadPoolExecutor(self.threads) as pool:
            for done, matrix in enumerate(missing, len(grids) - len(missing)):
                self.progress("Rounding", done, len(grids))
                store[matrix] = round_nearest(matrix, grids[matrix], pool)
        self.progress("Rounding", len(grids), len(grids))
