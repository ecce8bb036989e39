"""A request, as the scheduler sees it."""

import sys
from abc import ABC, abstractmethod
from array import array
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tokenloom.backends import Outcome, Sampling, Work
from tokenloom.engine.cache.pages import Lease

if TYPE_CHECKING:
    from tokenloom.engine.speculation.speculator import Guesses


class Job(ABC):
    """Only the thread that drives the engine changes a job, except that any may set `cancelled`."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self.tokens = array("i", tokens)
        self.lease: Lease | None = None
        self.computed = 0  # tokens whose keys and values are in the lease's pages
        self.cached_tokens: int | None = None  # found in the cache when it first ran
        self.cacheable = sys.maxsize  # tokens after so many are guesses, and stay out of the prefix cache
        self.stable: int | None = None  # tokens that a later request is likely to start with. None is `first_wanted`
        self.sampling: Sampling | None = None  # how its next token is drawn
        self.guesses: Guesses | None = None
        self.cancelled = False
        self.error: BaseException | None = None
        self.failures: list[Job] = []  # it joins this list if it fails; the jobs of one call share it
        self.done = False

    @property
    @abstractmethod
    def end(self) -> int:
        """How many of `tokens` have to be computed."""

    @property
    @abstractmethod
    def first_wanted(self) -> int:
        """The first position whose logits are still needed. All from there to `end` are, and at least one is."""

    @property
    def paused(self) -> bool:
        """Whether it should sit out the next step."""
        return False

    @property
    def draft_room(self) -> int:
        """How many drafts may follow its last token in the next step."""
        return 0

    @abstractmethod
    def describe(self, work: Work) -> None:
        """Says what is to be done with the wanted rows."""

    @abstractmethod
    def accept(self, outcome: Outcome, seconds: float) -> None:
        """Takes the result of a step that lasted `seconds`. Sets `done` last, as other threads watch it."""

    def fail(self, error: BaseException) -> None:
        if not self.done:
            self.error = error
            self.failures.append(self)
            self.done = True
