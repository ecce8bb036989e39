"""Drafts from a smaller model, as requests to its own engine."""

from collections.abc import Sequence
from itertools import takewhile
from typing import TYPE_CHECKING

from tokenloom.backends import Outcome, Work
from tokenloom.engine.job import Job
from tokenloom.errors import TokenloomError

if TYPE_CHECKING:
    from tokenloom.engine.engine import Engine

_CAUGHT_UP = 16  # with more tokens than this to read first, the time taken says little about drafting


class _DraftJob(Job):
    """Draws with the other job's sampling. The noise is then the same, so like distributions give the same token."""

    def __init__(self, parent: Job, count: int, window: int) -> None:
        super().__init__(parent.tokens)
        self.cacheable = self.stable = len(self.tokens)
        self.sampling = parent.sampling
        self._last = min(self.cacheable + count, window + 1)
        self.done = self._last <= self.cacheable

    @property
    def end(self) -> int:
        return len(self.tokens)

    @property
    def first_wanted(self) -> int:
        return len(self.tokens) - 1

    def describe(self, work: Work) -> None:
        work.sampling = self.sampling

    def accept(self, outcome: Outcome, seconds: float) -> None:
        self.tokens.extend(choice.id for choice in outcome.choices)
        self.done = len(self.tokens) == self._last


class DraftModel:
    """`vocab_size` is the main model's."""

    def __init__(self, engine: "Engine", window: int, vocab_size: int, decode_bytes: int) -> None:
        self.engine = engine
        self._window = window
        self._vocab_size = vocab_size
        self.decode_bytes = decode_bytes

    def draft(self, wanted: Sequence[tuple[Job, int]]) -> tuple[list[list[int]], bool]:
        """Up to so many tokens for each job, and whether little had to be read first.

        A job gets none if it has outgrown this model's window, or this model is closed or fails on it.
        """
        jobs = [_DraftJob(job, count, self._window) for job, count in wanted]

        def finished() -> bool:
            return all(job.done or parent.cancelled for job, (parent, _) in zip(jobs, wanted, strict=True))

        try:
            try:
                self.engine.submit(job for job in jobs if not job.done)
            except TokenloomError:
                return [[] for _ in jobs], False
            self.engine.wait(finished)
        finally:
            self.engine.cancel(jobs)
        drafts = [list(takewhile(self._vocab_size.__gt__, job.tokens[job.cacheable :])) for job in jobs]
        return drafts, all(job.cacheable - (job.cached_tokens or 0) <= _CAUGHT_UP for job in jobs)
