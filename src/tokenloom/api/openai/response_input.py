"""Reads the body of /v1/responses: its items into the typed conversation, and the rest into options."""

from collections.abc import Sequence
from dataclasses import replace

from tokenloom.api.fields import Fields, a_list
from tokenloom.api.openai import options as shared
from tokenloom.api.openai.logprobs import MAX_LOGPROBS
from tokenloom.api.openai.messages import LABELS, read_call, read_content, read_text
from tokenloom.api.openai.response_history import History
from tokenloom.api.openai.response_items import unpacked_thinking
from tokenloom.api.openai.response_store import ResponseStore
from tokenloom.api.openai.tools import read_tools
from tokenloom.api.unknown_fields import log_once
from tokenloom.chat.conversation import CONTINUE, NEW_TURN, Message
from tokenloom.inputs import checks
from tokenloom.text.codec import Codec

_LOGPROBS = "message.output_text.logprobs"
_CALLS = ("function_call", "custom_tool_call")
_SAID = ("message", "reasoning", *_CALLS, "function_call_output", "custom_tool_call_output")
_WITH_TOOLS = ("additional_tools", "tool_search_output")
_HOSTED = ("web_search_call", "tool_search_call", "mcp_list_tools")  # they hold no result that a model could read


def read_response(fields: Fields, codec: Codec | None = None, history: History | None = None) -> shared.ParsedBody:
    history = history or History(fields, ResponseStore())
    items = fields.adopt("previous_response", history.earlier) + fields.adopt("input", history.own)
    if not items:
        fields.refuse("input", "is empty")
    options, text = shared.read_options(fields), fields.inner("text")
    messages, more_tools = _read_items(fields.get("instructions", checks.text), items)
    options |= {
        "split_reasoning": True,
        "logprobs": _read_logprobs(fields),
        **shared.read_template_options(fields, codec),
        **read_tools(fields, more_tools),
    }
    if not (history.own or CONTINUE in options.get("template_args", ())):  # the previous response is no prefill
        options["template_args"] = {NEW_TURN: True, **options.get("template_args", {})}
    shared.read_format(text.inner("format"), options)
    shared.read_format(fields.inner("response_format"), options)
    text.labels("verbosity")
    fields.labels("store", "truncation", "context_management", "max_tool_calls", "image", "stream_options")
    fields.labels("background_options")
    fields.unsupported("conversation", why="use previous_response_id")
    fields.unsupported("prompt", why="the server keeps no prompts")
    fields.unsupported("messages", why="use input")
    fields.unsupported("system", "", why="use instructions")
    fields.unsupported("n", 1, why="a response has one reply")
    fields.unsupported("background", False)
    return [messages], options


def _read_items(instructions: str | None, items: Sequence[Fields]) -> tuple[list[Message], list[Fields]]:
    """Returns the conversation, and the tools that its items bring."""
    messages, tools = [Message("system", instructions)] if instructions else [], list[Fields]()
    for item in items:
        item.labels(*LABELS, "internal_chat_message_metadata_passthrough")
        if (kind := item.get("type", checks.text)) in _WITH_TOOLS:
            item.labels("role", "call_id", "execution")
            tools += item.each("tools")
        elif kind in _HOSTED:
            item.ignore()
            log_once(kind, "hosted tool's item")
        else:
            _append(messages, _read_item(item))
    return messages, tools


def _read_item(item: Fields) -> Message:
    kind = item.kind(_SAID, "message")
    if kind == "message":
        item.unsupported("tool_calls", [], why="a call is an item of its own")
        role = item.need("role", checks.one_of, ("system", "developer", "user", "assistant"))
        return Message.of(role, [read_text(item, "content")] if role == "assistant" else read_content(item, "content"))
    if kind == "reasoning":
        summary = read_text(item, "summary", ("summary_text", "text")) if item.get("summary") else ""
        thought = read_text(item, "content", ("reasoning_text", "text")) if item.get("content") else ""
        packed = unpacked_thinking(item.get("encrypted_content", checks.text) or "")
        return Message("assistant", reasoning=thought or packed or summary)
    item.unsupported("caller", {"type": "direct"})
    call_id = item.need("call_id", checks.text)
    if kind in _CALLS:
        return Message("assistant", calls=(read_call(item, call_id, kind == "custom_tool_call"),))
    item.labels("name", "namespace")
    return Message.of("tool", read_content(item, "output"), call_id=call_id)


def _append(messages: list[Message], new: Message) -> None:
    """Appends a message, joining the reasoning, text and calls of one assistant turn, which come as separate items."""
    last = messages[-1] if messages else Message("system")
    same_turn = last.role == new.role == "assistant" and new.reasoning is None
    if not same_turn or (last.content and new.content and not last.calls):
        messages.append(new)
    else:
        messages[-1] = replace(last, content=last.content + new.content, calls=last.calls + new.calls)


def _read_logprobs(fields: Fields) -> int | None:
    included = fields.get("include", a_list) or []
    return fields.get("top_logprobs", checks.integer, 0, MAX_LOGPROBS) or (0 if _LOGPROBS in included else None)
