"""Learns the layout of a model's tool calls from how its chat template writes two sample calls."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from tokenloom.chat.call_layout import CallLayout, Style, Tags, is_tag, pieces
from tokenloom.chat.call_text import as_json
from tokenloom.chat.conversation import Call, Message
from tokenloom.text.control_tokens import THINKING

_QUESTION, _THOUGHT, _ANSWER, _RESULT = (f"86420{index}97531" for index in range(4))
_FIRST, _NUMBER, _LAST = "probe_first", 86421, "probe_last"
ARGUMENTS = {"probe_a": _FIRST, "probe_b": _NUMBER, "probe_c": [True, {"key": "text"}], "probe_d": _LAST}
_ID = re.compile(r"\[CALL_ID\]probe000\d")
_LONGEST = 10_000  # characters of a sample

# For each style but TAGS: a call's own text before its name, from there to its first key, and after its last value.
_EDGES = {
    Style.OBJECT: (
        r'\{\s*(?:"(?:type|id)"\s*:\s*"\w*"\s*,\s*)*"name"\s*:\s*"',
        r'()"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{\s*"',
        r'"\s*\}(?:\s*,\s*"(?:type|id)"\s*:\s*"\w*")?\s*\}',
    ),
    Style.JSON: ("", r'(?s)(.*)\{\s*"', r'"\s*\}'),
    Style.PYTHON: ("", r"()\(", r"[\"']\)"),
}
_KNOWN_THINKING = re.compile(
    "|".join(rf"(?:{re.escape(opener)}\s*)?(?:{_THOUGHT}\s*)?{re.escape(closer)}" for opener, closer in THINKING)
)


class Sample(NamedTuple):
    """A layout, and the reply that it was learnt from, whose calls each have ARGUMENTS."""

    layout: CallLayout
    reply: str
    calls: int


class _Markup(NamedTuple):
    """What a template writes before each word of a sample call, and after the last."""

    before_name: str
    after_name: str
    before_string: str
    after_string: str
    before_number: str
    after_number: str
    a_list: str
    before_last: str
    rest: str


def _markup(text: str, name: str) -> _Markup | None:
    found = []
    for word in (name, "probe_a", _FIRST, "probe_b", str(_NUMBER), "probe_c", "probe_d", _LAST):
        before, is_there, text = text.partition(word)
        if not is_there:
            return None
        found.append(before)
    return _Markup._make([*found, text])


def _tags(markup: _Markup, source: str) -> Tags | None:
    between = pieces(markup.after_string)
    if len(between) != 2 or not all(map(is_tag, between)) or not markup.after_name.endswith(between[1]):
        return None
    after_value = "".join(markup.after_string.partition(between[0])[:2])
    if not (markup.before_string and markup.before_number and markup.rest.startswith(after_value)):
        return None
    cdata, python = "<![CDATA[" in source, "'text'" in markup.a_list
    return Tags(between[1], markup.before_string, markup.before_number, after_value, cdata, python)


def _layout(first: _Markup, second: _Markup | None, source: str) -> CallLayout | None:
    """Returns the layout of one or two calls. Its end runs on into the next turn."""
    for style in _EDGES:
        before, middle, after = _EDGES[style]
        if (found := re.fullmatch(middle, first.after_name)) and re.search(rf"{before}\Z", first.before_name):
            layout = CallLayout(style, "", None, "", _ID.sub("", found[1]))
            break
    else:
        if not (tags := _tags(first, source)):
            return None
        before, after = "", re.escape(tags.after_value)
        layout = CallLayout(Style.TAGS, "", None, "", first.after_name.removesuffix(tags.before_key), tags)
    edges = re.compile(rf"\A{after}|{before}\Z")
    between = edges.sub("", second.before_name) if second else None
    start, end = edges.sub("", first.before_name), edges.sub("", (second or first).rest)
    return replace(layout, start=start.lstrip(), between=between, end=end)


def _ended(layout: CallLayout, turn_end: str) -> CallLayout | None:
    """Cuts a layout's end off where its turn ends."""
    frame = layout.frame
    if frame.section_opener or layout.between is None:
        end, found, _ = layout.end.partition(turn_end)
        return replace(layout, end=end.rstrip(), turn_end=turn_end) if found else None
    length = 0
    for piece in frame.closer:
        length = layout.end.index(piece, length) + len(piece)
    other = [piece for piece in frame.section_closer[:1] if piece != turn_end and is_tag(piece)]
    return replace(layout, end=layout.end[:length], turn_end=turn_end, calls_end="".join(other))


def learn_layout(render: Callable[[Sequence[Message]], str], name: str, source: str) -> Sample | None:
    """Learns from the template `source`, which `render` runs with the tool `name`.

    None if it finds no layout, if calls do not start where an answer would, or if thinking has unknown markers.
    """

    def turn(*messages: Message) -> str:
        text = render([Message("user", _QUESTION), *messages]).partition(_QUESTION)[2].partition(_RESULT)[0]
        return _KNOWN_THINKING.sub("", text[:_LONGEST])

    header, _, rest = turn(Message("assistant", _ANSWER), Message("user", _RESULT)).partition(_ANSWER)
    for count in (2, 1):
        calls = tuple(Call(name, as_json(ARGUMENTS), ARGUMENTS, f"probe000{index}") for index in range(count))
        results = (Message("tool", _RESULT, call_id=call.id, name=name) for call in calls)
        if (text := turn(Message("assistant", calls=calls, reasoning=_THOUGHT), *results)).count(_LAST) == count:
            break
    same_header = re.match(r"\s*".join(["", *map(re.escape, header.split())]), text)
    if not same_header or _THOUGHT in text or not (first := _markup(text := text[same_header.end() :], name)):
        return None
    run_on = _layout(first, _markup(first.rest, name) if count > 1 else None, source)
    # Without a marker, such as `<tool_call>` or `functools[`, no call could be told from text.
    if not run_on or len("".join(pieces(run_on.start)[:1])) < 3:
        return None
    if not (layout := _ended(run_on, next(iter(pieces(rest)), "\0"))):
        return None
    return Sample(layout, text[: len(text) - len(run_on.end) + len(layout.end)], count)
