"""Shell completion of values, derived from the placeholders that --help shows, such as FILE or fast|exact."""

import re
from functools import partial

import click
from click.shell_completion import CompletionItem

_FILE = re.compile(r"MODEL|OTHER|IN|OUT|[A-Z]*FILE")
_FOLDER = re.compile(r"DIR|FOLDER")
_LITERAL = re.compile(r"[a-z\d]+")


def _offer(words: list[str], context: click.Context, typed: str) -> list[CompletionItem]:
    if any(map(_FILE.fullmatch, words)):
        return [CompletionItem(typed, "file")]
    if any(map(_FOLDER.fullmatch, words)):
        return [CompletionItem(typed, "dir")]
    return [CompletionItem(word) for word in words if _LITERAL.fullmatch(word) and word.startswith(typed)]


def complete_values(parameter: click.Parameter) -> None:
    """Makes Tab complete a parameter's values. Click completes the names of commands and flags by itself."""
    if parameter.metavar:
        words = parameter.metavar.partition(".")[0].split("|")
        parameter.shell_complete = partial(_offer, words)  # type: ignore[method-assign]
