"""A whole job: check it, find how far it has come, and run the rest here or on a cluster."""

import codecs
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import chain
from typing import Any

from tokenloom.batch import cluster, parquet
from tokenloom.batch.identity import Identity, model_digests, release, spell_options
from tokenloom.batch.inputs import Input
from tokenloom.batch.migration import from_version_1
from tokenloom.batch.output import Output
from tokenloom.batch.records import Result
from tokenloom.batch.rows import ROW_OPTIONS, Row, column_name
from tokenloom.batch.runner import first_seed
from tokenloom.batch.spec import Job
from tokenloom.batch.worker import Recipe
from tokenloom.errors import ArgumentError
from tokenloom.loading.loader import has_chat_template


@dataclass(frozen=True)
class Summary:
    """`seconds` and `completion_tokens` are this run's. Only on Ray does the time include loading the model."""

    rows: int
    resumed: int
    failed: int
    cut_short: int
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
        earlier = output.earlier()
        asked, is_version_1 = job, earlier is not None and earlier.version == 1
        job = from_version_1(job) if is_version_1 else _with_template(job)
        source = stack.enter_context(closing(Input(job.input, job.format, job.reading, output.path.parent)))
        flags = _flags(asked, source)
        if is_version_1:
            flags["encoding"] = None  # it had no such flag, and may be given one for the rows that are left
        else:
            source.check_row_options()
            flags["seed"] = first_seed(asked.options)
        rows = stack.enter_context(closing(source.rows()))
        identity = output.resume(_identify(job, source, flags), earlier, rows)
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
    tally = output.tally
    return Summary(tally.rows, resumed, tally.failed, tally.cut_short, tally.first_failure, tokens, seconds)


def _with_template(job: Job) -> Job:
    """Settles what a text is when neither --chat nor --raw says."""
    if job.reading.chat is not None:
        return job
    loading = job.loading
    found = "chat_template" in loading or has_chat_template(
        job.model, loading.get("revision"), loading.get("weights_file"), loading.get("adapter")
    )
    return replace(job, reading=replace(job.reading, has_template=found))


def _flags(asked: Job, source: Input) -> dict[str, Any]:
    """The command's flags, with a default spelled as the flag that means the same for this input."""
    reading = asked.reading
    chat: object = reading.chat
    if chat is None and source.reading.has_template:
        chat = "but for completion requests" if source.may_have_requests else True
    encoding = reading.encoding and codecs.lookup(reading.encoding).name
    own = {"column": reading.column, "system": reading.system, "row_options": reading.row_options, "chat": chat}
    own["encoding"] = None if encoding == "utf-8" else encoding
    return {"seed": 0, "format": source.format, **own, **asked.loading, **asked.options}


def _identify(job: Job, source: Input, flags: dict[str, Any]) -> Identity:
    digests = model_digests(job.model, job.loading)
    now = datetime.now().astimezone().isoformat(timespec="seconds")
    return Identity(release(), now, source.total, source.digest(), digests, spell_options(flags))


def _notices(source: Input, resumed: int) -> Iterator[str]:
    if source.header_under_title:
        yield f"The header is on line {source.header_under_title}. What is above it is skipped."
    if source.columns:
        used = source.reading.used_columns(source.columns)
        others = [name for name in source.columns if name.strip() and name not in used]
        yield f"Columns read: {', '.join(used):.300}." + (f" Left alone: {', '.join(others):.300}." if others else "")
        if named := [name for name in map(column_name, others) if name in ROW_OPTIONS and name not in used.values()]:
            yield f"To have columns set options, name them: --row-options {','.join(named)}"
    if resumed:
        yield f"Resuming after {resumed:,} of {source.total:,} rows."
    elif source.columns and source.spelled_chats and column_name(source.reading.column or "") != "messages":
        if source.reading.chat_cells:
            yield f"Most cells of {source.reading.column} are chats in JSON, and are read as such."
        else:
            yield "Cells that look like chats in JSON are read as text. For chats, name the column messages."


@contextmanager
def _results(
    job: Job, identity: Identity, rows: Iterator[Row], count: int, note: Callable[[str], None]
) -> Iterator[Iterator[list[Result]]]:
    first = next(rows)
    rows = chain([first], rows)
    plain = isinstance(first.prompt, str)
    if plain and (name := next((name for name in ("tools", "template_args") if job.options.get(name)), None)):
        raise ArgumentError(f"--{name.replace('_', '-')} is for chats, and the first row is plain text. Give --chat")
    started = datetime.fromisoformat(identity.started)
    recipe = Recipe(
        job.model, job.loading, job.options, bool(job.reading.chat), started, job.interactive, job.fail_broken_off
    )
    if job.ray is not None:
        with (
            cluster.connected(job.ray),
            closing(cluster.run(recipe, identity, rows, count, job.workers, note)) as batches,
        ):
            yield batches
    else:
        runner = recipe.runner()
        with closing(runner.pipeline.engine), closing(runner.run(rows)) as batches:
            yield batches
