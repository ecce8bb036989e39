"""Errors for tokenizer files that cannot be read."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from tokenloom.checkpoint.files import FETCH_AGAIN
from tokenloom.errors import CheckpointError


def refuse_damaged(path: Path, problem: object) -> NoReturn:
    raise CheckpointError(f"{path} is cut off or damaged ({str(problem)[:200]}). {FETCH_AGAIN}") from None


def is_failure(error: BaseException) -> bool:
    """Whether a library failed. Tokenizers raise nothing specific, and a Rust panic is not even an Exception."""
    return isinstance(error, Exception) or type(error).__name__ == "PanicException"


@contextmanager
def blaming_file(path: Path) -> Iterator[None]:
    """Turns whatever a library raises into an error that says that `path` is damaged."""
    try:
        yield
    except BaseException as error:
        if isinstance(error, CheckpointError) or not is_failure(error):
            raise
        refuse_damaged(path, error)
