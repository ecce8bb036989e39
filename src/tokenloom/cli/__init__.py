"""The `tokenloom` command."""

import os
import sys
import warnings

import click

from tokenloom.cli.bench import bench
from tokenloom.cli.chat import chat
from tokenloom.cli.generate import generate
from tokenloom.cli.info import info
from tokenloom.cli.terminal import note
from tokenloom.errors import GenerationError, TokenloomError

commands = click.Group(
    commands=[generate, chat, info, bench],
    help="""Run language models.

    \b
    tokenloom generate HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?"

    A MODEL is a hub id, a folder or a file (GGUF or weights).
    """,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)


def main() -> None:
    """Exits with 2 for a user's mistake, 1 for a request that failed as it ran, and 130 for Ctrl-C."""
    warnings.showwarning = lambda message, *_: note(f"Warning: {message}")
    try:
        commands.main(prog_name="tokenloom", standalone_mode=False)
    except click.ClickException as error:
        error.show()
        sys.exit(2)
    except click.Abort:
        sys.exit(130)
    except TokenloomError as error:
        note(f"Error: {error}")
        sys.exit(1 if isinstance(error, GenerationError) else 2)
    except MemoryError:
        note("Error: out of memory. Try --bits 4, a smaller --cache-bytes or a smaller model")
        sys.exit(1)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python tries the failed write again at exit
        note(f"Error: {error}")
        sys.exit(1)
