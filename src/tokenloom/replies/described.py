"""Tools, calls and results as plain messages in Hermes's convention, for a template that leaves them out."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from tokenloom.replies.conventions.hermes import CLOSE, OPEN
from tokenloom.replies.json_values import as_json
from tokenloom.tools import Tool

Message: TypeAlias = dict[str, Any]

_OFFER = """You can call these functions:
<tools>
{}
</tools>

To call one, write its name and its arguments as JSON, like this:
<tool_call>
{{"name": "the function's name", "arguments": {{"an argument's name": "its value"}}}}
</tool_call>
Its result will come back in <tool_response> tags. If you need no function, just answer."""


def with_offer(messages: list[Message], tools: Sequence[Tool], shows_system: bool) -> list[Message]:
    offer = _OFFER.format("\n".join(as_json(tool.function) for tool in tools))
    first, content = messages[0], messages[0].get("content", "")
    if first["role"] in ("system", "developer"):
        return [{**first, "content": f"{content}\n\n{offer}"}, *messages[1:]]
    if shows_system:
        return [{"role": "system", "content": offer}, *messages]
    return [{**first, "content": f"{offer}\n\n{content}"}, *messages[1:]]


def _written(call: Message) -> str:
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    return f'{OPEN}\n{{"name": {as_json(name)}, "arguments": {arguments}}}\n{CLOSE}'


def with_calls_as_text(messages: list[Message]) -> list[Message]:
    """Results and a user's message after them share a turn, since many templates insist that roles alternate."""
    written: list[Message] = []
    after_result = False
    for given in messages:
        message, is_result = dict(given), given["role"] == "tool"
        if calls := message.pop("tool_calls", None):
            message["content"] = "\n".join(filter(None, [message.get("content"), *map(_written, calls)]))
        if is_result:
            message = {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
        if after_result and message["role"] == "user":
            written[-1]["content"] += f"\n{message['content']}"
        else:
            written.append(message)
        after_result = is_result
    return written
