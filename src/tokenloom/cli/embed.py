"""`tokenloom embed`."""

from typing import Any

import click

from tokenloom.cli import jobs
from tokenloom.cli.command import command
from tokenloom.cli.flags import ENCODING, JSON, LOAD_FLAGS, MODEL, altered, flag, given, switch
from tokenloom.system.terminal import note

_OWN_FLAGS = [
    flag("--kind", str, "NAME", "One of the model's prompts, such as query or document."),
    flag("--dimensions", click.IntRange(1), "N", "Keep the first N numbers of each vector."),
    switch("--truncate", "Cut a text that is past the model's limit, rather than fail its row."),
]
_USED = (
    "bits",
    "group_size",
    "precision",
    "threads",
    "context_length",
    "revision",
    "weights_file",
    "adapter",
    "ignore_own_code",
)
_OWN_HELP = {"threads": jobs.THREADS_HELP, "context_length": "Most tokens in a text. Default: the model's own."}
_LOAD_FLAGS = [altered(each, help=_OWN_HELP.get(each.name, each.help)) for each in LOAD_FLAGS if each.name in _USED]


@command(
    MODEL,
    jobs.INPUT,
    click.Option(["-o", "--output"], metavar="OUT", required=True, help="JSON Lines, NAME.parquet or NAME.npy."),
    jobs.FORMAT,
    jobs.SHEET,
    flag("--column", str, "NAME", "The texts' column or field. Default: text, input or prompt."),
    jobs.TEMPLATE,
    ENCODING,
    *_OWN_FLAGS,
    *jobs.RUNNING_FLAGS,
    JSON,
    *_LOAD_FLAGS,
)
def embed(source: str, **values: Any) -> int:
    """Embed each row of a file. Run it again to resume.

    \b
    tokenloom embed sentence-transformers/all-MiniLM-L6-v2 notes.txt -o vectors.npy

    IN is CSV, a workbook, JSON, Parquet or one text a line, and - is standard input.
    """
    from tokenloom.batch.row_parser import TextParser
    from tokenloom.batch.runner import RunnerConfig

    config = RunnerConfig(source, given(_LOAD_FLAGS, values), given(_OWN_FLAGS, values), embeds=True)
    summary = jobs.run_with_progress(
        "Embedding", config, TextParser(values["column"], encoding=values["encoding"]), values
    )
    note(jobs.describe(summary, values["output"], "embedded", "tokens"))
    return 1 if summary.failed else 0
