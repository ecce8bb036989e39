"""The file of results. It only grows, in input order, so its whole lines say how far a job has come."""

import contextlib
import os
import time
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tokenloom.batch import parquet, vector_tables
from tokenloom.batch.identity import Identity
from tokenloom.batch.records import Row, RowResult, is_result_of
from tokenloom.errors import ArgumentError, GenerationError
from tokenloom.inputs.strict_json import json_or_none
from tokenloom.system.files import is_named, raise_if_full, try_lock, write_whole

_SYNC_SECONDS = 5
_OTHER_FORMATS = (".csv", ".tsv", ".xlsx", ".gz", ".zip", ".npy", ".npz")


@dataclass
class JobSummary:
    """Counts the rows in the output. `completion_tokens` and `seconds` are this run's, with loading only on Ray."""

    rows: int = 0
    resumed: int = 0
    failed: int = 0
    cut_short: int = 0
    first_failure: str | None = None
    completion_tokens: int = 0
    seconds: float = 0.0

    def add(self, result: RowResult) -> None:
        self.rows += 1
        self.cut_short += result.cut_short
        self.failed += result.failure is not None
        self.first_failure = self.first_failure or result.failure
        self.completion_tokens += result.tokens


class JobOutput:
    """A job's results and its `.job` file. Neither is changed until there are new results to write."""

    def __init__(self, name: str, force: bool, embeds: bool = False) -> None:
        writers = vector_tables.WRITERS if embeds else {".parquet": parquet.write_results}
        self._write_table = next((write for end, write in writers.items() if name.lower().endswith(end)), None)
        if not name or name == "-" or (name.lower().endswith(("/", *_OTHER_FORMATS)) and not self._write_table):
            raise ArgumentError(
                f"The output must be a file of JSON Lines, or end in {' or '.join(writers)}, not {name!r}"
            )
        self.name = name
        self.table = Path(os.path.realpath(name)) if self._write_table else None
        self.path = Path(os.path.realpath(f"{self.table}.jsonl" if self.table else name))
        self.summary = JobSummary()
        self._job = Path(f"{self.path}.job")
        self._force = force
        self._valid_size = 0  # bytes of whole results
        self._known_size = 0  # bytes in the file when this job last looked or wrote
        self._new: Identity | None = None  # to be stored before the first result
        self._synced = time.monotonic()

    def check_apart_from(self, source: str) -> None:
        """Refuses an output that would overwrite or join the input. Call it before `claim`."""
        for path in filter(None, (self.path, self._job, self.table)):
            with contextlib.suppress(OSError):
                if os.path.samestat(path.stat(), os.fstat(0) if source == "-" else os.stat(source)):
                    raise ArgumentError(f"{path} is the input, and would be overwritten. Name another output")
        if self.table and self.table.is_relative_to(os.path.realpath(source)):
            raise ArgumentError(f"{self.name} would become part of the input. Name an output outside {source}")

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """Opens and locks the file of results, and removes it afterwards if it is new and still empty."""
        with self._explaining_errors():
            if self.name.startswith("/dev/std") or any(
                path.exists() and not path.is_file() for path in (Path(self.name), self.path)
            ):
                raise ArgumentError(f"The output {self.name} must be a regular file, so that the job can resume")
            self.path.parent.mkdir(parents=True, exist_ok=True)
            existed = self.path.exists()
            self._file = self.path.open("a+b", buffering=0)
        with self._file:
            with self._explaining_errors():
                if not try_lock(self._file, self.path):
                    raise ArgumentError(f"Another job is writing {self.name}. Wait for it, or name another output")
            self._known_size = self._size()
            try:
                yield
            finally:
                if not existed and not self._size() and is_named(self._file, self.path):
                    self.path.unlink(missing_ok=True)

    def earlier(self) -> Identity | None:
        """Returns the identity of the job whose results are there, or None if this one starts from the first row."""
        has_table = self.table is not None and self.table.exists()
        if (self._size() or has_table) and not self._job.exists():
            raise ArgumentError(
                f"{self.table if has_table else self.path} exists, and with no {self._job.name} beside it, it is not "
                "a job's output. Remove it, or name another"
            )
        if has_table and not self._size() and not self._force:
            raise ArgumentError(f"{self.name} already exists. Name another output, or give --force to replace it")
        if self._force or not self._size():
            return None
        with self._explaining_errors():
            data = self._job.read_bytes()
        try:
            return Identity.decode(data)
        except ArgumentError as error:
            raise self._refusal(f"{self._job} {error}") from None

    def resume(self, identity: Identity, earlier: Identity | None, rows: Iterator[Row]) -> Identity:
        """Counts the results that are there, and takes their rows from `rows`. Returns the identity to go on with."""
        if earlier is None:
            self._new = identity
            return identity
        if change := identity.change_from(earlier):
            raise self._refusal(f"{self.name} was started with {change}. Run the same job to resume it")
        with self._explaining_errors():
            self._count(rows, int(identity.options["seed"]))
        if earlier.is_from_another_release and self.summary.rows < identity.rows:
            warnings.warn(
                f"Tokenloom {earlier.release} started this job. It keeps its columns, defaults and seeds, but the rows "
                "that are left may not have the same bits as that release would have given them",
                stacklevel=2,
            )
        return replace(identity, started=earlier.started)

    def append(self, results: Sequence[RowResult]) -> None:
        with self._explaining_errors():
            self._check_untouched()
            if self._new:
                self._begin(self._new)
            self._truncate()
            data = b"".join(result.data for result in results)
            unwritten = memoryview(data)
            try:
                while unwritten:
                    unwritten = unwritten[self._file.write(unwritten) :]
            except OSError:
                self._file.truncate(self._valid_size)
                raise
            self._known_size = self._valid_size = self._valid_size + len(data)
            for result in results:
                self.summary.add(result)
            if time.monotonic() - self._synced > _SYNC_SECONDS:
                self._sync()

    def finish(self) -> None:
        with self._explaining_errors():
            self._check_untouched()
            self._truncate()
            self._sync()
            if self._write_table and self.table and not self.table.exists():  # or it may have been edited since
                self._write_table(self.path, self.table)
            self._check_untouched()

    def _check_untouched(self) -> None:
        """Stops if another program changed the file. Writes to one that was deleted would succeed, and be lost."""
        name = Path(f"{self.table}.jsonl" if self.table else self.name)  # a link can be replaced too
        if not is_named(self._file, name):
            happened = "replaced" if name.exists() else "deleted or moved"
        elif self._size() != self._known_size:
            happened = "changed by another program"
        else:
            return
        raise GenerationError(
            f"{name} was {happened} while the job was writing it, so the job has stopped. Run the same command"
            f"{' without --force' if self._force else ''} to go on from the rows that it holds now"
        )

    def _truncate(self) -> None:
        """Cuts off what follows the whole results."""
        if self._known_size != self._valid_size:
            self._file.truncate(self._valid_size)
            self._known_size = self._valid_size

    def _size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def _sync(self) -> None:
        os.fsync(self._file.fileno())
        self._synced = time.monotonic()

    def _begin(self, identity: Identity) -> None:
        """Stores a new job's identity. The old results go first, so that they are never found beside it."""
        if self.table:
            self.table.unlink(missing_ok=True)
        self._truncate()
        self._sync()
        write_whole(self._job, [identity.encode()])
        self._new = None

    def _refusal(self, problem: str) -> ArgumentError:
        return ArgumentError(f"{problem}. To start again, name another output or give --force")

    def _count(self, rows: Iterator[Row], first_seed: int) -> None:
        with self.path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if not line.endswith(b"\n") or b"\0" in line:  # left unfinished by a kill, or zeroed by a power cut
                    return
                row, record = next(rows, None), json_or_none(line, lenient=True)
                if not row or not isinstance(record, dict) or not is_result_of(row, record, first_seed):
                    raise self._refusal(f"{self.path} was edited: line {number} is not the result of its row")
                self.summary.add(RowResult.of(record, data=line))
                self.summary.resumed += 1
                self._valid_size += len(line)

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise_if_full(error, self.name)
            raise ArgumentError(f"Cannot write {error.filename or self.name}: {error.strerror or error}") from None
