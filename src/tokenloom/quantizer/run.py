"""One run of the quantiser, from checked options to a published output."""

import hashlib
import io
import json
import os
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from tokenloom.backends.cpu.runtime import Runtime, choose_isa
from tokenloom.checkpoint.matrix import Matrix
from tokenloom.errors import ArgumentError
from tokenloom.inputs import checks
from tokenloom.loading.sources import Source
from tokenloom.models.inventory import Inventory
from tokenloom.quantizer.calibration import TokenWindows, Windows, read_windows
from tokenloom.quantizer.folder.output import FolderOutput
from tokenloom.quantizer.grids import Grid
from tokenloom.quantizer.nearest import round_nearest
from tokenloom.quantizer.original import FloatModel
from tokenloom.quantizer.output import WRITER, Output, Store
from tokenloom.quantizer.own_text import write_windows
from tokenloom.quantizer.result import Quantized
from tokenloom.quantizer.settings import QuantizeConfig
from tokenloom.quantizer.workspace import Workspace, bytes_in, write_file
from tokenloom.system import host
from tokenloom.system.files import remove_folder

if TYPE_CHECKING:
    from tokenloom.quantizer.fisher import Fisher
    from tokenloom.quantizer.layers import Calibration

T = TypeVar("T")
_NO_WINDOWS = np.empty((0, 0), np.int64)
_GRADIENT_TOKENS, _STAGES = 8192, 4  # for each unit of effort
_QUICK_BITS = 5  # with more, a weight's error is so small that bfloat16's would add to it


def _average_bits(grids: Mapping[Matrix, Grid]) -> float:
    return sum(matrix.size * grid.counted_bits for matrix, grid in grids.items()) / sum(each.size for each in grids)


