"""Calls with each argument between tags, such as Qwen3.5's `name><parameter=key>value</parameter>`.

A string is written bare, so in most of these only the tool's schema tells the number 7 from the string "7".
"""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

from tokenloom.chat.call_layout import CallLayout, Pieces, Tags, pieces
from tokenloom.chat.call_text import as_json
from tokenloom.chat.replies.argument_grammars import AnyOrderWriter, BareWriter, PythonWriter
from tokenloom.chat.replies.argument_values import copy_string, copy_typed
from tokenloom.chat.replies.notations.base import Notation, accept_all, markup_parts
from tokenloom.chat.replies.scanner import Parser, Scanner
from tokenloom.chat.replies.value_types import ValueSchema
from tokenloom.grammar import strings
from tokenloom.grammar.combining import Case
from tokenloom.grammar.lark import Lark, is_special, literal
from tokenloom.grammar.ranges import literal_regex

_CDATA, _CDATA_END = "<![CDATA[", "]]>"


class _Argument(NamedTuple):
    """An argument's markup. Whitespace beside a value is no part of it only as far as the template writes it."""

    tags: Tags
    not_in_key: str
    after_key: Pieces
    string_lead: str  # what stands right before a string
    other_lead: str
    closer: str

    @classmethod
    def of(cls, tags: Tags) -> Self:
        string, other, after_key = tags.before_string, tags.before_other, pieces("")
        if string == other:
            after_key, string = pieces(string), string[len(string.rstrip()) :]
            other = string
        return cls(tags, tags.before_string[0] + "\n", after_key, string, other, tags.after_value.lstrip())

    @property
    def states_type(self) -> bool:
        """Whether the markup says which values are strings, as DeepSeek V3.2's does."""
        return self.string_lead != self.other_lead


class _TagWriter(BareWriter):
    """Writes arguments as an object with no punctuation. A list or an object among them is JSON."""

    def __init__(self, markup: _Argument, lark: Lark, name: str, root: Mapping[str, Any]) -> None:
        super().__init__(lark, name, root)
        self._markup, self._nested = markup, (PythonWriter if markup.tags.python else AnyOrderWriter)(lark, name, root)
        parts = lark.parts(markup.tags.after_value)
        if is_special(parts[0]):  # llguidance fails if only a special token can follow a number at its bound
            self._end, self._after_end = "", f"({' '.join(parts)} | {literal(markup.tags.after_value)})"
        else:  # the closer's start shares the value's lexeme, since the lexer never goes back
            self._end, self._after_end = parts[0], " ".join(parts[1:])

    def value(self, part: object, path: str = "") -> str:
        return f"{super().value(part, path)} {self._after_end}" if path else super().value(part)

    def _string(self, case: Case) -> str:
        bare = self.text(case, self._markup.closer)
        if not self._markup.tags.cdata:
            return bare
        section = f"{literal(_CDATA)} {self.text(case, _CDATA_END)} {literal(_CDATA_END)}"
        return self.lark.terminal(f"({bare} & ~/{literal_regex(_CDATA)}(?s:.*)/) | {section}")

    def scalar(self, case: Case) -> str | None:
        if case["type"] != "string":
            text = super().scalar(case)
            return text and f"{literal(self._markup.other_lead)} ({text}) {self._end}"
        may_be_empty = not (self._markup.string_lead or self._end) and case.get("const", "") == ""
        if may_be_empty and strings.allows(case, ""):  # which a lexeme cannot be
            return None
        return f"{literal(self._markup.string_lead)} {self._string(case)} {self._end}"

    def compound(self, case: Case, path: str) -> str:
        if not path:
            return super().compound(case, path)
        if case["type"] == "string":
            return f"{self._string(case)}?"
        return f"{literal(self._markup.other_lead)} ({self._nested.compound(case, path)}) {self._end}"

    def key(self, case: Case) -> str:
        lark, markup = self.lark, self._markup
        key = f"({self.strings.content(case)} & /[^{literal_regex(markup.not_in_key)}]+/)"
        after = markup_parts(lark, markup.after_key)[1:]
        return lark.joined([*markup_parts(lark, (markup.tags.before_key,)), lark.terminal(key), *after])

    def mark(self, mark: str, gap_before: bool, gap_after: bool) -> str:
        return '""'

    def distinct_comma(self) -> str:
        return '""'


class TaggedCall(Notation):
    def __init__(self, layout: CallLayout) -> None:
        assert layout.tags
        self._markup = markup = _Argument.of(layout.tags)
        super().__init__(layout, [layout.tags.before_key, *markup.after_key, markup.closer])
        self._closers = (*self.frame.closer, *self.frame.section_closer)
        self._right_after_name = [layout.after_name + tag for tag in (layout.tags.before_key, *self._closers[:1])]
        self.writer = partial(_TagWriter, markup)

    def read(self, scan: Scanner) -> Parser[bool]:
        if not (name := (yield from self.read_name(scan))) or not (yield from accept_all(scan, self.after_name)):
            return False
        if not (self.after_name or (yield from scan.is_next(self._markup.tags.before_key, *self._closers))):
            return False
        scan.emit("call", name)
        scan.emit("arguments", "{")
        start, separator, arguments = scan.at, "", ValueSchema.of(scan.tools[name])
        while key := (yield from self._read_key(scan)):
            scan.emit("arguments", f"{separator}{as_json(key)}: ")
            if not (yield from self._read_value(scan, arguments.member(key))):
                return True
            start, separator = scan.at, ", "
        scan.go_back(start)
        if (yield from scan.is_next(*self._closers)):
            scan.emit("arguments", "}")
        return True

    def _read_key(self, scan: Scanner) -> Parser[str]:
        markup = self._markup
        if not (yield from scan.accept(markup.tags.before_key)):
            return ""
        key = yield from scan.take_while(lambda character: character not in markup.not_in_key)
        if markup.states_type:
            return key if (yield from scan.sees(markup.string_lead, markup.other_lead)) else ""
        return key if (yield from accept_all(scan, markup.after_key)) else ""

    def _read_value(self, scan: Scanner, expected: ValueSchema) -> Parser[bool]:
        markup, ends = self._markup, [self._markup.tags.after_value, self._markup.closer]
        scan.at += len(lead := (yield from scan.sees(*filter(None, (markup.string_lead, markup.other_lead)))))
        is_string = markup.states_type and lead == markup.string_lead
        if in_section := markup.tags.cdata and (yield from scan.sees(_CDATA)):
            scan.at, ends, is_string = scan.at + len(_CDATA), [_CDATA_END], True
        if expected.types == {"string"} or (is_string and expected.allows("string")):
            is_whole = yield from copy_string(scan, ends)
        else:
            is_whole = yield from copy_typed(scan, ends, expected)
        if in_section:
            yield from scan.accept(markup.closer)
        return is_whole

    def rule(self, lark: Lark, arguments: Mapping[str, str]) -> str:
        after = markup_parts(lark, self.after_name)
        return " | ".join(f"{lark.joined([*self.name_parts(name), *after])} {rule}" for name, rule in arguments.items())

    def openings(self, names: Collection[str]) -> Sequence[str]:
        return [] if self.after_name else [name + tag for name in names for tag in self._right_after_name]
