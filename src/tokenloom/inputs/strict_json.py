"""JSON that a user sends or saves, read strictly and within a limit."""

import json
import math
from typing import Any, NoReturn

from tokenloom.errors import ArgumentError

MAX_NESTING = 64


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number")


def _finite(text: str) -> float:
    if math.isinf(number := float(text)):
        raise ValueError(f"{text:.40} is too large")
    return number


def parse_json(data: str | bytes, subject: str) -> Any:
    """`subject` begins the message of an error."""
    too_deep = f"{subject} is nested more than {MAX_NESTING} deep"
    try:
        value = json.loads(data, parse_float=_finite, parse_constant=_no_constant)
    except RecursionError:
        raise ArgumentError(too_deep) from None
    except ValueError as error:
        raise ArgumentError(f"{subject} is not valid JSON: {error}".replace(": line 1 column", ": column")) from None
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_NESTING):
        inside = (item for each in level for item in (each.values() if type(each) is dict else each))
        if not (level := [item for item in inside if type(item) in (dict, list)]):
            return value
    raise ArgumentError(too_deep)
