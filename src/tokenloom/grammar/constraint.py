"""Follows one reply through its grammar."""

from collections import deque
from collections.abc import Collection, Sequence, Set
from typing import TYPE_CHECKING

from tokenloom.errors import GenerationError

if TYPE_CHECKING:
    from llguidance import LLMatcher

    from tokenloom.grammar.unique_items import UniquenessFilter


def reason(matcher: "LLMatcher") -> str:
    return " ".join(matcher.get_error().split("<non-verbose/>")[0].split())[:400]


def _with_bits(mask: bytes, ids: Collection[int]) -> bytes:
    bits = bytearray(mask)
    for id in ids:
        bits[id // 8] |= 1 << id % 8
    return bytes(bits)


class Constraint:
    """One reply's state in its grammar. `forced` are the tokens that must come next; the matcher is past them."""

    def __init__(
        self,
        matcher: "LLMatcher",
        end_ids: Collection[int],
        banned: Set[int],
        uniqueness: "UniquenessFilter | None",
        taken: Sequence[int],
    ) -> None:
        self._matcher = matcher
        self._end_ids = end_ids
        self._banned = banned
        self._uniqueness = uniqueness
        self.forced: deque[int] = deque()
        self._look_ahead(*taken)

    @property
    def closed(self) -> bool:
        """Whether nothing can follow the forced tokens."""
        return self._matcher.is_stopped()

    def mask(self, ahead: int) -> bytes:
        """Returns a bit for each token that may come `ahead` tokens on. `ahead` is at most the number forced."""
        return _with_bits(bytes(len(self._free)), [self.forced[ahead]]) if ahead < len(self.forced) else self._free

    def take(self, token: int) -> None:
        if self.forced:
            self.forced.popleft()
        else:
            self._matcher.consume_token(token)
            self._look_ahead(token)

    def _look_ahead(self, *taken: int) -> None:
        matcher = self._matcher
        for token in () if matcher.is_stopped() else matcher.compute_ff_tokens():
            if token in self._banned or not matcher.try_consume_tokens([token]):
                break
            self.forced.append(token)
        self._free = matcher.compute_bitmask()
        if matcher.is_error():
            raise GenerationError(f"The grammar cannot go on: {reason(matcher)}")
        if matcher.is_accepting():
            self._free = _with_bits(self._free, self._end_ids)
        if self._uniqueness:
            self._free = self._uniqueness.narrowed([*taken, *self.forced], self._free)
