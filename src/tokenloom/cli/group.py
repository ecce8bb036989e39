"""The list of commands, and how their failures are reported."""

import contextlib
import os
import sys
import warnings

import click

from tokenloom.cli.bench import bench
from tokenloom.cli.cache import cache
from tokenloom.cli.chat import chat
from tokenloom.cli.generate import generate
from tokenloom.cli.info import info
from tokenloom.cli.perplexity import perplexity
from tokenloom.cli.quantize import quantize
from tokenloom.cli.serve import serve
from tokenloom.errors import GenerationError, TokenloomError
from tokenloom.terminal import note

commands = click.Group(
    commands=[generate, chat, serve, info, quantize, perplexity, bench, cache],
    help="""Run language models.

    \b
    tokenloom generate HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?"
    tokenloom chat HuggingFaceTB/SmolLM2-135M-Instruct

    A MODEL is a hub id, a folder or a file (GGUF or weights).
    """,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)


def run() -> int:
    """The exit status: 2 for a user's mistake, 1 for a request that failed as it ran, and 130 for Ctrl-C."""
    if sys.stderr is None:
        sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    if sys.stdout is None:
        note("Error: standard output is closed")
        return 1
    warnings.showwarning = lambda message, *_: note(f"Warning: {message}")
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
        return commands.main(prog_name="tokenloom", standalone_mode=False) or 0
    except click.ClickException as error:
        error.show()
        return 2
    except click.Abort:
        return 130
    except TokenloomError as error:
        note(f"Error: {error}")
        return 1 if isinstance(error, GenerationError) else 2
    except MemoryError:
        note("Error: out of memory. Try --bits 4, a smaller --cache-bytes or a smaller model")
        return 1
