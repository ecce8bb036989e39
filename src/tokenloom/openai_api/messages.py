"""Chat messages and tools, checked and put in the library's form."""

from typing import Any

from tokenloom import checks
from tokenloom.openai_api.fields import Fields, an_object

_ROLES = ("system", "developer", "user", "assistant", "tool")


def read_role(message: Fields, roles: tuple[str, ...] = _ROLES) -> str:
    role = message.need("role", checks.one_of, roles)
    return "system" if role == "developer" else role


def read_text(holder: Fields, name: str, kinds: tuple[str, ...] = ("text",)) -> str:
    """A string, or a list of parts. Images, audio and files are refused by their type."""
    if not isinstance(holder.need(name), list):
        return holder.need(name, checks.text)
    texts = []
    for part in holder.each(name):
        texts.append(part.need("refusal" if part.kind(kinds) == "refusal" else "text", checks.text))
        part.unsupported("prompt_cache_breakpoint")
        for echoed in ("annotations", "logprobs", "parsed"):  # clients send a reply's parts back whole
            part.get(echoed)
    return "".join(texts)


def tool_call(id: str, name: str, arguments: str) -> dict[str, Any]:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _read_call(call: Fields) -> dict[str, Any]:
    call.kind(("function",), "function")
    call.get("index")
    function = call.inner("function")
    function.get("parsed_arguments")
    return tool_call(
        call.need("id", checks.text), function.need("name", checks.text), function.need("arguments", checks.text)
    )


def _read_assistant(message: Fields) -> dict[str, Any]:
    message.unsupported("audio")
    message.unsupported("function_call", why="use tool_calls")
    message.get("annotations")
    message.get("parsed")
    said = read_text(message, "content", ("text", "refusal")) if message.get("content") is not None else ""
    more = {
        "tool_calls": [_read_call(call) for call in message.each("tool_calls")],
        "reasoning_content": message.get("reasoning_content", checks.text) or message.get("reasoning", checks.text),
    }
    return {"content": said + (message.get("refusal", checks.text) or ""), **{k: v for k, v in more.items() if v}}


def _read_message(message: Fields) -> dict[str, Any]:
    role = read_role(message)
    plain = _read_assistant(message) if role == "assistant" else {"content": read_text(message, "content")}
    if role == "tool":
        plain["tool_call_id"] = message.need("tool_call_id", checks.text)
    if name := message.get("name", checks.text):
        plain["name"] = name
    return {"role": role, **plain}


def read_messages(fields: Fields) -> list[dict[str, Any]]:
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
