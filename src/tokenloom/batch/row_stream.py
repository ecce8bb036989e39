"""Runs any number of rows as one continuous batch, in bounded memory, and gives their results in order."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable
from typing import Generic, TypeVar

from tokenloom.batch.records import Row, RowResult
from tokenloom.engine.job import Job
from tokenloom.errors import TokenloomError
from tokenloom.pipeline.pipeline import Pipeline

J = TypeVar("J", bound=Job)
_OPEN_ROWS = 768  # more than a step can take, so the engine always has some waiting
_OPEN_TOKENS = 2**20  # of their prompts
_TOKEN_BYTES = 256  # of a picture, which count as one
_HELD_BYTES = 32 * 2**20  # of results that wait for an earlier row


def _weight(job: Job) -> int:
    return len(job.tokens) + sum(inset.held_bytes for inset in job.insets) // _TOKEN_BYTES


class RowStream(ABC, Generic[J]):
    """Several threads may run rows at once, and share the model's steps."""

    pipeline: Pipeline

    @abstractmethod
    def prepare(self, row: Row) -> J | RowResult: ...

    @abstractmethod
    def conclude(self, row: Row, job: J) -> RowResult: ...

    def run(self, rows: Iterable[Row]) -> Generator[list[RowResult], None, None]:
        """Yields results in the rows' order, as they become ready. Close it if it is not read to its end."""
        engine, unread = self.pipeline.engine, enumerate(rows)
        running: dict[J, tuple[int, Row, int]] = {}  # each job's position, row and weight
        results, tokens = _ReorderBuffer(), 0
        try:
            while True:
                for _ in range(_OPEN_ROWS - len(running)):
                    if tokens >= _OPEN_TOKENS or results.bytes >= _HELD_BYTES or not (entry := next(unread, None)):
                        break
                    position, row = entry
                    if isinstance(job := self.prepare(row), RowResult):
                        results.add(position, job)
                    else:
                        row.prompt, job.request = None, self
                        running[job] = position, row, _weight(job)
                        tokens += _weight(job)
                        engine.submit([job])
                if not results.has_next:
                    if not running:
                        return
                    engine.wait(lambda: any(job.done for job in running))
                for job in [job for job in running if job.done]:
                    position, row, length = running.pop(job)
                    tokens -= length
                    if job.error and (isinstance(job.error, MemoryError) or not isinstance(job.error, TokenloomError)):
                        raise job.error  # a failure that is not the row's own is never stored
                    results.add(position, self.conclude(row, job))
                if ready := results.take():
                    yield ready
        finally:
            engine.cancel(list(running))


class _ReorderBuffer:
    """Holds results until those of all earlier rows have come."""

    def __init__(self) -> None:
        self._held: dict[int, RowResult] = {}
        self._next = self.bytes = 0

    @property
    def has_next(self) -> bool:
        return self._next in self._held

    def add(self, position: int, result: RowResult) -> None:
        self._held[position] = result
        self.bytes += len(result.data)

    def take(self) -> list[RowResult]:
        ready = []
        while result := self._held.pop(self._next, None):
            self._next += 1
            self.bytes -= len(result.data)
            ready.append(result)
        return ready
