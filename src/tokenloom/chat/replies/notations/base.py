"""The interface of a notation, and what notations share: names and markup."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from tokenloom.chat.call_layout import CallLayout, Pieces, is_tag, pieces
from tokenloom.chat.replies.argument_grammars import WriterFactory
from tokenloom.chat.replies.scanner import Parser, Scanner
from tokenloom.grammar.lark import Lark, literal

# Kimi writes `functions.name:0`.
_NAMESPACE, _INDEX, _LAST_INDEX = re.compile(r"\w+\.\Z"), re.compile(r"\A:\d+"), re.compile(r":\d+\Z")


def accept_all(scan: Scanner, markup: Pieces) -> Parser[bool]:
    for piece in markup:
        if not (yield from scan.accept(piece)):
            return False
    return True


def markup_parts(lark: Lark, markup: Pieces) -> list[str]:
    """Returns the parts of markup for `Lark.joined`, with optional whitespace before each piece."""
    return [part for piece in markup for part in (lark.gap(), *lark.parts(piece))]


def markup_rule(lark: Lark, markup: Pieces) -> str:
    return lark.joined(markup_parts(lark, markup))


class Notation(ABC):
    """Reads one call, from the end of its opener to the start of its closer, and writes the grammar for that."""

    # As in `Convention`.
    unmistakable = True
    writer: WriterFactory | None = None

    def __init__(self, layout: CallLayout, own_markup: Sequence[str] = ()) -> None:
        found = _NAMESPACE.search(layout.start, 1)
        self._namespace = found[0] if found else ""
        self._is_indexed = _INDEX.match(layout.after_name) is not None
        self.after_name = pieces(_INDEX.sub("", layout.after_name))
        between = layout.between and layout.between.removesuffix(self._namespace)
        self.frame = replace(layout, start=layout.start.removesuffix(self._namespace), between=between).frame
        first, *markup = (piece for part in (*self.frame, self.after_name, own_markup) for piece in part)
        self.markers = tuple(dict.fromkeys([first, *filter(is_tag, markup)]))

    @abstractmethod
    def read(self, scan: Scanner) -> Parser[bool]:
        """Reads a call. Returns False, having emitted nothing, if there is none."""

    @abstractmethod
    def rule(self, lark: Lark, arguments: Mapping[str, str]) -> str:
        """Returns Lark for a call, given each tool's name and the Lark for its arguments."""

    @abstractmethod
    def openings(self, names: Collection[str]) -> Sequence[str]:
        """Returns the starts of calls that can be recognised with no markup before them."""

    def read_name(self, scan: Scanner) -> Parser[str]:
        """Returns the name of a tool, or "" if another word comes next."""
        yield from scan.skip_spaces()
        word = yield from scan.take_while(lambda character: character.isalnum() or character in "_.:/-")
        bare = word.removeprefix(self._namespace)
        names = [_LAST_INDEX.sub("", bare), bare] if self._is_indexed else [bare]
        return next((name for name in names if name in scan.tools), "")

    def name_parts(self, name: str) -> list[str]:
        """Returns the parts of a name for `Lark.joined`."""
        return [literal(self._namespace + name), *["/:[0-9]{1,6}/"] * self._is_indexed]
