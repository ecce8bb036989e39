"""The one reader of JSON that comes from outside the package."""

import json
import math
from typing import Any, NoReturn

from tokenloom.errors import ArgumentError, TokenloomError

MAX_NESTING = 64


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")


def _finite(text: str) -> float:
    if math.isinf(number := float(text)):
        raise ValueError(f"{text:.40} is too large")
    return number


def parse_json(
    data: str | bytes, subject: str, *, error: type[TokenloomError] = ArgumentError, lenient: bool = False
) -> Any:
    """Parses JSON, or raises `error` with a message that starts with `subject`.

    `lenient` takes all that Python does, as published configs need: NaN, Infinity and nesting past MAX_NESTING.
    """
    too_deep = f"{subject} is nested {'too deeply to read' if lenient else f'more than {MAX_NESTING} deep'}"
    try:
        if lenient:
            return json.loads(data)
        value = json.loads(data, parse_float=_finite, parse_constant=_no_constant)
    except RecursionError:
        raise error(too_deep) from None
    except ValueError as fault:
        if lenient:
            raise error(f"{subject} is not valid JSON ({fault}). It may be cut off or mistyped") from None
        raise error(f"{subject} is not valid JSON: {fault}".replace(": line 1 column", ": column")) from None
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_NESTING):
        inside = (item for each in level for item in (each.values() if type(each) is dict else each))
        if not (level := [item for item in inside if type(item) in (dict, list)]):
            return value
    raise error(too_deep)


def json_or_none(data: str | bytes, *, lenient: bool = False) -> Any:
    """Parses what may not be JSON, such as a model's reply. NaN and Infinity are JSON only if `lenient`."""
    try:
        return json.loads(data, parse_constant=None if lenient else _no_constant)
    except (ValueError, RecursionError):
        return None
