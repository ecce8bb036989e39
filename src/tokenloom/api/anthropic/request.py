"""Reads the body of /v1/messages, or of its token count, into a conversation and generation options."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tokenloom.api.anthropic.messages import read_messages
from tokenloom.api.fields import Fields, a_list, an_object
from tokenloom.api.sampling import constrain, count_or_none, read_sampling
from tokenloom.api.thinking import EFFORTS, thinking_variables
from tokenloom.api.tool_objects import function_tool
from tokenloom.api.unknown_fields import log_once
from tokenloom.chat.call_text import as_json
from tokenloom.chat.conversation import Message
from tokenloom.inputs import checks
from tokenloom.text.codec import Codec

_HINTS = (
    *("metadata", "cache_control", "service_tier", "speed", "inference_geo", "diagnostics", "container", "betas"),
    *("context_management", "billing_policy", "fallbacks", "fallback_credit_token", "resumption"),
    *("server_timeout_minutes", "anthropic_version", "anthropic_beta", "user_profile_id", "workspace_id"),
)
_THINKS = {"enabled": True, "adaptive": True, "disabled": False, "between_tools": False}
_MODES = {"auto": "auto", "any": "required", "none": "none"}
_BUILT_INTO_CLAUDE = ("bash_2", "text_editor_2", "memory_", "computer_", "browser_")  # yet run by the client


class MessageRequest(NamedTuple):
    messages: list[Message]
    options: dict[str, Any]
    omits_thinking: bool


def read_request(fields: Fields, codec: Codec) -> MessageRequest:
    listed, thinking, output = fields.each("messages"), fields.inner("thinking"), fields.inner("output_config")
    messages, options = read_messages(fields, listed), read_sampling(fields)
    options |= {"split_reasoning": True, **_read_tool_options(fields)}
    outputs = [output, *(message.inner("output_config") for message in listed)]
    variables = thinking_variables(_read_wish(thinking, outputs), codec)
    for name in ("chat_template_kwargs", "template_args"):
        variables |= fields.get(name, an_object) or {}
    options["template_args"] = variables or None
    if (budget := thinking.get("budget_tokens", count_or_none)) is not None:
        options["thinking_budget"] = budget
    for format in (output.inner("format"), fields.inner("output_format")):
        if format and format.kind(("json_schema",)):
            constrain(options, "json_schema", format.need("schema", an_object), format, "schema")
    if fields.get("mcp_servers", a_list):
        log_once("mcp_servers", "hosted tool")
    fields.labels(*_HINTS)
    thinking.labels("block_binding")
    output.labels("task_budget")
    fields.unsupported("thread", why="send the whole conversation in messages")
    fields.unsupported("compaction", why="ask the model for a summary")
    omits_thinking = thinking.get("display", checks.text) == "omitted"
    fields.finish()
    return MessageRequest(messages, options, omits_thinking)


def _read_wish(thinking: Fields, outputs: Sequence[Fields]) -> bool | str | None:
    """Reads whether to think, and how hard. Of several efforts, the latest counts."""
    efforts = [effort for output in outputs if (effort := output.get("effort", checks.one_of, EFFORTS))]
    thinks = _THINKS[thinking.kind(_THINKS)] if thinking else None
    return efforts[-1] if efforts and thinks is not False else thinks


def _read_tool(tool: Fields) -> dict[str, Any] | None:
    """Returns None for a hosted tool, which the model is not shown."""
    kind = tool.get("type", checks.text) or "custom"
    if kind != "custom" and tool.get("input_schema") is None:
        if kind.startswith(_BUILT_INTO_CLAUDE):
            tool.refuse("type", f"{kind!r:.80} is known only to Claude. Describe the tool with an input_schema")
        log_once(kind, "hosted tool")
        tool.labels("name", "cache_control", "max_uses", "allowed_domains", "blocked_domains", "user_location")
        return None
    tool.labels("cache_control", "defer_loading", "eager_input_streaming", "allowed_callers")
    examples = [f"Example input: {as_json(each)}" for each in tool.get("input_examples", a_list) or ()]
    description = tool.get("description", checks.text)
    return function_tool(
        tool.need("name", checks.text),
        "\n".join(filter(None, [description, *examples])) if examples else description,
        tool.need("input_schema", an_object),
        tool.get("strict", checks.boolean),
    )


def _read_tool_options(fields: Fields) -> dict[str, Any]:
    tools = [function for tool in fields.each("tools") if (function := _read_tool(tool))]
    choice = fields.inner("tool_choice")
    kind = choice.kind((*_MODES, "tool"), "auto")
    wanted = {"name": choice.need("name", checks.text)} if kind == "tool" else _MODES[kind]
    parallel = not choice.flag("disable_parallel_tool_use")
    if not tools and kind in ("any", "tool"):
        choice.refuse("type", "asks for a call, but there is no tool with an input_schema. Hosted tools are left out")
    return {"tools": tools, "tool_choice": wanted, "parallel_tool_calls": parallel} if tools else {}
