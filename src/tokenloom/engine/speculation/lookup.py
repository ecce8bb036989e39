"""Prompt lookup: drafts what followed the last time that a sequence ended as it does now."""

from array import array
from collections import Counter
from dataclasses import dataclass
from itertools import cycle, islice

from tokenloom.engine.job import Job
from tokenloom.engine.speculation.costs import StepCosts
from tokenloom.engine.speculation.speculator import Proposal, Room

# How often a match breaks off at the next token, by its length, in ordinary replies. 0 stands for no match.
_MISSES = [1.0, 0.88, 0.65, 0.5, 0.35, 0.3, *[0.2] * 4, *[0.12] * 6, *[0.07] * 16, 0.05]
_LONGEST = len(_MISSES) - 1
_TRUST = 2.0  # the table weighs as much as so many misses
_MEMORY = 12.0  # older misses than this many fade
_HOPELESS = 0.15
_CHARACTERS = 0x110000


@dataclass(slots=True)
class _MissRate:
    """A request's misses, as a multiple of those that the table expected."""

    factor: float = 1.0
    _expected: float = _TRUST

    def add(self, missed: bool, expected: float) -> None:
        if self._expected < _MEMORY:
            self._expected += expected
        self.factor += (missed - self.factor * expected) / self._expected


class NgramMatcher:
    """Follows one growing sequence, scoring its own prediction at every token, whether or not that was drafted.

    A match that goes on is followed at no cost. A new one takes one pass of `str.rfind` over the tokens, a character
    each, which is far less than attention spends on them and needs no index of the prompt.
    """

    def __init__(self) -> None:
        # By match length. Matches of like lengths share a rate, so a request that copies is soon recognised.
        self._rates = [_MissRate()] * 2 + [_MissRate()] + [_MissRate()] * (_LONGEST - 2)
        # The tokens seen, the place of the one expected next, and how many before that place match the last ones.
        # It is one value so that an interrupt cannot leave it half changed.
        self._state = "", 0, 0

    def chances(self, tokens: "array[int]", most: int) -> list[float]:
        """Returns, for each of up to `most` drafted tokens, the chance that it and all before it are right."""
        text, source, length = self._state
        if not text:
            text = "".join([chr(token % _CHARACTERS) for token in tokens[:-1]])
        while len(text) < len(tokens):
            character = chr(tokens[len(text)] % _CHARACTERS)
            text += character
            hit = length > 0 and text[source] == character
            if length:
                self._rates[length].add(not hit, _MISSES[length])
            source, length = (source + 1, length + (length < _LONGEST)) if hit else _longest_match(text)
        self._state = text, source, length

        chances: list[float] = []
        chance = 1.0
        while length and len(chances) < most:
            chance *= 1 - self._rates[length].factor * _MISSES[length]
            if chance < _HOPELESS:
                break
            chances.append(chance)
            length += length < _LONGEST
        return chances

    def draft(self, tokens: "array[int]", count: int) -> list[int]:
        """Continues the match that `chances` found. One that runs into the end is a loop, and repeats."""
        source = self._state[1]
        return list(islice(cycle(tokens[source : source + count]), count))


class PromptLookup:
    """A `Drafter` that needs no model. It gives a step's room to the likeliest tokens of any job."""

    decode_bytes = 0

    def propose(self, room: Room, jobs: int, size: int, costs: StepCosts, rate_to_beat: float) -> Proposal | None:
        candidates: list[tuple[float, int, Job]] = []  # the index settles ties
        for index, job in enumerate(room):
            if PromptLookup not in job.drafting:
                job.drafting[PromptLookup] = NgramMatcher()
            for chance in job.drafting[PromptLookup].chances(job.tokens, room[job]):
                candidates.append((chance, index, job))
        if not candidates:  # as in most steps
            return None
        candidates.sort(reverse=True)
        taken, expected = 0, float(jobs)
        for count, (chance, _, _) in enumerate(candidates[: costs.most_tokens - size], 1):
            expected += chance
            if (rate := expected / costs.relative[size + count]) > rate_to_beat:
                rate_to_beat, taken = rate, count
        if not taken:
            return None
        lengths = Counter(job for _, _, job in candidates[:taken])
        return rate_to_beat, {job: job.drafting[PromptLookup].draft(job.tokens, lengths[job]) for job in lengths}


def _longest_match(text: str) -> tuple[int, int]:
    """Finds the longest suffix of `text` that occurs earlier. Returns where it last ended, and its length."""
    source, length = len(text), 0
    while length < _LONGEST and (start := text.rfind(text[-length - 1 :], 0, source - 1)) >= 0:
        length += 1
        source = start + length
        while length < _LONGEST and length < source and text[source - length - 1] == text[-length - 1]:
            length += 1
    return source, length
