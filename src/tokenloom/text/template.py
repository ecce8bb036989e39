"""Chat templates, rendered as transformers renders them, in Jinja's sandbox."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tokenloom import checks
from tokenloom.errors import ArgumentError
from tokenloom.text.messages import plain_data, plain_message

if TYPE_CHECKING:
    from datetime import datetime

    import jinja2

MAX_SOURCE_CHARACTERS = 200_000

_CONTINUE = "continue_final_message"
_CUT_HERE = "\ue000the message goes on here\ue000"
# Transformers takes these beside the variables, for itself.
_NOT_VARIABLES = ("chat_template", "max_length", "padding", "return_dict", "return_tensors", "tokenize", "truncation")


class ChatTemplate:
    """Compiles at first use, so that a broken template spoils nothing but chat."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self._source = source
        self._special_tokens = special_tokens
        self.now: datetime | None = None  # the time that it is told, if not the real one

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

    @property
    def has_channels(self) -> bool:
        """As gpt-oss's and Gemma 4's do. Their markers are hidden, so a reply that was not split could not be read."""
        return self.mentions("<|channel|>") or self.mentions("<|channel>")

    def mentions(self, text: str) -> bool:
        return text in self._source

    def render(self, messages: Sequence[object], template_args: Mapping[str, Any]) -> str:
        if "messages" in template_args:
            raise ArgumentError("template_args cannot set 'messages': they are the prompt")
        for name in _NOT_VARIABLES:
            if name in template_args and name not in self._source:
                raise ArgumentError(f"template_args holds the template's variables, and {name!r} is not one of them")
        plain = [plain_message(index, message) for index, message in enumerate(messages)]
        for message in plain:
            if message["role"] == "developer" and not re.search("[\"']developer[\"']", self._source):
                message["role"] = "system"
        variables = plain_data("template_args", template_args)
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
        from tokenloom.text.template_sandbox import clock, render

        context = {**self._special_tokens, "tools": None, "documents": None, **variables, "messages": messages}
        if self.now:
            context.setdefault("strftime_now", clock(self.now))
        try:
            return render(self._compiled, context)
        except ArgumentError:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            raise ArgumentError(
                f"The chat template failed on these messages: {type(error).__name__}: {error!s:.500}"
            ) from None
