"""Packed weights in mapped files, for models that do not fit in memory.

A file is a header page and then the packed matrices. It can always be made again, so it is no stored format: one whose
stamp, size or time of writing does not match its header is replaced.
"""

import contextlib
import hashlib
import json
import os
import shutil
import time
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from tokenloom import _native
from tokenloom.backends.cpu.packing import PackedMatrix, place
from tokenloom.backends.cpu.runtime import Runtime
from tokenloom.errors import OutOfMemoryError
from tokenloom.inputs.sizes import format_bytes
from tokenloom.inputs.strict_json import json_or_none
from tokenloom.system.files import open_shared, remove_file, replace_file, set_written, sole_writer
from tokenloom.system.host import cache_folder
from tokenloom.system.mapping import map_file

HEADER_BYTES = 2**16  # a whole page on every platform
_FINISHED, _PARTIAL = ".packed", ".packing"


class WeightFile(NamedTuple):
    path: Path
    bytes: int
    source: str | None  # None if it is unfinished


def _header(file: BinaryIO) -> dict[str, Any]:
    header = json_or_none(file.read(HEADER_BYTES).rstrip(b"\0"), lenient=True)
    return header if isinstance(header, dict) else {}


def list_files() -> list[WeightFile]:
    found = []
    for path in sorted(cache_folder().glob("*")):
        if path.suffix in (_FINISHED, _PARTIAL):
            with contextlib.suppress(OSError), open_shared(path) as file:  # it may have just been renamed
                source = str(_header(file).get("source", path)) if path.suffix == _FINISHED else None
                found.append(WeightFile(path, os.fstat(file.fileno()).st_size, source))
    return found


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]


def _open(path: Path, stamp: str, size: int) -> memoryview | None:
    """Maps a file if it is current. A later write shows in its time: a checksum would read more than fits in memory."""
    with contextlib.suppress(FileNotFoundError), open_shared(path) as file:
        header, status = _header(file), os.fstat(file.fileno())
        if (header.get("stamp"), header.get("time"), HEADER_BYTES + size) == (stamp, status.st_mtime, status.st_size):
            return memoryview(map_file(file, "read", HEADER_BYTES, size))
    return None


def _write(file: BinaryIO, header: dict[str, str], matrices: list[PackedMatrix], runtime: Runtime) -> None:
    written = int(time.time()) // 2 * 2 - 2  # in the past, and one that every file system can hold
    file.truncate(0)
    file.seek(0)
    file.write(json.dumps(header | {"time": written}).encode().ljust(HEADER_BYTES, b"\0"))
    for matrix in matrices:
        start = file.seek(0, os.SEEK_END)  # on Windows, mapping a file moves its position
        # Written out in full first: a mapped page that the disk has no room for would kill the process.
        for done in range(0, matrix.bytes, 2**22):
            file.write(bytes(min(2**22, matrix.bytes - done)))
        file.flush()
        slack = start % HEADER_BYTES
        mapping = map_file(file, "write", start - slack, slack + matrix.bytes)
        matrix.pack(runtime, memoryview(mapping)[slack:])
        mapping.flush()
        del mapping  # Windows may not rename a file that is mapped for writing
    os.fsync(file.fileno())
    set_written(file, written)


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
            with sole_writer(partial) as file:
                if not (memory := _open(path, stamp, size)):
                    remove_file(path)
                    if (free := shutil.disk_usage(path.parent).free + os.fstat(file.fileno()).st_size) < size:
                        raise OSError(f"only {format_bytes(free)} of disk is free")
                    _write(file, {"stamp": stamp, "source": os.path.abspath(sources[0].path)}, matrices, runtime)
                    memory = memoryview(map_file(file, "read", HEADER_BYTES, size))
                    with contextlib.suppress(FileNotFoundError):  # the folder was cleared meanwhile
                        replace_file(partial, path)
    except OSError as error:
        raise OutOfMemoryError(
            f"Cannot keep this model's {format_bytes(size)} of weights in a file in {cache_folder()}: {error}. "
            "Free some memory or disk, set TOKENLOOM_CACHE to another folder, or use fewer bits"
        ) from None
    place(matrices, memory)
