"""Combines the schemas that apply to one value into a case for one type. `normal_form.py` describes a case."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, TypeAlias

from tokenloom.grammar import numerals, strings
from tokenloom.grammar.formats import FORMATS, WEB_URL, WEB_URL_LENGTH
from tokenloom.grammar.negation import EXCLUDED_PATTERN, REFUSED

VALUES = "\0values"  # a keyword of our own: the scalars of an `enum`
Branch: TypeAlias = tuple[Mapping[str, Any], ...]  # schemas that all apply, with their choices made
Case: TypeAlias = dict[str, Any]
CHOICE = {"\0choice": True}
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
BOUNDS = {
    "string": ("minLength", "maxLength"),
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
    "array": ("minItems", "maxItems"),
    "object": ("minProperties", "maxProperties"),
}
_UNENFORCED = {"array": ("contains", "unevaluatedItems"), "object": ("unevaluatedProperties",)}


def type_of(value: object) -> str:
    return _TYPES.get(type(value), "null")


def all_of(parts: Iterable[Any]) -> Any:
    """Returns the conjunction of schemas, flat and without repeats, so that a recursive schema gives it again."""
    flat = [each for part in parts for each in (part["allOf"] if _is_only(part, "allOf") else [part])]
    distinct = list({json.dumps(each): each for each in flat if each is not True and each != {}}.values())
    return {"allOf": distinct} if distinct[1:] else distinct[0] if distinct else True


def _is_only(part: object, key: str) -> bool:
    return isinstance(part, dict) and len(part) == 1 and isinstance(part.get(key), list)


def value_schema(scopes: Sequence[Mapping[str, Any]], name: str | None, patterns: Iterable[str]) -> Any:
    """Returns the schema for the value of a key that matches just these of the `patternProperties`."""
    parts, matched = [], set(patterns)
    for scope in scopes:
        own = [part for pattern, part in scope.get("patternProperties", {}).items() if pattern in matched]
        own += [scope["properties"][name]] if name in scope.get("properties", {}) else []
        parts += own or [scope.get("additionalProperties", True)]
    return all_of(parts)


def values_of(branch: Iterable[Mapping[str, Any]], key: str) -> list[Any]:
    return [schema[key] for schema in branch if key in schema]


def of_type(kind: str, values: Iterable[Any]) -> list[Any]:
    if kind == "integer":
        return [int(value) for value in of_type("number", values) if value == int(value)]
    return [value for value in values if type_of(value) == kind or (type_of(value), kind) == ("integer", "number")]


def combined(kind: str, branch: Branch, excluded: list[Any]) -> Case:
    """Returns the case that says what all of a branch's schemas ask of a value of one type."""
    case: Case = {"type": kind, "branch": branch, "choice": CHOICE in branch}
    for key in BOUNDS.get("number" if kind == "integer" else kind, ()):
        if bounds := values_of(branch, key):
            case[key] = max(bounds) if "min" in key.lower() else min(bounds)
    refusals = values_of(branch, REFUSED)
    for key in _UNENFORCED.get(kind, ()):
        refusals += [
            f"{key!r} cannot be enforced"
            for part in values_of(branch, key)
            if key == "contains" or all_of([part]) is not True
        ]
    if excluded and kind in ("array", "object"):
        refusals.append(f"a 'not' cannot be enforced over a constant {kind}")
    if refusals:
        case["refused"] = refusals[0]
    if kind == "string":
        formats = [
            *values_of(branch, "format"),
            *(each for each in values_of(branch, "contentEncoding") if each == "base64"),
        ]
        patterns = [*(FORMATS[name] for name in formats if name in FORMATS), *values_of(branch, "pattern")]
        if "uri" in formats and (case.get("minLength"), case.get("maxLength"), len(patterns)) == (1, WEB_URL_LENGTH, 1):
            patterns.append(WEB_URL)
        case |= {"patterns": [*dict.fromkeys(patterns)], "excludedPatterns": values_of(branch, EXCLUDED_PATTERN)}
        case["excluded"] = excluded
    elif kind in ("integer", "number"):
        case["multiples"] = values_of(branch, "multipleOf")
    elif kind == "array":
        count = max(map(len, values_of(branch, "prefixItems")), default=0)
        rows = [[*schema.get("prefixItems", ()), *[schema.get("items", True)] * (count + 1)] for schema in branch]
        *first, items = (all_of(row[index] for row in rows) for index in range(count + 1))
        case |= {"prefixItems": first, "items": items, "uniqueItems": any(values_of(branch, "uniqueItems"))}
    elif kind == "object":
        required = [*dict.fromkeys(name for each in values_of(branch, "required") for name in each)]
        case |= {"required": required, "propertyNames": all_of(values_of(branch, "propertyNames"))}
        case["properties"] = {}
    return case


def constant(case: Case, value: Any, is_typed: bool) -> Iterator[Case]:
    """Yields the case for one value, if its limits allow it. 1 is an integer, unless the schema says a number."""
    if case["type"] in ("boolean", "null") or (strings if case["type"] == "string" else numerals).allows(case, value):
        kind = case["type"] if is_typed else type_of(value)
        yield case | {"type": kind, "const": value, "branch": (*case["branch"], {VALUES: [value]})}


def around(case: Case, excluded: list[float]) -> Iterator[Case]:
    """Splits a range of numbers at the excluded ones."""
    for low, high in pairwise([None, *sorted(excluded), None]):
        above = {} if low is None else {"exclusiveMinimum": max(low, case.get("exclusiveMinimum", low))}
        below = {} if high is None else {"exclusiveMaximum": min(high, case.get("exclusiveMaximum", high))}
        yield case | above | below
