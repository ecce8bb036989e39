"""`tokenloom batch`."""

from typing import Any

import click

from tokenloom.cli import jobs
from tokenloom.cli.command import command
from tokenloom.cli.flags import ENCODING, JSON, LOAD_FLAGS, MODEL, altered, flag, given, switch
from tokenloom.cli.generation_flags import GENERATION_FLAGS
from tokenloom.errors import ArgumentError
from tokenloom.system.terminal import note

_OWN_HELP = {"seed": "Row i, from 0, uses N+i. Unset or -1 is 0.", "threads": jobs.THREADS_HELP}


@command(
    MODEL,
    jobs.INPUT,
    click.Option(["-o", "--output"], metavar="OUT", required=True, help="JSON Lines, NAME.csv or NAME.parquet."),
    jobs.FORMAT,
    jobs.SHEET,
    flag("--column", str, "NAME", "The prompts' column or field. Default: prompt or messages."),
    jobs.TEMPLATE,
    flag("--prefix", str, "TEXT", "Starts the names of the columns that a CSV output adds."),
    flag("--row-options", str, "NAME,...", "Columns that set their row's options or system message."),
    ENCODING,
    switch("--chat/--raw", "Send texts as messages (the default with a chat template), or continue them."),
    flag("--system", str, "TEXT", "For rows with no system message. Implies --chat."),
    *jobs.RUNNING_FLAGS,
    JSON,
    *(altered(each, help=_OWN_HELP.get(each.name or "", each.help)) for each in GENERATION_FLAGS + LOAD_FLAGS),
)
def batch(source: str, **values: Any) -> int:
    """Generate for each row of a file. Run it again to resume.

    \b
    tokenloom batch MODEL questions.txt -o answers.jsonl --max-tokens 200

    IN is CSV, a workbook, JSON, Parquet or one prompt a line, and - is standard input.
    """
    from tokenloom.batch.row_parser import RowParser, read_row_options
    from tokenloom.batch.runner import RunnerConfig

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
    summary = jobs.run_with_progress("Generating", config, parser, values)
    note(jobs.describe(summary, values["output"], "answered", "new tokens"))
    return 1 if summary.failed else 0
