"""Packed weights in mapped files, for models that do not fit in memory.

A file is a header page and then the packed matrices. It can always be made again, so it is no stored format: one whose
stamp, size or time of writing does not match its header is replaced.
"""

import contextlib
import fcntl
import hashlib
import json
import mmap
import os
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from tokenloom import _native
from tokenloom.backends.cpu.packing import PackedMatrix, place
from tokenloom.backends.cpu.runtime import Runtime
from tokenloom.errors import OutOfMemoryError
from tokenloom.inputs.sizes import format_bytes
from tokenloom.system.files import is_named
from tokenloom.system.host import cache_folder

HEADER_BYTES = 2**16  # a whole page on every platform
_FINISHED, _PARTIAL = ".packed", ".packing"


@dataclass(frozen=True)
class WeightFile:
    path: Path
    bytes: int
    source: str | None  # None if it is unfinished


def _header(file: BinaryIO) -> dict[str, Any]:
    try:
        header = json.loads(file.read(HEADER_BYTES).rstrip(b"\0"))
    except (ValueError, RecursionError):
        return {}
    return header if isinstance(header, dict) else {}


def list_files() -> list[WeightFile]:
    found = []
    for path in sorted(cache_folder().glob("*")):
        if path.suffix in (_FINISHED, _PARTIAL):
            with contextlib.suppress(OSError), path.open("rb") as file:  # it may have just been renamed
                source = str(_header(file).get("source", path)) if path.suffix == _FINISHED else None
                found.append(WeightFile(path, os.fstat(file.fileno()).st_size, source))
    return found


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]


def _map(file: BinaryIO, size: int) -> memoryview:
    return memoryview(mmap.mmap(file.fileno(), size, prot=mmap.PROT_READ, offset=HEADER_BYTES))


def _open(path: Path, stamp: str, size: int) -> memoryview | None:
    """A checksum would mean reading more than fits in memory, so a later write is told by the file's time."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        header, status = _header(file), os.fstat(file.fileno())
        if (header.get("stamp"), header.get("time"), HEADER_BYTES + size) == (stamp, status.st_mtime, status.st_size):
            return _map(file, size)
    return None


def _write(file: BinaryIO, header: dict[str, str], matrices: list[PackedMatrix], runtime: Runtime) -> None:
    written = int(time.time()) // 2 * 2 - 2  # in the past, and one that every file system can hold
    file.truncate(0)
    file.seek(0)
    file.write(json.dumps(header | {"time": written}).encode().ljust(HEADER_BYTES, b"\0"))
    for matrix in matrices:
        start = file.tell()
        # Written out in full first: a mapped page that the disk has no room for would kill the process.
        for done in range(0, matrix.bytes, 2**22):
            file.write(bytes(min(2**22, matrix.bytes - done)))
        file.flush()
        slack = start % HEADER_BYTES
        mapping = mmap.mmap(file.fileno(), slack + matrix.bytes, offset=start - slack)
        matrix.pack(runtime, memoryview(mapping)[slack:])
        mapping.flush()
    os.fsync(file.fileno())
    os.utime(file.fileno(), (written, written))


@contextlib.contextmanager
def _sole_writer(partial: Path) -> Iterator[BinaryIO]:
    """Waits for any other process that is writing it. What is not renamed by the end is deleted."""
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


def pack_in_file(matrices: list[PackedMatrix], runtime: Runtime, parts: range, settings: object) -> None:
    """Maps the file for some parts of a model, writing it first if need be. `settings` is whatever else shaped them."""
    sources = list(dict.fromkeys(file for matrix in matrices for file in matrix.source.files))
    size, build = sum(matrix.bytes for matrix in matrices), os.stat(_native.__file__)
    key = _digest(([os.path.realpath(file.path) for file in sources], parts, [matrix.args for matrix in matrices]))
    orders = [order.tobytes() for matrix in matrices if (order := matrix.source.order) and not matrix.source.code_bits]
    stamp = _digest(([file.stamp for file in sources], orders, settings, build.st_size, build.st_mtime_ns))
    path, partial = cache_folder() / f"{key}{_FINISHED}", cache_folder() / f"{key}{_PARTIAL}"
    try:
        if not (memory := _open(path, stamp, size)):
            with _sole_writer(partial) as file:
                if not (memory := _open(path, stamp, size)):
                    path.unlink(missing_ok=True)
                    if (free := shutil.disk_usage(path.parent).free + os.fstat(file.fileno()).st_size) < size:
                        raise OSError(f"only {format_bytes(free)} of disk is free")
                    _write(file, {"stamp": stamp, "source": os.path.abspath(sources[0].path)}, matrices, runtime)
                    memory = _map(file, size)
                    with contextlib.suppress(FileNotFoundError):  # the folder was cleared meanwhile
                        partial.replace(path)
    except OSError as error:
        raise OutOfMemoryError(
            f"Cannot keep this model's {format_bytes(size)} of weights in a file in {cache_folder()}: {error}. "
            "Free some memory or disk, set TOKENLOOM_CACHE to another folder, or use fewer bits"
        ) from None
    place(matrices, memory)
