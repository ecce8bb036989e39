"""`tokenloom batch`."""

from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from tokenloom.cli.command import command
from tokenloom.cli.flags import ENCODING, JSON, LOAD_FLAGS, MODEL, altered, flag, given, switch
from tokenloom.cli.generation_flags import GENERATION_FLAGS
from tokenloom.cli.progress import ProgressReporter, format_duration, format_rate
from tokenloom.errors import ArgumentError
from tokenloom.system.terminal import note, write_json

if TYPE_CHECKING:
    from tokenloom.batch.output import JobSummary

_FORMATS = ("jsonl", "csv", "lines", "parquet")
_OWN_HELP = {
    "seed": "Row i, from 0, uses N+i. Unset or -1 is 0.",
    "threads": "Default: one for each performance core. On Ray, the CPUs of each worker.",
}


@command(
    MODEL,
    click.Argument(["input"], metavar="IN"),
    click.Option(["-o", "--output"], metavar="OUT", required=True, help="JSON Lines, or NAME.parquet."),
    flag("--format", click.Choice(_FORMATS), "|".join(_FORMATS), "Default: from IN's name and start."),
    flag("--column", str, "NAME", "The prompts' column or field. Default: prompt or messages."),
    flag("--row-options", str, "NAME,...", "Columns that set their row's options or system message."),
    ENCODING,
    switch("--chat/--raw", "Send texts as messages (the default with a chat template), or continue them."),
    flag("--system", str, "TEXT", "For rows with no system message. Implies --chat."),
    switch("--force", "Replace an earlier job's results."),
    flag("--ray", str, "ADDRESS|local|auto", "Join a Ray cluster, or start one here."),
    flag("--workers", click.IntRange(1), "N", "Copies of the model on Ray. Default: all that fit."),
    JSON,
    *(altered(each, help=_OWN_HELP.get(each.name or "", each.help)) for each in GENERATION_FLAGS + LOAD_FLAGS),
)
def batch(source: str, input: str, output: str, as_json: bool, **values: Any) -> int:
    """Generate for each row of a file. Run it again to resume.

    \b
    tokenloom batch MODEL questions.txt -o answers.jsonl --max-tokens 200

    IN is JSON Lines, CSV, Parquet or one prompt a line, and - is standard input.
    """
    from tokenloom.batch.job import run_job
    from tokenloom.batch.row_parser import RowParser, read_row_options
    from tokenloom.batch.runner import RunnerConfig
    from tokenloom.batch.spec import JobSpec

    if values["workers"] and values["ray"] is None:
        raise ArgumentError("--workers is for --ray. On one machine, one model runs all the rows")
    if values["chat"] is False and values["system"] is not None:
        raise ArgumentError("--system needs the chat template, and --raw leaves it out")
    config = RunnerConfig(source, given(LOAD_FLAGS, values), given(GENERATION_FLAGS, values), interactive=True)
    parser = RowParser(
        column=values["column"],
        chat=values["chat"] if values["system"] is None else True,
        system=values["system"],
        row_options=read_row_options(values["row_options"] or ()),
        encoding=values["encoding"],
    )
    job = JobSpec(
        config, parser, input, output, values["format"], bool(values["force"]), values["ray"], values["workers"]
    )
    try:
        with ProgressReporter("rows") as progress:
            summary = run_job(job, partial(progress, "Generating"), note)
    except KeyboardInterrupt:
        note(f"Stopped. Run the same command{' without --force' if job.force else ''} to resume.")
        raise
    if as_json:
        write_json(asdict(summary))
    note(_describe(summary, output))
    return 1 if summary.failed else 0


def _describe(summary: "JobSummary", output: str) -> str:
    text = f"{output} is complete: {summary.rows - summary.failed:,} answered, {summary.failed:,} failed."
    if count := summary.cut_short:
        text += f" {count:,} {'reply was' if count == 1 else 'replies were'} cut short."
    if ran := summary.rows - summary.resumed:
        rates = [format_rate(count / summary.seconds) for count in (ran, summary.completion_tokens)]
        text += f" This run took {format_duration(summary.seconds)}, at {rates[0]} rows/s and {rates[1]} new tokens/s."
    else:
        text += " There was nothing left to do" + (": failed rows are not tried again." if summary.failed else ".")
    return f"{text}\nThe first failure is at {summary.first_failure}" if summary.failed else text
