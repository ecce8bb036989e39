"""Keeps a reply from repeating an item of a `uniqueItems` array, or a key that `minProperties` counts.

A grammar cannot compare two values. It marks the commas of such arrays and objects, and from each we follow the next
item for as long as it spells an earlier one.
"""

import json
import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from tokenloom.errors import GenerationError
from tokenloom.grammar.json_grammar import DISTINCT

if TYPE_CHECKING:
    from llguidance import LLMatcher

_ESCAPE = rb"\\u[dD][89abAB][0-9a-fA-F]{2}\\u[0-9a-fA-F]{4}|\\u(?![dD][89abAB])[0-9a-fA-F]{4}|\\[\"\\/bfnrt]"
_OPEN, _CLOSE = b"\xfe", b"\xff"  # stand for a string's quotes: UTF-8 has neither
_ZERO_EXPONENT = re.compile(rb"^-?[0.]+[eE][+-]?([0-9]*)")  # thousands of spellings, which a search must take as one

_State: TypeAlias = tuple[bytes, bytes]  # a normalised text


class _Verdict(Enum):
    REPEATS = auto()
    MAY_REPEAT = auto()
    OTHER_NUMBER = auto()  # so far: an exponent could still make it the same
    DIFFERS = auto()


class TokenIndex:
    """Finds tokens by how they start."""

    def __init__(self, tokens: Sequence[bytes]) -> None:
        self.tokens = tokens

    @cached_property
    def _sorted(self) -> list[tuple[bytes, int]]:
        return sorted((data, id) for id, data in enumerate(self.tokens))

    def starting(self, prefix: bytes, *, whole: bool = False) -> list[int]:
        """Returns the ids of the tokens that start with these bytes or, if `whole`, have no others."""
        first, last = (bisect_left(self._sorted, (each,)) for each in (prefix, prefix + (b"\0" if whole else b"\xff")))
        return [id for _, id in self._sorted[first:last]]

    def longer(self, prefix: bytes) -> Iterator[bytes]:
        """Yields each start of a token that is `prefix` and one byte more."""
        at = bisect_left(self._sorted, (prefix + b"\0",))
        while at < len(self._sorted) and (found := self._sorted[at])[0].startswith(prefix):
            yield (start := found[0][: len(prefix) + 1])
            at = max(at + 1, bisect_left(self._sorted, (start + b"\xff",)))


def _number(text: bytes) -> bytes:
    with suppress(ValueError, OverflowError):
        value = json.loads(text.rstrip(b".eE+-"))
        return f"{int(value) if value == int(value) else value};".encode()
    return text


def _unescaped(escape: re.Match[bytes]) -> bytes:
    character: str = json.loads(b'"%s"' % escape[0])
    return character.encode(errors="surrogatepass")


class _Notation:
    """JSON, or a notation like it whose strings stand bare between two of some other `quote`."""

    def __init__(self, quote: bytes) -> None:
        self._is_json, mark = quote == b'"', re.escape(quote)
        starts = b"|".join(re.escape(quote[:length]) for length in range(len(quote)))
        string = rb'"((?:[^"\\]|%s)*+)(?:(")|(.*))' % _ESCAPE
        bare = rb"%s(.*?)(?:(%s)|(%s)\Z)" % (mark, mark, starts)
        others = rb"|(-?[0-9][0-9.eE+-]*|-|(?=.)(?:%s)\Z)|\S" % starts
        self._piece = re.compile((string if self._is_json else bare) + others, re.DOTALL)

    def normalised(self, text: bytes) -> _State:
        """Returns a text's finished part in one spelling, and the unfinished escape, quote or number after it."""
        done = b""
        for piece in self._piece.finditer(text):
            content, quote, rest, number = piece.groups()
            if content is not None:
                plain = re.sub(_ESCAPE, _unescaped, content) if self._is_json else content
                done += _OPEN + plain + (_CLOSE if quote else b"")
                if not quote:
                    return done, rest
            elif number and piece.end() == len(text):
                return done, _ZERO_EXPONENT.sub(lambda found: b"0e0" if found[1] else b"0e", number)
            else:
                done += _number(number) if number else piece[0]
        return done, b""

    def entries(self, text: bytes) -> list[bytes] | None:
        """Returns the normalised items or keys of an array or object that is open at its last comma, or else None."""
        entries, depth, start = [], 0, 1
        for piece in self._piece.finditer(text):
            depth += (piece[0] in (b"[", b"{")) - (piece[0] in (b"]", b"}"))
            if not depth or piece[0] == b"\\":
                return None
            if depth == 1 and piece[0] == (b"," if text[:1] == b"[" else b":"):
                entries.append(self.normalised(text[start : piece.start()] + b" ")[0])
            if depth == 1 and piece[0] == b",":
                start = piece.end()
        return entries if start == len(text) else None


