"""Takes a tool's JSON schema apart, for conventions whose arguments are not JSON and so need a grammar of their own."""

from collections.abc import Iterator, Mapping
from typing import Any, NoReturn, TypeAlias

from tokenloom.errors import ArgumentError
from tokenloom.replies.lark import Lark
from tokenloom.structure.grammars import json_rule

Case: TypeAlias = dict[str, Any]  # a schema with one "type" or a "const", and neither choices nor a reference

WORDS = {"boolean": '("true" | "false" | "True" | "False")', "null": '("null" | "None")'}
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_EVERY_TYPE = ["string", "number", "boolean", "null", "array", "object"]
_COMBINERS = ("allOf", "not", "if", "dependentSchemas")
_LIMITS = {  # what each type's grammar here does not hold to
    "string": ("pattern", "format"),
    "array": ("prefixItems", "contains", "uniqueItems", "unevaluatedItems"),
    "object": ("patternProperties", "propertyNames", "minProperties", "maxProperties", "dependentRequired"),
}
_MAX_STEPS, _MAX_DEPTH = 5000, 32


def type_of(value: object) -> str:
    return _TYPES.get(type(value), "null")


class Schema:
    """A tool's parameters. Its methods take any part of them."""

    def __init__(self, tool: str, root: Mapping[str, Any]) -> None:
        self._name, self.root, self._steps = f"the parameters of {tool}", root, 0

    def refuse(self, what: str) -> NoReturn:
        raise ArgumentError(
            f"This model does not write arguments in JSON, so a call cannot be held to {what} in {self._name}. "
            "Simplify the schema, or use tool_choice 'auto' without strict"
        )

    def cases(self, part: object, depth: int = 0) -> Iterator[Case]:
        self._steps += 1
        if self._steps > _MAX_STEPS or depth > _MAX_DEPTH:
            self.refuse("references that lead back to themselves, or so many parts,")
        if not isinstance(part, Mapping):
            yield from self.cases({}, depth) if part else ()
        elif key := next((key for key in ("$ref", "anyOf", "oneOf") if key in part), None):
            rest = {name: value for name, value in part.items() if name != key}
            for each in [self._target(part[key])] if key == "$ref" else self._listed(part, key):
                yield from self.cases({**rest, **each} if isinstance(each, Mapping) else each and rest, depth + 1)
        elif "const" in part or "enum" in part:
            values = [part["const"]] if "const" in part else self._listed(part, "enum")
            yield from ({"type": type_of(value), "const": value} for value in values)
        else:
            kinds = part.get("type", _EVERY_TYPE)
            yield from ({**part, "type": kind} for kind in (kinds if isinstance(kinds, list) else [kinds]))

    def _listed(self, part: Mapping[str, Any], key: str) -> list[Any]:
        if not isinstance(values := part.get(key, []), list):
            self.refuse(f"{key!r} that is no list")
        return values

    def _target(self, reference: object) -> object:
        start, *steps = str(reference).split("/")
        found: object = self.root if start == "#" else None
        for step in steps:
            found = found.get(step) if isinstance(found, Mapping) else None
        if found is None:
            self.refuse(f"the reference {str(reference)[:80]!r}")
        return found

    def check(self, case: Case) -> None:
        for key in (*_COMBINERS, *_LIMITS.get(str(case["type"]), ())):
            if case.get(key) not in (None, False):
                self.refuse(repr(key))

    def members(self, case: Case) -> list[tuple[str, object, bool]]:
        """An object's keys, each with its schema and whether it is required."""
        self.check(case)
        listed, required = case.get("properties", {}), [*map(str, self._listed(case, "required"))]
        if not isinstance(listed, Mapping):
            self.refuse("'properties' that are no object")
        every = {**listed, **{key: case.get("additionalProperties", {}) for key in required if key not in listed}}
        return [(str(key), part, key in required) for key, part in every.items() if part is not False]

    def others(self, case: Case) -> object | None:
        """The schema for keys of the model's own choosing, which it has only where none are listed."""
        others = case.get("additionalProperties", True)
        return None if others is False or self.members(case) else others

    def bounds(self, case: Case, noun: str) -> tuple[int, int | None]:
        self.check(case)
        low, high = case.get(f"min{noun}", 0), case.get(f"max{noun}")
        if (
            type(low) is not int
            or type(high) not in (int, type(None))
            or not 0 <= low <= (low if high is None else high)
        ):
            self.refuse(f"these 'min{noun}' and 'max{noun}'")
        return low, high

    def string_rule(self, lark: Lark, case: Case, end: str, banned: str) -> str:
        """A bare string and its end."""
        text, (low, high) = lark.text_without(banned), self.bounds(case, "Length")
        if low or high is not None:
            text = lark.terminal(f"{text} & /(?s:.){{{low},{'' if high is None else high}}}/")
        return lark.through(text, end, may_be_empty=not low)

    def json_rule(self, lark: Lark, case: Case) -> str:
        """A value in JSON. It is compiled alone, so it takes the definitions with it."""
        if "const" not in case and str(case["type"]) in WORDS:
            return WORDS[case["type"]]
        whole = {key: self.root[key] for key in ("$defs", "definitions") if key in self.root} | case
        if '"$ref": "#"' in (rule := json_rule(self._name, whole)):
            self.refuse("the reference '#'")
        return lark.rule(rule)

    def either(self, lark: Lark, rules: list[str]) -> str:
        if not rules:
            self.refuse("a part that allows no value")
        return lark.rule(" | ".join(rules))
