"""Chat templates, rendered as transformers renders them, in Jinja's sandbox."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tokenloom.chat.sandbox.budget import UnusableTemplateError
from tokenloom.errors import ArgumentError

if TYPE_CHECKING:
    from datetime import datetime

    import jinja2

MAX_SOURCE_CHARACTERS = 200_000


class FailedTemplateError(ArgumentError):
    """A template met data that it was not written for, and did not say so itself."""


class ChatTemplate:
    """Compiles at first use, so that a broken template spoils nothing but chat."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self.source = source
        self._special_tokens = special_tokens
        self.now: datetime | None = None  # the time that it is told, if not the real one

    @cached_property
    def _compiled(self) -> "jinja2.Template":
        from tokenloom.chat.sandbox.environment import compile_template

        try:
            if len(self.source) > MAX_SOURCE_CHARACTERS:
                raise ValueError(f"it has {len(self.source)} characters, and the limit is {MAX_SOURCE_CHARACTERS}")
            return compile_template(self.source)
        except ArgumentError:
            raise
        except Exception as error:
            problem = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
            raise UnusableTemplateError(
                f"The chat template does not compile: {problem:.500}. "
                "Load the model with another <opt:chat_template>, or "
                "send a plain prompt"
            ) from None

    def mentions(self, text: str) -> bool:
        return text in self.source

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        """Runs the template on plain data, just as it is given."""
        from tokenloom.chat.sandbox.environment import clock, render

        context = {**self._special_tokens, "tools": None, "documents": None, **variables, "messages": messages}
        if self.now:
            context.setdefault("strftime_now", clock(self.now))
        try:
            return render(self._compiled, context)
        except ArgumentError:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            raise FailedTemplateError(
                f"The chat template failed on these messages: {type(error).__name__}: {error!s:.500}"
            ) from None
