"""A request, as the scheduler, the KV cache and the drafters see it."""

import sys
from abc import ABC, abstractmethod
from array import array
from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import lru_cache
from itertools import count
from typing import Any

from tokenloom.backends import Extras, Outcome, Sampling, Work
from tokenloom.engine.insets import Inset, grid_positions

LOCAL = "local"  # the tenant of a program's own calls
_new_entry = count(-1, -1).__next__  # of a cache key. It is negative, as no token is
_FIRST_ENTRIES: dict[tuple[Hashable, int], int] = defaultdict(_new_entry)  # by scope and first token


@lru_cache(2**16)
def _inset_entry(key: bytes) -> int:
    """An inset that has been forgotten gets a new entry, and so only misses the cache."""
    return _new_entry()


class Job(ABC):
    """A sequence that needs its tokens computed up to `end`, and the logits of each position from `first_wanted` on.

    Until it is done, it wants at least one. Only the thread that drives the engine changes a job, except that any may
    set `cancelled`.
    """

    def __init__(self, tokens: Sequence[int], first_wanted: int, end: int) -> None:
        self.tokens = array("i", tokens)
        self.first_wanted = first_wanted
        self.end = end
        self.sampling: Sampling | None = None  # how its next token is drawn
        self.top: int | None = None  # how many of the likeliest tokens to list beside each
        self.raw = False  # whether it wants whole rows of logits
        self.adapter: int | None = None  # its place among the model's named adapters
        self.insets: Sequence[Inset] = ()
        self.blocks: Sequence[range] = ()  # of tokens that may see one another, so no step ends inside one
        self._cache_key: array[int] | None = None
        self.cacheable = sys.maxsize  # tokens after so many stay out of the prefix cache
        self.reusable_prefix: int | None = None  # tokens that a later request may well share. None is `first_wanted`
        self.opening = 0  # tokens that other conversations may well start with, such as a system prompt
        self.cached_tokens: int | None = None  # found in the prefix cache when it first ran
        # Only jobs of one tenant share prefixes and draft from each other's replies, since their speed reveals both.
        # None stands for callers who cannot be told apart: they share prefixes, but no replies.
        self.tenant: str | None = LOCAL
        self.request: object = None  # its jobs have one share of the steps. By default, they are one `submit`'s
        self.turn = 0  # its place in line: it waits only for jobs with a lower one
        self.most_tokens = sys.maxsize  # of its prompt in one step
        self.own_seconds = 0.0  # that its latest token took outside the step, for a grammar's mask
        self.drafting: dict[type, Any] = {}  # what each kind of drafter has learned about it
        self.cancelled = False
        self.error: BaseException | None = None
        self.failures: list[Job] = []  # it joins this list if it fails; the jobs of one call share it
        self.done = False
        self.reset()

    def reset(self) -> None:
        """Marks the job as waiting, with nothing in the KV cache."""
        self.running = False
        self.computed = 0  # the position from which all its layers can go on
        self.replay = 0  # tokens past that which a step has covered, but which its recurrent state has yet to take in
        self.reserved = 0  # while `end` is within this, the KV cache need not be asked for room
        self.last_step: tuple[Work, bytes] | None = None  # with its hidden states, for a drafting head

    @property
    def cache_scope(self) -> tuple[str | None, int | None]:
        """What else jobs must have in common to share a prefix. It is settled before they are submitted."""
        return self.tenant, self.adapter

    @property
    def cache_key(self) -> "array[int]":
        """What the prefix cache matches: the tokens, with entries that stand for the insets and for the scope."""
        if (key := self._cache_key) is None:
            is_scoped = self.cache_scope != (LOCAL, None)
            key = self.tokens[: self.end] if is_scoped or self.insets else self.tokens
            for inset in self.insets:
                key[inset.span.start : inset.span.stop] = array("i", [_inset_entry(inset.key)]) * len(inset.span)
            if is_scoped:
                key[0] = _FIRST_ENTRIES[self.cache_scope, key[0]]
            self._cache_key = key
        if len(key) < len(self.tokens):
            key.extend(self.tokens[len(key) :])
        return key

    def block_around(self, position: int) -> range | None:
        """Returns the block that a step would cut if it ended at `position`."""
        return next((block for block in self.blocks if block.start < position < block.stop), None)

    @property
    def paused(self) -> bool:
        """Whether the job should sit out the next step."""
        return False

    @property
    def draft_room(self) -> int:
        """How many drafted tokens may follow the job's last token in the next step."""
        return 0

    @property
    def draftable_reply(self) -> Sequence[int]:
        """The tokens that it has generated, if later jobs may draft from them."""
        return ()

    def fit_draft(self, draft: Sequence[int]) -> Sequence[int]:
        """Returns as much of a draft as the job could take and go on from, and then any tokens that would be forced."""
        return draft

    def allowed_after(self, tokens: "array[int]") -> bytes | None:
        """Returns any mask for the token after `tokens`, which are the job's own and then a fitted draft."""
        return None

    def describe(self, work: Work) -> None:
        """Tells the back end, through `work`, what to do with the wanted rows."""
        work.sampling, work.top, work.raw = self.sampling, self.top, self.raw
        if self.blocks or self.insets:
            work.extras = self._extras(range(work.start, work.start + work.count))

    def _extras(self, span: range) -> Extras | None:
        blocks = [end for each in self.blocks if span.start < each.stop <= span.stop for end in (each.start, each.stop)]
        shown = (each for each in self.insets if each.span.start < span.stop and each.span.stop > span.start)
        insets = [each.in_step(span.stop, self.tenant) for each in shown]
        positions = grid_positions(self.insets, span) if self.insets and self.insets[0].columns else None
        return Extras(array("i", blocks) or None, insets, positions) if blocks or insets or positions else None

    @abstractmethod
    def accept(self, outcome: Outcome, seconds: float) -> None:
        """Takes the result of a step that lasted `seconds`, and moves `first_wanted` and `end` on.

        It sets `done` once its results are in place, as other threads watch that.
        """

    def kept(self, work: Work) -> int:
        """After `accept`: how many of the step's tokens stand. The rest are overwritten before anything reads them."""
        return self.first_wanted - work.start if work.drafted else work.count

    def fail(self, error: BaseException) -> None:
        if not self.done:
            self.error = error
            self.failures.append(self)
            self.done = True
