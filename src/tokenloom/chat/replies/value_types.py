"""Gives a call's values the types that the tool's schema asks for, however the model spelt them."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import Any, Self

from tokenloom.grammar.combining import Case, all_of, type_of, value_schema
from tokenloom.grammar.errors import SchemaError
from tokenloom.grammar.normal_form import Normaliser

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,2})?", re.ASCII)
_WORDS = {"true": "true", "yes": "true", "false": "false", "no": "false", "null": "null", "none": "null", "": "null"}
_BITS = {"1": "true", "0": "false"}
_LONGEST_NUMBER = 100  # characters


class ValueSchema:
    """What a schema allows at one place in a call's arguments. A schema that cannot be read allows anything."""

    def __init__(self, normaliser: Normaliser, parts: Sequence[object]) -> None:
        self._normaliser, self._parts = normaliser, parts

    @classmethod
    def of(cls, schema: Mapping[str, Any]) -> Self:
        return cls(Normaliser(schema), [schema])

    @cached_property
    def _cases(self) -> list[Case]:
        with suppress(SchemaError, RecursionError):
            return [case for part in self._parts for case in self._normaliser.cases(part)]
        return []

    @cached_property
    def types(self) -> set[str]:
        """The JSON types that are allowed here. Empty if the schema does not say."""
        return {case["type"] for case in self._cases}

    def allows(self, kind: str) -> bool:
        return not self.types or kind in self.types or (kind == "integer" and "number" in self.types)

    def fits(self, value: object) -> bool:
        """Whether a value has an allowed type, and is among the constants that the schema lists for that type."""
        kinds = {type_of(value), "number"} if type_of(value) == "integer" else {type_of(value)}
        return not self.types or any(c["type"] in kinds and c.get("const", value) == value for c in self._cases)

    def member(self, key: str) -> "ValueSchema":
        objects = [case for case in self._cases if case["type"] == "object"]
        declared = [case["properties"][key] for case in objects if key in case["properties"]]
        return self._inner(declared or [value_schema(case["branch"], key, ()) for case in objects])

    def item(self, index: int) -> "ValueSchema":
        lists = [[*case["prefixItems"], case["items"]] for case in self._cases if case["type"] == "array"]
        return self._inner([parts[min(index, len(parts) - 1)] for parts in lists])

    def has_repeats(self, value: object) -> bool:
        """Whether a list in the value has an item twice, against `uniqueItems`."""
        if isinstance(value, dict):
            return any(self.member(key).has_repeats(each) for key, each in value.items())
        if not isinstance(value, list):
            return False
        is_set = {case["uniqueItems"] for case in self._cases if case["type"] == "array"} == {True}
        if is_set and len({json.dumps(each, sort_keys=True) for each in value}) < len(value):
            return True
        return any(self.item(index).has_repeats(each) for index, each in enumerate(value))

    def _inner(self, parts: Sequence[object]) -> "ValueSchema":
        return ValueSchema(self._normaliser, [*{id(part): part for part in parts}.values()])

    def respelt(self, text: str) -> str | None:
        """Returns JSON for the number, boolean or null that the text means here: `+7`, `7.0` and `007` all mean 7."""
        text = text.strip().lower()
        if len(text) <= _LONGEST_NUMBER and _NUMBER.fullmatch(text):
            number = Decimal(text)
            if "number" in self.types:
                return str(number)
            if "integer" in self.types and number == int(number):
                return str(int(number))
        word = (_WORDS | _BITS).get(text)
        return word if word and ("null" if word == "null" else "boolean") in self.types else None


def is_valid(value: object, schema: Mapping[str, Any]) -> bool:
    """Whether a value fits a schema. False if that cannot be worked out."""
    with suppress(SchemaError, RecursionError):
        fits = Normaliser(schema).has_values(all_of([dict(schema), {"const": value}]))
        return fits and not ValueSchema.of(schema).has_repeats(value)
    return False


@dataclass(slots=True)
class _Level:
    expected: ValueSchema
    is_object: bool
    key: str | None = None  # None until the member's key and colon have passed
    index: int = 0


class ValueCursor:
    """Follows the punctuation of nested values, to say what the schema expects next."""

    def __init__(self, root: ValueSchema) -> None:
        self._root = root
        self._levels: list[_Level] = []
        self.word = ""  # the last key that was read

    @property
    def depth(self) -> int:
        return len(self._levels)

    @property
    def at_key(self) -> bool:
        return bool(self._levels) and self._levels[-1].is_object and self._levels[-1].key is None

    @property
    def expected(self) -> ValueSchema:
        if not self._levels:
            return self._root
        level = self._levels[-1]
        return level.expected.member(level.key or "") if level.is_object else level.expected.item(level.index)

    def take(self, mark: str) -> None:
        """Moves past one of `{}[],:`."""
        if mark in "{[":
            self._levels.append(_Level(self.expected, mark == "{"))
        elif self._levels and mark in "}]":
            self._levels.pop()
        elif self._levels and mark == ":":
            self._levels[-1].key = self.word
        elif self._levels:
            self._levels[-1].key, self._levels[-1].index = None, self._levels[-1].index + 1
