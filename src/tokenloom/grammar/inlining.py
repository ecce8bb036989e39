"""Writes a schema's local `$ref`s inline, since most chat templates do not follow them."""

import json
from collections.abc import Mapping
from typing import Any

from tokenloom.grammar.errors import TooComplexError
from tokenloom.grammar.subschemas import DEFINITIONS, map_subschemas, pointer, resolve, walk, with_pointers

MAX_ADDED_CHARACTERS = 200_000
MAX_DEPTH = 64
_ANNOTATIONS = ("title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "$comment")


def inlined(schema: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a schema as its author would have written it without references.

    A reference inside its own target stays, and so does its definition. If the result would be too large or deep,
    only references up to some depth of nesting are written out.
    """
    if not any("$ref" in part for part in walk(schema)):
        return dict(schema)
    schema = with_pointers(schema)
    for levels in (MAX_DEPTH, 16, 8, 4, 2, 1):
        try:
            return _Inliner(schema, levels).whole()
        except TooComplexError:
            continue
    return dict(schema)


def _merged(own: dict[str, Any], key: str, target: dict[str, Any]) -> dict[str, Any]:
    """Puts the target's keywords where `key` stands. Beside a reference, an annotation wins and a limit adds up."""
    rest = {name: value for name, value in own.items() if name != key}
    clashes = [name for name in rest if name not in _ANNOTATIONS and target.get(name, rest[name]) != rest[name]]
    if clashes and set(clashes) <= {"properties", "required"} and "additionalProperties" not in target | rest:
        rest |= _joined_members(target, rest, clashes)
    elif clashes:
        return target | rest | {"allOf": [*_listed(rest.get("allOf")), target]}
    before = list(own)[: list(own).index(key)]
    return dict.fromkeys(before) | target | rest


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def _joined_members(base: dict[str, Any], own: dict[str, Any], keys: list[str]) -> dict[str, Any]:
    """Joins the `properties` and `required` of an object to those of the one that it extends."""
    joined: dict[str, Any] = {}
    if "required" in keys:
        first = _listed(base["required"])
        joined["required"] = first + [name for name in _listed(own["required"]) if name not in first]
    if "properties" in keys and isinstance(first := base["properties"], dict) and isinstance(own["properties"], dict):
        joined["properties"] = first | {
            name: part if first.get(name, part) == part else {"allOf": [first[name], part]}
            for name, part in own["properties"].items()
        }
    return joined


class _Inliner:
    def __init__(self, root: Mapping[str, Any], levels: int) -> None:
        self._root, self._levels, self._added = root, levels, 0

    def whole(self) -> dict[str, Any]:
        schema: dict[str, Any] = self._part(self._root, (self._root,), 0)
        pending, needed = [schema], set[tuple[str, ...]]()
        while pending:
            for part in walk(pending.pop()):
                place = (pointer(part.get("$ref")) or ())[:2]
                if len(place) == 2 and place[0] in DEFINITIONS and place not in needed:
                    needed.add(place)
                    pending.append(self._definitions(place[0]).get(place[1], {}))
        for key in DEFINITIONS:
            if kept := {name: part for name, part in self._definitions(key).items() if (key, name) in needed}:
                schema[key] = kept
        return schema

    def _definitions(self, key: str) -> Mapping[str, Any]:
        return found if isinstance(found := self._root.get(key), Mapping) else {}

    def _part(self, part: Any, inside: tuple[object, ...], depth: int) -> Any:
        """Inlines the references in a part. `inside` holds the targets that are being written out around it."""
        if not isinstance(part, Mapping):
            return part
        if depth > MAX_DEPTH:
            raise TooComplexError
        own = {key: value for key, value in part.items() if key not in DEFINITIONS or part is not self._root}
        schema = map_subschemas(own, lambda inner, _: self._part(inner, inside, depth + 1))
        match part.get("allOf"), schema.get("allOf"):
            case [{"$ref": _}], [dict() as only] if "$ref" not in part:
                return _merged(schema, "allOf", only)
        target = resolve(self._root, part["$ref"]) if "$ref" in part else None
        if not isinstance(target, Mapping) or len(inside) > self._levels or any(target is each for each in inside):
            return schema
        self._added += len(json.dumps(target))
        if self._added > MAX_ADDED_CHARACTERS:
            raise TooComplexError
        return _merged(schema, "$ref", self._part(target, (*inside, target), depth + 1))
