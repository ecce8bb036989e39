"""Keeps a request whose grammar is slow from slowing the others."""

from collections.abc import Iterable, Sequence

from tokenloom.engine.job import Job

SLOW_SECONDS = 0.005  # of `Job.own_seconds`, over all the jobs of a step
_FAR_SLOWER = 4  # times the quickest request
_NEGLIGIBLE_SECONDS = 0.0005
_SHARE = 0.5  # of the steps' own time


class SlowLane:
    """While a far quicker request has work, the jobs of those with slow masks take turns within a share of the time."""

    def __init__(self) -> None:
        self._credit = 0.0  # seconds
        self._rested: dict[Job, int] = {}  # for how many steps each has sat out

    def earn(self, step_seconds: float) -> None:
        self._credit = min(self._credit, 0) + _SHARE * step_seconds

    def resting(self, running: Sequence[Job], waiting: Iterable[Job]) -> dict[Job, int]:
        """Returns those that sit out the next step. The last has waited longest."""
        costs: dict[object, float] = {}
        for job in (*running, *waiting):
            costs[job.request] = costs.get(job.request, 0) + job.own_seconds
        least = max(_FAR_SLOWER * min(costs.values()), _NEGLIGIBLE_SECONDS)
        slow = [job for job in running if costs[job.request] > least]
        if not slow:
            self._credit = 0.0
        slow.sort(key=lambda job: self._rested.get(job, 0))
        while slow and self._credit > 0:
            self._credit -= slow.pop().own_seconds
        self._rested = {job: self._rested.get(job, 0) + 1 for job in slow}
        return self._rested
