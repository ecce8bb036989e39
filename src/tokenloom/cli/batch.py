"""`tokenloom batch`."""

import copy
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from tokenloom.cli.command import Command
from tokenloom.cli.flags import JSON, LOAD_FLAGS, MODEL, encoding_flag, flag, given, switch
from tokenloom.cli.generation_flags import GENERATION_FLAGS
from tokenloom.cli.progress import format_duration, format_rate, show_progress
from tokenloom.errors import ArgumentError
from tokenloom.system.terminal import note, write_json

if TYPE_CHECKING:
    from tokenloom.batch.job import Summary

_OWN_HELP = {
    "seed": "Row i uses N + i, counting from 0. It is 0 if unset or -1.",
    "threads": "Every CPU that this process may use, unless set. On Ray, the CPUs that each worker reserves.",
}


def _reworded(option: click.Option) -> click.Option:
    option = copy.copy(option)
    option.help = _OWN_HELP.get(option.name or "", option.help)
    return option


@click.command(
    cls=Command,
    params=[
        MODEL,
        click.Argument(["input"], metavar="IN"),
        click.Option(["-o", "--output"], metavar="OUT", required=True, help="A file of JSON Lines, or NAME.parquet."),
        flag(
            "--format",
            click.Choice(["jsonl", "csv", "lines", "parquet"]),
            "jsonl|csv|lines|parquet",
            "What IN is. Told from its name and start unless set.",
        ),
        flag("--column", str, "NAME", "The column or field that has the prompts: prompt or messages unless set."),
        flag(
            "--row-options", str, "NAME,...", "Columns that set their row's options or system message. Others are data."
        ),
        encoding_flag("IN"),
        switch(
            "--chat/--raw", "Send each text as a user's message (the default with a chat template), or continue it."
        ),
        flag("--system", str, "TEXT", "A system message for rows that have none. It implies --chat."),
        switch("--force", "Start again, and replace an earlier job's results."),
        flag("--ray", str, "ADDRESS|local|auto", "Run on a Ray cluster, or start one on this machine."),
        flag("--workers", click.IntRange(1), "N", "Copies of the model on Ray. As many as fit unless set."),
        JSON,
        *map(_reworded, [*GENERATION_FLAGS, *LOAD_FLAGS]),
    ],
)
def batch(source: str, input: str, output: str, as_json: bool, **values: Any) -> int:
    """Generate for each row of a file. Run it again to resume.

    \b
    tokenloom batch MODEL questions.txt -o answers.jsonl --max-tokens 200

    IN is JSON Lines, CSV, Parquet or one prompt a line, and - is standard input.
    """
    from tokenloom.batch.job import run_job
    from tokenloom.batch.rows import Reading, read_row_options
    from tokenloom.batch.spec import Job

    if values["workers"] and values["ray"] is None:
        raise ArgumentError("--workers is for --ray. On one machine, one model uses every CPU")
    if values["chat"] is False and values["system"] is not None:
        raise ArgumentError("--system needs the chat template, and --raw leaves it out")
    job = Job(
        model=source,
        loading=given(LOAD_FLAGS, values),
        options=given(GENERATION_FLAGS, values),
        input=input,
        format=values["format"],
        reading=Reading(
            column=values["column"],
            chat=values["chat"] if values["system"] is None else True,
            system=values["system"],
            row_options=read_row_options(values["row_options"] or ()),
            encoding=values["encoding"],
        ),
        output=output,
        force=bool(values["force"]),
        ray=values["ray"],
        workers=values["workers"],
    )
    try:
        with show_progress("rows") as progress:
            summary = run_job(job, partial(progress, "Generating"), note)
    except KeyboardInterrupt:
        note(f"Stopped. Run the same command{' without --force' if job.force else ''} to resume.")
        raise
    if as_json:
        write_json(asdict(summary))
    note(_describe(summary, output))
    return 1 if summary.failed else 0


def _describe(summary: "Summary", output: str) -> str:
    text = f"{output} is complete: {summary.rows - summary.failed:,} answered, {summary.failed:,} failed."
    if count := summary.cut_short:
        text += f" {count:,} {'reply was' if count == 1 else 'replies were'} cut short."
    if ran := summary.rows - summary.resumed:
        rates = [format_rate(count / summary.seconds) for count in (ran, summary.completion_tokens)]
        text += f" This run took {format_duration(summary.seconds)}, at {rates[0]} rows/s and {rates[1]} new tokens/s."
    else:
        text += " There was nothing left to do" + (": failed rows are not tried again." if summary.failed else ".")
    return f"{text}\nThe first failure is at {summary.first_failure}" if summary.failed else text
