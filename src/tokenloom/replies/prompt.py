"""Puts tools, earlier calls and their results into the form that a model's template takes."""

from collections.abc import Mapping, Sequence
from typing import Any

from tokenloom import checks
from tokenloom.errors import ArgumentError
from tokenloom.replies.described import Message, with_calls_as_text, with_offer
from tokenloom.replies.dialect import CallForm, dialect_of
from tokenloom.replies.ids import short_id
from tokenloom.replies.json_values import as_json, parse_json
from tokenloom.text.codec import Codec
from tokenloom.text.messages import is_chat, plain_message
from tokenloom.tools import NO_PARAMETERS, Tool

_AS_TEXT = CallForm(text_arguments=True, empty_content=True, short_ids=False)


def _arguments(name: str, given: object, as_text: bool) -> object:
    """Text that is no JSON object, as from a call that was cut off, stays text."""
    if given is None or given == "":
        given = {}
    if isinstance(given, dict):
        return as_json(given) if as_text else given
    if not isinstance(given, str):
        checks.refuse(f"the arguments of {name}", given, "a dict, or its JSON as a string")
    return parsed if not as_text and isinstance(parsed := parse_json(given), dict) else given


def _with_id(name: str, fields: Message, key: str, form: CallForm) -> Message:
    if fields.get(key) is None:
        return fields
    id = checks.text(f"the {key} of {name}", fields[key])
    return {**fields, key: short_id(id) if form.short_ids else id}


def _call(name: str, given: object, form: CallForm) -> Message:
    if not isinstance(given, dict) or not isinstance(function := given.get("function", given), dict):
        checks.refuse(name, given, "a dict such as {'id': ..., 'function': {'name': ..., 'arguments': ...}}")
    function = {
        "name": checks.text(f"the name of {name}", function.get("name")),
        "arguments": _arguments(name, function.get("arguments"), form.text_arguments),
    }
    call = {**given, "function": function} if "function" in given else {**given, **function, "function": function}
    return _with_id(name, {"type": "function", **call}, "id", form)


def _message(index: int, given: object, form: CallForm) -> Message:
    name = f"message {index}"
    message = _with_id(name, plain_message(index, given), "tool_call_id", form)
    if (calls := message.get("tool_calls")) is None:
        return message
    if not isinstance(calls, list | tuple):
        checks.refuse(f"the tool_calls of {name}", calls, "a list")
    if message["role"] != "assistant":
        checks.refuse(f"the role of {name}, which has tool_calls,", message["role"], "'assistant'")
    message["tool_calls"] = [_call(f"call {i} of {name}", call, form) for i, call in enumerate(calls)]
    return {"content": "", **message} if form.empty_content else message


def _shown(tool: Tool, every_field: bool) -> Message:
    function = dict(tool.function)
    if every_field:
        function.setdefault("description", "")
        function["parameters"] = NO_PARAMETERS | function.get("parameters", {})
    return {"type": "function", "function": function}


def fit_prompt(
    codec: Codec, prompt: object, tools: Sequence[Tool], template_args: Mapping[str, Any] | None
) -> tuple[object, Mapping[str, Any] | None]:
    """The prompt and the template's variables."""
    if not is_chat(prompt):
        raise ArgumentError("tools needs a list of messages as the prompt")
    variables = dict(template_args or {})
    if tools and "tools" in variables:
        raise ArgumentError("Tools are given both as tools and in template_args. Leave out the second")
    dialect = dialect_of(codec.chat_template(bool(tools or variables.get("tools"))))
    described = bool(tools) and not dialect.shows_tools
    form = None if described else dialect.call_form
    messages = [_message(index, message, form or _AS_TEXT) for index, message in enumerate(prompt)]
    if form is None:
        messages = with_calls_as_text(messages)
    elif known := dialect.convention:
        messages = [
            known.fit(f"message {i}", each) if "tool_calls" in each else each for i, each in enumerate(messages)
        ]
    if described:
        messages = with_offer(messages, tools, dialect.shows_system)
    elif tools:
        variables["tools"] = [_shown(tool, dialect.needs_every_field) for tool in tools]
    return messages, variables
