"""Fits a conversation to a chat template, with as few repairs as it takes for all of its text to reach the model.

The template is tried on an outline: the same messages with a number in place of each text. A conversation whose
outline comes through whole is left as it is, and so gets the ids that transformers would give it.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from tokenloom.chat import repairs
from tokenloom.chat.conversation import ROLES, Call, Conversation, Message
from tokenloom.chat.dialect import FUNCTION, KEY, NAME, NUMBER, Dialect, number
from tokenloom.chat.repairs import Repair, repaired
from tokenloom.chat.sandbox.errors import RejectedMessagesError
from tokenloom.chat.tool_fitting import fit_tool
from tokenloom.errors import ArgumentError

_NAMES_DEVELOPER = re.compile("[\"']developer[\"']")
_MOST_REMEMBERED, _LONGEST_REMEMBERED = 1024, 20_000  # outlines or tools, and characters of one

T = TypeVar("T")


class _Outline:
    def __init__(self, conversation: Conversation) -> None:
        self._owners: dict[str, int] = {}  # for each number, the index of its message
        messages = tuple(self._message(index, message) for index, message in enumerate(conversation.messages))
        self.conversation = replace(conversation, messages=messages, tools=(FUNCTION,) if conversation.tools else ())

    def _number(self, index: int) -> str:
        self._owners[new := number(len(self._owners))] = index
        return new

    def _call(self, index: int, call: Call) -> Call:
        name, text = self._number(index), "{}"
        if call.arguments is None:
            text = f'{{"{KEY}": "{self._number(index)}'
        elif call.arguments:
            text = f'{{"{KEY}": "{self._number(index)}"}}'
        return Call.from_text(name, text, call.id, call.fields)

    def _message(self, index: int, message: Message) -> Message:
        return replace(
            message,
            content=self._number(index) if message.content.strip() else message.content[:1],
            calls=tuple(self._call(index, call) for call in message.calls),
            reasoning=message.reasoning and "Hm",
        )

    def lost(self, dialect: Dialect, messages: tuple[Message, ...]) -> list[int] | None:
        """Lists the messages whose text the template drops, with -1 for the tools. None if it rejects them."""
        try:
            text = dialect.render(replace(self.conversation, messages=messages))
        except RejectedMessagesError:
            return None
        shown = set(NUMBER.findall(text))
        tools = [-1] if self.conversation.tools and NAME not in text else []
        return [index for each, index in self._owners.items() if each not in shown] + tools


def _remembered(known: dict[str, T], subject: object, work_out: Callable[[], T]) -> T:
    if (found := known.get(key := repr(subject))) is None:
        found = work_out()
        if len(known) >= _MOST_REMEMBERED:
            known.clear()
        if len(key) <= _LONGEST_REMEMBERED:
            known[key] = found
    return found


class Fitter:
    """Fits conversations to one template, and remembers what recent outlines and tools needed."""

    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect
        self._knows_developer = _NAMES_DEVELOPER.search(dialect.template.source) is not None
        self._repairs: dict[str, Sequence[Repair]] = {}
        self._tools: dict[str, Mapping[str, Any]] = {}

    def fit(self, conversation: Conversation) -> Conversation:
        if not self._knows_developer:
            messages = (replace(m, role="system") if m.role == "developer" else m for m in conversation.messages)
            conversation = replace(conversation, messages=tuple(messages))
        if conversation.tools and not self._dialect.shows_tools:
            conversation = repairs.tools_as_text(conversation, self._dialect.offered_layout)
        has_calls = any(message.calls for message in conversation.messages)
        if has_calls and (layout := self._dialect.unwritten_layout):
            conversation = replace(
                conversation, messages=tuple(repairs.calls_in_content(conversation.messages, layout))
            )
        if any(len(message.calls) > 1 for message in conversation.messages) and not self._dialect.links_results:
            conversation = replace(conversation, messages=tuple(repairs.results_in_call_order(conversation.messages)))
        conversation = replace(conversation, tools=tuple(map(self._fit_tool, conversation.tools)))
        outline = _Outline(conversation)
        chosen = _remembered(self._repairs, outline.conversation, lambda: self._choose(outline))
        return replace(conversation, messages=repaired(conversation.messages, chosen)) if chosen else conversation

    def _fit_tool(self, function: Mapping[str, Any]) -> Mapping[str, Any]:
        return _remembered(self._tools, function, lambda: fit_tool(self._dialect, function))

    def _choose(self, outline: _Outline) -> Sequence[Repair]:
        """Adds repairs until the template loses no text, and then takes back each that was not needed."""
        given = outline.conversation.messages
        if (at_first := outline.lost(self._dialect, given)) == []:
            return ()
        tried = [(given, at_first)]  # most repairs change nothing, and need no rendering

        def lost_with(chosen: Sequence[Repair]) -> list[int] | None:
            messages = repaired(given, chosen)
            if all(other != messages for other, _ in tried):
                tried.append((messages, outline.lost(self._dialect, messages)))
            return next(lost for other, lost in tried if other == messages)

        # A transcript would hide a misspelt role.
        known = all(message.role in ROLES for message in given)
        available = [repair for repair in repairs.BY_PREFERENCE if known or repair is not repairs.as_one_message]
        for count in range(1, len(available) + 1):
            if lost_with(chosen := available[:count]) == []:
                for repair in chosen[-2::-1]:
                    if lost_with(fewer := [each for each in chosen if each is not repair]) == []:
                        chosen = fewer
                return chosen
        # A template that refuses says why itself. One that shows no text at all was written for something else.
        if not at_first or not (self._dialect.shows_strings or self._dialect.shows_parts):
            return ()
        lost = lost_with(available) or at_first
        what = "the tools" if lost[0] < 0 else f"a message whose role is {given[lost[0]].role!r:.80}"
        hint = "" if known else f"The usual roles are {', '.join(ROLES)}. "
        raise ArgumentError(
            f"The chat template would leave out {what}. {hint}Change the messages, or load the model with another "
            "<opt:chat_template>"
        )
