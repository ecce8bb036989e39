"""Atomic writes and file locks, so that a crash or another process never finds half of a file."""

import contextlib
import errno
import os
import stat
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from typing import Any, BinaryIO, Literal

from tokenloom.errors import GenerationError

if sys.platform == "win32":
    from tokenloom.system import windows
else:
    import fcntl

UNFINISHED = ".unfinished"  # ends the name of what a killed writer leaves
_PAUSE_SECONDS = 0.05


def open_shared(path: Path, mode: Literal["rb", "a+b"] = "rb", buffering: int = -1) -> BinaryIO:
    """Opens a file so that, on Windows too, `replace_file` and `remove_file` work on it while it is open or mapped."""
    if sys.platform == "win32":
        return open(os.fspath(path), mode, buffering, opener=windows.open_shared)
    return open(path, mode, buffering)


def open_own(path: str) -> BufferedReader:
    """Opens a regular file of this user's. Windows has no such check, and relies on the folder's permissions."""
    if sys.platform == "win32":
        return open(path, "rb", opener=windows.open_shared)
    else:
        file = open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb")  # noqa: SIM115
        if not stat.S_ISREG((found := os.fstat(file.fileno())).st_mode) or found.st_uid != os.geteuid():
            file.close()
            raise PermissionError(errno.EACCES, "It is not a file of this user's", path)
        return file


def set_time(path: str, nanoseconds: int) -> None:
    """Sets when a file was written and read. Where the system allows, a link is not followed."""
    os.utime(path, ns=(nanoseconds, nanoseconds), follow_symlinks=os.utime not in os.supports_follow_symlinks)


def set_written(file: BinaryIO, seconds: int) -> None:
    """Sets when an open file was written."""
    if sys.platform == "win32":
        windows.set_written(file, seconds)
    else:
        os.utime(file.fileno(), (seconds, seconds))


def _new_name(path: Path) -> Path:
    return path.with_name(f".{os.urandom(8).hex()}{UNFINISHED}")


def replace_file(source: Path, target: Path) -> None:
    """Renames a file over another. That is atomic, except on Windows while the other is open."""
    if sys.platform == "win32":
        windows.make_way(target, source, _new_name(target))
    else:
        source.replace(target)


def remove_file(path: Path) -> None:
    """Deletes a file if it is there."""
    with contextlib.suppress(FileNotFoundError):
        if sys.platform == "win32":
            windows.make_way(path, None, _new_name(path))
        else:
            path.unlink()


def remove_folder(folder: Path, beside: Path) -> None:
    """Deletes what it can. On Windows, a file that is still mapped waits for its end beside that other path."""
    import shutil

    shutil.rmtree(folder, ignore_errors=True)
    if sys.platform == "win32":
        for path in filter(Path.is_file, list(folder.rglob("*"))):
            with contextlib.suppress(OSError):
                windows.delete_when_closed(str(path.rename(_new_name(beside))))
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def whole_file(path: Path, mode: int | None = None, old: BinaryIO | None = None) -> Iterator[BinaryIO]:
    """Writes a file atomically, even across a power cut. Without a `mode` it gets the usual permissions.

    `old` is the file that is replaced, if the caller has it open. It is closed as late as the system allows.
    """
    unfinished = _new_name(path)
    try:
        descriptor = os.open(unfinished, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666 if mode is None else 0o600)
        with open(descriptor, "wb") as file:
            if mode is not None and sys.platform != "win32":  # there, a file has its folder's permissions
                os.fchmod(descriptor, mode)
            yield file
            file.flush()
            os.fsync(descriptor)
        if old and sys.platform == "win32":
            old.close()
        replace_file(unfinished, path)
        if old:
            old.close()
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


def _lock(file: BinaryIO, exclusive: bool) -> bool:
    if sys.platform == "win32":
        return windows.lock(file, exclusive)
    else:
        try:
            fcntl.flock(file, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True


def _unlock(file: BinaryIO) -> None:
    if sys.platform == "win32":
        windows.unlock(file)
    else:
        fcntl.flock(file, fcntl.LOCK_UN)


def try_lock(file: BinaryIO, path: Path) -> bool:
    """Takes the exclusive lock, until the file is closed, and says whether that worked. It does not wait."""
    return _lock(file, exclusive=True) and is_named(file, path)


def is_locked(file: BinaryIO) -> bool:
    """Whether a writer holds the file's lock. If none does, none can take it until the file is closed."""
    return not _lock(file, exclusive=False)


@contextmanager
def sole_writer(partial: Path) -> Iterator[BinaryIO]:
    """Opens and locks a temporary file, waiting for any other writer. Unless it is renamed, it is then deleted."""
    partial.parent.mkdir(parents=True, exist_ok=True)
    while True:
        with open_shared(partial, "a+b") as file:
            while not _lock(file, exclusive=True):  # on Windows, Ctrl-C would not interrupt a blocking call
                time.sleep(_PAUSE_SECONDS)
            try:
                if is_named(file, partial):
                    yield file
                    return
            finally:
                if is_named(file, partial):
                    remove_file(partial)
                _unlock(file)  # a mapping keeps the file open


def raise_if_full(error: OSError, output: str | Path) -> None:
    """Turns a full disk into an error that tells the user to free some and resume."""
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        raise GenerationError(
            f"There is no room on the disk for {output} ({error.strerror}). Free some, and run the same command again "
            "to resume"
        ) from None
