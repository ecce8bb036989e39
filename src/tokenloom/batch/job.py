"""A whole job: check it, find how far it has come, and run the rest here or on a cluster."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass
from datetime import datetime
from itertools import chain
from typing import Any

from tokenloom.batch import cluster, parquet
from tokenloom.batch.identity import Identity, model_digests, release, spell_options
from tokenloom.batch.inputs import Input
from tokenloom.batch.output import Output
from tokenloom.batch.records import Result
from tokenloom.batch.rows import Reading, Row
from tokenloom.batch.worker import Recipe
from tokenloom.errors import ArgumentError


@dataclass(frozen=True)
class Job:
    model: str
    loading: Mapping[str, Any]
    options: Mapping[str, Any]
    input: str
    format: str | None
    reading: Reading
    output: str
    force: bool = False
    raw: bool = False  # the user said that texts are to be continued
    ray: str | None = None
    workers: int | None = None


@dataclass(frozen=True)
class Summary:
    """`seconds` and `completion_tokens` are this run's. Only on Ray does the time include loading the model."""

    rows: int
    resumed: int
    failed: int
    first_failure: str | None
    completion_tokens: int
    seconds: float


def run_job(job: Job, progress: Callable[[int, int], None], note: Callable[[str], None]) -> Summary:
    output = Output(job.output, job.force)
    output.check_apart_from(job.input)
    if output.table:
        parquet.check_installed()
    if job.ray is not None:
        cluster.check_usable(job.ray)
    with ExitStack() as stack:
        stack.enter_context(output.claim())
        source = stack.enter_context(closing(Input(job.input, job.format, job.reading, output.path.parent)))
        rows = stack.enter_context(closing(source.rows()))
        identity = output.resume(_identify(job, source), rows)
        resumed, tokens, seconds = output.tally.rows, 0, 0.0
        if resumed < source.total:
            for notice in _notices(source, resumed):
                note(notice)
            batches = stack.enter_context(_results(job, identity, rows, source.total - resumed, note))
            started = time.monotonic()
            progress(resumed, source.total)
            for results in batches:
                source.check_unchanged()
                output.append(results)
                tokens += sum(result.tokens for result in results)
                progress(output.tally.rows, source.total)
            seconds = time.monotonic() - started
        output.finish()
    return Summary(output.tally.rows, resumed, output.tally.failed, output.tally.first_failure, tokens, seconds)


def _identify(job: Job, source: Input) -> Identity:
    options = {"seed": 0, "format": source.format, **asdict(job.reading), **job.loading, **job.options}
    digests = model_digests(job.model, job.loading)
    now = datetime.now().astimezone().isoformat(timespec="seconds")
    return Identity(release(), now, source.total, source.digest(), digests, spell_options(options))


def _notices(source: Input, resumed: int) -> Iterator[str]:
    if source.header_under_title:
        yield f"The header is on line {source.header_under_title}. What is above it is skipped."
    if source.columns:
        used = source.reading.used_columns(source.columns)
        others = [name for name in source.columns if name.strip() and name not in used]
        yield f"Columns read: {', '.join(used):.300}." + (f" Left alone: {', '.join(others):.300}." if others else "")
    if resumed:
        yield f"Resuming after {resumed:,} of {source.total:,} rows."


@contextmanager
def _results(
    job: Job, identity: Identity, rows: Iterator[Row], count: int, note: Callable[[str], None]
) -> Iterator[Iterator[list[Result]]]:
    first = next(rows)
    rows = chain([first], rows)
    plain = isinstance(first.prompt, str)
    if plain and (name := next((name for name in ("tools", "template_args") if job.options.get(name)), None)):
        raise ArgumentError(f"--{name.replace('_', '-')} is for chats, and the first row is plain text. Give --chat")
    doubtful = plain and not job.raw
    recipe = Recipe(
        job.model, job.loading, job.options, job.reading.chat, doubtful, datetime.fromisoformat(identity.started)
    )
    if job.ray is not None:
        with (
            cluster.connected(job.ray),
            closing(cluster.run(recipe, identity, rows, count, job.workers, note)) as batches,
        ):
            yield batches
    else:
        runner = recipe.runner()
        with runner.model, closing(runner.run(rows)) as batches:
            yield batches
