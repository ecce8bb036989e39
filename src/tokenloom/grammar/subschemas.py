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
    """Returns the keys that a reference such as `#/$defs/Name` spells, or None if it is no local JSON pointer."""
    start, *steps = unquote(str(reference)).split("/")
    return tuple(step.replace("~1", "/").replace("~0", "~") for step in steps) if start == "#" else None


def resolve(root: object, reference: object) -> Mapping[str, Any] | bool | None:
    """Returns the schema that a reference such as `#/$defs/Name` points to, or None if there is none."""
    if (steps := pointer(reference)) is None:
        return None
    found = root
    for step in steps:
        if isinstance(found, list | tuple):
            found = {str(index): item for index, item in enumerate(found)}
        found = found.get(step) if isinstance(found, Mapping) else None
    return found if isinstance(found, Mapping | bool) else None


def with_pointers(root: Mapping[str, Any]) -> Mapping[str, Any]:
    """Rewrites each reference that relies on an `$id` or an `$anchor` as a pointer from the root."""
    if not any({"$id", "id", "$anchor"} & part.keys() for part in walk(root)):
        return root
    places: dict[tuple[str, str], str] = {("", ""): "#"}  # by document and anchor
    referring: list[tuple[dict[str, Any], str]] = []

    def copy(part: Any, base: str, place: str) -> Any:
        if not isinstance(part, Mapping):
            return part
        if isinstance(own := part.get("$id", part.get("id")), str):
            places.setdefault(found := _joined(base, own), place)
            base = found[0]
        if isinstance(anchor := part.get("$anchor"), str):
            places[base, anchor] = place
        schema = map_subschemas(part, lambda inner, path: copy(inner, base, place + "".join(map(_step, path))))
        if isinstance(schema.get("$ref"), str):
            referring.append((schema, base))
        return schema

    whole: dict[str, Any] = copy(root, "", "#")
    for schema, base in referring:
        document, fragment = _joined(base, schema["$ref"])
        inside = places.get((document, ""), "") + fragment if fragment.startswith("/") else None
        if resolve(whole, place := inside or places.get((document, fragment))) is not None:
            schema["$ref"] = place
    return whole


def _joined(base: str, reference: str) -> tuple[str, str]:
    document, _, fragment = reference.partition("#")
    with suppress(ValueError):
        document = urljoin(base, document)
    return document, fragment


def _step(key: str | int) -> str:
    return "/" + str(key).replace("~", "~0").replace("/", "~1").replace("%", "%25")
