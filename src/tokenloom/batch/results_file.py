"""The file of results. It grows in input order, so its whole lines say how far a job has come."""

import os
import stat
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from tokenloom.errors import ArgumentError, GenerationError
from tokenloom.system.files import is_named, open_shared, remove_file, try_lock, whole_file

SYNC_SECONDS = 5


class ResultsFile:
    """Opens and locks the file that is called `name`. Closing it removes one that is new and still empty."""

    def __init__(self, name: Path, again: str) -> None:
        """`again` is the command that resumes the job."""
        self.path, self._name, self._again = Path(os.path.realpath(name)), name, again
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._existed = self.path.exists()
        self.valid_size = 0  # bytes of whole results, which `append` follows
        self._known_size = 0  # bytes in the file when this job last looked or wrote
        self._synced = time.monotonic()
        self._open()

    def close(self) -> None:
        with self._file:
            if not self._existed and not self._file.closed and not self.size and is_named(self._file, self.path):
                remove_file(self.path)

    @property
    def size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def lines(self) -> Iterator[bytes]:
        with open_shared(self.path) as file:
            for line in file:
                if not line.endswith(b"\n") or b"\0" in line:  # left unfinished by a kill, or zeroed by a power cut
                    return
                yield line

    def append(self, data: bytes) -> None:
        """Also cuts off what follows the whole results."""
        self.check_untouched()
        if self._known_size != self.valid_size:
            self._file.truncate(self.valid_size)
        unwritten = memoryview(data)
        try:
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]
        except OSError:
            self._file.truncate(self.valid_size)
            raise
        self._known_size = self.valid_size = self.valid_size + len(data)
        if not data or time.monotonic() - self._synced > SYNC_SECONDS:
            os.fsync(self._file.fileno())
            self._synced = time.monotonic()

    def replace(self, lines: Iterable[bytes]) -> None:
        """Puts other results in the place of all, or if that fails changes nothing."""
        self.check_untouched()
        try:
            with whole_file(self.path, stat.S_IMODE(os.fstat(self._file.fileno()).st_mode), self._file) as file:
                file.writelines(lines)
        finally:
            if self._file.closed:
                self._open()
        self.valid_size = self._known_size

    def check_untouched(self) -> None:
        """Stops if another program changed the file. Writes to one that was deleted would succeed, and be lost."""
        if not is_named(self._file, self._name):  # a link can be replaced too
            happened = "replaced" if self._name.exists() else "deleted or moved"
        elif self.size != self._known_size:
            happened = "changed by another program"
        else:
            return
        raise GenerationError(
            f"{self._name} was {happened} while the job was writing it, so the job has stopped. Run {self._again} "
            "to go on from the rows that it holds now"
        )

    def _open(self) -> None:
        self._file = open_shared(self.path, "a+b", buffering=0)
        if not try_lock(self._file, self.path):
            self._file.close()
            raise ArgumentError(f"Another job is writing {self._name}. Wait for it, or name another output")
        self._known_size = self.size