@dataclass
class Quantizer:
    original: FloatModel
    settings: QuantizeConfig
    workspace: Workspace
    device: str
    threads: int
    progress: Callable[[str, int, int], None]

    def run(self, calibration: Source | None, encoding: str | None) -> Quantized:
        original, settings, workspace, started = self.original, self.settings, self.workspace, time.monotonic()
        texts = [] if calibration is None else [checks.path("calibration", calibration)]
        workspace.check_output([*original.paths, *texts])
        length, spare = settings.length(original.model.context_length), Windows.spare(settings.samples)
        text = None
        if calibration is not None:
            text = read_windows(original, calibration, settings.samples, length, settings.seed, encoding, spare)
        original.check_finite()
        with workspace.claim(self._digest(length, text)):
            output = self._output()
            self._check_target(output)
            store = self._open_store(output, output.grids)
            windows = self._windows(text, length) if settings.method == "gptq" else None
            if windows and settings.target_bits is not None:
                store = self._open_store(
                    output, self._choose_grids(output, windows.some(_GRADIENT_TOKENS), settings.target_bits)
                )
            resumed, kl = sum(matrix in store for matrix in store.grids), None
            if windows:
                kl = self._calibrate(output.original, windows, store)
            else:
                self._round_nearest(output.original, store)
            output.write(workspace.staged, store, partial(self.progress, "Writing"))
            workspace.publish()
        layers = {matrix: store.grids[matrix] for unit in output.choices() for matrix in unit}
        usual = None if settings.as_gguf else next(iter(layers.values()))
        return Quantized(
            path=str(workspace.output),
            method=settings.method,
            type=output.type_name(store),
            bits=_average_bits(layers or store.grids),
            group_size=usual.group_size if usual else None,
            symmetric=usual.symmetric if usual else None,
            bytes=bytes_in(workspace.output),
            source_bytes=sum(path.stat().st_size for path in original.paths),
            calibration_tokens=windows.rounding.size if windows else 0,
            mean_kl=kl,
            held_out_tokens=windows.held_out[:, length // 2 :].size if windows else 0,
            resumed=resumed,
            seconds=time.monotonic() - started,
        )

    def _digest(self, length: int, windows: TokenWindows | None) -> str:
        """Hashes all that shapes the result, so that no run resumes different work. Device and threads do not count."""
        files = [(path.resolve(), path.stat().st_size, path.stat().st_mtime_ns) for path in self.original.paths]
        grid = self.settings.grid(matrix.shape[1] for matrix in self.original.matrices)
        settings = replace(self.settings, group_size=grid.group_size, sample_length=length)
        text = None if windows is None else hashlib.sha256(windows.tobytes()).hexdigest()
        return hashlib.sha256(repr((WRITER, settings, files, text)).encode()).hexdigest()

    def _output(self) -> Output:
        """For GGUF, a model in another layout is first written unquantised, and that file is what is quantised."""
        original, workspace = self.original, self.workspace
        if not self.settings.as_gguf:
            return FolderOutput(original, self.settings)
        from tokenloom.quantizer.gguf.conversion import Conversion
        from tokenloom.quantizer.gguf.output import GgufOutput

        if not original.is_gguf:
            conversion, path = Conversion(original), workspace.scratch / "floats.gguf"
            workspace.check_space(conversion.bytes + bytes_in(workspace.kept))
            conversion.write(path, partial(self.progress, "Converting"))
            original = conversion.read(path)
        return GgufOutput(original, self.settings.type)

    def _check_target(self, output: Output) -> None:
        if (target := self.settings.target_bits) is None:
            return
        fewest = {
            matrix: min(grids, key=lambda grid: grid.counted_bits)
            for unit, grids in output.choices().items()
            for matrix in unit
        }
        if target < (least := _average_bits(fewest)):
            raise ArgumentError(
                f"<opt:target_bits> is {target:g}, but the smallest types that fit this model's rows take {least:.4g}"
            )

    def _open_store(self, output: Output, grids: Mapping[Matrix, Grid]) -> Store:
        """Opens the store for these grids, and checks for disk space before the time is spent."""
        store = output.open_store(self.workspace.kept, grids)
        self.workspace.check_space(output.disk_needed(store))
        return store

    def _windows(self, text: TokenWindows | None, length: int) -> Windows:
        """GPTQ moves errors to the inputs that its text lacks, so the model adds varied text to a file's."""
        samples, own = self.settings.samples, self.settings.own_samples
        if text is None:
            return Windows.divide(self._own_windows(samples + Windows.spare(samples), length), samples)
        rounding, held_out = Windows.divide(text, samples)
        return Windows(np.vstack([rounding, self._own_windows(own, length)]) if own else rounding, held_out)

    def _own_windows(self, count: int, length: int) -> TokenWindows:
        path, scratch = self.workspace.kept / "windows.npy", self.workspace.scratch / "writer"
        if not path.exists():
            progress, data = partial(self.progress, "Writing calibration text"), io.BytesIO()
            np.save(
                data, write_windows(self.original, (count, length), self.settings.seed, self.threads, scratch, progress)
            )
            remove_folder(scratch, beside=self.workspace.output)
            write_file(path, [data.getvalue()])
        return np.asarray(np.load(path), np.int64)

    def _choose_grids(self, output: Output, windows: TokenWindows, target: float) -> dict[Matrix, Grid]:
        path, units = self.workspace.kept / "choices.json", output.choices()
        if not path.exists():
            from tokenloom.quantizer.sensitivity import choose_grids

            choose = partial(
                choose_grids,
                units=units,
                target=target,
                scratch=self.workspace.scratch,
                progress=partial(self.progress, "Measuring sensitivity"),
            )
            write_file(path, [json.dumps(self._in_torch(output.original, output.grids, windows, choose)).encode()])
        chosen = zip(units.items(), json.loads(path.read_bytes()), strict=True)
        return output.grids | {matrix: grids[index] for (unit, grids), index in chosen for matrix in unit}

    def _calibrate(self, original: FloatModel, windows: Windows, store: Store) -> float | None:
        """Fills the store, and returns the KL divergence of the result if there are windows to measure it on."""
        from tokenloom.quantizer.passes import mean_divergence

        if not all(matrix in store for matrix in store.grids):
            fisher = self._fisher(original, windows, store) if self.settings.effort else None
            self._gptq(original, windows.rounding, store, fisher)
        measure = partial(mean_divergence, store=store, progress=partial(self.progress, "Measuring the loss"))
        return self._in_torch(original, store.grids, windows.held_out, measure) if len(windows.held_out) else None

    def _gptq(self, original: FloatModel, windows: TokenWindows, store: Store, fisher: "Fisher | None") -> None:
        from tokenloom.quantizer.gptq import quantise

        act_order, finished = self.settings.act_order, self._finished_layers(original, store)

        def progress(done: int, total: int) -> None:
            """Reports finished layers as a task of their own: they are only run again, and would distort the rate."""
            if finished and done <= finished:
                self.progress("Resuming", done, finished)
            if done >= finished:
                self.progress("Quantising", done, total)

        self._in_torch(original, store.grids, windows, lambda each: quantise(each, act_order, store, progress, fisher))

    def _finished_layers(self, original: FloatModel, store: Store) -> int:
        model = original.model
        for index in range(len(model.layers)):
            matrices = Inventory(model, model.parts[index + 1 : index + 2]).multiplied
            if any(matrix in store.grids and matrix not in store for matrix in matrices):
                return index
        return len(model.layers)

    def _fisher(self, original: FloatModel, windows: Windows, store: Store) -> "Fisher":
        from tokenloom.quantizer.fisher import Fisher

        effort, numbers = self.settings.effort, {matrix: at for at, matrix in enumerate(store.grids)}
        some, progress = windows.some(effort * _GRADIENT_TOKENS), partial(self.progress, "Weighing outputs")
        fisher = Fisher(self.workspace.kept, numbers, some.size, effort * _STAGES)
        self._in_torch(original, store.grids, some, lambda each: fisher.measure(each, self.workspace.scratch, progress))
        return fisher

    def _in_torch(
        self,
        original: FloatModel,
        grids: Mapping[Matrix, Grid],
        windows: TokenWindows,
        call: "Callable[[Calibration], T]",
    ) -> T:
        import torch

        from tokenloom.backends.torch.guard import TorchGuard
        from tokenloom.quantizer.layers import Calibration
        from tokenloom.quantizer.products import quick_floats, quick_type

        guard, runtime = TorchGuard(self.device, self.threads), Runtime(self.threads, choose_isa())
        is_coarse = statistics.median(grid.bits for grid in grids.values()) <= _QUICK_BITS
        dtype = quick_type(guard.device) if is_coarse else torch.float32
        work = partial(call, Calibration(original.model, grids, windows, runtime, guard.device, dtype))
        # Page faults would take a tenth of the time. PyTorch reads this when it first allocates.
        huge_pages = host.with_variable("THP_MEM_ALLOC_ENABLE", os.environ.get("THP_MEM_ALLOC_ENABLE", "1"))
        on_host, on_device = (torch.autocast(kind, enabled=False) for kind in ("cpu", guard.device.type))
        with huge_pages, quick_floats(), on_host, on_device:
            return guard.run(work, lambda: "while quantising", "Lower <opt:samples> or <opt:sample_length>")

    def _round_nearest(self, original: FloatModel, store: Store) -> None:
        grids = store.grids

        def missing() -> Iterator[Matrix]:
            left = [matrix for matrix in grids if matrix not in store]
            for done, matrix in enumerate(left, len(grids) - len(left)):
                self.progress("Rounding", done, len(grids))
                yield matrix
            self.progress("Rounding", len(grids), len(grids))

        if self.settings.as_gguf:
            from tokenloom.quantizer.gptq import round_without_inputs

            self._in_torch(original, grids, _NO_WINDOWS, lambda _: round_without_inputs(missing(), store))
            return
        with ThreadPoolExecutor(self.threads) as pool:
            for matrix in missing():
                store.put(matrix, [round_nearest(matrix, grids[matrix], pool)])
