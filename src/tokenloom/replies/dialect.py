"""What a chat template does with tools, found by rendering small conversations with it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from tokenloom.errors import ArgumentError
from tokenloom.replies.conventions import CONVENTIONS
from tokenloom.replies.conventions.base import Convention
from tokenloom.replies.conventions.hermes import Hermes
from tokenloom.text.template import ChatTemplate

_NAME, _KEY, _VALUE, _ID, _RESULT = "probe_name", "probe_key", "probe_value", "probe1234", "probe_result"
_PARAMETERS = {"type": "object", "properties": {_KEY: {"type": "string", "description": "A key"}}, "required": [_KEY]}
_FUNCTION = {"name": _NAME, "description": "A probe", "parameters": _PARAMETERS}
_USER = {"role": "user", "content": "Hi"}


@dataclass(frozen=True, slots=True)
class CallForm:
    """How a template wants a message with calls."""

    text_arguments: bool
    empty_content: bool  # "" rather than no content
    short_ids: bool


@dataclass(frozen=True, slots=True)
class Dialect:
    shows_tools: bool
    shows_system: bool
    needs_every_field: bool  # of a function
    call_form: CallForm | None  # None if it leaves out calls or their results
    convention: Convention | None  # None if it teaches the model one that is not known


_dialects: WeakKeyDictionary[ChatTemplate, Dialect] = WeakKeyDictionary()


def _render(template: ChatTemplate, messages: Sequence[object], function: Mapping[str, Any] | None = None) -> str:
    """Without whitespace. Empty if the template refuses."""
    variables = {"tools": [{"type": "function", "function": function}]} if function else {}
    try:
        return "".join(template.render(messages, variables).split())
    except ArgumentError:
        return ""


def _render_call(template: ChatTemplate, form: CallForm) -> str:
    id = _ID if form.short_ids else f"call_{_ID}"
    arguments = f'{{"{_KEY}": "{_VALUE}"}}' if form.text_arguments else {_KEY: _VALUE}
    call = {"id": id, "type": "function", "function": {"name": _NAME, "arguments": arguments}}
    asking = {"role": "assistant", "content": "" if form.empty_content else None, "tool_calls": [call]}
    result = {"role": "tool", "tool_call_id": id, "name": _NAME, "content": _RESULT}
    return _render(template, [_USER, asking, result], _FUNCTION)


def _call_form(template: ChatTemplate) -> tuple[CallForm | None, str]:
    """A dict that is printed as Python's, or text that is quoted again, shows that the other form is wanted."""
    for text_arguments in (False, True):
        for empty_content, short_ids in ((True, False), (True, True), (False, False)):
            text = _render_call(template, form := CallForm(text_arguments, empty_content, short_ids))
            if _VALUE in text and _RESULT in text and f"{{'{_KEY}':'" not in text and f'\\"{_VALUE}' not in text:
                return form, text
    return None, ""


def _convention(call: str, offer: str) -> Convention | None:
    """By how the template writes a call, or else by how it tells the model to."""
    for word, placeholder in ((_NAME, "NAME"), (_KEY, "KEY"), (_VALUE, "VALUE"), (_ID, "ID")):
        call = call.replace(word, placeholder)
    if call:
        return next((convention for convention in CONVENTIONS if convention.sample in call), None)
    return Hermes() if '<tool_call>{"name":' in offer else None


def _probe(template: ChatTemplate) -> Dialect:
    offer = _render(template, [_USER], _FUNCTION)
    shows_tools = _NAME in offer
    form, call = _call_form(template)
    convention = _convention(call, offer) if shows_tools else Hermes()
    if form is None and convention is None:  # our own way of writing calls would contradict the template's
        form = CallForm(text_arguments=False, empty_content=False, short_ids=False)
    return Dialect(
        shows_tools=shows_tools,
        shows_system=_VALUE in _render(template, [{"role": "system", "content": _VALUE}, _USER]),
        needs_every_field=shows_tools and not _render(template, [_USER], {"name": _NAME}),
        call_form=form,
        convention=convention,
    )


def dialect_of(template: ChatTemplate) -> Dialect:
    if template not in _dialects:
        _dialects[template] = _probe(template)
    return _dialects[template]
