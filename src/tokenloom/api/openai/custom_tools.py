"""Free-form (`custom`) tools. Models know only functions, so one is shown as a function of one string."""

import json
import re
from dataclasses import dataclass
from typing import Any, Self

from tokenloom.api.fields import Fields
from tokenloom.chat.call_text import as_json
from tokenloom.chat.conversation import Call
from tokenloom.grammar.grammars import MAX_CHARACTERS
from tokenloom.inputs import checks

_OPENING = re.compile(r'\s*\{\s*"[^"]*"\s*:\s*"')
_WHOLE_CHARACTERS = re.compile(
    r'(?:[^"\\]+|\\["\\/bfnrt]|\\u(?:d[89ab][\da-f]{2}\\ud[c-f][\da-f]{2}|(?!d[89a-f])[\da-f]{4}))*+', re.I | re.A
)


@dataclass(frozen=True, slots=True)
class InputFormat:
    """What a free-form tool takes. `pattern` constrains it, and `lark` is checked afterwards if that is not enough."""

    description: str = "The tool's whole input, as plain text."
    pattern: str | None = None
    lark: str | None = None

    @classmethod
    def read(cls, format: Fields, tool: str) -> Self:
        """Reads a tool's `format`. Only Chat Completions nests the grammar."""
        if format.kind(("text", "grammar"), "text") == "text":
            return cls()
        from tokenloom.grammar import lark_patterns

        holder = format.inner("grammar") if format.get("grammar") is not None else format
        syntax = holder.need("syntax", checks.one_of, ("lark", "regex"))
        if len(text := holder.need("definition", checks.text)) > MAX_CHARACTERS:
            holder.refuse("definition", f"has {len(text)} characters, over the limit of {MAX_CHARACTERS}")
        if syntax == "regex":
            return cls(f"Text that matches this regex: {text}", lark_patterns.from_regex(text).regex)
        pattern = lark_patterns.from_lark(f"The grammar of {tool}", text)
        return cls(f"Text in this Lark grammar:\n{text}", pattern.regex, None if pattern.is_exact else text)

    @property
    def shown(self) -> dict[str, Any]:
        return _parameters(description=self.description)

    @property
    def enforced(self) -> dict[str, Any]:
        return (_parameters(pattern=self.pattern) if self.pattern else _parameters()) | {"additionalProperties": False}

    def allows(self, text: str) -> bool:
        from tokenloom.grammar.lark_patterns import fits

        return self.lark is None or fits(self.lark, text)


def _parameters(**keywords: str) -> dict[str, Any]:
    return {"type": "object", "properties": {"input": {"type": "string", **keywords}}, "required": ["input"]}


def custom_call(name: str, text: str, id: str) -> Call:
    """Gives an earlier call of a free-form tool as the model wrote it."""
    return Call(name, as_json({"input": text}), {"input": text}, id)


class InputDecoder:
    """Takes a free-form call's JSON arguments as they arrive, and returns the text of their one string."""

    def __init__(self) -> None:
        self._held = ""
        self._is_open = False

    def feed(self, arguments: str) -> str:
        self._held += arguments
        if not self._is_open:
            if not (opening := _OPENING.match(self._held)):
                return ""
            self._held, self._is_open = self._held[opening.end() :], True
        whole = _WHOLE_CHARACTERS.match(self._held)
        assert whole
        self._held = self._held[whole.end() :]
        return str(json.loads(f'"{whole[0]}"', strict=False))
