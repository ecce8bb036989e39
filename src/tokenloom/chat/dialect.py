"""The form in which a chat template wants its data, found by rendering small conversations with it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeAlias

from tokenloom.chat.call_layout import HERMES, UNWRITTEN, CallLayout, Style
from tokenloom.chat.call_text import short_id
from tokenloom.chat.conversation import NEW_TURN, Call, Conversation, Ending, Message
from tokenloom.chat.quoting import ESCAPE, PICTURE
from tokenloom.chat.repairs import ids_from_names
from tokenloom.chat.sandbox.errors import RejectedMessagesError, UnusableTemplateError
from tokenloom.chat.template import ChatTemplate
from tokenloom.chat.tools import NO_PARAMETERS

if TYPE_CHECKING:
    from tokenloom.chat.layout_learning import Sample

JsonObject: TypeAlias = dict[str, Any]

NAME, KEY, VALUE, ID = "probe_name", "probe_key", "probe_value", "probe1234"
_PARAMETERS = {"type": "object", "properties": {KEY: {"type": "string", "description": "A key"}}, "required": [KEY]}
FUNCTION = {"name": NAME, "description": "A probe", "parameters": _PARAMETERS}

NUMBER = re.compile(r"97531\d{8}")
_TEXT = "8642097531"
_USER = {"role": "user", "content": "Hi"}
_KIMIS_MARKER = "<|tool_call_argument_begin|>"
_SPLICE = re.compile(rf"{ESCAPE}(\d+){ESCAPE}")


def number(index: int) -> str:
    """Returns the placeholder for a text in a probe: digits, which a template neither escapes nor changes in case."""
    return f"97531{index:08}"


@dataclass(frozen=True, slots=True)
class CallForm:
    """The form in which a template wants a message with tool calls."""

    text_arguments: bool = False
    no_content: JsonObject | None = None  # what stands for no content, if not ""
    short_ids: bool = False

    def id(self, id: str | None) -> str | None:
        return short_id(id) if id is not None and self.short_ids else id

    def call(self, call: Call) -> JsonObject:
        as_text = self.text_arguments or call.arguments is None
        function = {"name": call.name, "arguments": call.text if as_text else call.arguments}
        unwrapped = function if "name" in call.fields else {}
        kind = call.fields.get("type") or "function"
        return _given({**call.fields, **unwrapped, "id": self.id(call.id), "type": kind, "function": function})


def _given(fields: Mapping[str, Any]) -> JsonObject:
    """Drops the fields that are None, since most templates only ask whether a field is there."""
    return {key: value for key, value in fields.items() if value is not None}


def _as_tool(function: Mapping[str, Any]) -> JsonObject:
    return {"type": "function", "function": function}


def _as_parts(text: str, fields: Mapping[str, Any] | None = None) -> list[JsonObject]:
    return [{"type": "text", "text": text, **(fields or {})}]


def _with_pictures(message: Message) -> list[JsonObject]:
    parts: list[JsonObject] = []
    for index, text in enumerate(PICTURE.split(message.content)):
        parts += [{"type": "image"}] if index % 2 else _as_parts(text, message.part_fields) if text else []
    return parts


class Dialect:
    """Renders conversations in the form that one template takes. Each probe runs once, when it is first needed."""

    def __init__(self, template: ChatTemplate) -> None:
        self.template = template

    def render(self, conversation: Conversation, picture_parts: bool = False) -> str:
        """Runs the template on a conversation as it stands, with its last message closed.

        With `picture_parts` it is given each picture as a part, and otherwise as a mark in the text.
        """
        variables = {**conversation.variables, NEW_TURN: conversation.ending is Ending.NEW_TURN}
        if conversation.tools:
            variables["tools"] = [_as_tool(self._completed(function)) for function in conversation.tools]
        messages: Sequence[Message] = conversation.messages
        if any(message.calls for message in messages) and self.template.mentions(_KIMIS_MARKER):
            messages = ids_from_names(messages, counts_on=self.links_results)
        given = [self._message(at, message, picture_parts) for at, message in enumerate(messages)]
        text = self.template.render(given, variables)
        if self._splices(messages):
            before_call = re.compile(f"({re.escape(self._call_opening)}){_SPLICE.pattern}")
            text = _SPLICE.sub("", before_call.sub(lambda at: f"{messages[int(at[2])].content}\n{at[1]}", text))
        return text

    def _splices(self, messages: Sequence[Message]) -> bool:
        return any(message.spliced for message in messages) and bool(self._call_opening)

    def _completed(self, function: Mapping[str, Any]) -> Mapping[str, Any]:
        """Adds an empty description and parameters, if the template cannot do without them."""
        if not self._needs_every_field:
            return function
        parameters = NO_PARAMETERS | function.get("parameters", {})
        return {**function, "description": function.get("description", ""), "parameters": parameters}

    def _message(self, index: int, message: Message, picture_parts: bool) -> JsonObject:
        form = self._call_form[0] if message.calls or message.call_id else CallForm()
        calls = [form.call(call) for call in message.calls]
        content: object = message.content
        if self._splices([message]):
            content, calls[0]["function"]["name"] = "", f"{ESCAPE}{index}{ESCAPE}{message.calls[0].name}"
        elif picture_parts and PICTURE.search(message.content):
            content = _with_pictures(message)
        elif not self.shows_strings or any(map(self.template.mentions, map(str, message.part_fields))):
            content = _as_parts(message.content, message.part_fields) if self._takes_parts(message) else content
        typed = {"role": message.role, "content": content, "name": message.name, "tool_calls": calls or None}
        typed["tool_call_id"] = form.id(message.call_id)
        thinking = dict.fromkeys({"reasoning"} & message.fields.keys(), message.reasoning)
        thinking |= {"thinking": message.reasoning, "reasoning_content": message.reasoning}
        fields = {"thinking": None, **message.fields, **typed, **thinking}  # in transformers' order
        if calls and not content and form.no_content is not None:
            return _given({**fields, "content": None}) | form.no_content
        return _given(fields)

    def _probe(self, messages: Sequence[JsonObject], function: Mapping[str, Any] | None = None) -> str:
        """Renders a small chat, with `function` as its tool. Returns "" if the template rejects it."""
        variables = {"tools": [_as_tool(function)]} if function else {}
        try:
            return self.template.render(messages, {NEW_TURN: True, **variables})
        except RejectedMessagesError:
            return ""

    @cached_property
    def shows_strings(self) -> bool:
        """Whether the template shows content that is a string. One for images may show only lists of parts."""
        return _TEXT in self._probe([{"role": "user", "content": _TEXT}])

    @cached_property
    def shows_parts(self) -> bool:
        text = self._probe([{"role": "user", "content": _as_parts(_TEXT)}])
        return _TEXT in text and "'type'" not in text

    def _takes_parts(self, message: Message) -> bool:
        return self.shows_parts or (bool(message.part_fields) and not self.shows_strings)

    @cached_property
    def turns(self) -> str:
        """The prompt of a plain chat, which shows the markers between turns."""
        chat = [_USER, {"role": "assistant", "content": "Hi"}, _USER]
        return self._probe([{"role": "system", "content": "Hi"}, *chat]) or self._probe(chat)

    @cached_property
    def offer(self) -> str:
        """The prompt of a chat whose tool is FUNCTION."""
        return self._probe([_USER], FUNCTION)

    def offering(self, function: Mapping[str, Any]) -> str:
        """Returns the prompt of a chat whose tool is `function`, or "" if the template fails on it in any way."""
        try:
            return self._probe([_USER], self._completed(function))
        except UnusableTemplateError:  # Hermes's recurses without end on a list of types
            return ""

    @property
    def shows_tools(self) -> bool:
        return NAME in self.offer

    @cached_property
    def _needs_every_field(self) -> bool:
        return not self._probe([_USER], {"name": NAME})

    @property
    def sample_call(self) -> str:
        """The prompt of a chat that calls FUNCTION, or "" if the template leaves out calls or their results."""
        return self._call_form[1]

    @property
    def links_results(self) -> bool:
        """Whether the template shows a call's id both in the call and in its result."""
        return self.sample_call.count(ID) > 1

    @cached_property
    def learnt_sample(self) -> "Sample | None":
        """The layout of the calls that the template writes, if it has one that can be learnt."""
        from tokenloom.chat.layout_learning import learn_layout

        def render(messages: Sequence[Message]) -> str:
            try:
                return self.render(Conversation(tuple(messages), (FUNCTION,), {}, Ending.NEW_TURN))
            except RejectedMessagesError:
                return ""

        return learn_layout(render, NAME, self.template.source) if self.sample_call else None

    @property
    def unwritten_layout(self) -> CallLayout | None:
        """The layout of the model's calls, if it is known though the template lists tools and leaves calls out."""
        known = [layout for words, layout in UNWRITTEN.items() if self.template.mentions(words)]
        return known[0] if known and self.shows_tools and not (self.sample_call or self.asks_for_hermes) else None

    @property
    def asks_for_hermes(self) -> bool:
        return '<tool_call>{"name":' in "".join(self.offer.split())

    @property
    def offered_layout(self) -> CallLayout:
        """The layout that Tokenloom asks for if it must list the tools itself, as DeepSeek's templates expect."""
        learnt = self.learnt_sample and self.learnt_sample.layout
        return learnt if learnt and learnt.style is Style.JSON else HERMES

    @cached_property
    def _call_form(self) -> tuple[CallForm, str]:
        """The first form of call that the template shows intact (no Python repr, no quoting twice), and its prompt."""
        for text_arguments in (False, True):
            for no_content, short_ids in ((None, False), (None, True), ({}, False), ({"content": None}, False)):
                form, id = CallForm(text_arguments, no_content, short_ids), ID if short_ids else f"call_{ID}"
                call = form.call(Call.from_text(NAME, f'{{"{KEY}": "{VALUE}"}}', id))
                content = {"content": ""} if no_content is None else no_content
                asking = {"role": "assistant", "tool_calls": [call], **content}
                result = {"role": "tool", "tool_call_id": id, "name": NAME, "content": _TEXT}
                text = self._probe([_USER, asking, result], FUNCTION)
                if VALUE in text and _TEXT in text and f"{{'{KEY}': '" not in text and f'\\"{VALUE}' not in text:
                    return form, text
        return CallForm(), ""

    @cached_property
    def _call_opening(self) -> str:
        """The text before a call's name, if a call starts just where an assistant's text would. Otherwise ""."""
        chat = [_USER, {"role": "assistant", "content": _TEXT}]
        answer = self._probe(chat, FUNCTION) or self._probe([*chat, _USER], FUNCTION)  # Ollama's need a last question
        before, found, _ = answer.partition(_TEXT)
        turn = before.rpartition(_USER["content"])[2]  # from the end of the user's text
        call = self.sample_call.partition(VALUE)[0].rpartition(NAME)[0]
        _, same, opening = call.rpartition(_USER["content"] + turn)
        return opening if found and same else ""
