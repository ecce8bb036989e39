"""Reads a checkpoint's small files, with errors that say what is wrong with them."""

import json
import stat
from pathlib import Path
from typing import Any

from tokenloom.errors import CheckpointError
from tokenloom.inputs.sizes import format_bytes
from tokenloom.inputs.strict_json import parse_json

MAX_TEXT_BYTES = 200_000_000
FETCH_AGAIN = "Download or copy it again"


def read_start(path: Path, count: int) -> tuple[bytes, int]:
    """Reads up to `count` bytes of a regular file, and returns them with its size."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise CheckpointError(f"{path} is not a regular file")
        with path.open("rb") as file:
            start = file.read(min(count, status.st_size))
    except FileNotFoundError:
        raise CheckpointError(f"{path} is missing. {FETCH_AGAIN}") from None
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}") from None
    if start.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository")
    return start, status.st_size


def read_bytes(path: Path) -> bytes:
    _, size = read_start(path, 64)
    if size > MAX_TEXT_BYTES:
        raise CheckpointError(f"{path} is {format_bytes(size)}, over the limit of {format_bytes(MAX_TEXT_BYTES)}")
    return read_start(path, size)[0]


def read_text(path: Path) -> str:
    data = read_bytes(path)
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{path} is not UTF-8 text (byte {error.start}). {FETCH_AGAIN}") from None


def parse_object(text: str | bytes, what: object) -> dict[str, Any]:
    value = parse_json(text, str(what), error=CheckpointError, lenient=True)
    if not isinstance(value, dict):
        raise CheckpointError(f"{what} must hold a JSON object")
    return value
