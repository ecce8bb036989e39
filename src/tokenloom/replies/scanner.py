"""Reads text that is still arriving.

A parser is a generator that yields when it needs more. It never learns where the text was cut, so the cuts cannot
change what it finds.
"""

from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypeVar

_T = TypeVar("_T")
Reading: TypeAlias = Generator[None, None, _T]
Kind: TypeAlias = Literal["text", "reasoning", "call", "arguments"]  # a "call" is its name, and starts it


class Scanner:
    """A parser goes back by setting `at`, and reports with `emit`. `names` has each callable tool's schema."""

    def __init__(self, names: Mapping[str, Mapping[str, Any]]) -> None:
        self.names = names
        self.text = ""
        self.at = 0
        self.ended = False
        self.calls = 0
        self.found: list[tuple[Kind, str]] = []

    def emit(self, kind: Kind, text: str) -> None:
        self.calls += kind == "call"
        if text:
            self.found.append((kind, text))

    def since(self, start: int) -> str:
        return self.text[start : self.at]

    def peek(self) -> Reading[str]:
        """The next character, or "" at the end."""
        while self.at == len(self.text) and not self.ended:
            yield
        return self.text[self.at : self.at + 1]

    def take(self) -> Reading[str]:
        character = yield from self.peek()
        self.at += len(character)
        return character

    def sees(self, *markers: str) -> Reading[str]:
        """The marker that comes next, or ""."""
        for marker in markers:
            while marker.startswith(ahead := self.text[self.at : self.at + len(marker)]):
                if ahead == marker:
                    return marker
                if self.ended:
                    break
                yield
        return ""

    def take_while(self, wanted: Callable[[str], bool]) -> Reading[str]:
        start = self.at
        while (character := (yield from self.peek())) and wanted(character):
            self.at += 1
        return self.since(start)

    def take_until(self, markers: Sequence[str]) -> Reading[str]:
        start = self.at
        while not (yield from self.sees(*markers)) and (yield from self.take()):
            pass
        return self.since(start)

    def skip_spaces(self) -> Reading[str]:
        return self.take_while(str.isspace)

    def accept(self, marker: str) -> Reading[bool]:
        """Passes whitespace and the marker, or nothing."""
        start = self.at
        yield from self.skip_spaces()
        found = yield from self.sees(marker)
        self.at = self.at + len(marker) if found else start
        return bool(found)

    def copy_until(self, kind: Kind, markers: Sequence[str]) -> Reading[None]:
        """Stops before the whitespace that comes before a marker or the end."""
        while True:
            start = self.at
            yield from self.skip_spaces()
            if (yield from self.sees(*markers)) or not (yield from self.take()):
                self.at = start
                return
            self.emit(kind, self.since(start))

    def copy_rest(self) -> Reading[None]:
        while (yield from self.peek()):
            self.emit("text", self.text[self.at :])
            self.at = len(self.text)
