"""Fits a tool's parameters to a template that writes schemas in a notation of its own, and knows only part of them."""

from collections.abc import Mapping
from typing import Any

from tokenloom.chat.call_text import as_json
from tokenloom.chat.dialect import NUMBER, Dialect, number

_TYPES = ("string", "number", "integer", "boolean", "object")


class _Numbering:
    """Puts numbered placeholders on what a model must know of a schema: its properties' names and allowed values."""

    def __init__(self) -> None:
        # For each number: the argument in which it lies, or None as in `$defs`; and a property's name.
        self.places: dict[str, tuple[str | None, str]] = {}

    def _new(self, argument: str | None, name: str = "") -> str:
        self.places[new := number(len(self.places))] = argument, name
        return new

    def _value(self, value: object, argument: str | None) -> object:
        return type(value)(self._new(argument)) if isinstance(value, str) or type(value) is int else value

    def copy(self, schema: object, argument: str | None = None, is_top: bool = False) -> object:
        if isinstance(schema, list | tuple):
            return [self.copy(item, argument) for item in schema]
        if not isinstance(schema, dict):
            return schema
        copy = dict(schema)
        for keyword, value in schema.items():
            if keyword == "properties" and isinstance(value, dict):
                copy[keyword] = {}
                for name, inner in value.items():
                    owner = name if is_top else argument
                    copy[keyword][f"{name}{self._new(owner, str(name))}"] = self.copy(inner, owner)
            elif keyword == "enum" and isinstance(value, list | tuple):
                copy[keyword] = [self._value(item, argument) for item in value]
            elif keyword == "const":
                copy[keyword] = self._value(value, argument)
            elif keyword not in ("default", "examples"):
                copy[keyword] = self.copy(value, argument)
        return copy


def _plain(schema: object) -> dict[str, Any]:
    kind = schema.get("type") if isinstance(schema, dict) else None
    return {"type": kind, "description": ""} if kind in _TYPES else {"description": ""}


def _describing(function: Mapping[str, Any], schemas: Mapping[str, object]) -> dict[str, Any]:
    notes = [f"The JSON schema of {name}: {as_json(schema)}" for name, schema in schemas.items()]
    return {**function, "description": " ".join(filter(None, [function.get("description"), *notes]))}


def fit_tool(dialect: Dialect, function: Mapping[str, Any]) -> Mapping[str, Any]:
    """Adds the JSON schema to a tool's description where the template would fail, or drop a property or its values."""
    if not (parameters := function.get("parameters")):
        return function
    numbering, shown = _Numbering(), dialect.offering(function)
    numbered = dialect.offering({**function, "parameters": numbering.copy(parameters, is_top=True)})
    found = set(NUMBER.findall(numbered))
    # A template may also skip a property for its name, as Gemma 4's does one that is called "type".
    names = {name for _, name in numbering.places.values() if name and dialect.template.mentions(name)}
    skipped = {name for name in names if shown.count(name) < numbered.count(name)}
    lost = [argument for each, (argument, name) in numbering.places.items() if each not in found or name in skipped]
    if shown and None not in lost:
        schemas = {name: parameters["properties"][name] for name in lost if name is not None}
        return _describing(function, schemas) if lost else function
    fitted = _describing(function, {"its arguments": parameters})
    if not shown:
        listed = parameters.get("properties")
        properties = {name: _plain(inner) for name, inner in listed.items()} if isinstance(listed, dict) else {}
        fitted["parameters"] = {"type": "object", "properties": properties, "required": parameters.get("required", [])}
    return fitted
