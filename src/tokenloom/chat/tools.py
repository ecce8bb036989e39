"""The `tools` and `tool_choice` options."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tokenloom.errors import ArgumentError, mention
from tokenloom.grammar.inlining import inlined
from tokenloom.inputs import checks

MAX_TOOLS = 512
NO_PARAMETERS = {"type": "object", "properties": {}}

_NAME = re.compile(r"[\w.:/-]{1,128}", re.ASCII)
_PLAIN = {"type", "properties", "required", "title", "description", "$defs", "definitions", "$schema"}
_FIELDS = ("name", "description", "parameters", "strict", "return")  # transformers writes "return"


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    function: Mapping[str, Any]  # as the model is shown it
    strict: bool

    @property
    def inlined(self) -> dict[str, Any]:
        """The function with its local `$ref`s written inline, for templates that do not follow them."""
        schemas = {key: self.function.get(key) for key in ("parameters", "return")}
        return {**self.function, **{key: inlined(part) for key, part in schemas.items() if isinstance(part, dict)}}

    @property
    def schema(self) -> dict[str, Any]:
        """The arguments' schema, closed to unlisted arguments unless it speaks of others."""
        schema = {"type": "object", **(self.function.get("parameters") or NO_PARAMETERS)}
        schema = inlined(schema) if "$ref" in schema else schema
        listed, required = schema.get("properties"), schema.get("required", [])
        if schema.keys() <= _PLAIN and isinstance(listed, dict) and isinstance(required, list):
            return schema | {"additionalProperties": any(str(name) not in listed for name in required)}
        return schema


@dataclass(frozen=True, slots=True)
class ToolChoice:
    mode: str  # "auto", "none" or "required"
    name: str | None = None


AUTO = ToolChoice("auto")


def _function(name: str, given: object) -> Mapping[str, Any]:
    """Checks a function and drops its None fields. It may be bare, or wrapped as in OpenAI's chat API."""
    if isinstance(given, Mapping) and given.get("type", "function") != "function":
        checks.refuse(f"the type of {name}", given["type"], "'function'")
    function = given.get("function", given) if isinstance(given, Mapping) else given
    if not isinstance(function, Mapping):
        checks.refuse(name, given, "a dict such as {'type': 'function', 'function': {'name': ...}}")
    if not _NAME.fullmatch(checks.text(f"the name of {name}", function.get("name"))):
        checks.refuse(f"the name of {name}", function["name"], "1 to 128 letters, digits or any of _-.:/")
    return {key: value for key, value in function.items() if value is not None and key != "type"}


def _tool(label: str, given: object) -> Tool:
    function = checks.plain_data(label, _function(label, given))
    if unknown := [key for key in function if key not in _FIELDS]:
        raise ArgumentError(f"{label} has the unknown field {unknown[0]!r}. Its JSON schema goes in 'parameters'")
    checks.text(f"the description of {label}", function.get("description", ""))
    parameters = function.get("parameters", {})
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        checks.refuse(f"the parameters of {label}", parameters, "a JSON schema of type 'object'")
    try:
        json.dumps(function, allow_nan=False, ensure_ascii=False).encode()
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"{label} cannot be written as JSON: {error}") from None
    strict = checks.boolean(f"'strict' in {label}", function.pop("strict", False))
    return Tool(function["name"], function, strict)


def check_tools(name: str, value: object) -> tuple[Tool, ...]:
    if not isinstance(value, list | tuple) or len(value) > MAX_TOOLS:
        checks.refuse(name, value, f"a list of at most {MAX_TOOLS} functions")
    option = mention(name)
    tools = tuple(item if isinstance(item, Tool) else _tool(f"{option}[{i}]", item) for i, item in enumerate(value))
    if twice := [each for each, count in Counter(tool.name for tool in tools).items() if count > 1]:
        raise ArgumentError(f"Two tools are named {twice[0]!r}. Rename one")
    return tools


def check_choice(name: str, value: object) -> ToolChoice:
    if isinstance(value, ToolChoice):
        return value
    if isinstance(value, Mapping):
        return ToolChoice("required", _function(mention(name), value)["name"])
    if not isinstance(value, str) or value not in ("auto", "none", "required"):
        checks.refuse(name, value, "'auto', 'none', 'required' or {'type': 'function', 'function': {'name': ...}}")
    return ToolChoice(value)


def callable_tools(tools: Sequence[Tool], choice: ToolChoice) -> Sequence[Tool]:
    if choice.mode == "required" and not tools:
        raise ArgumentError("<opt:tool_choice> asks for a call, but there are no tools. Give some, or leave it out")
    if choice.name is None:
        return () if choice.mode == "none" else tools
    checks.one_of("the function in <opt:tool_choice>", choice.name, [tool.name for tool in tools])
    return [tool for tool in tools if tool.name == choice.name]
