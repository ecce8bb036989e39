"""Writing files so that a crash, or another process, never finds half of one."""

import errno
import fcntl
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from tokenloom.errors import GenerationError

UNFINISHED = ".unfinished"  # ends the name of what a killed writer leaves


@contextmanager
def whole_file(path: Path, mode: int | None = None) -> Iterator[BinaryIO]:
    """The file is whole or as it was, even after a power cut. Without a `mode` it has the usual permissions."""
    unfinished = path.with_name(f".{os.urandom(8).hex()}{UNFINISHED}")
    try:
        descriptor = os.open(unfinished, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666 if mode is None else 0o600)
        with open(descriptor, "wb") as file:
            if mode is not None:
                os.fchmod(descriptor, mode)
            yield file
            file.flush()
            os.fsync(descriptor)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def write_whole(path: Path, chunks: Iterable[Any], mode: int | None = None) -> None:
    with whole_file(path, mode) as file:
        file.writelines(chunks)


def is_named(file: BinaryIO, path: Path) -> bool:
    """A lock counts only if this holds once it is taken: its last holder may have removed or renamed the file."""
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False


def try_lock(file: BinaryIO, path: Path) -> bool:
    """Whether this process now holds it, until the file is closed. It does not wait."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return is_named(file, path)


def raise_if_full(error: OSError, output: str | Path) -> None:
    """For work that resumes."""
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        raise GenerationError(
            f"There is no room on the disk for {output} ({error.strerror}). Free some, and run the same command again "
            "to resume"
        ) from None
