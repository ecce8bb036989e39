"""The exceptions and warnings that Tokenloom raises.

A message marks each option that it names, as `<opt:cache_bytes>` or `<opt:bits=4>`. `str(error)` shows the option as
Python spells it, and the commands show its flag. Callers decide by an error's class, `code` and `option`.
"""

import copyreg
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

_MARK = re.compile(r"<opt:(\w+)(?:=([^>]*))?>")
_ESCAPED = "<opt\0:"


def mention(name: str) -> str:
    """Marks `name` for a message if it can be an option's name. A phrase such as "the prompt" stays as it is."""
    return f"<opt:{name}>" if name.isidentifier() else name


def literal(text: str) -> str:
    """Escapes a user's text for a message, so that it stays as written even if it spells a mark."""
    return text.replace("<opt:", _ESCAPED)


def as_keyword(name: str, value: str | None) -> str:
    return name if value is None else f"{name}={value}"


class MarkedMessage(Exception):
    """An exception or warning whose message marks the options that it names."""

    def __init__(self, message: str = "") -> None:
        self.marked = message
        super().__init__(self.spelled(as_keyword))

    def spelled(self, spell: Callable[[str, str | None], str]) -> str:
        """Returns the message with each option written by `spell(name, value)`."""
        return _MARK.sub(lambda match: spell(match[1], match[2]), self.marked).replace(_ESCAPED, "<opt:")

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the attributes as they are, since a subclass's constructor may take other arguments."""
        return copyreg.__newobj__, (type(self), *self.args), vars(self)  # type: ignore[attr-defined]


class TokenloomWarning(MarkedMessage, UserWarning):
    """A warning that names an option."""


class TokenloomError(MarkedMessage):
    """The base of every error that Tokenloom raises on purpose.

    `code` names the kind of fault. `option` is the argument at fault, by default the one that starts the message.
    """

    code = "failed"

    def __init__(self, message: str = "", *, code: str | None = None, option: str | None = None) -> None:
        super().__init__(message)
        self.code = code or self.code
        self.option = option or (subject[1] if (subject := _MARK.match(message)) else None)

    def within(self, context: str) -> Self:
        """Returns the same error, with `context` and a colon before its message."""
        error = type(self)(f"{context}: {self.marked}", code=self.code)
        error.option, error.__cause__ = error.option or self.option, self.__cause__
        return error


class ArgumentError(TokenloomError, ValueError):
    """An argument, option or prompt cannot be used."""

    code = "invalid_argument"


class CheckpointError(TokenloomError, ValueError):
    """A model's files are missing, damaged, inconsistent or of a kind that is not supported."""

    code = "bad_checkpoint"


class OutOfMemoryError(TokenloomError, MemoryError):
    """The model does not fit in the memory that is available."""

    code = "out_of_memory"
    missing: tuple[str, int] | None = None  # a device and the bytes that it lacks, if a check found that


class GenerationError(TokenloomError):
    """A request failed while it ran. Other requests are not affected."""

    code = "generation_failed"


@contextmanager
def errors_within(context: str) -> Iterator[None]:
    """Puts `context` and a colon before the message of any TokenloomError that the block raises."""
    try:
        yield
    except TokenloomError as error:
        raise error.within(context) from None
