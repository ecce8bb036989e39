"""Chat templates, rendered as transformers renders them, in Jinja's sandbox."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tokenloom.chat.call_text import as_json
from tokenloom.chat.sandbox.errors import RejectedMessagesError, UnusableTemplateError
from tokenloom.errors import ArgumentError

if TYPE_CHECKING:
    import jinja2

MAX_SOURCE_CHARACTERS = 200_000


class ChatTemplate:
    """A chat template, compiled at first use so that a broken one spoils nothing but chat."""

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
                "Load the model with another <opt:chat_template>, or send a plain prompt"
            ) from None

    def mentions(self, text: str) -> bool:
        return text in self.source

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        """Runs the template on plain data. If it fails, it runs again with the variables that llama.cpp would add.

        Hermes's loops over `tools` even with none, and FireFunction's wants them as text, with the date. No probe can
        tell beforehand, since a template may read these only for some messages.
        """
        from tokenloom.chat.sandbox.environment import clock, render

        context = {**self._special_tokens, "tools": None, "documents": None, **variables, "messages": messages}
        if self.now:
            context.setdefault("strftime_now", clock(self.now))
        for is_retry in (False, True):
            try:
                return render(self._compiled, self._with_extras(context) if is_retry else context)
            except ArgumentError:
                raise
            except Exception as error:  # a template is a program, and can fail in any way
                problem = f"{type(error).__name__}: {error!s:.500}"
        raise RejectedMessagesError(f"The chat template failed on these messages: {problem}")

    def _with_extras(self, context: Mapping[str, Any]) -> dict[str, Any]:
        tools, now = context["tools"] or [], self.now or datetime.now()
        return {"functions": as_json(tools), "datetime": f"{now:%b %d %Y}", **context, "tools": tools}
