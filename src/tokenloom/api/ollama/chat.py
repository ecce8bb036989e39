"""/api/chat."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from tokenloom.api.fields import Fields, an_object
from tokenloom.api.interface import ServedModel
from tokenloom.api.ollama.reply import LinesReply, read_options, read_pictures
from tokenloom.api.tool_objects import arguments_of, function_tool, read_call
from tokenloom.chat.conversation import Call, Message
from tokenloom.inputs import checks
from tokenloom.results import Completion


def _read_call(call: Fields) -> Call:
    function = call.inner("function")
    call.labels("type", "index")
    function.labels("index")
    return read_call(function, "arguments", call.get("id", checks.text) or None)


def _read_message(message: Fields) -> Message:
    role, calls = message.need("role", checks.text).lower(), tuple(map(_read_call, message.each("tool_calls")))
    if calls and role != "assistant":
        message.refuse("tool_calls", "can only be in an assistant's message")
    return Message.of(
        role,
        [*read_pictures(message), message.get("content", checks.text) or ""],
        calls=calls,
        call_id=message.get("tool_call_id", checks.text) or None,
        name=message.any_of(("tool_name", "name"), checks.text) or None,
        reasoning=message.get("thinking", checks.text) or None,
    )


def _linked(results: list[Message], calls: Sequence[Call]) -> list[Message]:
    """Puts results that give only their tool's name in the order of their calls, and gives them those calls' ids."""
    waiting: dict[str | None, list[Message]] = {}
    for result in reversed(results):
        waiting.setdefault(result.name, []).append(result)
    linked = [replace(waiting[call.name].pop(), call_id=call.id) for call in calls if waiting.get(call.name)]
    return linked if len(linked) == len(results) and not any(each.call_id for each in results) else results


def _read_messages(fields: Fields) -> list[Message]:
    messages: list[Message] = []
    for are_results, group in groupby(map(_read_message, fields.each("messages")), lambda each: each.role == "tool"):
        run = list(group)
        messages += _linked(run, messages[-1].calls) if are_results and messages else run
    return messages


def _read_tool(tool: Fields) -> dict[str, Any]:
    tool.kind(("function",), "function")
    tool.labels("items")
    function = tool.inner("function")
    if parameters := function.get("parameters", an_object):  # Go's client writes out the fields that are unset
        parameters = {
            key: value
            for key, value in parameters.items()
            if (key, value) not in (("type", ""), ("properties", None), ("required", None))
        }
    name, description = function.need("name", checks.text), function.get("description", checks.text)
    return function_tool(name, description, parameters, function.get("strict", checks.boolean))


class ChatReply(LinesReply):
    def __init__(self, served: ServedModel, fields: Fields) -> None:
        super().__init__(served, fields)
        messages, options = _read_messages(fields), read_options(fields, served.pipeline.codec)
        options |= {"split_reasoning": True, "tools": [*map(_read_tool, fields.each("tools"))] or None}
        fields.unsupported("system", "", why="it goes in messages")
        fields.unsupported("images", [], why="they go in a message")
        fields.finish()
        self.jobs = served.prepare(messages, options, self.stream)

    @staticmethod
    def content(text: str = "", thinking: str = "", calls: Sequence[dict[str, Any]] = ()) -> dict[str, Any]:
        more = {name: value for name, value in (("thinking", thinking), ("tool_calls", calls)) if value}
        return {"message": {"role": "assistant", "content": text, **more}}

    def calls(self, completion: Completion) -> list[dict[str, Any]]:
        return [
            {"id": call.id, "function": {"index": index, "name": call.name, "arguments": arguments}}
            for index, call in enumerate(completion.tool_calls)
            if (arguments := arguments_of(call)) is not None
        ]
