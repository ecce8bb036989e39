"""The typed form of a caller's messages, checked and independent of any chat template."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Self, TypeGuard

from tokenloom.chat.call_text import as_json
from tokenloom.chat.tools import Tool
from tokenloom.errors import ArgumentError
from tokenloom.inputs import checks
from tokenloom.inputs.pictures import PART_TYPES, Picture, read_picture
from tokenloom.inputs.strict_json import json_or_none

SYSTEM_ROLES = ("system", "developer")
ROLES = (*SYSTEM_ROLES, "user", "assistant", "tool")
CONTINUE, NEW_TURN = "continue_final_message", "add_generation_prompt"
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")

_TYPED_FIELDS = ("role", "content", "name", "tool_calls", "tool_call_id", "refusal", *REASONING_FIELDS)


@dataclass(frozen=True, slots=True)
class Call:
    """A tool call that the assistant made in an earlier message."""

    name: str
    text: str  # the arguments as written
    arguments: Mapping[str, Any] | None  # None if they are no JSON object, as when the call was cut off
    id: str | None = None
    fields: Mapping[str, Any] = field(default_factory=dict)  # as in Message

    @classmethod
    def from_text(cls, name: str, text: str, id: str | None, fields: Mapping[str, Any] | None = None) -> Self:
        text = text if text.strip() else "{}"
        return cls(name, text, _json_object(text), id, fields or {})


@dataclass(frozen=True, slots=True)
class Message:
    role: str
    content: str = ""
    calls: tuple[Call, ...] = ()
    call_id: str | None = None  # of the call that a tool's message answers
    name: str | None = None
    reasoning: str | None = None
    # The caller's other fields, for the template. Those above are None here, and only keep their place in the order.
    fields: Mapping[str, Any] = field(default_factory=dict)
    part_fields: Mapping[str, Any] = field(default_factory=dict)  # of its parts, such as TranslateGemma's languages
    spliced: bool = False  # the content is put before the calls after rendering, since the template has no place for it
    pictures: tuple[tuple[int, Picture], ...] = ()  # each with the number of characters of the content before it

    @classmethod
    def of(cls, role: str, pieces: Iterable[str | Picture], **fields: Any) -> Self:
        texts, pictures, length = [], [], 0
        for piece in pieces:
            if isinstance(piece, Picture):
                pictures.append((length, piece))
            else:
                texts.append(piece)
                length += len(piece)
        return cls(role, "".join(texts), pictures=tuple(pictures), **fields)


class Ending(Enum):
    NEW_TURN = auto()  # an assistant's turn is opened
    CLOSED = auto()  # nothing follows the last message
    PREFILL = auto()  # the last message is the start of the reply
    CONTINUE = auto()  # the caller asked for the last message to be left open, whoever's it is


@dataclass(frozen=True, slots=True)
class Conversation:
    messages: tuple[Message, ...]
    tools: tuple[Mapping[str, Any], ...]  # functions
    variables: Mapping[str, Any]
    ending: Ending

    @property
    def has_tools(self) -> bool:
        return bool(self.tools or self.variables.get("tools"))

    @property
    def pictures(self) -> list[Picture]:
        return [picture for message in self.messages for _, picture in message.pictures]

    @property
    def is_open(self) -> bool:
        """Whether the reply continues the last message."""
        return self.ending in (Ending.PREFILL, Ending.CONTINUE)


def is_chat(prompt: object) -> TypeGuard[Sequence[object]]:
    return isinstance(prompt, list | tuple) and any(isinstance(item, Mapping | Message) for item in prompt[:1])


def _json_object(text: str) -> dict[str, Any] | None:
    """Parses a JSON object that a template can be given: not too deep, and with no lone surrogate. Otherwise None."""
    try:
        parsed = checks.plain_data("arguments", json_or_none(text))
        json.dumps(parsed, ensure_ascii=False, allow_nan=False).encode()
    except ValueError:
        return None
    return parsed if isinstance(parsed, dict) else None


def _optional_text(name: str, fields: Mapping[str, Any], key: str) -> str | None:
    return None if fields.get(key) is None else checks.text(f"the {key} of {name}", fields[key])


def _read_call(name: str, given: object) -> Call:
    if not isinstance(given, dict) or not isinstance(function := given.get("function", given), dict):
        checks.refuse(name, given, "a dict such as {'id': ..., 'function': {'name': ..., 'arguments': ...}}")
    called, id = checks.text(f"the name of {name}", function.get("name")), _optional_text(name, given, "id")
    fields = {key: None if key in ("id", "function", "name", "arguments") else value for key, value in given.items()}
    if isinstance(arguments := function.get("arguments"), dict):
        try:
            return Call(called, as_json(arguments), arguments, id, fields)
        except (TypeError, ValueError) as error:
            raise ArgumentError(f"The arguments of {name} cannot be written as JSON: {error}") from None
    if not isinstance(arguments, str | None):
        checks.refuse(f"the arguments of {name}", arguments, "a dict, or its JSON as a string")
    return Call.from_text(called, arguments or "", id, fields)


def _read_parts(name: str, parts: Sequence[object]) -> Message:
    """Returns a message that has only what its parts hold."""
    pieces, fields = list[str | Picture](), {}
    for index, part in enumerate(parts):
        if isinstance(part, Mapping) and part.get("type") in PART_TYPES:
            pieces.append(read_picture(f"The picture in part {index} of {name}", part))
            continue
        if not isinstance(part, Mapping) or part.get("type") != "text":
            wanted = "{'type': 'text', 'text': ...} or {'type': 'image', 'image': ...} (audio and video are not read)"
            checks.refuse(f"a part of {name}", part, wanted)
        pieces.append(checks.text(f"the text of {name}", part.get("text")))
        fields.update({key: value for key, value in part.items() if key not in ("type", "text") and value is not None})
    return Message.of("", pieces, part_fields=checks.plain_data(name, fields))


def _read_message(name: str, given: object) -> Message:
    if isinstance(given, Message):
        return given
    if not isinstance(given, Mapping):
        checks.refuse(name, given, "a dict with a role and content")
    role, content = checks.text(f"the role of {name}", given.get("role")), given.get("content")
    parts = _read_parts(name, content if isinstance(content, list | tuple) else ())
    if isinstance(content, list | tuple):
        content = parts.content
    elif content is None and (role in ("assistant", "tool") or given.get("tool_calls")):
        content = ""
    fields = checks.plain_data(name, {**given, "content": checks.text(f"the content of {name}", content)})
    if not isinstance(calls := fields.get("tool_calls") or (), list | tuple):
        checks.refuse(f"the tool_calls of {name}", calls, "a list")
    if calls and role != "assistant":
        checks.refuse(f"the role of {name}, which has tool_calls,", role, "'assistant'")
    thoughts = [_optional_text(name, fields, key) for key in REASONING_FIELDS if fields.get(key) is not None]
    return Message(
        fields["role"],
        fields["content"] + (_optional_text(name, fields, "refusal") or ""),
        tuple(_read_call(f"call {index} of {name}", call) for index, call in enumerate(calls)),
        _optional_text(name, fields, "tool_call_id"),
        _optional_text(name, fields, "name"),
        next(filter(None, thoughts), thoughts[0] if thoughts else None),
        {key: None if key in _TYPED_FIELDS else value for key, value in fields.items()},
        parts.part_fields,
        pictures=parts.pictures,
    )


def _ending(last: Message, variables: dict[str, Any]) -> Ending:
    """Decides how the prompt ends, and removes the two variables that say so from `variables`."""
    continues, opens = variables.pop(CONTINUE, None), variables.pop(NEW_TURN, None)
    if continues is not None and checks.boolean(CONTINUE, continues):
        if opens:
            raise ArgumentError(f"{CONTINUE} extends the last message and {NEW_TURN} starts one. Set one")
        if last.calls:
            raise ArgumentError(f"{CONTINUE} is set, but the last message ends in a call. Give its result")
        return Ending.CONTINUE
    if opens is not None:
        return Ending.NEW_TURN if opens else Ending.CLOSED
    prefills = continues is None and last.role == "assistant" and not last.calls
    return Ending.PREFILL if prefills else Ending.NEW_TURN


def read_conversation(
    messages: Sequence[object], tools: Sequence[Tool] = (), template_args: Mapping[str, Any] | None = None
) -> Conversation:
    """Checks a caller's messages and copies them as plain data, since a template could call an object's methods."""
    variables = checks.plain_data("template_args", template_args or {})
    if "messages" in variables:
        raise ArgumentError("<opt:template_args> cannot set 'messages': they are the prompt")
    if tools and "tools" in variables:
        raise ArgumentError("Tools are given both as tools and in <opt:template_args>. Leave out the second")
    read = tuple(_read_message(f"message {index}", message) for index, message in enumerate(messages))
    ending = _ending(read[-1], variables)
    if (
        ending is Ending.PREFILL
        and len(read) > 1
        and not (read[-1].content.strip() or read[-1].reasoning or read[-1].pictures)
    ):
        read, ending = read[:-1], Ending.NEW_TURN  # a template opens a turn better than it leaves an empty one open
    return Conversation(read, tuple(tool.inlined for tool in tools), variables, ending)
