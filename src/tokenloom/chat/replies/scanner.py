"""A scanner for parsing text that is still arriving.

A parser is a generator that yields when it needs more. It never learns where the text was split, so the splits cannot
change what it finds.
"""

import re
from collections.abc import Callable, Generator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any, Literal, Self, TypeAlias, TypeVar

from tokenloom.chat.replies.fences import abridged

_WORD = re.compile(r"\w\w", re.ASCII)
_T = TypeVar("_T")
Parser: TypeAlias = Generator[None, None, _T]
Kind: TypeAlias = Literal["text", "reasoning", "call", "arguments"]  # a "call" is its name, and starts it


@dataclass(slots=True)
class ReplyBuffer:
    """The reply's text so far. `cut` says that a limit ended it, so that its end may fall anywhere."""

    text: str = ""
    ended: bool = False
    cut: bool = False

    def append(self, characters: str) -> None:
        text, self.text = self.text, ""
        text += characters  # CPython extends a string without copying it only if a local name alone holds it
        self.text = text


class Scanner:
    """A position in a reply. A parser goes back by setting `at`, and reports with `emit`. `tools` has their schemas.

    If the reply is cut, or ends within a call, and a marker is half written, the scanner takes it to end before that.
    """

    def __init__(self, tools: Mapping[str, Mapping[str, Any]], buffer: ReplyBuffer) -> None:
        self.tools = tools
        self.at = 0
        self.calls = 0
        self.found: list[tuple[Kind, str]] = []
        self.starved = False  # set when a parser wants more than the whole reply holds
        self.said = ""  # the answer's text since its start, or since the last call, `abridged`
        self.given = 0  # characters at the start that came from the prompt, and are not emitted as text
        self.closer = ""  # while the reply is in its thinking, the text that would end that
        self._buffer = buffer
        self._end: int | None = None

    @property
    def text(self) -> str:
        return self._buffer.text if self._end is None else self._buffer.text[: self._end]

    @property
    def cut(self) -> bool:
        return self._buffer.cut

    @property
    def _drops_halves(self) -> bool:
        return self.cut or (self.calls > 0 and not self.said)

    def fork(self) -> Self:
        """Returns a scanner at the same place, which reads and emits without changing this one."""
        other = copy(self)
        other.found = []
        return other

    def emit(self, kind: Kind, text: str) -> None:
        if kind == "call":
            self.calls, self.said, self.given = self.calls + 1, "", 0
        elif kind == "text":
            text, self.given = text[self.given :], max(0, self.given - len(text))
            self.said = abridged(self.said + text)
        if text:
            self.found.append((kind, text))

    def since(self, start: int) -> str:
        return self.text[start : self.at]

    def peek(self) -> Parser[str]:
        """Returns the next character, or "" at the end of the reply."""
        while self.at == len(self.text):
            if self._buffer.ended:
                self.starved = True
                break
            yield
        return self.text[self.at : self.at + 1]

    def take(self) -> Parser[str]:
        character = yield from self.peek()
        self.at += len(character)
        return character

    def _compare(self, markers: Sequence[str]) -> Parser[tuple[str, str]]:
        """Returns the marker that comes next, and failing that the start of one that the reply ends with."""
        first, half = (yield from self.peek()), ""
        for marker in markers:
            while marker[:1] == first and marker.startswith(ahead := self.text[self.at : self.at + len(marker)]):
                if ahead == marker:
                    return marker, ""
                if self._buffer.ended:
                    self.starved, half = True, ahead
                    break
                yield
        return "", half

    def sees(self, *markers: str) -> Parser[str]:
        """Returns the marker that comes next, or "", without consuming it."""
        marker, half = yield from self._compare(markers)
        if half and self._drops_halves:
            self._end = self.at
        return marker

    def sees_opening(self, openings: Sequence[str]) -> Parser[bool]:
        """Like `sees`, for what may be ordinary words: one inside a word does not count, and cut letters are kept."""
        yield from self.peek()
        if not openings or (self.at and _WORD.fullmatch(self.text, self.at - 1, self.at + 1)):
            return False
        opening, half = yield from self._compare(openings)
        if self.cut and ("<" in half or "[" in half):
            self._end = self.at
        return bool(opening)

    def take_while(self, wanted: Callable[[str], bool]) -> Parser[str]:
        start = self.at
        while (character := (yield from self.peek())) and wanted(character):
            self.at += 1
        return self.since(start)

    def take_until(self, markers: Sequence[str]) -> Parser[str]:
        start = self.at
        while not (yield from self.sees(*markers)) and (yield from self.take()):
            pass
        return self.since(start)

    def skip_spaces(self) -> Parser[str]:
        return self.take_while(str.isspace)

    def back_over_spaces(self) -> None:
        while self.text[self.at - 1 : self.at].isspace():
            self.at -= 1

    def is_at_end(self) -> Parser[bool]:
        """Whether the rest of the reply is only whitespace."""
        ahead = self.fork()
        yield from ahead.skip_spaces()
        return not (yield from ahead.peek())

    def is_next(self, *markers: str) -> Parser[bool]:
        """Whether one of the markers comes next, perhaps after whitespace. Nothing is consumed."""
        start = self.at
        yield from self.skip_spaces()
        found = yield from self.sees(*markers)
        self.at = start
        return bool(found)

    def accept(self, marker: str) -> Parser[bool]:
        """Consumes whitespace and the marker if that comes next, and otherwise nothing."""
        start = self.at
        yield from self.skip_spaces()
        found = yield from self.sees(marker)
        self.at = self.at + len(marker) if found else start
        return bool(found)

    def go_back(self, start: int) -> None:
        """Leaves what was read since `start` to be read as text, unless it is markup that the end broke off."""
        if self.starved and self._drops_halves:
            self._end = start
        self.at = start

    def copy_until(self, kind: Kind, markers: Sequence[str], openings: Sequence[str] = ()) -> Parser[None]:
        """Emits text as `kind`, and stops at the whitespace before a marker, an opening or the end."""
        while True:
            start = self.at
            yield from self.skip_spaces()
            is_there = (yield from self.sees(*markers)) or (yield from self.sees_opening(openings))
            if is_there or not (yield from self.take()):
                self.at = start
                return
            self.emit(kind, self.since(start))

    def copy_rest(self) -> Parser[None]:
        while (yield from self.peek()):
            self.emit("text", self.text[self.at :])
            self.at = len(self.text)

    def skip_rest(self) -> Parser[None]:
        while (yield from self.peek()):
            self.at = len(self.text)


# Copies thinking or an answer up to one of some markers: `Scanner.copy_until`, or a function that finds calls too.
CopyText: TypeAlias = Callable[[Scanner, Kind, Sequence[str]], Parser[None]]