@dataclass(frozen=True)
class _Item:
    """An item that is being written: where it starts in the reply, and the earlier items, normalised."""

    notation: _Notation
    start: int
    earlier: list[bytes]
    _steps: dict[tuple[_State, int], tuple[_State, _Verdict]] = field(default_factory=dict)

    def step(self, state: _State, text: bytes) -> tuple[_State, _Verdict]:
        """Advances `state` by the last byte of `text`. Cached: thousands of tokens of whitespace share a few states."""
        if (state, text[-1]) not in self._steps:
            self._steps[state, text[-1]] = (after := self.notation.normalised(text)), self.verdict(after)
        return self._steps[state, text[-1]]

    def steps(self, state: _State, text: bytes, more: bytes) -> tuple[_State, _Verdict]:
        """Advances `state`, which is that of `text`, until the verdict is certain or `more` ends."""
        verdict = _Verdict.MAY_REPEAT
        for length in range(1, len(more) + 1):
            state, verdict = self.step(state, text + more[:length])
            if verdict in (_Verdict.REPEATS, _Verdict.DIFFERS):
                break
        return state, verdict

    def state(self, reply: bytes) -> _State:
        return self.notation.normalised(reply[self.start :])

    def verdict(self, state: _State) -> _Verdict:
        done, rest = state
        if any(map(done.startswith, self.earlier)):
            return _Verdict.REPEATS
        ends = tuple(each[len(done) :] for each in self.earlier if each.startswith(done))
        if not ends:
            return _Verdict.DIFFERS
        if not re.match(rb"[0-9-]", rest) or any(end.startswith((rest, _number(rest))) for end in ends):
            return _Verdict.MAY_REPEAT
        return _Verdict.OTHER_NUMBER


def _item_after(notation: _Notation, text: bytes) -> _Item | None:
    """Returns the item that follows the comma at the end of the text, or None if that comma is in a string."""
    for opener in reversed([*re.finditer(rb"[\[{]", text)]):
        if earlier := notation.entries(text[opener.start() :]):
            return _Item(notation, len(text), earlier)
    return None


class UniquenessFilter:
    """Narrows one reply's masks so that no item repeats. It tries tokens on the matcher, and rolls them back."""

    def __init__(self, matcher: "LLMatcher", index: TokenIndex) -> None:
        self._matcher, self._index = matcher, index
        self._text, self._commas = b"", 0
        self._items: list[_Item] = []

    def copy_for(self, matcher: "LLMatcher") -> "UniquenessFilter":
        """Returns a filter in the same state, for a copy of the matcher."""
        other = UniquenessFilter(matcher, self._index)
        other._text, other._commas, other._items = self._text, self._commas, self._items.copy()
        return other

    def _marks(self) -> list[str]:
        return [name for name, _ in self._matcher.get_captures() if name.startswith(DISTINCT)]

    def narrowed(self, taken: Sequence[int], mask: bytes) -> bytes:
        """Clears from a mask the tokens that lead only to a repeat. The matcher is already past the tokens `taken`."""
        before = len(self._text)
        self._text += b"".join(self._index.tokens[id] for id in taken)
        if new := self._marks()[self._commas :]:
            notation = _Notation(bytes.fromhex(new[-1].removeprefix(DISTINCT)))
            commas = [at for at in range(before, len(self._text)) if self._text[at] == ord(",")]
            self._items += [item for at in commas if (item := _item_after(notation, self._text[: at + 1]))][-1:]
        self._items = [item for item in self._items if item.verdict(item.state(self._text)) is not _Verdict.DIFFERS]
        if self._items:
            allowed = np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")
            for item in self._items:
                self._bar(item, allowed, b"", item.state(self._text), {})
            if not allowed.any():
                raise GenerationError("The schema wants items that differ, and the reply can only go on to repeat one")
            mask = np.packbits(allowed, bitorder="little").tobytes()
        self._commas = len(self._marks())
        return mask

    def _bar(self, item: _Item, allowed: np.ndarray, prefix: bytes, before: _State, known: dict[_State, bool]) -> None:
        """Clears the tokens that start with `prefix` and lead only to a repeat. `prefix` leads to `before`."""
        for start in self._index.longer(prefix):
            state, verdict = item.step(before, text := self._text[item.start :] + start)
            if verdict is _Verdict.REPEATS:
                allowed[self._index.starting(start)] = 0
            elif verdict is _Verdict.MAY_REPEAT:
                for id in self._index.starting(start, whole=True):
                    allowed[id] = allowed[id] and (known.get(state) or self._can_differ(item, text, id, state, known))
                self._bar(item, allowed, start, state, known)

    def _can_differ(self, item: _Item, text: bytes, token: int, state: _State, known: dict[_State, bool]) -> bool:
        """Whether an item that may yet repeat can become a new one, when `token` has made it `text`, in `state`."""
        if state not in known:
            known[state] = False  # whitespace comes back to it
            self._matcher.consume_token(token)
            allowed = np.unpackbits(np.frombuffer(self._matcher.compute_bitmask(), np.uint8), bitorder="little")
            for id in map(int, np.flatnonzero(allowed)):
                after, verdict = item.steps(state, text, more := self._index.tokens[id])
                if verdict is _Verdict.MAY_REPEAT:
                    known[state] = self._can_differ(item, text + more, id, after, known)
                else:
                    known[state] = verdict is not _Verdict.REPEATS
                if known[state]:
                    break
            self._matcher.rollback(1)
        return known[state]
