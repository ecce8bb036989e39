"""The convention of any `CallLayout`: the markup around calls is read here, and each call by its notation."""

from collections.abc import Collection, Mapping, Sequence

from tokenloom.chat.call_layout import CallLayout, Pieces, Style, is_tag
from tokenloom.chat.replies.conventions.base import Convention
from tokenloom.chat.replies.notations.base import Notation, accept_all, markup_rule
from tokenloom.chat.replies.scanner import Parser, Scanner
from tokenloom.grammar.lark import Lark


class LearntCalls(Convention):
    """A call needs its openers. Its closers and separators may be left out."""

    def __init__(self, layout: CallLayout, notation: Notation) -> None:
        self._notation, self._frame, self._is_single = notation, notation.frame, layout.between is None
        first, *lead = (*self._frame.section_opener, *self._frame.opener)
        self._lead = tuple(lead)  # what stands between the first marker and the first call
        self._first_ends_turn = first == layout.turn_end  # as in GigaChat 3, where a call is a turn of its own
        self.markers = notation.markers
        closers = (*self._frame.closer, *self._frame.section_closer)
        self.closer = closers[-1] if closers and is_tag(closers[-1]) else None
        self.ends = (layout.calls_end,) if layout.calls_end else ()
        self.echoes = layout.style is Style.PYTHON
        self.unmistakable, self.writer = notation.unmistakable, notation.writer

    def openings(self, names: Collection[str]) -> Sequence[str]:
        calls = self._notation.openings(names)
        if self._lead == ("[",):
            return [*(f"[{gap}{call}" for gap in ("", " ") for call in calls), "[\n"]
        return self._lead[:1] or calls

    def barriers(self, ends: Sequence[str]) -> Sequence[str]:
        return [*ends, self.markers[0], *(() if self._frame.section_opener else self._lead[:1])]

    def read_calls(self, scan: Scanner) -> Parser[bool]:
        frame = self._frame
        if self._first_ends_turn and (yield from scan.is_at_end()):
            yield from scan.skip_spaces()
            return True
        if not (yield from self._read_call(scan, self._lead)):
            return False
        while frame.section_opener:
            start, scan.starved = scan.at, False
            yield from accept_all(scan, frame.separator)
            if not (yield from self._read_call(scan, frame.opener)):
                scan.go_back(start)
                break
        yield from _read_closers(scan, frame.section_closer)
        return True

    def _read_call(self, scan: Scanner, opener: Pieces) -> Parser[bool]:
        if not ((yield from accept_all(scan, opener)) and (yield from self._notation.read(scan))):
            return False
        yield from _read_closers(scan, self._frame.closer)
        return True

    def rule(self, lark: Lark, arguments: Mapping[str, str], parallel: bool) -> str:
        frame, parallel = self._frame, parallel and not self._is_single
        call = lark.rule(f"({self._notation.rule(lark, arguments)}) {markup_rule(lark, frame.closer)}")
        first = f"{markup_rule(lark, self._lead)} {call}"
        if not frame.section_opener:
            return self.repeated(lark, first, parallel)
        more = f"({markup_rule(lark, frame.separator + frame.opener)} {call})*" if parallel else ""
        return f"{first} {more} {markup_rule(lark, frame.section_closer)}"

    def free_rule(self, lark: Lark, arguments: Mapping[str, str], parallel: bool, *not_opening: str) -> str:
        rule = super().free_rule(lark, arguments, parallel, *not_opening)
        if not self._first_ends_turn:
            return rule
        return (
            f"{rule} | {lark.through(lark.text_without(self.markers[0], *not_opening), self.markers[0])} {lark.gap()}"
        )


def _read_closers(scan: Scanner, closers: Pieces) -> Parser[None]:
    """Consumes those of the closers that are there, even after a brace too many."""
    for closer in closers:
        start, scan.starved = scan.at, False
        if not closer.startswith("}"):
            yield from scan.take_while(lambda character: character == "}" or character.isspace())
        if not (yield from scan.accept(closer)):
            scan.go_back(start)
