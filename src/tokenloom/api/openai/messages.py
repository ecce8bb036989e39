"""Reads chat messages into the typed conversation."""

from tokenloom.api.fields import Fields
from tokenloom.api.openai.custom_tools import custom_call
from tokenloom.api.openai.tools import shown_name
from tokenloom.api.pictures import a_data_url
from tokenloom.chat.call_text import as_json
from tokenloom.chat.conversation import REASONING_FIELDS, ROLES, Call, Message
from tokenloom.inputs import checks
from tokenloom.inputs.pictures import Picture

_TEXTS = ("text", "input_text", "output_text", "refusal")
_PICTURES = ("image_url", "input_image")
# Hints, and what clients and proxies add to a reply before they send it back.
LABELS = (
    *("id", "index", "status", "cache_control", "prompt_cache_breakpoint", "metadata", "annotations", "logprobs"),
    *("parsed", "parsed_arguments", "provider_specific_fields", "extra_content", "reasoning_details"),
    *("thinking_blocks", "phase", "created_by"),
)


def read_content(holder: Fields, name: str, kinds: tuple[str, ...] = (*_TEXTS, *_PICTURES)) -> list[str | Picture]:
    """Reads a string or a list of parts. Audio and files are refused by their type."""
    if not isinstance(holder.need(name), list):
        return [holder.need(name, checks.text)]
    pieces: list[str | Picture] = []
    for part in holder.each(name):
        if (kind := part.kind(kinds, "text")) in _PICTURES:
            pieces.append(_read_picture(part))
        else:
            pieces.append(part.need("refusal" if kind == "refusal" else "text", checks.text))
        part.labels(*LABELS)
    return pieces


def read_text(holder: Fields, name: str, kinds: tuple[str, ...] = _TEXTS) -> str:
    return "".join(piece for piece in read_content(holder, name, kinds) if isinstance(piece, str))


def _read_picture(part: Fields) -> Picture:
    part.unsupported("file_id", why="the server keeps no files")
    is_nested = isinstance(part.need("image_url"), dict)
    holder = part.inner("image_url") if is_nested else part
    holder.labels("detail", "format")
    return holder.need("url" if is_nested else "image_url", a_data_url)


def _arguments(name: str, value: object) -> str:
    return checks.text(name, as_json(value) if isinstance(value, dict) else value)


def read_call(call: Fields, id: str, is_custom: bool) -> Call:
    call.labels(*LABELS)
    if is_custom:
        return custom_call(shown_name(call), call.need("input", checks.text), id)
    return Call.from_text(shown_name(call), call.get("arguments", _arguments) or "", id)


def _read_nested_call(call: Fields) -> Call:
    call.labels(*LABELS)
    kind = call.kind(("function", "custom"), "function")
    return read_call(call.inner(kind), call.need("id", checks.text), kind == "custom")


def _read_assistant(message: Fields) -> Message:
    message.unsupported("function_call", why="use tool_calls")
    said = read_text(message, "content") if message.get("content") is not None else ""
    thoughts = [message.get(name, checks.text) for name in REASONING_FIELDS]
    return Message(
        "assistant",
        said + (message.get("refusal", checks.text) or ""),
        tuple(_read_nested_call(call) for call in message.each("tool_calls")),
        name=message.get("name", checks.text) or None,
        reasoning=next(filter(None, thoughts), None),
    )


def _read_message(message: Fields) -> Message:
    message.labels(*LABELS)
    message.unsupported("audio", why="messages are text and pictures")
    message.unsupported("images", [], why="a picture is a part of the content")
    if (role := message.need("role", checks.one_of, ROLES)) == "assistant":
        return _read_assistant(message)
    message.unsupported("tool_calls", [], why="only the assistant makes calls")
    content = [] if role == "tool" and message.get("content") is None else read_content(message, "content")
    call_id = message.need("tool_call_id", checks.text) if role == "tool" else None
    return Message.of(role, content, call_id=call_id, name=message.get("name", checks.text) or None)


def read_messages(fields: Fields) -> list[Message]:
    return [_read_message(each) for each in fields.each("messages")] or fields.refuse("messages", "is empty or missing")
