"""A tensor that stays in its mapped file until it is read."""

import math
import os
import struct
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokenloom.checkpoint.files import FETCH_AGAIN
from tokenloom.errors import CheckpointError
from tokenloom.system import mapping
from tokenloom.system.files import open_shared

if TYPE_CHECKING:
    import numpy.typing as npt

FLOAT_TYPES = ("float32", "float16", "bfloat16")
MAX_DIMENSIONS = 8


class MappedFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with open_shared(path) as file:
                status = os.fstat(file.fileno())
                self.map = mapping.map_file(file)
        except (OSError, ValueError) as error:
            raise CheckpointError(f"Cannot map {path} into memory: {error}") from None
        self.bytes = memoryview(self.map)
        self.stamp = (status.st_size, status.st_mtime_ns, status.st_ctime_ns)  # changes when the contents do

    def span(self, name: str, start: int, end: int) -> memoryview:
        """Returns the bytes that a header claims for a tensor."""
        if end > len(self.bytes):
            raise CheckpointError(
                f"{self.path} is cut off: it has {len(self.bytes)} bytes, but {name!r} ends at {end}. "
                f"The download may be incomplete. {FETCH_AGAIN}"
            )
        return self.bytes[start:end]

    def prefetch(self, parts: Iterable[memoryview]) -> None:
        """Starts reading scattered parts of the file, all at once. Any that lie elsewhere are passed over."""
        import numpy as np

        base = np.frombuffer(self.bytes, np.uint8).ctypes.data
        for part in parts:
            if 0 <= (start := np.frombuffer(part, np.uint8).ctypes.data - base) < len(self.bytes):
                mapping.prefetch(self.map, start, len(part))

    def release(self) -> None:
        """Gives back the memory of the pages read so far. They can be read again."""
        mapping.release(self.map)


@dataclass(frozen=True, eq=False)
class Tensor:
    """A view of a file, whose maker has checked its extent. `data` starts it, and `strides` count elements."""

    name: str
    file: MappedFile
    data: memoryview
    dtype: str
    item_bytes: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def transposed(self) -> "Tensor":
        return replace(self, shape=self.shape[::-1], strides=self.strides[::-1])

    def reshaped(self, *shape: int) -> "Tensor":
        data = self.data if self.strides == row_major(self.shape) else memoryview(self._bytes())
        return replace(self, data=data, shape=shape, strides=row_major(shape))

    def at(self, index: int) -> "Tensor":
        """Selects one entry of the first axis."""
        return replace(self, data=self._from(index), shape=self.shape[1:], strides=self.strides[1:])

    def rows(self, wanted: range) -> "Tensor":
        """Selects some entries of the first axis, in rising order."""
        shape, strides = (len(wanted), *self.shape[1:]), (self.strides[0] * wanted.step, *self.strides[1:])
        return replace(self, data=self._from(wanted.start), shape=shape, strides=strides)

    def _from(self, index: int) -> memoryview:
        return self.data[index * self.strides[0] * self.item_bytes :]

    def _bytes(self) -> bytes:
        if self.strides == row_major(self.shape):
            return self.data[: self.size * self.item_bytes].tobytes()
        if len(self.shape) == 1 and (step := self.strides[0]):  # spares importing NumPy
            spanned = self.data[: ((self.size - 1) * step + 1) * self.item_bytes]
            return (spanned.cast("H") if self.item_bytes == 2 else spanned.cast("I"))[::step].tobytes()
        return self.raw().tobytes()

    def raw(self) -> "npt.NDArray[Any]":
        """Views the elements' bits, as unsigned integers."""
        import numpy as np

        strides = [stride * self.item_bytes for stride in self.strides]
        return np.ndarray(self.shape, f"<u{self.item_bytes}", self.data, strides=strides)

    def floats(self) -> "array[float]":
        """Returns a flat float32 copy."""
        data = self._bytes()
        self.file.release()
        if self.dtype == "float16":
            return array("f", struct.unpack(f"<{self.size}e", data))
        if self.dtype == "float32":
            return array("f", data)
        halves = array("H", bytes(2 * len(data)))
        halves[1::2] = array("H", data)
        return array("f", halves.tobytes())


def row_major(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def check_apart(path: Path, extents: Iterable[tuple[int, int, str]], alignment: float = math.inf) -> None:
    """Refuses tensors (start, length, name) that overlap, or a small file could claim a model of any size.

    With an `alignment`, they must also be no further apart than it explains.
    """
    for (start, length, name), (following, _, other) in pairwise(sorted(e for e in extents if e[1])):
        if start + length > following:
            raise CheckpointError(f"{path} is damaged: {name!r} overlaps {other!r}. {FETCH_AGAIN}")
        if following - start - length >= alignment:
            raise CheckpointError(f"{path} is damaged: {name!r} does not fill its place. {FETCH_AGAIN}")


def are_counts(value: object) -> bool:
    """Whether a value from a file can be a shape."""
    return (
        isinstance(value, list | tuple)
        and len(value) <= MAX_DIMENSIONS
        and all(type(n) is int and 0 <= n < 2**62 for n in value)
    )
