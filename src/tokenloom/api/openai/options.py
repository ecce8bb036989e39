"""Reads the fields that several endpoints share into generation options. The pipeline checks their values."""

from typing import Any, TypeAlias

from tokenloom.api.fields import Fields, an_object
from tokenloom.chat.conversation import CONTINUE, NEW_TURN
from tokenloom.inputs import checks
from tokenloom.options import HTTP_OPTIONS

STATELESS = "the server keeps nothing between requests"

ParsedBody: TypeAlias = tuple[list[Any], dict[str, Any]]  # the prompts, and their options


def read_options(fields: Fields) -> dict[str, Any]:
    fields.labels("user")
    options = {name: value for name in HTTP_OPTIONS if (value := fields.get(name)) is not None}
    if options.get("seed") == -1:  # other servers' spelling of a random seed
        del options["seed"]
    return options


def read_max_tokens(fields: Fields, *names: str) -> dict[str, Any]:
    given = {value for name in names if (value := fields.get(name, checks.integer, 0)) is not None}
    if len(given) > 1:
        fields.refuse(names[0], f"and {names[1]} disagree. Send one")
    return {"max_tokens": given.pop()} if given else {}


def read_template_args(fields: Fields, effort: object = None) -> dict[str, Any]:
    """Reads the chat template's variables, which other servers call `chat_template_kwargs`."""
    variables = {"enable_thinking": False} if effort == "none" else {}
    for name in (NEW_TURN, CONTINUE):  # vLLM takes these as fields
        if (value := fields.get(name, checks.boolean)) is not None:
            variables[name] = value
    for name in ("chat_template_kwargs", "template_args"):
        variables |= fields.get(name, an_object) or {}
    return {"template_args": variables} if variables else {}


def read_effort(fields: Fields, name: str) -> object:
    fields.unsupported(name, "medium", "none", why='thinking can only be turned off, with "none"')
    return fields.get(name)


def read_format(format: Fields, options: dict[str, Any], nested: bool) -> dict[str, Any]:
    """Reads `response_format`, whose schema is `nested` one deeper, or the Responses API's `text.format`."""
    if not format or (kind := format.kind(("text", "json_object", "json_schema"))) == "text":
        return {}
    if others := [name for name in ("json_schema", "regex", "grammar") if name in options]:
        format.refuse("type", f"and {others[0]} both constrain the reply. Send one")
    if kind == "json_object":
        return {"json_schema": {"type": "object"}}
    holder = format.inner("json_schema") if nested else format
    holder.labels("name", "description")
    holder.flag("strict")  # a schema is always enforced
    return {"json_schema": holder.need("schema", an_object)}


def read_hosting_fields(fields: Fields) -> None:
    """Accepts or refuses the fields of chats and responses that concern OpenAI's hosted service."""
    fields.labels("safety_identifier", "prompt_cache_key")
    fields.inner("metadata").labels(*fields.get("metadata") or ())
    fields.unsupported("store", False, why=STATELESS)
    fields.unsupported("service_tier", "auto", "default")
    fields.unsupported("prompt_cache_retention", "in_memory")
    fields.unsupported("prompt_cache_options", {}, {"mode": "implicit"})
    fields.unsupported("moderation")
