"""Follows one reply through its grammar."""

import copy
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence, Set
from typing import TYPE_CHECKING

from tokenloom.errors import GenerationError

if TYPE_CHECKING:
    from llguidance import LLMatcher

    from tokenloom.grammar.unique_items import UniquenessFilter

_SLOW_MASK = 0.005  # seconds. After one that took so long, no more are worked out for tokens that may never come


def reason(matcher: "LLMatcher") -> str:
    return " ".join(matcher.get_error().split("<non-verbose/>")[0].split())[:400]


def lexer_failed(matcher: "LLMatcher") -> bool:
    """All copies of a matcher share one lexer. Once any has taken it past a limit, it fails for all, and for good."""
    return reason(matcher).startswith("lexer error")


def _with_bits(mask: bytes, ids: Collection[int]) -> bytes:
    bits = bytearray(mask)
    for id in ids:
        bits[id // 8] |= 1 << id % 8
    return bytes(bits)


class Constraint:
    """One reply's state in its grammar. `forced` are the tokens that must come next; the matcher is past them.

    Drafted tokens lead to copies, so a right draft's masks are worked out only once. `start_alone` starts the reply
    again with a lexer of its own. Such a state has no `start_alone` itself, and takes no drafts.
    """

    def __init__(
        self,
        matcher: "LLMatcher",
        end_ids: Collection[int],
        banned: Set[int],
        uniqueness: "UniquenessFilter | None",
        taken: Sequence[int],
        start_alone: "Callable[[], Constraint] | None",
    ) -> None:
        self._matcher = matcher
        self._end_ids = end_ids
        self._banned = banned
        self._uniqueness = uniqueness
        self._start_alone = start_alone
        self.forced: deque[int] = deque()
        self._next: tuple[int, Constraint] | None = None  # the last token drafted here, and the state after it
        self._look_ahead(*taken)

    @property
    def closed(self) -> bool:
        """Whether nothing can follow the forced tokens."""
        return self._matcher.is_stopped()

    @property
    def forced_ahead(self) -> list[int]:
        """The forced tokens that the reply goes on from."""
        return list(self.forced)[: len(self.forced) - self.closed]

    def mask(self, ahead: int) -> bytes:
        """Returns a bit for each token that may come `ahead` tokens on. `ahead` is at most the number forced."""
        return _with_bits(bytes(len(self._free)), [self.forced[ahead]]) if ahead < len(self.forced) else self._free

    def take(self, token: int) -> "Constraint":
        """Returns the state after an allowed token. This state must not be used again."""
        drafted, self._next = self._next, None
        if drafted and drafted[0] == token:
            return drafted[1]
        if self.forced:
            self.forced.popleft()
        else:
            self._matcher.consume_token(token)
            self._look_ahead(token)
        return self

    def restarted(self) -> "Constraint | None":
        """After `take` has failed: the reply's first state anew, if a draft or another reply may be to blame."""
        return self._start_alone() if self._start_alone and lexer_failed(self._matcher) else None

    def follow(self, tokens: Iterable[int]) -> list["Constraint"]:
        """Returns this state and that after each token, for as long as the reply could take them and go on."""
        states = [self]
        for token in tokens:
            if not (state := states[-1]._after(token)) or (state.closed and not state.forced):
                break
            states.append(state)
        return states

    def _after(self, token: int) -> "Constraint | None":
        if self._next and self._next[0] == token:
            return self._next[1]
        if token != self.forced[0] if self.forced else not (self._drafts and self._free[token // 8] >> token % 8 & 1):
            return None
        state = copy.copy(self)
        state.forced = self.forced.copy()
        if not self.forced:  # or else the matcher is already past the token
            state._matcher = self._matcher.deep_copy()
            state._uniqueness = self._uniqueness and self._uniqueness.copy_for(state._matcher)
        try:
            self._next = token, state.take(token)
        except GenerationError:  # the reply fails if it really draws this token
            return None
        return state

    def _look_ahead(self, *taken: int) -> None:
        matcher, started = self._matcher, time.thread_time()
        for token in () if matcher.is_stopped() else matcher.compute_ff_tokens():
            if token in self._banned or not matcher.try_consume_tokens([token]):
                break
            self.forced.append(token)
        self._free = matcher.compute_bitmask()
        if matcher.is_accepting():
            self._free = _with_bits(self._free, self._end_ids)
        if self._uniqueness and not matcher.is_error():
            self._free = self._uniqueness.narrowed([*taken, *self.forced], self._free)
        if matcher.is_error():
            raise GenerationError(f"The grammar cannot go on: {reason(matcher)}")
        self.seconds = time.thread_time() - started  # that the latest mask took
        self._drafts = self._start_alone is not None and self.seconds <= _SLOW_MASK
