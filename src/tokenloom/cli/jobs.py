"""What the commands that run a job over a file share."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from tokenloom.cli.flags import flag, switch
from tokenloom.cli.progress import ProgressReporter, format_duration, format_rate
from tokenloom.errors import ArgumentError
from tokenloom.system.terminal import note, write_json

if TYPE_CHECKING:
    from tokenloom.batch.output import JobSummary
    from tokenloom.batch.row_parser import RowParser
    from tokenloom.batch.runner import RunnerConfig

_FORMATS = ("jsonl", "csv", "xlsx", "lines", "parquet")
INPUT = click.Argument(["input"], metavar="IN")
FORMAT = flag("--format", click.Choice(_FORMATS), "|".join(_FORMATS), "Default: from IN's name and start.")
SHEET = flag("--sheet", str, "NAME", "A workbook's sheet. Default: the first.")
TEMPLATE = flag("--template", str, "TEXT", "Builds each row's text from columns, as in '{product}: {review}'.")
RUNNING_FLAGS = [
    switch("--retry-failed", "Run again the rows that failed, which may have been corrected."),
    switch("--force", "Replace an earlier job's results."),
    flag("--ray", str, "ADDRESS|local|auto", "Join a Ray cluster, or start one here."),
    flag("--workers", click.IntRange(1), "N", "Copies of the model on Ray. Default: all that fit."),
]
THREADS_HELP = "Default: one for each performance core. On Ray, the CPUs of each worker."


def run_with_progress(task: str, config: "RunnerConfig", parser: "RowParser", values: dict[str, Any]) -> "JobSummary":
    from tokenloom.batch.job import run_job
    from tokenloom.batch.spec import JobSpec
    from tokenloom.batch.template import Template

    if values["workers"] and values["ray"] is None:
        raise ArgumentError("--workers is for --ray. On one machine, one model runs all the rows")
    input, output, format, ray, workers = (values[name] for name in ("input", "output", "format", "ray", "workers"))
    parser = parser if values["template"] is None else replace(parser, template=Template(values["template"]))
    job = JobSpec(config, parser, input, output, format, bool(values["force"]), ray, workers, values["sheet"])
    job = replace(job, prefix=values.get("prefix") or "", retry_failed=bool(values["retry_failed"]))
    try:
        with ProgressReporter("rows") as progress:
            summary = run_job(job, partial(progress, task), note)
    except KeyboardInterrupt:
        note(f"Stopped. Run the same command{' without --force' if job.force else ''} to resume.")
        raise
    if values["as_json"]:
        write_json(summary)
    return summary


def describe(summary: "JobSummary", output: str, done: str, tokens: str) -> str:
    text = f"{output} is complete: {summary.rows - summary.failed:,} {done}, {summary.failed:,} failed."
    if count := summary.cut_short:
        text += f" {count:,} {'reply was' if count == 1 else 'replies were'} cut short."
    if ran := summary.rows - summary.resumed:
        rates = [format_rate(count / summary.seconds) for count in (ran, summary.completion_tokens)]
        text += f" This run took {format_duration(summary.seconds)}, at {rates[0]} rows/s and {rates[1]} {tokens}/s."
    else:
        text += " There was nothing left to do."
    if summary.failed:
        text += f" To run the failed rows again, give --retry-failed.\nThe first failure is at {summary.first_failure}"
    return text
