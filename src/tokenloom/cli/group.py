"""The list of commands, and how their failures are reported."""

import contextlib
import importlib
import os
import sys
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, cast

import click

from tokenloom.cli.command import with_flags
from tokenloom.errors import TokenloomError
from tokenloom.system.terminal import note, prepare_streams, report

# Each is in the module of its name. Tab and --help import those, so they put off their own slow imports.
NAMES = (
    *("batch", "bench", "cache", "chat", "embed", "generate", "info"),
    *("list", "perplexity", "pull", "quantize", "remove", "serve"),
)


class _Commands(Mapping[str, click.Command]):
    """Imports a command when it is looked up."""

    def __getitem__(self, name: str) -> click.Command:
        if name not in NAMES:
            raise KeyError(name)
        return cast(click.Command, getattr(importlib.import_module(f"tokenloom.cli.{name}"), name))

    def __iter__(self) -> Iterator[str]:
        return iter(NAMES)

    def __len__(self) -> int:
        return len(NAMES)


commands = click.Group(
    commands=cast(Any, _Commands()),
    help="""Run language models.

    \b
    tokenloom generate HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?"
    tokenloom chat HuggingFaceTB/SmolLM2-135M-Instruct

    A MODEL is a hub id, a folder, a file (GGUF or weights) or ollama:NAME.
    """,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
click.version_option(package_name="tokenloom", message="%(prog)s %(version)s")(commands)


def import_ahead(arguments: list[str]) -> None:
    """Imports the command that `arguments` name, and the loader unless they only ask for help."""
    if arguments and commands.commands.get(arguments[0]) and not {"-h", "--help"} & set(arguments):
        importlib.import_module("tokenloom.loading.loader")


def run() -> int:
    """Runs the command line. The status is 2 for a user's mistake, 1 for a failure as it ran, and 130 for Ctrl-C."""
    if sys.stderr is None:
        sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    if sys.stdout is None:
        note("Error: standard output is closed")
        return 1
    prepare_streams()
    os.environ.setdefault("HF_HUB_DISABLE_SYMLINKS_WARNING", "1")  # a paragraph at each download, on most of Windows
    warnings.showwarning = lambda message, *_: note(f"Warning: {with_flags(message)}")
    try:
        return _dispatch()
    except OSError as error:
        with contextlib.suppress(OSError):
            note(f"Error: {error}")
        for stream in (sys.stdout, sys.stderr):  # or Python tries the failed write again at exit
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return 1


def _dispatch() -> int:
    try:
        # Given no arguments, click would expand a prompt's * and %NAME% on Windows.
        return commands.main(sys.argv[1:], prog_name="tokenloom", standalone_mode=False) or 0
    except click.ClickException as error:
        error.show()
        return 2
    except click.Abort:
        return 130
    except TokenloomError as error:
        return report(error)
    except MemoryError:
        note("Error: out of memory. Try --bits 4, a smaller --cache-bytes or a smaller model")
        return 1
