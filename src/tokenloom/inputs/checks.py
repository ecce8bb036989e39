"""Checks on users' arguments. Each returns the value in its plain Python type, or raises ArgumentError."""

import math
import numbers
import os
import reprlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NoReturn

from tokenloom.errors import ArgumentError, literal, mention

MAX_NESTING = 32


def refuse(name: str, value: object, wanted: str) -> NoReturn:
    try:
        shown = reprlib.repr(value)
    except ValueError:  # an integer with too many digits to print
        shown = "one so large"
    raise ArgumentError(f"{mention(name)} must be {wanted}, not {literal(shown)}")


def integer(name: str, value: object, low: int, high: int | None = None) -> int:
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        plain = int(value)
        if plain >= low and (high is None or plain <= high):
            return plain
    refuse(name, value, f"an integer of at least {low}" if high is None else f"an integer from {low} to {high}")


def number(name: str, value: object, low: float, high: float) -> float:
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        try:
            plain = float(value)
        except OverflowError:
            plain = math.nan
        if low <= plain <= high:
            return plain
    refuse(name, value, f"a number from {low:g} to {high:g}")


def boolean(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        refuse(name, value, "True or False")
    return value


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        refuse(name, value, "a string")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise ArgumentError(
            f"{mention(name)} is not valid Unicode: character {error.start} is a lone surrogate. "
            "Check how it was decoded"
        ) from None
    return value


def path(name: str, value: object, wanted: str = "a path") -> Path:
    """Checks a path, and expands ~ in it."""
    given = os.fspath(value) if isinstance(value, str | os.PathLike) else None
    if not isinstance(given, str) or not given or "\0" in given:
        refuse(name, value, wanted)
    return Path(os.path.expanduser(given))


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        refuse(name, value, " or ".join(map(repr, choices)))
    return value


def token_ids(name: str, value: object, vocab_size: int) -> list[int]:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if not isinstance(value, list | tuple | range):
        refuse(name, value, "a list of token ids")
    return [
        item
        if type(item) is int and 0 <= item < vocab_size
        else integer(f"a token id in {mention(name)}", item, 0, vocab_size - 1)
        for item in value
    ]


def variables(name: str, value: object) -> Mapping[str, Any]:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        refuse(name, value, "a mapping from names to values")
    return value


def plain_data(name: str, value: object, depth: int = 0) -> Any:
    """Copies a value into JSON's types, since a template could call the methods of any other object."""
    if value is None or type(value) in (str, bool, int, float):
        return value
    if depth == MAX_NESTING:
        raise ArgumentError(f"{mention(name)} is nested more than {MAX_NESTING} deep")
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, Mapping):
        return {plain_data(name, key, depth + 1): plain_data(name, item, depth + 1) for key, item in value.items()}
    if not isinstance(value, list | tuple):
        refuse(f"each value in {mention(name)}", value, "text, a number, a boolean, None, a list or a dict")
    items = [plain_data(name, item, depth + 1) for item in value]
    return items if isinstance(value, list) else tuple(items)


def closest(name: str, known: Collection[str]) -> str | None:
    """Finds the known name that `name` may be a misspelling of."""
    import difflib

    return next(iter(difflib.get_close_matches(name, known, 1)), None)


def known_names(given: Collection[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            close = closest(name, known)
            hint = f"Did you mean {close!r}?" if close else f"The options are {', '.join(known)}"
            raise ArgumentError(literal(f"Unknown option {name!r}. {hint}"), code="unknown_option", option=name)
