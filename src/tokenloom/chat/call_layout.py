"""How a model lays out its tool calls as text: the markers around them, and the notation of each call."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import takewhile
from typing import NamedTuple, TypeAlias

from tokenloom.chat.call_text import as_json
from tokenloom.chat.conversation import Call

Pieces: TypeAlias = tuple[str, ...]

_BRACKETED = r"\[[A-Z_]+\]"
_PIECE = re.compile(rf"<[^<>\n]*>?|{_BRACKETED}|(?:(?!{_BRACKETED})[^<\n])+")


def pieces(text: str) -> Pieces:
    """Cuts markup into tags and the text between them. A model may put any whitespace between two pieces."""
    return tuple(filter(None, map(str.strip, _PIECE.findall(text))))


def is_tag(piece: str) -> bool:
    return piece.startswith("<") or re.fullmatch(_BRACKETED, piece) is not None


def _common_start(first: Pieces, second: Pieces) -> Pieces:
    return tuple(piece for piece, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False)))


class Style(Enum):
    OBJECT = auto()  # {"name": "f", "arguments": {"key": "text"}}
    JSON = auto()  # f, perhaps some markup, {"key": "text"}
    PYTHON = auto()  # f(key="text")
    TAGS = auto()  # f, and then each key and bare value between tags


class Tags(NamedTuple):
    """The markup of one argument in the style TAGS."""

    before_key: str
    before_string: str
    before_other: str  # before a value of any other type
    after_value: str
    cdata: bool  # a string may be in a CDATA section
    python: bool  # lists and objects may be as Python prints them


class Frame(NamedTuple):
    """The markup around calls. A section, such as a list, holds all of a turn's calls. Without one, each is alone."""

    section_opener: Pieces
    opener: Pieces
    closer: Pieces
    separator: Pieces
    section_closer: Pieces


@dataclass(frozen=True)
class CallLayout:
    """A turn's calls are `start`, the calls with `between` between them, and `end`."""

    style: Style
    start: str
    between: str | None  # None if a turn has one call at most
    end: str
    after_name: str = ""
    tags: Tags | None = None
    turn_end: str = ""  # the marker that ends a turn of text
    calls_end: str = ""  # the one that ends a turn of calls, if it is another

    @property
    def frame(self) -> Frame:
        start, between, end = pieces(self.start), pieces(self.between or ""), pieces(self.end)
        if self.between is None:
            return Frame((), start, end, (), ())
        opener = _common_start(start[::-1], between[::-1])[::-1]
        section, between = start[: len(start) - len(opener)], between[: len(between) - len(opener)]
        closer = _common_start(between, end)
        separator = (",",) if section and section[-1].endswith("[") else between[len(closer) :]
        return Frame(section, opener, closer, separator, end[len(closer) :])

    def write(self, calls: Sequence[Call]) -> str:
        """Writes calls as the model would, in any style but TAGS. For PYTHON, their arguments must be objects."""
        between = self.end + self.start if self.between is None else self.between
        return self.start + between.join(map(self._write, calls)) + self.end

    def _write(self, call: Call) -> str:
        if self.style is Style.OBJECT:
            return f'{{"name": {as_json(call.name)}, "arguments": {call.text}}}'
        if self.style is Style.JSON:
            return call.name + self.after_name + call.text
        assert self.style is Style.PYTHON
        assert call.arguments is not None
        return f"{call.name}({', '.join(f'{key}={_in_python(value)}' for key, value in call.arguments.items())})"


def _in_python(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_in_python(key)}: {_in_python(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_in_python, value))}]"
    return as_json(value) if isinstance(value, str) else repr(value)


HERMES = CallLayout(Style.OBJECT, "<tool_call>\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>")
_QWEN_TAGS = Tags("<parameter=", ">\n", ">\n", "\n</parameter>", cdata=False, python=False)
_QWEN_START, _QWEN_END = "<tool_call>\n<function=", "\n</function>\n</tool_call>"
_MISTRAL = CallLayout(Style.JSON, "[TOOL_CALLS]", "[TOOL_CALLS]", "", "[ARGS]")
# Layouts that many templates share, by how a call of NAME starts, without whitespace.
COMMON = {
    '<tool_call>{"name":"NAME","arguments":{': HERMES,
    "<tool_call><function=NAME><parameter=": CallLayout(
        Style.TAGS, _QWEN_START, f"{_QWEN_END}\n{_QWEN_START}", _QWEN_END, ">\n", _QWEN_TAGS
    ),
    '[TOOL_CALLS][{"name":"NAME","arguments":{': CallLayout(Style.OBJECT, "[TOOL_CALLS][", ", ", "]"),
    "[TOOL_CALLS]NAME[ARGS]{": _MISTRAL,
    "[TOOL_CALLS]NAME[CALL_ID]": _MISTRAL,
}
# For templates that list tools and never write a call, by words in the template: LFM2's and Granite 3's.
UNWRITTEN = {
    "List of tools: ": CallLayout(Style.PYTHON, "<|tool_call_start|>[", ", ", "]<|tool_call_end|>"),
    "<|tool_call|>": CallLayout(Style.OBJECT, "<|tool_call|>[", ", ", "]"),
}
