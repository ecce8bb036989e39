"""Checks the form of one schema's keywords, and rewrites those of older drafts as today's."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

from tokenloom.grammar.errors import MalformedError
from tokenloom.grammar.negation import TYPES


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) <= sys.float_info.max


def _is_count(value: Any) -> bool:
    return _is_number(value) and value == int(value) and value >= 0


def _is_names(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(each, str) for each in value)


def _is_types(value: object) -> bool:
    return all(each in (*TYPES, "integer") for each in (value if isinstance(value, list) else [value]))


_ENDLESS = 2**30  # no reply is that long, and llguidance cannot count much further
_COUNTS = [end + noun for end in ("min", "max") for noun in ("Length", "Items", "Properties")]
_FORMS: list[tuple[list[str], str, Callable[[Any], bool]]] = [
    (["type"], "one of JSON's types, or a list of them", _is_types),
    (["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], "a number", _is_number),
    (["multipleOf"], "a number above 0", lambda value: _is_number(value) and value > 0),
    (_COUNTS, "a count", _is_count),
    (["pattern", "format", "$ref"], "a string", lambda value: isinstance(value, str)),
    (["required"], "a list of strings", _is_names),
    (["uniqueItems"], "true or false", lambda value: isinstance(value, bool)),
    (["enum", "allOf", "anyOf", "oneOf", "prefixItems"], "a list", lambda value: isinstance(value, list)),
    (
        ["properties", "patternProperties", "dependencies", "dependentRequired", "dependentSchemas"],
        "an object",
        lambda value: isinstance(value, dict),
    ),
]
_CHECKS = {key: (wanted, fits) for keys, wanted, fits in _FORMS for key in keys}
_LIMITS = {
    "string": ("minLength", "maxLength", "pattern", "format"),
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    "array": ("minItems", "maxItems", "prefixItems", "uniqueItems"),
    "object": ("minProperties", "maxProperties", "properties", "patternProperties", "required"),
}


def _applies(key: str, kind: object) -> bool:
    """Whether a keyword bears on the stated type. False for one that limits only other types."""
    if kind not in (*TYPES, "integer"):
        return True
    return all(owner == kind or (owner, kind) == ("number", "integer") for owner in _LIMITS if key in _LIMITS[owner])


def checked(part: object) -> dict[str, Any]:
    """Checks a schema's own keywords, but not its subschemas, and returns a copy in the terms of draft 2020-12."""
    if not isinstance(part, Mapping):
        raise MalformedError(f"a schema must be an object, true or false, not {part!r:.40}")
    schema = {key: value for key, value in part.items() if value is not None or key == "const"}
    if isinstance(schema.get("required"), bool):  # draft 3's, which the object that holds this schema reads
        del schema["required"]
    for bound in ("minimum", "maximum"):
        exclusive = f"exclusive{bound.title()}"
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)
    if isinstance(schema.get("items"), list):
        schema |= {"prefixItems": schema["items"], "items": schema.get("additionalItems", True)}
    schema.pop("additionalItems", None)
    for key, value in [*schema.items()]:
        if key in _CHECKS and not _CHECKS[key][1](value):
            if _applies(key, schema.get("type")):
                raise MalformedError(f"{key!r} must be {_CHECKS[key][0]}, not {value!r:.40}")
            del schema[key]
    fields = schema.get("properties", {}).items()
    if marked := [name for name, field in fields if isinstance(field, Mapping) and field.get("required") is True]:
        schema["required"] = [*schema.get("required", ()), *marked]
    if "type" in schema:
        kinds = schema["type"] if isinstance(schema["type"], list) else [schema["type"]]
        schema["type"] = [*kinds, *["null"] * (schema.get("nullable") is True)]  # OpenAPI's
    for key in _COUNTS & schema.keys():
        schema[key] = int(schema[key])
        if schema[key] >= _ENDLESS:
            if key.startswith("min"):
                raise MalformedError(f"no reply is long enough for {key} {schema[key]:.3g}")
            del schema[key]
    return schema
