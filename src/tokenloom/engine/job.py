"""A request, as the scheduler sees it."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Sequence

from tokenloom.backends import Outcome, Work
from tokenloom.engine.pages import Lease


class Job(ABC):
    """Only the thread that drives the engine changes a job, except that any may set `cancelled`."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self.tokens = array("i", tokens)
        self.lease: Lease | None = None
        self.computed = 0  # tokens whose keys and values are in the lease's pages
        self.cached_tokens: int | None = None  # found in the cache when it first ran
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
        """The first position whose logits are still needed. All from there to `end` are."""

    @property
    def paused(self) -> bool:
        """Whether it should sit out the next step."""
        return False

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
