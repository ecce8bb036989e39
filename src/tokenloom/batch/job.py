"""A whole job: check it, find how far it has come, and run the rest here or on a cluster."""

import codecs
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from datetime import datetime
from itertools import chain
from pathlib import Path
from typing import Any

from tokenloom.batch import cluster, parquet, vector_tables
from tokenloom.batch.cells import column_name
from tokenloom.batch.identity import Identity, model_digests, release, spell_options
from tokenloom.batch.inputs import JobInput
from tokenloom.batch.output import SHEETS, JobOutput, JobSummary
from tokenloom.batch.records import Row, RowResult
from tokenloom.batch.row_parser import ROW_OPTIONS
from tokenloom.batch.runner import first_seed, runner_for
from tokenloom.batch.sheets import Sheet
from tokenloom.batch.spec import JobSpec, from_version_1
from tokenloom.errors import ArgumentError
from tokenloom.loading.loader import has_chat_template
from tokenloom.loading.sources import is_local


def run_job(job: JobSpec, progress: Callable[[int, int], None], note: Callable[[str], None]) -> JobSummary:
    output = JobOutput(job)
    output.check_apart_from(job.input)
    if output.suffix == ".parquet":
        parquet.check_installed()
    if job.prefix and output.suffix not in SHEETS:
        raise ArgumentError("--prefix names the columns of a CSV output. Leave it out, or give -o NAME.csv")
    if job.force and job.retry_failed:
        raise ArgumentError("--force starts again, and --retry-failed keeps the rows that are done. Give one")
    if job.ray is not None:
        cluster.check_usable(job.ray)
    with ExitStack() as stack:
        stack.enter_context(output.claim())
        earlier = output.earlier()
        asked, is_version_1 = job, earlier is not None and earlier.version == 1
        job = from_version_1(job) if is_version_1 else _with_template(job)
        source = stack.enter_context(closing(JobInput(job, output.path.parent, not earlier or earlier.has_checksums)))
        write_table = _table_writer(job, source, output.suffix)
        flags = _flags(asked, source)
        if is_version_1:
            flags["encoding"] = None  # it had no such flag, and may be given one for the rows that are left
        else:
            source.check_row_options()
            flags["seed"] = first_seed(asked.config.options)
        digests = model_digests(job.config.model, job.config.loading)
        now = datetime.now().astimezone().isoformat(timespec="seconds")
        identity = Identity(release(), now, source.total, source.digest(), digests, spell_options(flags))
        if not (earlier or output.table or job.config.embeds) and source.is_all_requests():
            identity = replace(identity, results="openai")
        identity = output.resume(identity, earlier, source.rows)
        summary, resumed = output.summary, output.summary.resumed
        if resumed < source.total:
            for notice in _notices(source, resumed):
                note(notice)
            rows = stack.enter_context(closing(source.rows(output.unanswered())))
            running = stack.enter_context(ExitStack())
            whole = rows if job.config.embeds else map(source.with_pictures, rows)
            batches = _start(job, identity, whole, source.total - resumed, note, running)
            started = time.monotonic()
            progress(resumed, source.total)
            for results in batches:
                source.check_unchanged()
                output.append(results)
                progress(summary.rows, source.total)
            summary.seconds = time.monotonic() - started
            running.close()  # writing a table needs neither the model's memory nor the cluster
        output.finish(write_table)
    return summary


def _table_writer(job: JobSpec, source: JobInput, suffix: str | None) -> Callable[[Path, Path], None]:
    if suffix not in SHEETS:
        return vector_tables.WRITERS[suffix] if suffix and job.config.embeds else parquet.write_results
    return Sheet(source, job.config.options.get("json_schema"), job.prefix, suffix == ".tsv").write


def _with_template(job: JobSpec) -> JobSpec:
    """Settles what a text is when neither --chat nor --raw says."""
    if job.parser.chat is not None:
        return job
    loading = job.config.loading
    found = "chat_template" in loading or has_chat_template(
        job.config.model, loading.get("revision"), loading.get("weights_file"), loading.get("adapter")
    )
    return replace(job, parser=replace(job.parser, has_template=found))


def _flags(asked: JobSpec, source: JobInput) -> dict[str, Any]:
    """Lists the flags that identify a job, with each default spelled as the flag that means the same for this input."""
    parser = asked.parser
    chat: object = parser.chat
    if chat is None and source.parser.has_template:
        chat = "but for completion requests" if source.may_have_requests else True
    encoding = parser.encoding and codecs.lookup(parser.encoding).name
    own = {"column": parser.column, "system": parser.system, "row_options": parser.row_options, "chat": chat}
    own["encoding"] = None if encoding == "utf-8" else encoding
    own |= {"template": parser.template and parser.template.source, "sheet": asked.sheet, "prefix": asked.prefix}
    own["task"] = "embed" if asked.config.embeds else None
    return {"seed": 0, "format": source.format, **own, **asked.config.loading, **asked.config.options}


def _notices(source: JobInput, resumed: int) -> Iterator[str]:
    if len(source.sheets) > 1:
        yield f"Sheet read: {source.sheets[0]}. For another, give --sheet: {', '.join(source.sheets[1:]):.300}."
    if source.header_under_title:
        yield f"The header is on line {source.header_under_title}. What is above it is skipped."
    if source.columns:
        used = source.parser.used_columns(source.columns)
        others = [name for name in source.columns if name.strip() and name not in used]
        yield f"Columns read: {', '.join(used):.300}." + (f" Left alone: {', '.join(others):.300}." if others else "")
        if source.parser.noun == "prompt" and (
            named := [name for name in map(column_name, others) if name in ROW_OPTIONS and name not in used.values()]
        ):
            yield f"To have columns set options, name them: --row-options {','.join(named)}"
    if resumed:
        yield f"Resuming after {resumed:,} of {source.total:,} rows."
    elif (
        source.columns
        and source.spelled_chats
        and source.parser.noun == "prompt"
        and column_name(source.parser.column or "") != "messages"
    ):
        if source.parser.chat_cells:
            yield f"Most cells of {source.parser.column} are chats in JSON, and are read as such."
        else:
            yield "Cells that look like chats in JSON are read as text. For chats, name the column messages."


def _start(
    job: JobSpec, identity: Identity, rows: Iterator[Row], count: int, note: Callable[[str], None], stack: ExitStack
) -> Iterator[list[RowResult]]:
    """Loads the model or joins the cluster, until `stack` closes. Returns the results as they will come."""
    rows = chain([first := next(rows)], rows)
    for name in ("tools", "template_args"):
        if job.config.options.get(name) and isinstance(first.prompt, str):
            raise ArgumentError(f"<opt:{name}> is for chats, and the first row is plain text. Give --chat")
    config = replace(job.config, chat=bool(job.parser.chat), now=datetime.fromisoformat(identity.started))
    if identity.results == "openai":
        model = str(config.model)
        config = replace(config, openai_name=Path(model).absolute().name if is_local(model) else model)
    if job.ray is not None:
        stack.enter_context(cluster.connected(job.ray))
        return stack.enter_context(closing(cluster.run(config, identity, rows, count, job.workers, note)))
    runner = runner_for(config)
    stack.callback(runner.pipeline.close)
    return stack.enter_context(closing(runner.run(rows)))
