"""What the two command-line stand-ins share."""

import argparse
import contextlib
import os
import sys
import warnings
from collections.abc import Iterator

from tokenloom.compat._devices import DEFAULT_DEVICE
from tokenloom.errors import TokenloomError
from tokenloom.streams import Stream
from tokenloom.system.terminal import note, report, write


def add_device_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default=DEFAULT_DEVICE, help="cpu, cuda, cuda:N or auto (default: %(default)s)")


@contextlib.contextmanager
def reporting_errors() -> Iterator[None]:
    """Turns an error into one line and the `tokenloom` command's exit status, in place of a traceback."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: note(f"Warning: {message}")
            yield
    except KeyboardInterrupt:
        sys.exit(130)
    except TokenloomError as error:
        sys.exit(report(error))
    except (OSError, MemoryError) as error:
        if isinstance(error, BrokenPipeError):  # or Python tries the failed write again at exit
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        note(f"Error: {str(error) or 'out of memory'}")
        sys.exit(1)


def show(stream: Stream) -> int:
    """Prints a reply as it comes, and returns its number of tokens."""
    tokens = 0
    with stream:
        for piece in stream:
            write(piece.text)
            tokens += len(piece.token_ids)
    write("\n")
    return tokens
