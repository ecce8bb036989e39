"""Drafts from text already seen: what followed the last time that a sequence ended as it does now."""

import bisect
from array import array
from itertools import cycle, islice

# How often a match of at least each length goes on, before a request has shown its own rates.
_LENGTHS = (1, 2, 3, 4, 6, 10, 16, 32)
_ASSUMED = (0.15, 0.3, 0.45, 0.55, 0.65, 0.8, 0.9, 0.95)
_LONGEST = _LENGTHS[-1]
_CLASS_OF = [bisect.bisect(_LENGTHS, length) - 1 for length in range(_LONGEST + 1)]
_HOPELESS = 0.1
_CHARACTERS = 0x110000


class Rate:
    """A running share of hits. The assumed share counts as a few trials, and old trials fade."""

    __slots__ = ("_trials", "share")

    def __init__(self, assumed: float) -> None:
        self.share = assumed
        self._trials = 8

    def record(self, hit: bool) -> None:
        if self._trials < 64:
            self._trials += 1
        self.share += (hit - self.share) / self._trials


class Lookup:
    """Follows one growing sequence, scoring its own guess at every token, whether or not that was drafted.

    A match that goes on is followed at no cost. A new one takes one pass of `str.rfind` over the tokens, a character
    each, which is far less than attention spends on them and needs no index of the prompt.
    """

    def __init__(self) -> None:
        self._rates = [Rate(share) for share in _ASSUMED]
        # The tokens seen, the place of the one expected next, and how many before that place match the last ones.
        # It is one value so that an interrupt cannot leave it half changed.
        self._state = "", 0, 0

    def chances(self, tokens: "array[int]", most: int) -> list[float]:
        """For each of up to `most` drafts, the chance that it and all before it are right."""
        text, source, length = self._state
        if not text:
            text = "".join([chr(token % _CHARACTERS) for token in tokens[:-1]])
        for position in range(len(text), len(tokens)):
            character = chr(tokens[position] % _CHARACTERS)
            text += character
            hit = length > 0 and text[source] == character
            if length:
                self._rates[_CLASS_OF[length]].record(hit)
            source, length = (source + 1, min(length + 1, _LONGEST)) if hit else _longest_match(text)
        self._state = text, source, length

        chances: list[float] = []
        chance = 1.0
        while length and len(chances) < most:
            chance *= self._rates[_CLASS_OF[length]].share
            if chance < _HOPELESS:
                break
            chances.append(chance)
            length += length < _LONGEST
        return chances

    def draft(self, tokens: "array[int]", count: int) -> list[int]:
        """After `chances`. A match that runs into the end is a loop, and repeats."""
        source = self._state[1]
        return list(islice(cycle(tokens[source : source + count]), count))


def _longest_match(text: str) -> tuple[int, int]:
    """Where the longest ending of `text` that came before last ended, and its length."""
    source, length = len(text), 0
    while length < _LONGEST and (start := text.rfind(text[-length - 1 :], 0, source - 1)) >= 0:
        length += 1
        source = start + length
        while length < min(source, _LONGEST) and text[source - length - 1] == text[-length - 1]:
            length += 1
    return source, length
