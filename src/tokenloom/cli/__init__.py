"""The `tokenloom` command."""

import os
import sys
import warnings

import typer

from tokenloom.cli.bench import bench
from tokenloom.cli.generate import generate
from tokenloom.cli.info import info
from tokenloom.cli.terminal import note
from tokenloom.errors import GenerationError, TokenloomError

app = typer.Typer(
    help='Run language models. Try: tokenloom generate HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?"',
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Rich takes a tenth of a second to import
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (generate, info, bench):
    app.command()(command)


def main() -> None:
    """Exits with 2 for a user's mistake, 1 for a request that failed as it ran, and 130 for Ctrl-C."""
    warnings.showwarning = lambda message, *_: note(f"Warning: {message}")
    try:
        app(prog_name="tokenloom")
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
