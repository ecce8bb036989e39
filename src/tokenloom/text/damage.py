"""Errors for tokenizer files that cannot be read."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from tokenloom.checkpoint.files import FETCH_AGAIN
from tokenloom.errors import CheckpointError


def damaged(path: Path, problem: object) -> NoReturn:
    raise CheckpointError(f"{path} is cut off or damaged ({str(problem)[:200]}). {FETCH_AGAIN}") from None


def is_failure(error: BaseException) -> bool:
    """The tokenizer libraries raise nothing specific, and a Rust panic is not even an Exception."""
    return isinstance(error, Exception) or type(error).__name__ == "PanicException"


@contextmanager
def refusing_damage(path: Path) -> Iterator[None]:
    """Blames `path` for whatever a library raises."""
    try:
        yield
    except BaseException as error:
        if isinstance(error, CheckpointError) or not is_failure(error):
            raise
        damaged(path, error)
