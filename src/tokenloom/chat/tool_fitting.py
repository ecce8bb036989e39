"""Fits a tool's parameters to a template that writes schemas in a notation of its own, and knows only part of them."""

from collections.abc import Mapping
from typing import Any

from tokenloom.chat.conversation import as_json
from tokenloom.chat.dialect import Dialect

_TYPES = ("string", "number", "integer", "boolean", "object")


def _numbered(schema: object, owner: str | None, owners: dict[str, str | None]) -> object:
    """A copy with a number after each property's name. `owners` gets the argument in which each number lies.

    `owner` is "" at the top, and None for what lies outside every argument, such as `$defs`.
    """
    if isinstance(schema, list | tuple):
        return [_numbered(item, owner, owners) for item in schema]
    if not isinstance(schema, dict):
        return schema
    copy: dict[str, object] = {}
    for keyword, value in schema.items():
        if keyword == "properties" and isinstance(value, dict):
            properties: dict[str, object] = {}
            copy[keyword] = properties
            for name, inner in value.items():
                owners[number := f"97531{len(owners):08}"] = argument = name if owner == "" else owner
                properties[f"{name}{number}"] = _numbered(inner, argument, owners)
        else:
            is_data = keyword in ("const", "default", "enum", "examples")
            copy[keyword] = value if is_data else _numbered(value, owner or None, owners)
    return copy


def _plain(schema: object) -> dict[str, Any]:
    kind = schema.get("type") if isinstance(schema, dict) else None
    return {"type": kind, "description": ""} if kind in _TYPES else {"description": ""}


def _describing(function: Mapping[str, Any], schemas: Mapping[str, object]) -> dict[str, Any]:
    notes = [f"The JSON schema of {name}: {as_json(schema)}" for name, schema in schemas.items()]
    return {**function, "description": " ".join(filter(None, [function.get("description"), *notes]))}


def fit_tool(dialect: Dialect, function: Mapping[str, Any]) -> Mapping[str, Any]:
    """Where the template would leave out a field, or fail on it, the tool's description gets the JSON schema."""
    if not (parameters := function.get("parameters")):
        return function
    owners: dict[str, str | None] = {}
    shown = dialect.offering({**function, "parameters": _numbered(parameters, "", owners)})
    lost = dict.fromkeys(owner for number, owner in owners.items() if number not in shown)
    if shown and None not in lost:
        return (
            _describing(function, {name: parameters["properties"][name] for name in lost if name}) if lost else function
        )
    fitted = _describing(function, {"its arguments": parameters})
    if not shown:
        listed = parameters.get("properties")
        properties = {name: _plain(inner) for name, inner in listed.items()} if isinstance(listed, dict) else {}
        fitted["parameters"] = {"type": "object", "properties": properties, "required": parameters.get("required", [])}
    return fitted
