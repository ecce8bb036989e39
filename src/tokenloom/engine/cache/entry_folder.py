"""A folder of cache entries, with a size limit. Several processes may share it, and any entry may vanish.

An entry is a file with its key, a CRC-32 and its bytes. It can always be made again, so it is no stored format.
"""

import contextlib
import errno
import os
import re
import tempfile
import time
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tokenloom.errors import ArgumentError, TokenloomWarning, literal
from tokenloom.system.files import open_own, replace_file, set_time

DEFAULT_BYTES = 10 * 10**9
_ENTRY, _UNFINISHED = ".kv", ".kv-unfinished"
_OURS = re.compile(r"[0-9a-f]{64}(\.kv|\.\w+\.kv-unfinished)")  # nothing else in the folder is touched
_MOST_PENDING_BYTES = 256 * 2**20
_ABANDONED_SECONDS = 60
_BLOCK_BYTES = 4096


def _header(key: bytes, data: bytes | memoryview) -> bytes:
    return key + zlib.crc32(data).to_bytes(4)


def _on_disk(size: int) -> int:
    return -(-size // _BLOCK_BYTES) * _BLOCK_BYTES


class EntryFolder:
    """Entries by their 32-byte keys. A thread writes them, and deletes those whose time of use is oldest."""

    def __init__(self, path: Path, limit: int) -> None:
        self._path, self._limit = os.path.abspath(path), limit
        try:
            os.makedirs(self._path, 0o700, exist_ok=True)
            tempfile.TemporaryFile(dir=self._path).close()
        except OSError as error:
            raise ArgumentError(f"<opt:disk_cache> cannot be kept in {literal(str(path))}: {error.strerror}") from None
        self._buffer = bytearray()
        self._used = self._unscanned = limit  # so that the first write looks at the folder
        self._has_warned = False
        self._start()

    def _start(self) -> None:
        self._process, self._writer = os.getpid(), ThreadPoolExecutor(1, "tokenloom-disk")
        self._pending: set[bytes] = set()
        self._queued_bytes = self._written_bytes = 0  # each is changed by one thread

    def _file(self, key: bytes) -> str:
        return os.path.join(self._path, key.hex() + _ENTRY)

    def touch(self, key: bytes, used_ns: int) -> bool:
        """Notes an entry's use, and says whether there is one."""
        try:
            set_time(self._file(key), used_ns)
        except OSError:
            return key in self._pending
        return True

    def has(self, key: bytes) -> bool:
        return os.path.exists(self._file(key))

    def read(self, key: bytes, size: int) -> memoryview | None:
        """Returns an entry's bytes, valid until the next call. One that is damaged or another user's is a miss."""
        whole = len(_header(key, b"")) + size
        if len(self._buffer) < whole:
            self._buffer = bytearray(whole)
        content = memoryview(self._buffer)[:whole]
        try:
            with open_own(self._file(key)) as file:
                if os.fstat(file.fileno()).st_size != whole:
                    return None
                file.readinto(content)
        except OSError:
            return None
        data = content[whole - size :]
        return data if content[: whole - size] == _header(key, data) else None

    @property
    def is_behind(self) -> bool:
        """Whether so much waits for the disk that no more should be written now."""
        if self._process != os.getpid():  # the writer does not survive a fork
            self._start()
        return self._queued_bytes - self._written_bytes > _MOST_PENDING_BYTES

    def write(self, key: bytes, data: bytes, used_ns: int) -> None:
        if key not in self._pending:
            self._pending.add(key)
            self._queued_bytes += len(data)
            with contextlib.suppress(RuntimeError):  # no thread would start, or the interpreter is ending
                self._writer.submit(self._write, key, data, used_ns)

    def close(self) -> None:
        """Waits for the writes."""
        self._writer.shutdown(wait=self._process == os.getpid())

    def _write(self, key: bytes, data: bytes, used_ns: int) -> None:
        header, unfinished = _header(key, data), None
        size = _on_disk(len(header) + len(data))
        try:
            if self._used + size > self._limit or self._unscanned > self._limit // 16:  # others may write too
                self._trim(self._limit - size)
            if self._used + size <= self._limit:
                descriptor, unfinished = tempfile.mkstemp(_UNFINISHED, f"{key.hex()}.", self._path)
                with open(descriptor, "wb") as file:
                    file.writelines((header, data))
                set_time(unfinished, used_ns)
                # With no fsync: after a power cut, the checksum decides.
                replace_file(Path(unfinished), Path(self._file(key)))
                self._used, self._unscanned = self._used + size, self._unscanned + size
        except OSError as error:
            self._recover(error, unfinished)
        finally:
            self._pending.discard(key)
            self._written_bytes += len(data)

    def _recover(self, error: OSError, unfinished: str | None) -> None:
        with contextlib.suppress(OSError):
            if unfinished:
                os.unlink(unfinished)
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                self._trim(self._used - 1)
            elif error.errno == errno.ENOENT:  # the user has cleared the cache
                os.makedirs(self._path, 0o700, exist_ok=True)
                return
        if not self._has_warned:
            self._has_warned = True
            message = f"Some prefixes could not be kept in {self._path}: {error.strerror}. They will be computed again"
            warnings.warn(TokenloomWarning(message), stacklevel=1)

    def _trim(self, most: int) -> None:
        """Measures the folder. If it is over `most`, deletes entries until a tenth of that is free."""
        entries, abandoned = [], time.time() - _ABANDONED_SECONDS
        os.makedirs(self._path, 0o700, exist_ok=True)
        for name in filter(_OURS.fullmatch, os.listdir(self._path)):
            with contextlib.suppress(OSError):
                found = os.lstat(path := os.path.join(self._path, name))
                if name.endswith(_UNFINISHED) and found.st_ctime < abandoned:
                    os.unlink(path)
                else:
                    entries.append((found.st_mtime_ns, _on_disk(found.st_size), path))
        self._used, self._unscanned = sum(size for _, size, _ in entries), 0
        for _, size, path in sorted(entries) if self._used > most >= 0 else ():
            if self._used <= 0.9 * most:
                break
            with contextlib.suppress(OSError):
                os.unlink(path)
                self._used -= size
