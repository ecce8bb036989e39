"""Packed weights in mapped files, for models that do not fit in memory.

A file is a header page and then the packed matrices. It can always be made again, so it is no stored format: one whose
stamp does not match is replaced.
"""

import fcntl
import hashlib
import json
import mmap
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from tokenloom import _native
from tokenloom.backends.cpu.packing import PackedMatrix, place
from tokenloom.backends.cpu.runtime import Runtime
from tokenloom.errors import OutOfMemoryError
from tokenloom.units import format_bytes

HEADER_BYTES = 2**16  # a whole page on every platform
_FINISHED, _PARTIAL = ".packed", ".packing"


@dataclass(frozen=True)
class WeightFile:
    path: Path
    bytes: int
    source: str | None  # None if it is unfinished


def folder() -> Path:
    chosen = os.environ.get("TOKENLOOM_CACHE") or os.path.join(
        os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tokenloom"
    )
    return Path(os.path.expanduser(chosen))


def _header(file: BinaryIO) -> dict[str, str]:
    try:
        header = json.loads(file.read(HEADER_BYTES).rstrip(b"\0"))
    except ValueError:
        return {}
    return header if isinstance(header, dict) else {}


def list_files() -> list[WeightFile]:
    found = []
    for path in sorted(folder().glob("*")):
        if path.suffix in (_FINISHED, _PARTIAL):
            with path.open("rb") as file:
                source = _header(file).get("source") if path.suffix == _FINISHED else None
                found.append(WeightFile(path, os.fstat(file.fileno()).st_size, source))
    return found


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]


def _open(path: Path, stamp: str, size: int) -> memoryview | None:
    try:
        with path.open("rb") as file:
            if _header(file).get("stamp") != stamp or os.fstat(file.fileno()).st_size != HEADER_BYTES + size:
                return None
            return memoryview(mmap.mmap(file.fileno(), size, prot=mmap.PROT_READ, offset=HEADER_BYTES))
    except FileNotFoundError:
        return None


def _write(file: BinaryIO, header: dict[str, str], matrices: list[PackedMatrix], runtime: Runtime) -> None:
    # Written out in full first: a mapped page that the disk has no room for would kill the process.
    file.write(json.dumps(header).encode().ljust(HEADER_BYTES, b"\0"))
    for matrix in matrices:
        start = file.tell()
        for done in range(0, matrix.bytes, 2**22):
            file.write(bytes(min(2**22, matrix.bytes - done)))
        file.flush()
        slack = start % HEADER_BYTES
        mapping = mmap.mmap(file.fileno(), slack + matrix.bytes, offset=start - slack)
        matrix.pack(runtime, memoryview(mapping)[slack:])
        mapping.flush()


def pack_in_file(matrices: list[PackedMatrix], runtime: Runtime, settings: object) -> None:
    """Maps the file for these matrices, writing it first if need be. `settings` is whatever else shaped them."""
    sources = list(dict.fromkeys(file for matrix in matrices for file in matrix.source.files))
    size, build = sum(matrix.bytes for matrix in matrices), os.stat(_native.__file__)
    key = _digest(([os.path.realpath(file.path) for file in sources], [matrix.args for matrix in matrices]))
    stamp = _digest(([file.stamp for file in sources], settings, build.st_size, build.st_mtime_ns))
    path, partial = folder() / f"{key}{_FINISHED}", folder() / f"{key}{_PARTIAL}"
    try:
        while not (memory := _open(path, stamp, size)):
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("a+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX)  # another process may be writing the same one
                if not partial.exists() or not os.path.samestat(os.fstat(file.fileno()), partial.stat()):
                    continue
                try:
                    file.truncate(0)
                    file.seek(0)
                    if (free := shutil.disk_usage(path.parent).free) < size:
                        raise OSError(f"only {format_bytes(free)} of disk is free")
                    _write(file, {"stamp": stamp, "source": os.path.abspath(sources[0].path)}, matrices, runtime)
                    os.fsync(file.fileno())
                    partial.replace(path)
                except BaseException:
                    partial.unlink(missing_ok=True)
                    raise
    except OSError as error:
        raise OutOfMemoryError(
            f"Cannot keep this model's {format_bytes(size)} of weights in a file in {folder()}: {error}. Free some "
            "memory or disk, set TOKENLOOM_CACHE to another folder, or use fewer bits"
        ) from None
    place(matrices, memory)
