"""A tensor that stays in its mapped file until it is read."""

import math
import mmap
import struct
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from tokenloom.errors import CheckpointError

FLOAT_TYPES = ("float32", "float16", "bfloat16")
_CHUNK_BYTES = 16 * 2**20


class MappedFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with path.open("rb") as file:
                self._map = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        except OSError as error:
            raise CheckpointError(f"Cannot map {path} into memory: {error.strerror}") from None
        self.bytes = memoryview(self._map)

    def release(self) -> None:
        """Gives back the memory of the pages read so far. They can be read again."""
        self._map.madvise(mmap.MADV_DONTNEED)


@dataclass(frozen=True, eq=False)
class Tensor:
    """`offset` is in bytes and `strides` in elements. Whoever makes one has checked that it lies within the file."""

    name: str
    file: MappedFile
    offset: int
    dtype: str
    item_bytes: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def data(self) -> memoryview:
        """The bytes from the first element on."""
        return self.file.bytes[self.offset :]

    def transposed(self) -> "Tensor":
        return replace(self, shape=self.shape[::-1], strides=self.strides[::-1])

    def chunks(self, multiple: int = 1) -> Iterator[tuple[int, "Tensor"]]:
        """Runs of rows, each with its first row's index. Only the current run takes up memory."""
        rows = max(1, _CHUNK_BYTES // (math.prod(self.shape[1:]) * self.item_bytes * multiple)) * multiple
        for first in range(0, self.shape[0], rows):
            offset = self.offset + first * self.strides[0] * self.item_bytes
            yield first, replace(self, offset=offset, shape=(min(rows, self.shape[0] - first), *self.shape[1:]))
            self.file.release()

    def _copy(self) -> bytes:
        assert self.strides == row_major(self.shape)
        return self.data[: self.size * self.item_bytes].tobytes()

    def floats(self) -> "array[float]":
        """A flat float32 copy."""
        data = self._copy()
        if self.dtype == "float16":
            return array("f", struct.unpack(f"<{self.size}e", data))
        if self.dtype == "float32":
            return array("f", data)
        halves = array("H", bytes(2 * len(data)))
        halves[1::2] = array("H", data)
        return array("f", halves.tobytes())

    def equals(self, other: "Tensor") -> bool:
        return (self.dtype, self.shape) == (other.dtype, other.shape) and all(
            ours._copy() == theirs._copy() for (_, ours), (_, theirs) in zip(self.chunks(), other.chunks(), strict=True)
        )


def row_major(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
