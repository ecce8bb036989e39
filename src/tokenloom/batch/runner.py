"""Runs any number of rows as one continuous batch, in bounded memory, and gives their results in order."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tokenloom.batch import records
from tokenloom.batch.records import Result
from tokenloom.batch.rows import Row
from tokenloom.errors import TokenloomError
from tokenloom.pipeline.cuts import describe_cut, is_broken_off
from tokenloom.pipeline.generation import Generation
from tokenloom.pipeline.pipeline import Pipeline

_OPEN_ROWS = 768  # more than a step can take, so the engine always has some waiting
_OPEN_TOKENS = 2**20  # of their prompts
_HELD_BYTES = 32 * 2**20  # of results that wait for an earlier row
_SHAPING = ("json_schema", "regex", "grammar", "tools", "tool_choice")


@dataclass(slots=True)
class _Place:
    result: Result | None = None


def first_seed(options: Mapping[str, Any]) -> int:
    """That of row 0. A seed of -1 is other programs' spelling of no seed."""
    seed: int = options.get("seed", 0)
    return 0 if seed == -1 else seed


class Runner:
    """Several threads may run rows at once, and share the model's steps."""

    def __init__(
        self, pipeline: Pipeline, options: Mapping[str, Any], interactive: bool, fail_broken_off: bool
    ) -> None:
        self.pipeline = pipeline
        self._defaults = pipeline.options.interactive_defaults if interactive else {}
        self._fail_broken_off = fail_broken_off
        self._options = pipeline.options.check(options)
        pipeline.options.resolve(self._options)  # options that contradict each other would fail every row
        self._seed = first_seed(self._options)
        if shape := {name: self._options[name] for name in _SHAPING if self._options.get(name)}:
            prompt = [{"role": "user", "content": "Hi"}] if "tools" in shape else [0]
            pipeline.prepare(prompt, shape)  # so would a grammar that does not compile

    def run(self, rows: Iterable[Row]) -> Generator[list[Result], None, None]:
        """Results as they become ready. Close it if it is not read to its end."""
        window = _Window(self, iter(rows))
        try:
            while window.fill():
                if ready := window.advance():
                    yield ready
        finally:
            window.cancel()

    def prepare(self, row: Row) -> Generation | Result:
        if row.error is not None:
            return records.failed(row, row.error)
        defaults = {} if row.is_request else self._defaults
        options = defaults | self._options | row.options | {"seed": row.seed(self._seed)}
        try:
            return self.pipeline.prepare(row.prompt, options)
        except TokenloomError as error:
            return records.failed(row, str(error))

    def conclude(self, row: Row, job: Generation) -> Result:
        """A failure that is not the row's own, such as a lack of memory, stops the job and is never stored."""
        if job.error and (isinstance(job.error, MemoryError) or not isinstance(job.error, TokenloomError)):
            raise job.error
        if job.error or not job.completion:
            return records.failed(row, str(job.error))
        completion, info = job.completion, self.pipeline.info
        if completion.cut_by == "cache_bytes":  # a machine with more memory would have given another text
            return records.failed(
                row,
                f"The reply filled the cache, which holds {info.usable_context_length} tokens on this machine. "
                "Raise --cache-bytes, or set max_tokens",
            )
        if self._fail_broken_off and is_broken_off(completion, self._options | row.options):
            error = f"The reply was cut before it was complete: {describe_cut(completion, info)}"
            return records.finished(row, completion, error)
        return records.finished(row, completion)


class _Window:
    """The rows that have been read and not yet given back."""

    def __init__(self, runner: Runner, rows: Iterator[Row]) -> None:
        self._runner = runner
        self._engine = runner.pipeline.engine
        self._rows = rows
        self._places: deque[_Place] = deque()
        self._open: dict[Generation, tuple[Row, _Place, int]] = {}
        self._tokens = self._held = 0

    def fill(self) -> bool:
        """Whether there is anything left to do."""
        for _ in range(_OPEN_ROWS - len(self._open)):
            if self._tokens >= _OPEN_TOKENS or self._held >= _HELD_BYTES or not (row := next(self._rows, None)):
                break
            self._places.append(place := _Place())
            job = self._runner.prepare(row)
            if isinstance(job, Result):
                self._settle(place, job)
            else:
                row.prompt = None
                self._open[job] = row, place, len(job.tokens)
                self._tokens += len(job.tokens)
                self._engine.submit([job])
        return bool(self._places)

    def advance(self) -> list[Result]:
        """Waits until some row ends, and returns those that no earlier row holds back."""
        if self._open and self._places[0].result is None:
            self._engine.wait(lambda: any(job.done for job in self._open))
        for job in [job for job in self._open if job.done]:
            row, place, tokens = self._open.pop(job)
            self._tokens -= tokens
            self._settle(place, self._runner.conclude(row, job))
        ready = []
        while self._places and (result := self._places[0].result):
            self._places.popleft()
            self._held -= len(result.data)
            ready.append(result)
        return ready

    def cancel(self) -> None:
        self._engine.cancel(list(self._open))

    def _settle(self, place: _Place, result: Result) -> None:
        place.result = result
        self._held += len(result.data)
