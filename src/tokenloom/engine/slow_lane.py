"""Keeps a request whose grammar is slow from slowing the others."""

from collections.abc import Callable, Sequence

from tokenloom.engine.job import Job

SLOW_SECONDS = 0.005  # of `Job.own_seconds`
_SHARE = 0.2  # of the steps' time


class SlowLane:
    """While another request has work, the jobs with slow masks take turns within a share of the time."""

    def __init__(self) -> None:
        self._credit = 0.0  # seconds
        self._rested: dict[Job, int] = {}  # for how many steps each has sat out

    def earn(self, step_seconds: float) -> None:
        self._credit = min(self._credit, 0) + _SHARE * step_seconds

    def resting(self, slow: Sequence[Job], has_company: Callable[[set[object]], bool]) -> list[Job]:
        """Returns those that sit out the next step. `has_company` says if any but the given requests could use it."""
        if not has_company({job.request for job in slow}):
            self._credit, self._rested = 0.0, {}
            return []
        resting = sorted(slow, key=lambda job: self._rested.get(job, 0))
        while resting and self._credit > 0:
            self._credit -= resting.pop().own_seconds
        self._rested = {job: self._rested.get(job, 0) + 1 for job in resting}
        return resting
