"""Reads the Responses API's input items and tools into their chat forms."""

from dataclasses import replace
from typing import Any

from tokenloom.api.fields import Fields
from tokenloom.api.openai.messages import read_function, read_text
from tokenloom.chat.conversation import Call, Message
from tokenloom.inputs import checks

_TEXTS = ("input_text", "output_text", "refusal")


def read_input(fields: Fields) -> list[Message]:
    instructions = fields.get("instructions", checks.text)
    messages = [Message("system", instructions)] if instructions else []
    given: object = fields.need("input")
    if not isinstance(given, list):
        messages.append(Message("user", fields.need("input", checks.text)))
    else:
        for item in fields.each("input"):
            _add(messages, _read_item(item))
    return messages if given else fields.refuse("input", "is empty")


def _read_item(item: Fields) -> Message:
    kind = item.kind(("message", "reasoning", "function_call", "function_call_output"), "message")
    item.labels("id", "status")
    if kind == "message":
        item.labels("phase")
        role = item.need("role", checks.one_of, ("system", "developer", "user", "assistant"))
        return Message(role, read_text(item, "content", _TEXTS))
    if kind == "reasoning":
        item.unsupported("encrypted_content")
        summary = read_text(item, "summary", ("summary_text",)) if item.get("summary") else ""
        thought = read_text(item, "content", ("reasoning_text",)) if item.get("content") else summary
        return Message("assistant", reasoning=thought)
    item.unsupported("caller", {"type": "direct"})
    call_id = item.need("call_id", checks.text)
    if kind == "function_call_output":
        item.labels("name")
        return Message("tool", read_text(item, "output", ("input_text",)), call_id=call_id)
    item.get("parsed_arguments")
    call = Call.from_text(item.need("name", checks.text), item.need("arguments", checks.text), call_id)
    return Message("assistant", calls=(call,))


def _add(messages: list[Message], new: Message) -> None:
    """Appends a message, joining the reasoning, text and calls of one assistant turn, which come as separate items."""
    last = messages[-1] if messages else Message("system")
    same_turn = last.role == new.role == "assistant" and new.reasoning is None
    if not same_turn or (last.content and new.content and not last.calls):
        messages.append(new)
    else:
        messages[-1] = replace(last, content=last.content + new.content, calls=last.calls + new.calls)


def read_tools(fields: Fields) -> list[dict[str, Any]]:
    tools = []
    for tool in fields.each("tools"):
        tool.kind(("function",))
        tool.unsupported("allowed_callers", ["direct"])
        tool.unsupported("async", False)
        tool.unsupported("defer_loading", False)
        tool.unsupported("output_schema")
        tools.append(read_function(tool))
    return tools


def read_tool_choice(fields: Fields) -> object:
    if not isinstance(fields.get("tool_choice"), dict):
        return fields.get("tool_choice", checks.one_of, ("none", "auto", "required"))
    choice = fields.inner("tool_choice")
    return {"type": choice.kind(("function",)), "function": {"name": choice.need("name", checks.text)}}
