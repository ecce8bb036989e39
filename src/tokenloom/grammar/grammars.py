"""From the options `json_schema`, `regex` and `grammar` to llguidance's Lark."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from tokenloom.errors import ArgumentError, mention
from tokenloom.inputs import checks

MAX_CHARACTERS = 200_000
MAX_DEPTH = 64


@dataclass(frozen=True)
class Grammar:
    """A grammar in Lark, which errors call `option`. A reply continues the text `written`, if that fits its start."""

    option: str
    lark: str
    written: str = field(default="", compare=False)


def _within_limit(name: str, text: str) -> str:
    if len(text) > MAX_CHARACTERS:
        raise ArgumentError(f"{mention(name)} has {len(text)} characters, over the limit of {MAX_CHARACTERS}")
    return checks.text(name, text)


def _check_shape(name: str, schema: object) -> None:
    level: list[Any] = [schema]
    values = 0
    for _ in range(MAX_DEPTH + 1):
        containers = [value for value in level if isinstance(value, dict | list | tuple)]
        nested = [value.values() if isinstance(value, dict) else value for value in containers]
        if (values := values + sum(map(len, nested))) > MAX_CHARACTERS:
            raise ArgumentError(f"{mention(name)} is over the limit of {MAX_CHARACTERS} characters")
        if not (level := [item for items in nested for item in items]):
            return
    raise ArgumentError(f"{mention(name)} is nested more than {MAX_DEPTH} deep")


def schema_text(name: str, schema: object) -> str:
    """Checks that a schema is JSON within the limits on its size, and gives it as JSON."""
    if isinstance(schema, type) and hasattr(schema, "model_json_schema"):
        from tokenloom.grammar.pydantic_models import schema_of

        try:
            schema = schema_of(schema)
        except Exception as error:
            raise ArgumentError(f"{mention(name)} is a model that has no JSON schema: {error}") from None
    if not isinstance(schema, Mapping):
        checks.refuse(name, schema, "a JSON schema as a dict, or a Pydantic model's class")
    _check_shape(name, schema := dict(schema))
    try:
        text = json.dumps(schema, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"{mention(name)} is not JSON: {error}") from None
    return _within_limit(name, text)


@lru_cache(64)
def _json_lark(name: str, text: str) -> str:
    from tokenloom.grammar.json_grammar import LEADING, TRAILING, JsonWriter
    from tokenloom.grammar.lark import Lark

    lark, schema = Lark(), json.loads(text)
    value = JsonWriter(lark, name, schema).value(schema)
    return lark.grammar(f"{lark.terminal(LEADING)}? {value} {TRAILING}?")


def from_schema(name: str, schema: object) -> Grammar:
    return Grammar(name, _json_lark(name, schema_text(name, schema)))


def from_regex(name: str, pattern: object) -> Grammar:
    from llguidance import regex_to_lark

    text = _within_limit(name, checks.text(name, pattern))
    return Grammar(name, f"start: /{regex_to_lark(text, 'dw')}/" if text else 'start: ""')


def from_grammar(name: str, grammar: object) -> Grammar:
    text = _within_limit(name, checks.text(name, grammar)).removeprefix("\ufeff").replace("\r\n", "\n")
    try:
        return Grammar(name, _as_lark(text))
    except ArgumentError as error:
        raise ArgumentError(f"{mention(name)} is neither Lark with a start rule, nor valid GBNF: {error}") from None


@lru_cache(16)
def _as_lark(text: str) -> str:
    from tokenloom.grammar import gbnf, lexemes

    is_lark = re.search(r"(?m)^[ \t]*(%llguidance\b|start[ \t]*:)", text) and not gbnf.is_gbnf(text)
    return text if is_lark else lexemes.to_lark(gbnf.parse(text))
