"""Thinking: the marked section at the start of a reply, how it is read, and its grammar."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from tokenloom.chat.replies.scanner import CopyText, Parser, Scanner
from tokenloom.grammar.lark import Lark, is_special
from tokenloom.grammar.ranges import literal_regex
from tokenloom.text.codec import Codec
from tokenloom.text.control_tokens import THINKING, THINKING_LABELS

_GAP = 2  # newlines between the thinking and the answer
_LONGEST_OPENING = 32  # tokens


@dataclass(frozen=True, slots=True)
class ThinkingSection:
    opener: str
    closer: str
    opened: bool  # by the prompt
    expected: bool  # a constraint leaves room for it
    begun: bool  # the prompt holds some of it, so the reply's first space is part of it
    may_break_line: bool = False  # before the opener, as GLM does, whose prompt ends with its role

    def read(self, scan: Scanner, copy_text: CopyText) -> Parser[None]:
        scan.closer = self.closer if self.opened else ""
        if not self.begun:
            if (yield from scan.accept(self.opener)):
                if label := THINKING_LABELS.get(self.opener):
                    yield from scan.accept(label)
            elif not self.opened:
                return
            scan.closer = self.closer
            yield from scan.skip_spaces()
        yield from copy_text(scan, "reasoning", [self.closer])
        scan.closer = ""
        if not (yield from scan.accept(self.closer)):
            yield from scan.skip_spaces()
        for _ in range(_GAP):
            scan.at += len((yield from scan.sees("\n")))

    def opening(self) -> str:
        """Returns a regex for the start of text that would be read as thinking."""
        return rf"\s*{literal_regex(self.opener)}"

    @property
    def _line_break(self) -> list[str]:
        return ['"\\n"?'] * self.may_break_line

    def rule(self, lark: Lark, mentions: Sequence[str], is_free: bool) -> str:
        """Returns Lark for thinking and its end. It may hold the markers in `mentions`, even as special tokens.

        If the answer `is_free`, its lexeme would take a line break before the opener, so the opener's takes that too.
        """
        text, gap = lark.text_without(self.closer), f"/\\n{{1,{_GAP}}}/?"
        before = lark.mentions(text, mentions)
        if self.opened:
            return f"{before} {lark.through(text, self.closer)} {gap}"
        opener = [*self._line_break * is_free, *lark.parts(self.opener)]
        if before:
            thinking = f"{lark.joined(opener)} {before} {lark.through(text, self.closer)}"
        else:
            thinking = lark.between(opener, text, self.closer)
        return f"({' '.join([*self._line_break * (not is_free), thinking, gap])})?"

    def unclosed_rule(self, lark: Lark, mentions: Sequence[str]) -> str:
        """Returns Lark for a reply that is all thinking, with no closing marker."""
        text = lark.text_without(self.closer)
        opener = [] if self.opened else [*self._line_break, *lark.parts(self.opener)]
        if (before := lark.mentions(text, mentions)) or not opener or any(map(is_special, opener)):
            return f"{lark.joined(opener)} {before} {text}?"
        return lark.joined([*opener, text])


def find_thinking(
    codec: Codec, with_tools: bool, prompt: Sequence[int], new_turn: bool, begun: str
) -> ThinkingSection | None:
    """Finds a model's thinking markers, and their state after `prompt`. None if the continued text `begun` is past it.

    In a `new_turn` only the template can have opened it: a marker further back is one that a message mentions.
    """
    template = (codec.tool_template if with_tools else codec.template) or ""
    known = [pair for pair in THINKING if any(marker in template for marker in pair)]
    known += [pair for pair in THINKING if codec.token_to_id(pair[1]) is not None]
    opener, closer = (known or THINKING)[0]
    opening, begun = opener + THINKING_LABELS.get(opener, ""), begun.strip()
    ends = codec.special_ids - {codec.token_to_id(opener), codec.token_to_id(closer)}
    turn = [*takewhile(lambda id: id not in ends, reversed(prompt[-_LONGEST_OPENING:] if new_turn else prompt))][::-1]
    text = b"".join(codec.bytes[id] for id in turn).decode(errors="replace")
    tail = text.rstrip()
    if new_turn:
        opened = tail.endswith(opening)
    elif begun:
        before = tail.removesuffix(begun).rstrip()
        if not (opened := closer not in begun and (begun.startswith(opener) or before.endswith(opening))):
            return None
    else:
        opened = tail.rfind(opener) > tail.rfind(closer)
    expected = opened or (bool(known) and not tail.endswith(closer))
    is_begun = opened and not tail.endswith((opener, opening))
    return ThinkingSection(opener, closer, opened, expected, is_begun, may_break_line=text == tail)
