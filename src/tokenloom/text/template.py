"""Chat templates, rendered as transformers renders them, in Jinja's sandbox."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tokenloom import checks
from tokenloom.errors import ArgumentError

if TYPE_CHECKING:
    import jinja2

MAX_SOURCE_CHARACTERS = 200_000


def _plain_message(index: int, message: object) -> dict[str, Any]:
    """Most templates take content only as a string, so a list of text parts is joined."""
    name = f"message {index}"
    if not isinstance(message, Mapping):
        checks.refuse(name, message, "a dict with a role and content")
    checks.text(f"the role of {name}", message.get("role"))
    content = message.get("content")
    if isinstance(content, list | tuple):
        for part in content:
            if not isinstance(part, Mapping) or part.get("type") != "text":
                checks.refuse(f"a part of {name}", part, "text, as {'type': 'text', 'text': ...}")
        content = "".join(checks.text(f"the text of {name}", part.get("text")) for part in content)
    elif content is None and message.get("tool_calls"):
        return dict(message)
    return {**message, "content": checks.text(f"the content of {name}", content)}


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
            raise ArgumentError(
                f"The chat template does not compile: {error}. Load the model with another chat_template, or send a "
                "plain prompt"
            ) from None

    def render(self, messages: Sequence[object], variables: Mapping[str, Any]) -> str:
        from tokenloom.text.template_sandbox import render

        if "messages" in variables:
            raise ArgumentError("template_args cannot set 'messages': they are the prompt")
        plain = [_plain_message(index, message) for index, message in enumerate(messages)]
        context = {**self._special_tokens, "add_generation_prompt": True, "tools": None, "documents": None, **variables}
        try:
            return render(self._compiled, {**context, "messages": plain})
        except ArgumentError:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            raise ArgumentError(
                f"The chat template failed on these messages: {type(error).__name__}: {error}"
            ) from None
