"""Reads chat messages and tools into the typed conversation."""

from typing import Any

from tokenloom.api.fields import Fields, an_object
from tokenloom.chat.conversation import ROLES, Call, Message
from tokenloom.inputs import checks


def read_text(holder: Fields, name: str, kinds: tuple[str, ...] = ("text",)) -> str:
    """Reads text given as a string or a list of parts. Images, audio and files are refused by their type."""
    if not isinstance(holder.need(name), list):
        return holder.need(name, checks.text)
    texts = []
    for part in holder.each(name):
        texts.append(part.need("refusal" if part.kind(kinds) == "refusal" else "text", checks.text))
        part.labels("prompt_cache_breakpoint", "cache_control")
        for echoed in ("annotations", "logprobs", "parsed"):  # clients send a reply's parts back whole
            part.get(echoed)
    return "".join(texts)


def _read_call(call: Fields) -> Call:
    call.kind(("function",), "function")
    call.get("index")
    function = call.inner("function")
    function.get("parsed_arguments")
    id = call.need("id", checks.text)
    return Call.from_text(function.need("name", checks.text), function.need("arguments", checks.text), id)


def _read_assistant(message: Fields) -> Message:
    message.unsupported("audio")
    message.unsupported("function_call", why="use tool_calls")
    message.get("annotations")
    message.get("parsed")
    said = read_text(message, "content", ("text", "refusal")) if message.get("content") is not None else ""
    thoughts = [message.get(name, checks.text) for name in ("reasoning_content", "reasoning")]
    return Message(
        "assistant",
        said + (message.get("refusal", checks.text) or ""),
        tuple(_read_call(call) for call in message.each("tool_calls")),
        name=message.get("name", checks.text) or None,
        reasoning=next(filter(None, thoughts), None),
    )


def _read_message(message: Fields) -> Message:
    if (role := message.need("role", checks.one_of, ROLES)) == "assistant":
        return _read_assistant(message)
    content = read_text(message, "content")
    call_id = message.need("tool_call_id", checks.text) if role == "tool" else None
    return Message(role, content, call_id=call_id, name=message.get("name", checks.text) or None)


def read_messages(fields: Fields) -> list[Message]:
    return [_read_message(each) for each in fields.each("messages")] or fields.refuse("messages", "is empty or missing")


def read_function(function: Fields) -> dict[str, Any]:
    described = {
        "name": function.need("name", checks.text),
        "description": function.get("description", checks.text),
        "parameters": function.get("parameters", an_object),
        "strict": function.get("strict", checks.boolean),
    }
    return {"type": "function", "function": {key: value for key, value in described.items() if value is not None}}


def read_chat_tools(fields: Fields) -> list[dict[str, Any]]:
    return [read_function(tool.inner("function")) for tool in fields.each("tools") if tool.kind(("function",))]


def read_chat_choice(fields: Fields) -> object:
    if isinstance(fields.get("tool_choice"), dict):
        (choice := fields.inner("tool_choice")).kind(("function",))
        choice.inner("function").need("name", checks.text)
    return fields.get("tool_choice")


def tool_options(fields: Fields, tools: list[dict[str, Any]], choice: object) -> dict[str, Any]:
    parallel = fields.get("parallel_tool_calls", checks.boolean)
    if tools:
        return {"tools": tools, "tool_choice": choice, "parallel_tool_calls": parallel}
    if choice not in (None, "none", "auto"):
        fields.refuse("tool_choice", 'must be "none" or "auto" when there are no tools')
    return {}
