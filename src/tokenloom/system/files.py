"""Atomic writes and file locks, so that a crash or another process never finds half of a file."""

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
    """Writes a file atomically, even across a power cut. Without a `mode` it gets the usual permissions."""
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
    """Whether `path` still names this open file. The last holder of its lock may have removed or renamed it."""
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False


def try_lock(file: BinaryIO, path: Path) -> bool:
    """Takes the exclusive lock, until the file is closed, and says whether that worked. It does not wait."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return is_named(file, path)


def is_locked(file: BinaryIO) -> bool:
    """Whether a writer holds the file's lock. If none does, none can take it until the file is closed."""
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


@contextmanager
def sole_writer(partial: Path) -> Iterator[BinaryIO]:
    """Opens and locks a temporary file, waiting for any other writer. Unless it is renamed, it is then deleted."""
    partial.parent.mkdir(parents=True, exist_ok=True)
    while True:
        with partial.open("a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if not is_named(file, partial):
                continue
            try:
                yield file
            finally:
                if is_named(file, partial):
                    partial.unlink()
                fcntl.flock(file, fcntl.LOCK_UN)  # a mapping keeps the file open
            return


def raise_if_full(error: OSError, output: str | Path) -> None:
    """Turns a full disk into an error that tells the user to free some and resume."""
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        raise GenerationError(
            f"There is no room on the disk for {output} ({error.strerror}). Free some, and run the same command again "
            "to resume"
        ) from None
