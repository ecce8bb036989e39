"""Chat templates, rendered as transformers renders them, in Jinja's sandbox."""

import json
import time
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn

from tokenloom import checks
from tokenloom.errors import ArgumentError

if TYPE_CHECKING:
    import jinja2


def _raise_exception(message: str) -> NoReturn:
    raise ArgumentError(f"The chat template rejected the messages: {message}")


def _to_json(value: object, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which models were not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _compile(source: str) -> "jinja2.Template":
    from jinja2 import ext, nodes, parser, sandbox

    class Generation(ext.Extension):
        """`{% generation %}` marks the assistant's text for training. It renders as its body."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: parser.Parser) -> nodes.Node:
            line = next(parser.stream).lineno
            return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_raise_exception, strftime_now=lambda format: time.strftime(format))
    return environment.from_string(source)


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
        try:
            return _compile(self._source)
        except Exception as error:
            raise ArgumentError(
                f"The chat template does not compile: {error}. Load the model with another chat_template, or send a "
                "plain prompt"
            ) from None

    def render(self, messages: Sequence[object], variables: Mapping[str, Any]) -> str:
        if "messages" in variables:
            raise ArgumentError("template_args cannot set 'messages': they are the prompt")
        plain = [_plain_message(index, message) for index, message in enumerate(messages)]
        context = {**self._special_tokens, "add_generation_prompt": True, "tools": None, "documents": None, **variables}
        try:
            return self._compiled.render(context, messages=plain)
        except ArgumentError:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            raise ArgumentError(
                f"The chat template failed on these messages: {type(error).__name__}: {error}"
            ) from None
