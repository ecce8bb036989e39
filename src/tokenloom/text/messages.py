"""Checks on messages, and the plain copies that a template gets."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, TypeGuard

from tokenloom import checks
from tokenloom.errors import ArgumentError

MAX_NESTING = 32

_REASONING = ("reasoning_content", "thinking", "reasoning")


def is_chat(prompt: object) -> TypeGuard[Sequence[object]]:
    return isinstance(prompt, list | tuple) and any(isinstance(item, Mapping) for item in prompt[:1])


def plain_data(name: str, value: object, depth: int = 0) -> Any:
    """A copy in JSON's types. A template could call the methods of any other object."""
    if value is None or type(value) in (str, bool, int, float):
        return value
    if depth == MAX_NESTING:
        raise ArgumentError(f"{name} is nested more than {MAX_NESTING} deep")
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, Mapping):
        return {plain_data(name, key, depth + 1): plain_data(name, item, depth + 1) for key, item in value.items()}
    if not isinstance(value, list | tuple):
        checks.refuse(f"each value in {name}", value, "text, a number, a boolean, None, a list or a dict")
    items = [plain_data(name, item, depth + 1) for item in value]
    return items if isinstance(value, list) else tuple(items)


def plain_message(index: int, given: object) -> dict[str, Any]:
    """Most templates take content only as a string, and ask whether a field is there and not whether it is None."""
    name = f"message {index}"
    if not isinstance(given, Mapping):
        checks.refuse(name, given, "a dict with a role and content")
    message = {key: value for key, value in given.items() if value is not None}
    checks.text(f"the role of {name}", message.get("role"))
    content = message.get("content")
    if isinstance(content, list | tuple):
        for part in content:
            if not isinstance(part, Mapping) or part.get("type") != "text":
                wanted = "text, as {'type': 'text', 'text': ...} (images, audio and video are not supported)"
                checks.refuse(f"a part of {name}", part, wanted)
        message["content"] = "".join(checks.text(f"the text of {name}", part.get("text")) for part in content)
    elif content is None and message["role"] in ("assistant", "tool") and not message.get("tool_calls"):
        message["content"] = ""
    elif content is not None or not message.get("tool_calls"):
        checks.text(f"the content of {name}", content)
    if message.get("tool_calls") in ([], ()):
        del message["tool_calls"]
    if reasoning := [message[key] for key in _REASONING if key in message]:
        message = {"thinking": reasoning[0], **message, "reasoning_content": reasoning[0]}
    return dict(plain_data(name, message))


def has_calls(prompt: object) -> bool:
    return is_chat(prompt) and any(isinstance(message, Mapping) and message.get("tool_calls") for message in prompt)
