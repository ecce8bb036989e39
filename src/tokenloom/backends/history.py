"""Summaries of a sequence's earlier tokens, so that a step reads only the latest ones.

A summary keeps the bytes of the tokens that it covers, and is used only for a sequence that starts with them. So a
rejected draft, or a step that is run again, cannot make it wrong.
"""

from array import array
from collections import Counter
from dataclasses import dataclass, field

from tokenloom.backends import Sampling

_UNSETTLED = 64  # the latest tokens may be drafts, and to take one back would cost a new summary
_STRIDE = 256  # a summary takes in so many tokens at a time


def settled(position: int) -> int:
    """Returns how many of the tokens before `position` a summary should cover."""
    return max(position - _UNSETTLED, 0) // _STRIDE * _STRIDE


def starts_with(tokens: "array[int]", position: int, covered: bytes) -> bool:
    """Whether the tokens before `position` start with those whose bytes are `covered`."""
    length = len(covered) // tokens.itemsize
    return length <= position and covered.startswith(memoryview(tokens)[:length])


@dataclass(frozen=True, eq=False)
class Tally:
    """The distinct `ids` among a sequence's first `length` tokens, and how often each follows the prompt."""

    length: int = 0
    covered: bytes = b""
    ids: "array[int]" = field(default_factory=lambda: array("i"))
    counts: "array[int]" = field(default_factory=lambda: array("i"))


NO_TALLY = Tally()


def tally_for(sampling: Sampling, tokens: "array[int]", position: int) -> Tally:
    """Returns the penalties' tally of all but the last few hundred tokens before `position`."""
    if not (is_penalised(sampling) and (length := settled(position))):
        return NO_TALLY
    tally: Tally = sampling.prepared.get(Tally, NO_TALLY)
    if not starts_with(tokens, position, tally.covered):
        tally = NO_TALLY
    if tally.length < length:
        counts = Counter(
            dict.fromkeys(tokens[tally.length : length], 0) | dict(zip(tally.ids, tally.counts, strict=True))
        )
        counts.update(tokens[max(tally.length, sampling.prompt_tokens) : length])
        tally = Tally(length, tokens[:length].tobytes(), array("i", counts), array("i", counts.values()))
        sampling.prepared[Tally] = tally
    return tally


def is_penalised(sampling: Sampling) -> bool:
    return sampling.repetition_penalty != 1 or bool(sampling.presence_penalty or sampling.frequency_penalty)
