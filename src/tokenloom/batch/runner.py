"""Runs any number of rows as one continuous batch, in bounded memory, and gives their results in order."""

from collections.abc import Generator, Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from tokenloom.batch import records
from tokenloom.batch.records import Row, RowResult
from tokenloom.engine.scheduler import SchedulingPolicy
from tokenloom.errors import ArgumentError, TokenloomError
from tokenloom.loading.loader import load
from tokenloom.loading.sources import Source
from tokenloom.model import pipeline_of
from tokenloom.pipeline.cuts import describe_cut, is_broken_off
from tokenloom.pipeline.generation import Generation

_OPEN_ROWS = 768  # more than a step can take, so the engine always has some waiting
_OPEN_TOKENS = 2**20  # of their prompts
_HELD_BYTES = 32 * 2**20  # of results that wait for an earlier row
_SHAPING = ("json_schema", "regex", "grammar", "tools", "tool_choice")


@dataclass(frozen=True)
class RunnerConfig:
    """All that a process needs in order to run rows."""

    model: Source
    loading: Mapping[str, Any]
    options: Mapping[str, Any]
    chat: bool = False  # the model must have a chat template
    now: datetime | None = None  # what templates are told
    interactive: bool = False  # sampling has the defaults of `tokenloom generate`
    fail_broken_off: bool = True  # a constrained reply that a limit cuts is a failed row


def first_seed(options: Mapping[str, Any]) -> int:
    """Returns the seed of row 0. A seed of -1 is other programs' spelling of no seed."""
    seed: int = options.get("seed", 0)
    return 0 if seed == -1 else seed


class RowRunner:
    """Loads a model and runs rows on it. Several threads may run rows at once, and share the model's steps."""

    def __init__(self, config: RunnerConfig) -> None:
        loading = {"speculate": config.options.get("speculate") is not False, **config.loading}
        self.pipeline = pipeline = pipeline_of(load(config.model, **loading))
        if config.chat and not pipeline.info.has_chat_template:
            raise ArgumentError("This model has no chat template, so prompts cannot be sent to it as a chat")
        pipeline.fix_clock(config.now)
        # Most rows' prompts are never seen again, and keeping them would make memory grow with the job.
        pipeline.engine.set_policy(SchedulingPolicy(evict_early=config.loading.get("cache_bytes") is None))
        self._defaults = pipeline.options.interactive_defaults if config.interactive else {}
        self._fail_broken_off = config.fail_broken_off
        self._options = pipeline.options.check(config.options)
        pipeline.options.resolve(self._options)  # options that contradict each other would fail every row
        self._seed = first_seed(self._options)
        if shape := {name: self._options[name] for name in _SHAPING if self._options.get(name)}:
            prompt = [{"role": "user", "content": "Hi"}] if "tools" in shape else [0]
            pipeline.prepare(prompt, shape)  # so would a grammar that does not compile

    def run(self, rows: Iterable[Row]) -> Generator[list[RowResult], None, None]:
        """Yields results in the rows' order, as they become ready. Close it if it is not read to its end."""
        engine, unread = self.pipeline.engine, enumerate(rows)
        running: dict[Generation, tuple[int, Row, int]] = {}  # each job's position, row and prompt length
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
                        running[job] = position, row, len(job.tokens)
                        tokens += len(job.tokens)
                        engine.submit([job])
                if not results.has_next:
                    if not running:
                        return
                    engine.wait(lambda: any(job.done for job in running))
                for job in [job for job in running if job.done]:
                    position, row, length = running.pop(job)
                    tokens -= length
                    results.add(position, self.conclude(row, job))
                if ready := results.take():
                    yield ready
        finally:
            engine.cancel(list(running))

    def prepare(self, row: Row) -> Generation | RowResult:
        if row.error is not None:
            return records.failed(row, row.error)
        defaults = {} if row.is_request else self._defaults
        options = defaults | self._options | row.options | {"seed": row.seed(self._seed)}
        try:
            return self.pipeline.prepare(row.prompt, options)
        except TokenloomError as error:
            return records.failed(row, str(error))

    def conclude(self, row: Row, job: Generation) -> RowResult:
        """Makes a row's result. A failure that is not its own, such as a lack of memory, is raised and never stored."""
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
