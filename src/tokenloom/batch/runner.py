"""Loads a job's model, and turns its rows into requests and their replies or vectors into results."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from tokenloom.batch import openai_results, records
from tokenloom.batch.records import Row, RowResult
from tokenloom.batch.row_stream import RowStream
from tokenloom.engine.scheduler import SchedulingPolicy
from tokenloom.errors import ArgumentError, TokenloomError
from tokenloom.loading.loader import load
from tokenloom.loading.sources import Source
from tokenloom.model import pipeline_of
from tokenloom.pipeline.cuts import describe_cut, is_broken_off
from tokenloom.pipeline.generation import Generation
from tokenloom.pipeline.pooling import PooledJob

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
    embeds: bool = False  # then `options` are those of `Model.embed`
    openai_name: str | None = None  # the model's, if the results are in OpenAI's format


def first_seed(options: Mapping[str, Any]) -> int:
    """Returns the seed of row 0. A seed of -1 is other programs' spelling of no seed."""
    seed: int = options.get("seed", 0)
    return 0 if seed == -1 else seed


class RowRunner(RowStream[Generation]):
    def __init__(self, config: RunnerConfig) -> None:
        loading = {"speculate": config.options.get("speculate") is not False, **config.loading}
        self._model, self._config = load(config.model, **loading), config
        self.pipeline = pipeline = pipeline_of(self._model)
        self._failed = openai_results.failed if config.openai_name else records.failed
        pipeline.abilities.check_generates()
        if config.chat and not pipeline.info.has_chat_template:
            raise ArgumentError("This model has no chat template, so prompts cannot be sent to it as a chat")
        pipeline.fix_clock(config.now)
        # Most rows' prompts are never seen again, and keeping them would make memory grow with the job.
        pipeline.engine.set_policy(SchedulingPolicy(evict_early=config.loading.get("cache_bytes") is None))
        self._defaults = pipeline.options.interactive_defaults if config.interactive else {}
        self._options = pipeline.options.check(config.options)
        pipeline.options.resolve(self._options)  # options that contradict each other would fail every row
        self._seed = first_seed(self._options)
        if shape := {name: self._options[name] for name in _SHAPING if self._options.get(name)}:
            prompt = [{"role": "user", "content": "Hi"}] if "tools" in shape else [0]
            pipeline.prepare(prompt, shape)  # so would a grammar that does not compile

    def prepare(self, row: Row) -> Generation | RowResult:
        if row.error is not None:
            return self._failed(row, row.error)
        if self._config.openai_name and not row.request:
            return self._failed(row, "The job's other rows are OpenAI's requests. Give this one a url and a body too")
        defaults = {} if row.request else self._defaults  # a request has the server's
        streamed = bool(self._config.openai_name and row.request and row.request["url"] == "/v1/responses")
        options = defaults | self._options | row.options | {"seed": row.seed(self._seed)}
        try:
            job = self.pipeline.prepare(row.prompt, options, streamed)
        except TokenloomError as error:
            return self._failed(row, str(error))
        job.keep_pieces()
        return job

    def conclude(self, row: Row, job: Generation) -> RowResult:
        if job.error or not job.completion:
            return self._failed(row, str(job.error))
        completion, info = job.completion, self.pipeline.info
        if completion.cut_by == "cache_bytes":  # a machine with more memory would have given another text
            return self._failed(
                row,
                f"The reply filled the cache, which holds {info.usable_context_length} tokens on this machine. "
                "Raise --cache-bytes, or set max_tokens",
            )
        config, error = self._config, None
        if config.fail_broken_off and is_broken_off(completion, self._options | row.options):
            error = f"The reply was cut before it was complete: {describe_cut(completion, info)}"
        if config.openai_name and config.now:
            return openai_results.finished(
                row, job, error, self._model, config.openai_name, int(config.now.timestamp())
            )
        return records.finished(row, completion, error)


class VectorRunner(RowStream[PooledJob]):
    def __init__(self, config: RunnerConfig) -> None:
        self.pipeline = pipeline_of(load(config.model, **config.loading))
        self._embedder, options = self.pipeline.abilities.embedder(), config.options
        self._prompt, self._truncate = self._embedder.encoder.prompt(options.get("kind")), bool(options.get("truncate"))
        self._new_job = self._embedder.vectors([], options.get("dimensions")).new_job

    def prepare(self, row: Row) -> PooledJob | RowResult:
        if row.error is not None:
            return records.failed(row, row.error)
        try:
            return self._new_job(self._embedder.encoder.text("The text", row.prompt, self._prompt, self._truncate))
        except TokenloomError as error:
            return records.failed(row, error.spelled(lambda name, value: f"--{name.replace('_', '-')}"))

    def conclude(self, row: Row, job: PooledJob) -> RowResult:
        return records.failed(row, str(job.error)) if job.error else records.embedded(row, job.result, job.end)


def runner_for(config: RunnerConfig) -> RowRunner | VectorRunner:
    return VectorRunner(config) if config.embeds else RowRunner(config)
