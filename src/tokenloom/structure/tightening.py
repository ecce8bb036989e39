"""Tightens a JSON schema where llguidance would let through a value that does not fit it."""

import math
from collections.abc import Mapping
from typing import Any

from tokenloom.errors import ArgumentError

_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_VALUES = ("const", "enum")
_REMARKS = ("default", "examples")
_EXACT, _LARGEST = 2**53, 2**63 - 1024  # it reads numbers as floats, and then as 64-bit integers
_YEAR = "([0-9]{3}[1-9]|[0-9]{2}[1-9]0|[0-9][1-9]00|[1-9]000)"  # most programs have no year 0
_FOURS = "(0[48]|[2468][048]|[13579][26])"
_REAL_DATE = f"^({_YEAR}-(0[13-9]|1|02-([01]|2[0-8]))|([0-9]{{2}}{_FOURS}|{_FOURS}00)-02-29)"


def tightened(name: str, part: Any) -> Any:
    """A copy. Whatever is malformed is left for llguidance to refuse."""
    if isinstance(part, list | tuple):
        return [tightened(name, each) for each in part]
    if not isinstance(part, Mapping):
        return part
    schema = dict(part)
    for key, value in part.items():
        if key in _NAMED_SCHEMAS and isinstance(value, Mapping):
            schema[key] = {own: tightened(name, each) for own, each in value.items()}
        elif key in _VALUES:
            _check_exact(name, value)
        elif key not in _REMARKS:
            schema[key] = tightened(name, value)
    if schema.get("format") in ("date", "date-time") and isinstance(others := schema.get("allOf", []), list):
        schema["allOf"] = [*others, {"pattern": _REAL_DATE}]
    _tighten_bound(name, schema, "minimum", "maximum", 1)
    _tighten_bound(name, schema, "maximum", "minimum", -1)
    return schema


def _check_exact(name: str, value: object) -> None:
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            _check_exact(name, item)
    elif type(value) is int and (value.bit_length() > 1000 or float(value) != value):
        raise ArgumentError(
            f"{name} has a const or enum with an integer past 2^53, which would be rounded. Use a string"
        )


def _number(schema: Mapping[str, Any], key: str, sign: int) -> float | None:
    value = schema.get(key)
    return sign * value if type(value) is int or (type(value) is float and math.isfinite(value)) else None


def _tighten_bound(name: str, schema: dict[str, Any], key: str, opposite: str, sign: int) -> None:
    """Written for a minimum. A maximum is its mirror image."""
    exclusive = f"exclusive{key.title()}"
    low, above = _number(schema, key, sign), _number(schema, exclusive, sign)
    if above is not None and abs(above) >= _EXACT:
        del schema[exclusive]
        low = max(int(above) + 1, -math.inf if low is None else low)
    elif above is not None and above == int(above):  # which it allows, if the range holds no other integer
        for high in (_number(schema, each, sign) for each in (opposite, f"exclusive{opposite.title()}")):
            if high is not None and above < high < above + 1 and (low is None or low <= above):
                places = 6 - math.floor(math.log10(high - above))
                low = max(round(above + 10**-places, places), math.nextafter(above, math.inf))
    if low is not None and low > _LARGEST:
        raise ArgumentError(f"{name} has a {key} past 2^63, which cannot be enforced. Use a string with a pattern")
    if low is not None and abs(low) >= _EXACT:
        near = float(low := max(low, -_LARGEST))
        low = int(near if near >= low else math.nextafter(near, math.inf))
    if low is not None:
        schema[key] = sign * low
