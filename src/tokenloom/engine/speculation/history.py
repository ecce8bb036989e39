"""The latest replies of one tenant, kept so that later requests can draft from them."""

from array import array
from collections.abc import Sequence

CAPACITY = 2**17  # tokens. With their index, they take 2.5 MB
_SLOTS = 4 * CAPACITY
_INDEXED_LENGTHS = (3, 6, 16)  # a match of two tokens goes on only one time in eight
GAP = -1  # stands between replies


class History:
    """A ring of tokens, with a hash table from some n-grams to where each last ended. Nothing in it grows.

    A slot may be stale or belong to another n-gram, so every match is checked against the ring.
    """

    def __init__(self) -> None:
        self.tokens = array("i", [GAP]) * CAPACITY
        self._ends = array("i", [0]) * _SLOTS
        self._next = 1

    def add(self, reply: Sequence[int]) -> None:
        reply, ends = reply[2 - CAPACITY :], self._ends
        start = self._next if self._next + len(reply) < CAPACITY else 1
        self.tokens[start : start + len(reply) + 1] = array("i", [*reply, GAP])
        self._next = start + len(reply) + 1
        for length in _INDEXED_LENGTHS:
            ngrams = zip(*(reply[shift:-1] for shift in range(length)), strict=False)
            for end, ngram in enumerate(ngrams, start + length):
                ends[hash(ngram) % _SLOTS] = end

    def match(self, tokens: Sequence[int], longest: int) -> tuple[int, int]:
        """Finds an ending of `tokens` in a reply. Returns where it ended there and its length, or zeros."""
        ring, most, best = self.tokens, min(longest, len(tokens)), (0, 0)
        for least in _INDEXED_LENGTHS:
            end, length = self._ends[hash(tuple(tokens[-least:])) % _SLOTS], 0
            while length < most and ring[end - length - 1] == tokens[-length - 1]:
                length += 1
            if length < least:  # as in most steps, at the first try
                break
            best = end, length
        return best
