"""A job's output: its results, the `.job` file that says whose they are, and any table that is made of them."""

import contextlib
import os
import time
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from tokenloom.batch import openai_results, records
from tokenloom.batch.identity import Identity, digest_of
from tokenloom.batch.records import Row, RowResult, is_result_of, moved_to
from tokenloom.batch.results_file import SYNC_SECONDS, ResultsFile
from tokenloom.batch.spec import JobSpec
from tokenloom.errors import ArgumentError
from tokenloom.inputs.strict_json import json_or_none
from tokenloom.system.files import raise_if_full, remove_file, write_whole

SHEETS = (".csv", ".tsv")
_OTHER_FORMATS = (*SHEETS, ".xlsx", ".gz", ".zip", ".npy", ".npz")
_NOT_RUN = "The row has not been run again yet. Give --retry-failed"
_REWRITING_SHARE = 0.05  # of a retry's time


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
    """Nothing that is there is changed until there are new results to write, or rows to retry."""

    def __init__(self, job: JobSpec) -> None:
        name, tables = job.output, (".parquet", ".npy") if job.config.embeds else (*SHEETS, ".parquet")
        self.suffix = next((end for end in tables if name.lower().endswith(end)), None)  # of a table
        if not name or name == "-" or (name.lower().endswith(("/", *_OTHER_FORMATS)) and not self.suffix):
            raise ArgumentError(
                f"The output must be a file of JSON Lines, or end in {' or '.join(tables)}, not {name!r}"
            )
        self.name = name
        self.table = Path(os.path.realpath(name)) if self.suffix else None
        self.path = Path(os.path.realpath(f"{self.table}.jsonl" if self.table else name))
        self.summary = JobSummary()
        self._job = Path(f"{self.path}.job")
        self._force, self._retries = job.force, job.retry_failed
        self._is_stale = False  # the `.job` file and the table, which are put right before the first change
        self._lines = 0  # of results, when this run began
        self._waiting = deque[int]()  # the rows among them that are to run again
        self._mended: dict[int, bytes] = {}  # their new results, until the file is written again
        self._rewrite_at = 0.0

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
        """Opens and locks the file of results."""
        with self._explaining_errors():
            if self.name.startswith("/dev/std") or any(
                path.exists() and not path.is_file() for path in (Path(self.name), self.path)
            ):
                raise ArgumentError(f"The output {self.name} must be a regular file, so that the job can resume")
            again = "the same command" + " without --force" * self._force
            self._results = ResultsFile(Path(f"{self.table}.jsonl" if self.table else self.name), again)
        with contextlib.closing(self._results):
            yield

    def earlier(self) -> Identity | None:
        """Returns the identity of the job whose results are there, or None if this one starts from the first row."""
        has_table = self.table is not None and self.table.exists()
        if (self._results.size or has_table) and not self._job.exists():
            raise ArgumentError(
                f"{self.table if has_table else self.path} exists, and with no {self._job.name} beside it, it is not "
                "a job's output. Remove it, or name another"
            )
        if has_table and not self._results.size and not self._force:
            raise ArgumentError(f"{self.name} already exists. Name another output, or give --force to replace it")
        if self._force or not self._results.size:
            return None
        with self._explaining_errors():
            data = self._job.read_bytes()
        try:
            return Identity.decode(data)
        except ArgumentError as error:
            raise self._refusal(f"{self._job} {error}") from None

    def resume(self, identity: Identity, earlier: Identity | None, rows: Callable[[], Iterator[Row]]) -> Identity:
        """Checks and counts the results that are there. Returns the identity to go on with."""
        if earlier is None:
            self._identity, self._is_stale = identity, True
            return identity
        if change := identity.change_from(earlier, self._retries):
            raise self._refusal(f"{self.name} was started with {change}. Run the same job to resume it")
        self._identity = replace(earlier, rows=identity.rows, input=identity.input, options=identity.options)
        with self._explaining_errors():
            problem = self._count(rows(), is_same_input=identity.input == earlier.input)
            reopens = self._retries and bool(problem or self.summary.failed)
            if problem and not reopens:
                raise self._refusal(problem)
            self._is_stale = reopens or self._identity != earlier
            if self._is_stale and self.table and self.table.exists() and digest_of([self.table]) != earlier.table:
                raise ArgumentError(
                    f"{self.name} would be written again, and it may have been edited. Move it away, and run the same "
                    "command: no row is lost"
                )
            if reopens:
                self._results.replace(self._reopened(rows(), identity.rows >= earlier.rows))
        if earlier.is_from_another_release and self.summary.rows < identity.rows:
            warnings.warn(
                f"Tokenloom {earlier.release} started this job. It keeps its columns, defaults and seeds, but the rows "
                "that are left may not have the same bits as that release would have given them",
                stacklevel=2,
            )
        return replace(identity, started=earlier.started, results=earlier.results)

    def unanswered(self) -> Callable[[int], bool]:
        """Returns a test of a row's index. The results of those that pass are for `append`, in order."""
        waiting, lines = set(self._waiting), self._lines
        return lambda index: index >= lines or index in waiting

    def append(self, results: Sequence[RowResult]) -> None:
        with self._explaining_errors():
            self._begin()
            mended = results[: len(self._waiting)]
            self._mended |= {self._waiting.popleft(): result.data for result in mended}
            if mended and (not self._waiting or time.monotonic() > self._rewrite_at):
                self._rewrite()
            if new := results[len(mended) :]:
                self._results.append(b"".join(result.data for result in new))
            for result in results:
                self.summary.add(result)

    def finish(self, write_table: Callable[[Path, Path], None]) -> None:
        with self._explaining_errors():
            self._begin()
            self._results.append(b"")
            if self.table and not self.table.exists():  # or it may have been edited since
                write_table(self.path, self.table)
                write_whole(self._job, [replace(self._identity, table=digest_of([self.table])).encode()])
            self._results.check_untouched()

    def _begin(self) -> None:
        """Stores the identity. Another job's results go first, so that they are never found beside it."""
        if self._is_stale:
            self._results.check_untouched()
            if self.table:
                remove_file(self.table)
            self._results.append(b"")
            write_whole(self._job, [self._identity.encode()])
            self._is_stale = False

    def _rewrite(self) -> None:
        started = time.monotonic()
        self._results.replace(self._mended.get(index, line) for index, line in enumerate(self._results.lines()))
        self._mended.clear()
        self._rewrite_at = started + max(SYNC_SECONDS, (time.monotonic() - started) / _REWRITING_SHARE)

    def _refusal(self, problem: str) -> ArgumentError:
        return ArgumentError(f"{problem}. To start again, name another output or give --force")

    def _stored(self) -> Iterator[tuple[int, dict[str, Any], RowResult]]:
        """Yields each result, with its index."""
        for index, line in enumerate(self._results.lines()):
            if not isinstance(record := json_or_none(line, lenient=True), dict):
                raise self._refusal(self._edited(index))
            yield index, record, RowResult.of(record, data=line)

    def _edited(self, index: int) -> str:
        return f"{self.path} was edited: line {index + 1} is not the result of its row"

    def _keep(self, result: RowResult) -> None:
        self.summary.add(result)
        self.summary.resumed += 1
        self._lines += 1

    def _count(self, rows: Iterator[Row], is_same_input: bool) -> str | None:
        """Counts the results up to any that is not its row's, and says what is wrong with that one."""
        seed = int(self._identity.options["seed"])
        for index, record, result in self._stored():
            row = next(rows, None)
            if row and is_result_of(row, record, seed) and moved_to(row, record) == record:
                self._keep(result)
                self._results.valid_size += len(result.data)
            elif is_same_input:
                return self._edited(index)
            else:
                return (
                    f"{self.name} was started with another input: the row that was at line {record.get('line')} has "
                    "changed or moved. Only rows at the end extend a job. If you corrected failed rows, give "
                    "--retry-failed"
                )
        return None

    def _reopened(self, fresh: Iterator[Row], none_gone: bool) -> Generator[bytes, None, None]:
        """Yields the results with each answer beside its row, wherever that now is. The rows between are to run.

        Rows may be alike, so failed ones keep their places if they can: if `none_gone`, even when they were corrected.
        """
        seed = int(self._identity.options["seed"])
        failed = openai_results.failed if self._identity.results == "openai" else records.failed
        self.summary, self._lines = JobSummary(), 0
        ahead, skipped = deque[Row](), list[object]()  # rows that were looked at, and the checksums of failed ones
        rows = iter(lambda: ahead.popleft() if ahead else next(fresh, None), None)
        for index, record, result in self._stored():
            if result.failure:
                skipped.append(record.get("checksum"))
                continue
            # Prompts are not kept, since very many rows may have failed in a run.
            ahead += (
                replace(row, prompt=None, request=None) for row in islice(fresh, max(0, len(skipped) + 1 - len(ahead)))
            )
            in_place = len(ahead) > len(skipped) and is_result_of(ahead[len(skipped)], record, seed)
            held = len(skipped) * (in_place and (none_gone or skipped == [row.checksum for row in ahead][:-1]))
            skipped.clear()
            for passed, row in enumerate(rows):
                if passed >= held and is_result_of(row, record, seed) and (row.checksum or row.index == index):
                    break
                self._waiting.append(row.index)
                self._lines += 1
                yield failed(row, _NOT_RUN).data
            else:
                raise self._refusal(
                    f"{self.name} was started with another input: the row that was at line {record.get('line')} has "
                    "changed or gone, and it had not failed. Put it back"
                )
            self._keep(result)
            yield result.data if (moved := moved_to(row, record)) == record else RowResult.of(moved).data
        if self.table:
            remove_file(self.table)

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise_if_full(error, self.name)
            raise ArgumentError(f"Cannot write {error.filename or self.name}: {error.strerror or error}") from None
