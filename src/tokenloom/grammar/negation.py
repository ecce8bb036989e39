"""Rewrites `not`, `if` and the dependencies of a schema as plain choices."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tokenloom.grammar.formats import FORMATS

# Keywords of our own, which appear only in rewritten schemas.
EXCLUDED, EXCLUDED_PATTERN, REFUSED = "\0excluded", "\0excludedPattern", "\0refused"
TYPES = ("string", "number", "boolean", "null", "array", "object")

_BOUNDS = {
    **{"minimum": "exclusiveMaximum", "exclusiveMinimum": "maximum"},
    **{"maximum": "exclusiveMinimum", "exclusiveMaximum": "minimum"},
}
_COUNTED = {"Length": "string", "Items": "array", "Properties": "object"}
_NO_OPPOSITE = {
    "multipleOf": "number",
    **dict.fromkeys(["items", "uniqueItems", "contains", "unevaluatedItems"], "array"),
    **dict.fromkeys(["additionalProperties", "patternProperties", "propertyNames", "unevaluatedProperties"], "object"),
}


def _refused(what: str, *types: str) -> dict[str, Any]:
    why = f"a 'not', an 'if' or a oneOf whose choices may overlap cannot be enforced over {what}. Use anyOf"
    return {"type": list(types), REFUSED: why}


def conditions(key: str, schema: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Returns schemas that together say what a conditional keyword does, and none for any other keyword."""
    if key == "if":
        then, otherwise = schema.get("then", True), schema.get("else", True)
        return [{"anyOf": [{"allOf": [schema[key], then]}, {"allOf": [{"not": schema[key]}, otherwise]}]}]
    if key not in ("dependentRequired", "dependentSchemas", "dependencies"):
        return []
    needs = {name: {"required": need} if isinstance(need, list) else need for name, need in schema[key].items()}
    return [
        {"anyOf": [{"properties": {name: False}}, {"allOf": [{"required": [name]}, need]}]}
        for name, need in needs.items()
    ]


def violations(schema: Mapping[str, Any], target: Callable[[str], object]) -> Iterator[Any]:
    """Yields a schema for each way in which a value can fail this one. `target` follows a reference."""
    for key, value in schema.items():
        yield from ({"not": each} for each in conditions(key, schema))
        if key == "type":
            yield {"type": [kind for kind in TYPES if kind not in (*value, "integer" in value and "number")]}
            if "integer" in value and "number" not in value:
                yield _refused("integers", "number")
        elif key in ("const", "enum"):
            yield {EXCLUDED: [value] if key == "const" else value}
        elif key == "not":
            yield value
        elif key == "$ref":
            yield {"not": target(value)}
        elif key == "allOf":
            yield from ({"not": each} for each in value)
        elif key in ("anyOf", "oneOf"):
            yield {"allOf": [{"not": each} for each in value]}
            if key == "oneOf":
                yield from ({"allOf": [each, {"anyOf": value[:index]}]} for index, each in enumerate(value) if index)
        else:
            if key == "items":  # the first item only: no case can say that some later one fails
                yield _with_wrong_item(len(schema.get("prefixItems", ())), value)
            yield from _typed_violations(key, value)


def _with_wrong_item(index: int, part: object) -> dict[str, Any]:
    return {"type": "array", "minItems": index + 1, "prefixItems": [*[True] * index, {"not": part}]}


def _typed_violations(key: str, value: Any) -> Iterator[dict[str, Any]]:
    if key in _BOUNDS:
        yield {"type": "number", _BOUNDS[key]: value}
    elif key[:3] == "min" and key[3:] in _COUNTED and value:
        yield {"type": _COUNTED[key[3:]], f"max{key[3:]}": value - 1}
    elif key[:3] == "max" and key[3:] in _COUNTED:
        yield {"type": _COUNTED[key[3:]], f"min{key[3:]}": value + 1}
    elif key == "pattern" or (key == "format" and value in FORMATS):
        yield {"type": "string", EXCLUDED_PATTERN: value if key == "pattern" else FORMATS[value]}
    elif key == "required":
        yield from ({"type": "object", "properties": {name: False}} for name in value)
    elif key == "properties":
        for name, part in value.items():
            yield {"type": "object", "required": [name], key: {name: {"not": part}}}
    elif key == "prefixItems":
        yield from (_with_wrong_item(index, part) for index, part in enumerate(value))
    elif key in _NO_OPPOSITE and (value if key == "uniqueItems" else value is not True and value != {}):
        yield _refused(repr(key), _NO_OPPOSITE[key])
