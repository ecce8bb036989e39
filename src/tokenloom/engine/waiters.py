"""The threads and tasks that wait for jobs, kept so that a step costs nothing for those whose jobs are still queued."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from tokenloom.engine.job import Job


@dataclass(eq=False, slots=True)
class Waiter:
    """`ready` stays false until one of `jobs` has been in a step or has ended. Without jobs, any step may matter."""

    ready: Callable[[], bool]
    wake: Callable[[], None]
    jobs: Collection[Job]


class Waiters:
    """Asks a waiter whether it is ready after every step, from the first that changes one of its jobs.

    The caller holds the engine's lock. A call that Ctrl-C interrupts can be made again.
    """

    def __init__(self) -> None:
        # Newest first, and the first is asked to drive: a wait that a signal handler's has interrupted cannot.
        self.all: OrderedDict[Waiter, None] = OrderedDict()
        self._by_job: dict[Job, dict[Waiter, None]] = {}
        self._asked: dict[Waiter, None] = {}

    def add(self, waiter: Waiter) -> None:
        self.all[waiter] = None
        self.all.move_to_end(waiter, last=False)
        for job in waiter.jobs:
            self._by_job.setdefault(job, {})[waiter] = None
        if not waiter.jobs:
            self._asked[waiter] = None

    def remove(self, waiter: Waiter) -> None:
        self.all.pop(waiter, None)
        for job in waiter.jobs:
            others = self._by_job.get(job, {})
            others.pop(waiter, None)
            if not others:
                self._by_job.pop(job, None)
        self._asked.pop(waiter, None)

    def notify(self, changed: Iterable[Job]) -> None:
        """Wakes and removes those that are ready."""
        for job in changed:
            self._asked.update(self._by_job.get(job, ()))
        for waiter in list(self._asked):
            if waiter.ready():
                waiter.wake()
                self.remove(waiter)
