"""Thinking: a marked stretch at the start of a reply."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from tokenloom.replies.lark import Lark, escape
from tokenloom.replies.scanner import Reading, Scanner
from tokenloom.text.codec import Codec

MARKERS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel>", "<channel|>"))
_LABELS = {"<|channel>": "thought"}  # ordinary text that follows the opener
_GAP = 2  # newlines between the thinking and the answer


@dataclass(frozen=True, slots=True)
class Thinking:
    opener: str
    closer: str
    opened: bool  # by the prompt
    expected: bool  # a constraint leaves room for it

    def read(self, scan: Scanner) -> Reading[None]:
        if (yield from scan.accept(self.opener)):
            yield from scan.accept(_LABELS.get(self.opener, ""))
        elif not self.opened:
            return
        yield from scan.skip_spaces()
        yield from scan.copy_until("reasoning", [self.closer])
        if not (yield from scan.accept(self.closer)):
            yield from scan.skip_spaces()
        for _ in range(_GAP):
            scan.at += len((yield from scan.sees("\n")))

    def opening(self) -> str:
        """A pattern for text that would be read as thinking."""
        return rf"\s*{escape(self.opener)}"

    def rule(self, lark: Lark) -> str:
        text, gap = lark.text_without(self.closer), f"/\\n{{1,{_GAP}}}/?"
        if self.opened:
            return f"{lark.through(text, self.closer)} {gap}"
        return f"({lark.between(self.opener, text, self.closer)} {gap})?"


def find_thinking(codec: Codec, with_tools: bool, prompt: Sequence[int], new_turn: bool) -> Thinking:
    """In a `new_turn` only the template can have opened it: a marker further back is one that a message mentions."""
    template = codec.chat_template(with_tools) if with_tools or codec.template else None
    known = [pair for pair in MARKERS if template and any(map(template.mentions, pair))]
    known += [pair for pair in MARKERS if codec.token_to_id(pair[1]) is not None]
    opener, closer = (known or MARKERS)[0]
    ends = codec.special_ids - {codec.token_to_id(opener), codec.token_to_id(closer)}
    turn = [*takewhile(lambda id: id not in ends, reversed(prompt[-16:] if new_turn else prompt))][::-1]
    tail = b"".join(codec.bytes[id] for id in turn).decode(errors="replace").rstrip()
    opened = tail.endswith(opener + _LABELS.get(opener, "")) if new_turn else tail.rfind(opener) > tail.rfind(closer)
    return Thinking(opener, closer, opened, expected=opened or (bool(known) and not tail.endswith(closer)))
