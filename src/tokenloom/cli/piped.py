"""Standard input as a prompt, or as the text that a prompt asks about."""

import errno
import sys

from tokenloom.errors import ArgumentError
from tokenloom.inputs.sizes import format_bytes
from tokenloom.inputs.text_files import decode_user_text
from tokenloom.system.terminal import END_OF_INPUT, NO_INPUT, has_input, input_is_typed, is_seekable, note

MAX_STDIN_BYTES = 64_000_000
FIRST_BYTE_SECONDS = 3


def read_prompt(encoding: str | None) -> str:
    """Reads all of standard input, however long it takes, with CRLF as LF and without its last newline."""
    if sys.stdin is None:
        return ""
    if input_is_typed():
        note(f"Type the prompt, then press {END_OF_INPUT} on a new line.")
    try:
        data = sys.stdin.buffer.read(MAX_STDIN_BYTES + 1)
    except OSError as error:
        if error.errno == errno.EBADF:  # nohup leaves it open for writing only
            return ""
        raise
    if len(data) > MAX_STDIN_BYTES:
        raise ArgumentError(f"The text on standard input is over the limit of {format_bytes(MAX_STDIN_BYTES)}")
    return decode_user_text(data, "The text on standard input", encoding).removesuffix("\n")


def read_document(encoding: str | None) -> str:
    """Reads the text that was piped in beside a prompt, if there is any.

    A command also inherits input that is not meant for it: a pipe that its parent never writes to, or the file that a
    shell's loop is reading. Those are left unread.
    """
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    stream = sys.stdin.buffer
    if is_seekable(stream):
        if stream.tell():
            note(
                f"Standard input was not read: another program has begun to read that file. {NO_INPUT} hides this note."
            )
            return ""
    elif not has_input(stream, FIRST_BYTE_SECONDS):
        note(
            f"Standard input was not read: it gave nothing in {FIRST_BYTE_SECONDS} seconds. Save a slow program's "
            f"output to a file first, or skip the wait with {NO_INPUT}."
        )
        return ""
    return read_prompt(encoding)
