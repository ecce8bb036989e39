"""Reads the fields that several endpoints share into generation options. The pipeline checks their values."""

from typing import Any, TypeAlias

from tokenloom.api.fields import Fields, an_object
from tokenloom.api.sampling import constrain, count_or_none, read_sampling
from tokenloom.api.thinking import EFFORTS, thinking_variables
from tokenloom.chat.conversation import CONTINUE, NEW_TURN
from tokenloom.inputs import checks
from tokenloom.text.codec import Codec

ParsedBody: TypeAlias = tuple[list[Any], dict[str, Any]]  # the prompts, and their options

_HINTS = (
    *("user", "metadata", "client_metadata", "safety_identifier", "service_tier", "verbosity", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_control", "storage_routing"),
    *("access_programs", "web_search_options", "reasoning_format", "include_reasoning"),
)
_OTHER_EFFORTS: dict[object, str | None] = {"default": None, "auto": None, "off": "none", "ultra": "max"}


def read_options(fields: Fields) -> dict[str, Any]:
    fields.labels(*_HINTS)
    fields.unsupported("moderation")
    return read_sampling(fields)


def read_template_options(fields: Fields, codec: Codec | None) -> dict[str, Any]:
    """Reads thinking, and the chat template's variables, which other servers call `chat_template_kwargs`."""
    wish, budget = _read_thinking(fields)
    variables = thinking_variables(wish, codec)
    for name, check in ((NEW_TURN, checks.boolean), (CONTINUE, checks.boolean), ("documents", checks.plain_data)):
        if (value := fields.get(name, check)) is not None:  # vLLM takes these as fields
            variables[name] = value
    for name in ("chat_template_kwargs", "template_args"):
        variables |= fields.get(name, an_object) or {}
    fields.unsupported("chat_template", why="the server takes one when it starts")
    return ({"template_args": variables} if variables else {}) | ({} if budget is None else {"thinking_budget": budget})


def _effort(name: str, value: object) -> str | None:
    return _OTHER_EFFORTS[value] if value in [*_OTHER_EFFORTS] else checks.one_of(name, value, EFFORTS)


def _switch_or_effort(name: str, value: object) -> bool | str | None:
    return value if isinstance(value, bool) else _effort(name, value)


def _read_thinking(fields: Fields) -> tuple[bool | str | None, int | None]:
    """Reads the wish for thinking, and its budget, as OpenAI, OpenRouter, Anthropic, Qwen and Ollama spell them."""
    reasoning = fields.inner("reasoning")
    reasoning.labels("summary", "generate_summary", "context", "exclude", "mode", "experimental")
    wishes = [
        reasoning.get("effort", _effort),
        fields.get("reasoning_effort", _effort),
        fields.get("think", _switch_or_effort),
        fields.get("enable_thinking", checks.boolean),
        reasoning.get("enabled", checks.boolean),
    ]
    budget = reasoning.get("max_tokens", count_or_none)
    if isinstance(switch := fields.get("thinking"), bool):
        wishes.append(switch)
    elif thinking := fields.inner("thinking"):
        wishes.append(thinking.kind(("enabled", "adaptive", "disabled"), "enabled") != "disabled")
        budget = thinking.get("budget_tokens", count_or_none) if budget is None else budget
    given = [wish for wish in wishes if wish is not None]
    return False if False in given else next(iter(given), None), budget


def read_format(format: Fields, options: dict[str, Any]) -> None:
    """Adds `response_format` or the Responses API's `text.format` to `options`. Only the first nests its schema."""
    if not format or (kind := format.kind(("text", "json_object", "json_schema"))) == "text":
        return
    holder = format.inner("json_schema") if format.get("json_schema") is not None else format
    holder.labels("name", "description", "strict")  # a schema is always enforced
    schema = holder.need("schema", an_object) if kind == "json_schema" else holder.get("schema", an_object)
    constrain(options, "json_schema", schema if kind == "json_schema" or schema else {"type": "object"}, format, "type")
