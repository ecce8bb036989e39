"""Text drafts: what followed the last time that a sequence, or an earlier reply, ended as the sequence does now."""

from array import array
from collections.abc import Hashable
from dataclasses import dataclass
from itertools import cycle, islice, takewhile

from tokenloom.engine.job import Job
from tokenloom.engine.speculation.history import GAP, History
from tokenloom.engine.speculation.speculator import Budget, Draft, Room

# How often a match breaks off at the next token, by its length, in ordinary replies. 0 stands for no match.
_MISSES = [1.0, 0.88, 0.65, 0.5, 0.35, 0.3, *[0.2] * 4, *[0.12] * 6, *[0.07] * 16, 0.05]
_LONGEST = len(_MISSES) - 1
_TRUST = 2.0  # the table weighs as much as so many misses
_MEMORY = 12.0  # older misses than this many fade
_HOPELESS = 0.15
_CHARACTERS = 0x110000
_TENANTS = 16  # whose replies are kept


@dataclass(slots=True)
class _MissRate:
    """A request's misses, as a multiple of those that the table expected."""

    factor: float = 1.0
    _expected: float = _TRUST

    def add(self, missed: bool, expected: float) -> None:
        if self._expected < _MEMORY:
            self._expected += expected
        self.factor += (missed - self.factor * expected) / self._expected


class _Odds:
    """How one request's matches in one source go on. Each is scored at every token, whether or not it was drafted."""

    def __init__(self) -> None:
        # By match length. Matches of like lengths share a rate, so a request that copies is soon recognised.
        self._rates = [_MissRate()] * 2 + [_MissRate()] + [_MissRate()] * (_LONGEST - 2)

    def score(self, length: int, hit: bool) -> None:
        self._rates[length].add(not hit, _MISSES[length])

    def chances(self, length: int, most: int) -> list[float]:
        """Returns, for each of up to `most` tokens after a match, the chance that it and all before it are right."""
        chances: list[float] = []
        chance = 1.0
        while len(chances) < most:
            chance *= 1 - self._rates[length].factor * _MISSES[length]
            if chance < _HOPELESS:
                break
            chances.append(chance)
            length += length < _LONGEST
        return chances


class NgramMatcher:
    """Follows one growing sequence through its own earlier tokens.

    A match that goes on is followed at no cost. A new one takes one pass of `str.rfind` over the tokens, a character
    each, which is far less than attention spends on them and needs no index of the prompt.
    """

    def __init__(self) -> None:
        self._odds = _Odds()
        # The tokens seen, the place of the one expected next, and how many before that place match the last ones.
        # It is one value so that an interrupt cannot leave it half changed.
        self._state = "", 0, 0

    def draft(self, tokens: "array[int]", most: int) -> Draft | None:
        """Continues the longest match. One that runs into the end is a loop, and repeats."""
        text, source, length = self._state
        if not text:
            text = "".join([chr(token % _CHARACTERS) for token in tokens[:-1]])
        while len(text) < len(tokens):
            character = chr(tokens[len(text)] % _CHARACTERS)
            text += character
            hit = length > 0 and text[source] == character
            if length:
                self._odds.score(length, hit)
            source, length = (source + 1, length + (length < _LONGEST)) if hit else _longest_match(text)
        self._state = text, source, length
        if not (length and (chances := self._odds.chances(length, most))):
            return None
        return Draft(list(islice(cycle(tokens[source : source + len(chances)]), len(chances))), chances)


class HistoryMatcher:
    """Follows one growing sequence through earlier replies."""

    def __init__(self) -> None:
        self._odds = _Odds()
        self._state = 0, 0, 0  # how many tokens it has seen, and then as in NgramMatcher

    def draft(self, history: History, tokens: "array[int]", most: int) -> Draft | None:
        seen, source, length = self._state
        while length and seen < len(tokens):
            self._odds.score(length, hit := history.tokens[source] == tokens[seen])
            seen, source, length = seen + 1, source + 1, length + (length < _LONGEST) if hit else 0
        if not length:
            source, length = history.match(tokens, _LONGEST)
        self._state = len(tokens), source, length
        if not (length and (chances := self._odds.chances(length, most))):
            return None
        draft = list(takewhile(GAP.__ne__, history.tokens[source : source + len(chances)]))
        return Draft(draft, chances[: len(draft)]) if draft else None


class TextLookup:
    """A `Drafter` that needs no model. A job drafts from its own text, and from the replies of its tenant alone."""

    decode_bytes = 0

    def __init__(self) -> None:
        self._histories: dict[Hashable, History] = {}  # the one that was added to last comes last

    def propose(self, room: Room, budget: Budget, drafts: dict[Job, Draft]) -> None:
        for job, most in room.items():
            if TextLookup not in job.drafting:
                job.drafting[TextLookup] = NgramMatcher(), HistoryMatcher()
            own, earlier = job.drafting[TextLookup]
            draft, history = own.draft(job.tokens, most), self._histories.get(job.tenant)
            if history and (other := earlier.draft(history, job.tokens, most)):
                draft = draft if draft and sum(draft.chances) >= sum(other.chances) else other
            if draft:
                drafts[job] = draft

    def finish(self, job: Job) -> None:
        if job.tenant is None or History in job.drafting or not (reply := job.draftable_reply):
            return
        job.drafting[History] = True
        history = self._histories.pop(job.tenant) if job.tenant in self._histories else History()
        self._histories[job.tenant] = history
        history.add(reply)
        if len(self._histories) > _TENANTS:
            del self._histories[next(iter(self._histories))]

    def shed_memory(self) -> None:
        pass


def _longest_match(text: str) -> tuple[int, int]:
    """Finds the longest suffix of `text` that occurs earlier. Returns where it last ended, and its length."""
    source, length = len(text), 0
    while length < _LONGEST and (start := text.rfind(text[-length - 1 :], 0, source - 1)) >= 0:
        length += 1
        source = start + length
        while length < _LONGEST and length < source and text[source - length - 1] == text[-length - 1]:
            length += 1
    return source, length
