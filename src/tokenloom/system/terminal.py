"""The terminal. Results go to stdout, and everything else to stderr."""

import errno
import io
import os
import re
import stat
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import BinaryIO, TextIO

from tokenloom.errors import GenerationError, TokenloomError
from tokenloom.results import to_json

if sys.platform == "win32":
    from tokenloom.system import windows

END_OF_INPUT, NO_INPUT = ("Ctrl-Z and Enter", "<NUL") if sys.platform == "win32" else ("Ctrl-D", "</dev/null")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
DIM, RED, GREEN, YELLOW, MAGENTA = "2", "31", "32", "33", "35"


def prepare_streams() -> None:
    """Makes Windows act as other systems do: its console takes escapes, and a pipe gets the exact text in UTF-8."""
    if sys.platform == "win32":
        import colorama

        for stream in sys.stdout, sys.stderr:
            if isinstance(stream, io.TextIOWrapper):
                encoding = stream.encoding if os.environ.get("PYTHONIOENCODING") else "utf-8"
                stream.reconfigure(encoding=encoding, errors=stream.errors, newline="\n")
        colorama.just_fix_windows_console()


def input_is_typed() -> bool:
    """Whether standard input is a terminal. On Windows, NUL claims to be one."""
    if sys.stdin is None or not sys.stdin.isatty():
        return False
    return sys.platform != "win32" or windows.is_console(sys.stdin.buffer)


def takes_escapes(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM", "").lower() not in ("dumb", "unknown")


def takes_colour(stream: TextIO) -> bool:
    return takes_escapes(stream) and not os.environ.get("NO_COLOR")


def printable(text: str, stream: TextIO) -> str:
    """Spells out control characters for a terminal, so that text cannot command it. A pipe gets the exact text."""
    if stream.isatty():
        text = _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text.replace("\r\n", "\n"))
    encoding = stream.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def write(text: str, stream: TextIO | None = None, colour: str | None = None) -> None:
    stream = stream or sys.stdout
    text = printable(text, stream)
    try:
        stream.write(f"\x1b[{colour}m{text}\x1b[0m" if colour and takes_colour(stream) else text)
        stream.flush()
    except OSError as error:
        if sys.platform == "win32" and error.errno == errno.EINVAL:
            raise BrokenPipeError(errno.EPIPE, "Broken pipe") from None
        raise


def note(text: str, colour: str | None = None) -> None:
    write(text + "\n", sys.stderr, colour)


def report(error: TokenloomError) -> int:
    """Shows an error, and returns the exit status: 1 for a request that failed as it ran, 2 for a user's mistake."""
    note(f"Error: {error}")
    return 1 if isinstance(error, GenerationError) else 2


def write_json(value: object) -> None:
    write(to_json(value) + "\n")


def write_fields(fields: Mapping[str, object], stream: TextIO | None = None) -> None:
    width = max(map(len, fields))
    write("".join(f"{name:<{width}}  {value}\n" for name, value in fields.items()), stream)


def is_seekable(stream: BinaryIO) -> bool:
    """On Windows, a pipe claims to be."""
    return stream.seekable() and (sys.platform != "win32" or stat.S_ISREG(os.fstat(stream.fileno()).st_mode))


def has_input(stream: BinaryIO, seconds: float) -> bool:
    """Whether a pipe gives data, or ends, within so many seconds."""
    if sys.platform == "win32":
        deadline = time.monotonic() + seconds
        while (is_empty := windows.pipe_is_empty(stream)) and time.monotonic() < deadline:
            time.sleep(0.01)
        return not is_empty
    else:
        import select

        return bool(select.select([stream], [], [], seconds)[0])


@contextmanager
def without_echo() -> Iterator[None]:
    """Stops the terminal from showing typed keys until the block ends."""
    if sys.platform == "win32":  # which shows them only when they are read
        yield
    else:
        import termios

        modes = termios.tcgetattr(sys.stdin)
        try:
            termios.tcsetattr(sys.stdin, termios.TCSANOW, [*modes[:3], modes[3] & ~termios.ECHO, *modes[4:]])
            yield
        finally:
            with suppress(termios.error):  # the terminal has gone
                termios.tcsetattr(sys.stdin, termios.TCSANOW, modes)
