"""Each sequence's cache, and those kept from finished requests."""

from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

from tokenloom.backends.stages import PAGE_TOKENS

_MOST_IDLE = 16
_SINGLE_TOKEN_COST = 8  # about how many tokens of a whole prompt take as long as one alone


class SequenceCache(NamedTuple):
    """A transformers cache that has seen exactly these tokens, or if it is plain, at least these."""

    tokens: "array[int]"
    cache: Any


def _common(a: Sequence[int], b: Sequence[int]) -> int:
    return next((index for index, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


class CacheStore:
    """The caches of running and finished sequences. One is taken out while in use, so an interruption only loses it."""

    def __init__(self, most: int, plain: bool, chunks: bool) -> None:
        self.most = most
        self._plain, self._chunks = plain, chunks
        self.held: dict[int, SequenceCache] = {}
        self.idle: list[SequenceCache] = []  # oldest first

    def _usable(self, state: SequenceCache, prefix: Sequence[int]) -> int:
        common = _common(state.tokens, prefix)
        if self._plain:
            return common
        worthwhile = self._chunks or (len(prefix) - common) * _SINGLE_TOKEN_COST <= len(prefix)
        return common if common == len(state.tokens) and worthwhile else 0

    def open(self, key: int, prefix: Sequence[int]) -> int:
        states = [*self.idle, *(self.held.values() if self._plain else ())]
        lengths = [self._usable(state, prefix) for state in states]
        if not (length := max(lengths, default=0)):
            return 0
        index = lengths.index(length)
        tokens, cache = states[index]
        if index < len(self.idle) and length == len(tokens):
            del self.idle[index]
        self.held[key] = SequenceCache(tokens[:length], cache)
        return length

    def close(self, key: int) -> None:
        if state := self.held.pop(key, None):
            self.idle.append(state)

    def trim(self, pages: int, count: int) -> None:
        del self.idle[: max(len(self.idle) - min(count, _MOST_IDLE), 0)]
        while sum(-(-len(state.tokens) // PAGE_TOKENS) for state in self.idle) > pages:
            del self.idle[0]

    def clear(self) -> None:
        self.held, self.idle = {}, []
