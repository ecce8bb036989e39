"""The GGUF container: metadata, and where each tensor lies.

It is parsed here because the gguf package takes seconds over a large vocabulary.
"""

import re
import struct
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.files import FETCH_AGAIN, read_start
from tokenloom.checkpoint.tensor import MappedFile
from tokenloom.errors import CheckpointError

MAGIC = b"GGUF"
MAX_HEADER_BYTES = 200_000_000
MAX_ENTRIES = 2**16  # metadata keys, or tensors
MAX_ARRAY = 2**22
MAX_NESTING = 4

_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
_SPLIT = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf$", re.DOTALL)


@dataclass(frozen=True)
class GgufTensor:
    """A tensor's entry in the header. Its extent depends on its type, and has not been checked."""

    name: str
    file: MappedFile
    offset: int
    type: int
    shape: tuple[int, ...]  # slowest axis first


@dataclass(frozen=True)
class GgufFile:
    metadata: Config  # arrays are lists. Text that is not UTF-8 keeps its bytes as surrogate escapes
    tensors: dict[str, GgufTensor]
    value_types: dict[str, list[int]] = field(default_factory=dict)  # of each key, and then of an array's items


class ShortHeaderError(CheckpointError):
    """The header goes on past the bytes that were given."""


class _HeaderReader:
    def __init__(self, path: Path, data: memoryview) -> None:
        self.path, self.data = path, data
        self.at = len(MAGIC)
        self.kinds: list[int] = []  # of the values that were read

    def fail(self, problem: str, error: type[CheckpointError] = CheckpointError) -> NoReturn:
        raise error(f"{self.path} is cut off or damaged: {problem}. {FETCH_AGAIN}")

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        start, self.at = self.at, self.at + count * struct.calcsize(f"<{code}")
        if self.at > len(self.data):
            self.fail("its header runs past its end", ShortHeaderError)
        return struct.unpack_from(f"<{count}{code}", self.data, start)

    def count(self, what: str, limit: int, code: str = "Q") -> int:
        (count,) = self.numbers(code)
        if count > limit:
            self.fail(f"it claims {count} {what}, and the limit is {limit}")
        return int(count)

    def strings(self, count: int) -> list[str]:
        data, at, size, strings = self.data, self.at, len(self.data), []
        for _ in range(count):
            start = at + 8
            if start > size or (at := start + _LENGTH.unpack_from(data, at)[0]) > size:
                self.fail("a string in its header runs past its end", ShortHeaderError)
            strings.append(str(data[start:at], "utf-8", "surrogateescape"))
        self.at = at
        return strings

    def values(self, kind: int, count: int, depth: int = 0) -> list[Any]:
        self.kinds.append(kind)
        if kind in _SCALARS:
            return list(self.numbers(_SCALARS[kind], count))
        if kind == _STRING:
            return self.strings(count)
        if kind != _ARRAY:
            self.fail(f"its metadata has the unknown type {kind}")
        if depth == MAX_NESTING:
            self.fail(f"its arrays nest more than {MAX_NESTING} deep")
        return [self.values(self.numbers("I")[0], self.count("items", MAX_ARRAY), depth + 1) for _ in range(count)]


def first_part(name: str) -> str:
    return _SPLIT.sub(r"\1-00001-of-\2.gguf", name)


def gguf_parts(name: str) -> list[str]:
    """Lists all the parts of the model that this file belongs to."""
    match = _SPLIT.fullmatch(name)
    if not match or not int(match[2]):
        return [name]
    return [f"{match[1]}-{part:05}-of-{match[2]}.gguf" for part in range(1, int(match[2]) + 1)]


def is_gguf(path: Path) -> bool:
    return not path.is_dir() and (read_start(path, 64)[0].startswith(MAGIC) or path.suffix.lower() == ".gguf")


def _check_magic(path: Path, start: bytes) -> None:
    if not start.startswith(MAGIC):
        raise CheckpointError(f"{path} is not a GGUF file: it starts with {start[:16]!r}. {FETCH_AGAIN}")


def read_gguf_file(path: Path) -> GgufFile:
    _check_magic(path, read_start(path, 64)[0])  # an empty file cannot be mapped
    file = MappedFile(path)
    return parse_gguf(file, file.bytes[:MAX_HEADER_BYTES])


def parse_gguf(file: MappedFile, start: memoryview) -> GgufFile:
    """Parses the header from the file's first bytes."""
    path = file.path
    _check_magic(path, bytes(start[:16]))
    reader = _HeaderReader(path, start)
    (version,) = reader.numbers("I")
    if version not in (2, 3):
        raise CheckpointError(f"{path} is GGUF version {version}. Tokenloom reads 2 and 3, little-endian")
    tensor_count, key_count = reader.count("tensors", MAX_ENTRIES), reader.count("metadata keys", MAX_ENTRIES)
    values, types = {}, dict[str, list[int]]()
    for _ in range(key_count):
        (key,) = reader.strings(1)
        types[key] = reader.kinds = []
        (values[key],) = reader.values(reader.numbers("I")[0], 1)
    metadata = Config(path, values)

    entries: list[tuple[Any, ...]] = []
    for _ in range(tensor_count):
        (name,) = reader.strings(1)
        shape = reader.numbers("Q", reader.count("dimensions", 4, "I"))[::-1]
        entries.append((name, shape, *reader.numbers("I"), *reader.numbers("Q")))
    base = reader.at + -reader.at % metadata.count("general.alignment", default=32)
    tensors = {name: GgufTensor(name, file, base + offset, type, shape) for name, shape, type, offset in entries}
    if len(tensors) < tensor_count:
        reader.fail("it lists a tensor twice")
    return GgufFile(metadata, tensors, types)
