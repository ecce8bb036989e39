"""Finds the schemas inside a JSON schema, and what its local references point to."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeAlias
from urllib.parse import unquote, urljoin

Path: TypeAlias = tuple[str | int, ...]  # the keys that lead from a schema to a part of it

DEFINITIONS = ("$defs", "definitions")
_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "dependencies", *DEFINITIONS)
_ONE_OR_A_LIST = (
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames", "contentSchema"),
)


def map_subschemas(schema: Mapping[str, Any], change: Callable[[Any, Path], Any]) -> dict[str, Any]:
    """Copies a schema with `change` applied to each direct subschema. Data, as in `const` or `default`, is left."""
    copy = dict(schema)
    for key, value in schema.items():
        if key in _BY_NAME and isinstance(value, Mapping):
            copy[key] = {name: change(part, (key, name)) for name, part in value.items()}
        elif key in _ONE_OR_A_LIST and isinstance(value, list | tuple):
            copy[key] = [change(part, (key, index)) for index, part in enumerate(value)]
        elif key in _ONE_OR_A_LIST:
            copy[key] = change(value, (key,))
    return copy


def walk(schema: object) -> Iterator[Mapping[str, Any]]:
    """Yields a schema and all its subschemas, without following references."""
    pending = [schema]
    while pending:
        if isinstance(part := pending.pop(), Mapping):
            yield part
            map_subschemas(part, lambda inner, _: pending.append(inner))


def pointer(reference: object) -> tuple[str, ...] | None:
    """The keys that a reference such as `#/$defs/Name` spells, or None if it is no local JSON pointer."""
    start, *steps = unquote(str(reference)).split("/")
    return tuple(step.replace("~1", "/").replace("~0", "~") for step in steps) if start == "#" else None


def resolve(root: object, reference: object) -> Mapping[str, Any] | bool | None:
    """The part of `root` that a reference points to, by its place, `$id` or `$anchor`. None if there is none."""
    document, _, fragment = str(reference).partition("#")
    found = _named(root, document) if document else root
    if (steps := pointer(f"#{fragment}")) is None:
        return _named(found, f"#{fragment}")
    for step in steps:
        if isinstance(found, list | tuple):
            found = {str(index): item for index, item in enumerate(found)}
        found = found.get(step) if isinstance(found, Mapping) else None
    return found if isinstance(found, Mapping | bool) else None


def _named(root: object, name: str) -> Mapping[str, Any] | None:
    base = str(root.get("$id", "")) if isinstance(root, Mapping) else ""
    for part in walk(root):
        names = [part.get("$id"), part.get("id"), "$anchor" in part and f"#{part['$anchor']}"]
        with suppress(ValueError):
            if any(isinstance(own, str) and urljoin(base, own.rstrip("#")) == urljoin(base, name) for own in names):
                return part
    return None
