"""The Responses API's input and tools, in chat form."""

from typing import Any

from tokenloom import checks
from tokenloom.openai_api.fields import Fields
from tokenloom.openai_api.messages import read_function, read_role, read_text, tool_call

_TEXTS = ("input_text", "output_text", "refusal")


def read_input(fields: Fields) -> list[dict[str, Any]]:
    instructions = fields.get("instructions", checks.text)
    messages: list[dict[str, Any]] = [{"role": "system", "content": instructions}] if instructions else []
    given: object = fields.need("input")
    if not isinstance(given, list):
        messages.append({"role": "user", "content": fields.need("input", checks.text)})
    else:
        for item in fields.each("input"):
            _add(messages, _read_item(item))
    return messages if given else fields.refuse("input", "is empty")


def _read_item(item: Fields) -> dict[str, Any]:
    kind = item.kind(("message", "reasoning", "function_call", "function_call_output"), "message")
    item.labels("id", "status")
    if kind == "message":
        item.labels("phase")
        role = read_role(item, ("system", "developer", "user", "assistant"))
        return {"role": role, "content": read_text(item, "content", _TEXTS)}
    if kind == "reasoning":
        item.unsupported("encrypted_content")
        summary = read_text(item, "summary", ("summary_text",)) if item.get("summary") else ""
        thought = read_text(item, "content", ("reasoning_text",)) if item.get("content") else summary
        return {"role": "assistant", "content": "", "reasoning_content": thought}
    item.unsupported("caller", {"type": "direct"})
    call_id = item.need("call_id", checks.text)
    if kind == "function_call_output":
        item.labels("name")
        return {"role": "tool", "tool_call_id": call_id, "content": read_text(item, "output", ("input_text",))}
    item.get("parsed_arguments")
    call = tool_call(call_id, item.need("name", checks.text), item.need("arguments", checks.text))
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _add(messages: list[dict[str, Any]], new: dict[str, Any]) -> None:
    """A turn's thinking, text and calls are separate items, but one chat message."""
    last = messages[-1] if messages else {}
    same_turn = last.get("role") == new["role"] == "assistant" and "reasoning_content" not in new
    if not same_turn or (last["content"] and new["content"] and "tool_calls" not in last):
        messages.append(new)
        return
    last["content"] += new["content"]
    if "tool_calls" in new:
        last.setdefault("tool_calls", []).extend(new["tool_calls"])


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
