"""Keeps a conversation's text from becoming control tokens.

Before the template runs, a mark is put after each character that could start one. The template then sees no marker in
the text, and the marks say where the text lies in the prompt, however the template has cut, joined or escaped it.
The marks are Yi syllables: they have no case, and Python prints them as they are.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from itertools import count, pairwise
from typing import Any

from tokenloom.chat.conversation import SYSTEM_ROLES, Call, Conversation, Message

_MARK, ESCAPE = "\ua48b", "\ua48c"
_IN_ASCII = r"\\(?=ua48[bc])"  # tojson may write them so, and the text's own such escapes are split by a mark
_MARKS = re.compile(rf"{_MARK}|\\ua48b|({ESCAPE}|\\ua48c)([me])")


PICTURE = re.compile(rf"(?:{ESCAPE}|\\ua48c)p(\d+);")  # stands in a text for the conversation's picture of that index


def picture_mark(index: int) -> str:
    return f"{ESCAPE}p{index};"


def _quoter(patterns: Iterable[str]) -> Callable[[str], str]:
    """Returns a function that puts a mark after each match of `patterns`, and escapes a text's own marks."""
    pattern = re.compile("|".join([_IN_ASCII, *patterns]))
    return lambda text: pattern.sub(rf"\g<0>{_MARK}", text.replace(ESCAPE, f"{ESCAPE}e").replace(_MARK, f"{ESCAPE}m"))


class Quoter:
    """Marks the starts of `tokens`. A system or assistant message may still spell the markers that are `allowed`."""

    def __init__(self, tokens: Collection[str] | None, allowed: Collection[str] = ()) -> None:
        """With `tokens` None, nothing is marked and a conversation may spell any token."""
        # Every bracket is marked, since a template that deletes a word or joins two texts can complete a token.
        others = [f"{re.escape(token[0])}(?={re.escape(token[1:])})" for token in tokens or () if token[0] not in "<["]
        starts = [] if tokens is None else [r"[<\[]", *others]
        unless = f"(?!{'|'.join(map(re.escape, allowed))})" if allowed else ""
        # Templates also act on `/think` and `</think>` in a text, even inside a longer word.
        slashes = [r"(?<=[\w</])/"] if starts else []
        self._data = _quoter([*starts, *slashes])
        self._authored = _quoter([*(unless + start for start in starts), *slashes])
        self._with_thinking = _quoter(unless + start for start in starts)

    def quote(self, conversation: Conversation, token_names: Collection[str]) -> Conversation:
        """Marks all of a conversation's text, except the variables in `token_names`. Pictures become `PICTURE`s."""
        variables, indices = conversation.variables.items(), count()
        return replace(
            conversation,
            messages=tuple(self._message(message, indices) for message in conversation.messages),
            tools=self._value(conversation.tools),
            variables={name: value if name in token_names else self._value(value) for name, value in variables},
        )

    def _value(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._data(value)
        if isinstance(value, dict):
            return {self._value(key): self._value(item) for key, item in value.items()}
        return type(value)(map(self._value, value)) if isinstance(value, list | tuple) else value

    def _call(self, call: Call) -> Call:
        return Call(*self._value((call.name, call.text, call.arguments, call.id, call.fields)))

    def _message(self, message: Message, indices: Iterator[int]) -> Message:
        text = self._authored if message.role in (*SYSTEM_ROLES, "assistant") else self._data
        if message.role == "assistant" and not message.reasoning:
            text = self._with_thinking
        cuts = [0, *(at for at, _ in message.pictures), len(message.content)]
        first, *others = (text(message.content[start:end]) for start, end in pairwise(cuts))
        return replace(
            message,
            role=self._data(message.role),
            content=first + "".join(picture_mark(next(indices)) + other for other in others),
            pictures=(),
            calls=tuple(map(self._call, message.calls)),
            reasoning=message.reasoning and self._authored(message.reasoning),
            **{name: self._value(getattr(message, name)) for name in ("call_id", "name", "fields", "part_fields")},
        )


def unquote(rendered: str) -> tuple[str, set[int]]:
    """Returns the prompt without its marks, and the positions of the characters that had one."""
    parts, marked = [], set()
    done = length = 0
    for match in _MARKS.finditer(rendered):
        parts.append(rendered[done : match.start()])
        length += len(parts[-1])
        if escape := match[1]:
            parts.append(escape if match[2] == "e" else _MARK if escape == ESCAPE else r"\ua48b")
            length += len(escape)
        else:
            marked.add(length - 1)
        done = match.end()
    return "".join([*parts, rendered[done:]]), marked
