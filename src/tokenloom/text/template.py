"""Chat templates, rendered as transformers renders them, in Jinja's sandbox."""

import numbers
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tokenloom import checks
from tokenloom.errors import ArgumentError

if TYPE_CHECKING:
    import jinja2

MAX_SOURCE_CHARACTERS = 200_000
MAX_NESTING = 32

_REASONING = ("reasoning_content", "thinking", "reasoning")
_CONTINUE = "continue_final_message"
_CUT_HERE = "\ue000the message goes on here\ue000"
# Transformers takes these beside the variables, for itself.
_NOT_VARIABLES = ("chat_template", "max_length", "padding", "return_dict", "return_tensors", "tokenize", "truncation")


def _data(name: str, value: object, depth: int = 0) -> Any:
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
        return {_data(name, key, depth + 1): _data(name, item, depth + 1) for key, item in value.items()}
    if not isinstance(value, list | tuple):
        checks.refuse(f"each value in {name}", value, "text, a number, a boolean, None, a list or a dict")
    items = [_data(name, item, depth + 1) for item in value]
    return items if isinstance(value, list) else tuple(items)


def _plain_message(index: int, given: object) -> dict[str, Any]:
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
                checks.refuse(f"a part of {name}", part, "text, as {'type': 'text', 'text': ...}")
        message["content"] = "".join(checks.text(f"the text of {name}", part.get("text")) for part in content)
    elif content is not None or not message.get("tool_calls"):
        checks.text(f"the content of {name}", content)
    if reasoning := [message[key] for key in _REASONING if key in message]:
        message = {"thinking": reasoning[0], **message, "reasoning_content": reasoning[0]}
    return dict(_data(name, message))


class ChatTemplate:
    """Compiles at first use, so that a broken template spoils nothing but chat."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self._source = source
        self._special_tokens = special_tokens

    @cached_property
    def _compiled(self) -> "jinja2.Template":
        from tokenloom.text.template_sandbox import compile_template

        try:
            if len(self._source) > MAX_SOURCE_CHARACTERS:
                raise ValueError(f"it has {len(self._source)} characters, and the limit is {MAX_SOURCE_CHARACTERS}")
            return compile_template(self._source)
        except ArgumentError:
            raise
        except Exception as error:
            problem = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
            raise ArgumentError(
                f"The chat template does not compile: {problem:.500}. Load the model with another chat_template, or "
                "send a plain prompt"
            ) from None

    def render(self, messages: Sequence[object], template_args: Mapping[str, Any]) -> str:
        if "messages" in template_args:
            raise ArgumentError("template_args cannot set 'messages': they are the prompt")
        for name in _NOT_VARIABLES:
            if name in template_args and name not in self._source:
                raise ArgumentError(f"template_args holds the template's variables, and {name!r} is not one of them")
        plain = [_plain_message(index, message) for index, message in enumerate(messages)]
        variables = _data("template_args", template_args)
        if not checks.boolean(_CONTINUE, variables.pop(_CONTINUE, False)):
            return self._run(plain, {"add_generation_prompt": True, **variables})
        if variables.get("add_generation_prompt"):
            raise ArgumentError(f"{_CONTINUE} extends the last message and add_generation_prompt starts one. Set one")
        return self._run_open_ended(plain, {"add_generation_prompt": False, **variables})

    def _run_open_ended(self, messages: list[dict[str, Any]], variables: Mapping[str, Any]) -> str:
        content = checks.text("the content of the message to continue", messages[-1].get("content"))
        text = self._run([*messages[:-1], {**messages[-1], "content": f"{content}{_CUT_HERE} "}], variables)
        before, found, after = text.rpartition(_CUT_HERE)
        if not found or content.strip() not in before:
            raise ArgumentError(f"{_CONTINUE} is set, but the chat template drops or rewrites the last message")
        return before if after.startswith(" ") else before.rstrip()  # a template that trims would have trimmed it

    def _run(self, messages: list[dict[str, Any]], variables: Mapping[str, Any]) -> str:
        from tokenloom.text.template_sandbox import render

        context = {**self._special_tokens, "tools": None, "documents": None, **variables, "messages": messages}
        try:
            return render(self._compiled, context)
        except ArgumentError:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            raise ArgumentError(
                f"The chat template failed on these messages: {type(error).__name__}: {error!s:.500}"
            ) from None
