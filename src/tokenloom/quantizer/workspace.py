"""The folder in which a run keeps its work, so that it can resume, and so that its output appears whole."""

import contextlib
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tokenloom.checkpoint.files import read_start
from tokenloom.checkpoint.gguf_file import MAGIC
from tokenloom.errors import ArgumentError, CheckpointError
from tokenloom.inputs import checks
from tokenloom.inputs.sizes import format_bytes
from tokenloom.loading.sources import Source
from tokenloom.quantizer.model_folder import why_not_just_a_model
from tokenloom.system.files import (
    UNFINISHED,
    open_shared,
    raise_if_full,
    remove_file,
    remove_folder,
    replace_file,
    try_lock,
    write_whole,
)

SUFFIX = ".tokenloom-partial"


def write_file(path: Path, chunks: Iterable[Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, chunks)


def names_gguf(output: Source) -> bool:
    return checks.path("output", output).suffix.lower() == ".gguf"


def bytes_in(place: Path) -> int:
    return sum(path.stat().st_size for path in (place, *place.rglob("*")) if path.is_file())


def _why_not_gguf(path: Path) -> str | None:
    if not path.is_file():
        return "it is not a file"
    return None if read_start(path, 64)[0][: len(MAGIC)] in (MAGIC, b"") else "it is not a GGUF file"


class Workspace:
    def __init__(self, output: Source, force: bool) -> None:
        self.output = Path(os.path.realpath(checks.path("output", output)))
        self._force = checks.boolean("force", force)
        self._root = Path(f"{self.output}{SUFFIX}")
        self.kept = self._root / "kept"  # outlives a kill
        self.scratch = self._root / "scratch"
        self.staged = self.scratch / "model"
        self.is_gguf = names_gguf(output)
        self._replaced = self._root / "replaced"

    def check_output(self, inputs: Iterable[Path] = ()) -> None:
        """Refuses an output that must not be replaced, or that holds one of the `inputs` that the run reads."""
        output = self.output
        with self._explained():
            if Path.cwd().is_relative_to(output) or os.path.ismount(output):
                raise ArgumentError(f"{output} holds the current folder or is a mount point. Name a new folder in it")
            for path in inputs:
                if any(place.is_relative_to(output) for place in (path.resolve(), path.parent.resolve())):
                    what = "is" if self.is_gguf else "holds"
                    raise ArgumentError(f"{output} {what} {path}, which this run reads. Name another output")
            if not output.exists() or (not self.is_gguf and output.is_dir() and not any(output.iterdir())):
                return
            if reason := (_why_not_gguf if self.is_gguf else why_not_just_a_model)(output):
                raise ArgumentError(
                    f"{output} exists and is not just a model ({reason}), so it is never replaced. Name another output"
                )
            if not self._force:
                raise ArgumentError(f"{output} already exists. Name another output, or set <opt:force> to replace it")

    @contextlib.contextmanager
    def claim(self, job: str) -> Iterator[None]:
        """Locks the workspace for the run whose digest is `job`. Only `force` drops another run's work.

        Work outlives a failure, unless the model cannot be quantised at all.
        """
        with self._explained(), self._lock():
            resumable = True
            try:
                self._tidy()
                self.check_output()
                self._start(job)
                yield
                resumable = False
            except CheckpointError:
                resumable = False
                raise
            finally:
                self._tidy()
                if not resumable or not self._has_work():
                    remove_folder(self.kept, beside=self.output)
                    remove_file(self._root / "lock")

    def check_space(self, size: int) -> None:
        """Refuses a run that needs more disk than is free. `size` includes the work that is already saved."""
        needed, free = size - bytes_in(self.kept), shutil.disk_usage(self._root).free
        if needed > free:
            raise ArgumentError(
                f"Quantising needs {format_bytes(needed)} of disk, but {self.output.parent} has {format_bytes(free)} "
                "free. Free some, or name an output on another disk"
            )

    def publish(self) -> None:
        self.check_output()
        if self.output.is_dir():
            self.output.rename(self._replaced)
        replace_file(self.staged, self.output)

    def _has_work(self) -> bool:
        return any(path.name != "job" for path in self.kept.glob("*"))

    def _start(self, job: str) -> None:
        label = self.kept / "job"
        if label.is_file() and label.read_bytes() == job.encode():
            return
        if self._has_work() and not self._force:
            raise ArgumentError(
                f"{self._root} holds the work of a stopped run with other options, other files or another release. "
                "Repeat that run to resume it, name another output, or set <opt:force> to drop its work"
            )
        label.unlink(missing_ok=True)
        if self.kept.exists():
            shutil.rmtree(self.kept)
        write_file(label, [job.encode()])

    def _tidy(self) -> None:
        """Removes scratch files, and restores the old output if a run stopped between the renames of `publish`."""
        if self._replaced.exists():
            self.scratch.mkdir(exist_ok=True)
            self._replaced.rename(self.scratch / "replaced" if self.output.exists() else self.output)
        remove_folder(self.scratch, beside=self.output)
        for path in self.kept.glob(f"*{UNFINISHED}"):
            path.unlink()

    @contextlib.contextmanager
    def _lock(self) -> Iterator[None]:
        path = self._root / "lock"
        self._root.mkdir(parents=True, exist_ok=True)
        try:
            with open_shared(path, "a+b") as file:
                if not try_lock(file, path):
                    raise ArgumentError(f"Another run is writing {self.output}. Wait for it, or name another output")
                yield
        finally:
            with contextlib.suppress(OSError):  # it holds work, or another run's lock
                self._root.rmdir()

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise_if_full(error, self.output)
            if error.filename is None:
                raise
            raise ArgumentError(f"Cannot write {self.output}: {error.filename}: {error.strerror}") from None
