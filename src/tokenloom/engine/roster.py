"""Which jobs run, wait or are paused, and how one gets its room in the KV cache."""

from collections import Counter, OrderedDict, deque
from collections.abc import Iterable

from tokenloom.backends import Limits
from tokenloom.engine.cache.kv_cache import KVCache
from tokenloom.engine.job import Job
from tokenloom.engine.queue import Queue


class Roster:
    """When the KV cache is full, paused jobs and then the youngest of the largest request are preempted.

    They later compute their tokens again. A job never needs more than the whole cache, so the oldest can always go on.
    A paused job is set aside until it is resumed, so a step's cost does not grow with the jobs that take no part in it.
    """

    def __init__(self, limits: Limits, cache: KVCache) -> None:
        self.limits = limits
        self.cache = cache
        self.waiting = Queue()
        self.running: list[Job] = []  # those that the last step left out come first
        self.paused: set[Job] = set()  # any thread may read it
        self.uncached: dict[Job, int] = {}  # the tokens that a waiting job seemed to need, when it was first asked
        self.has_asked: set[Job] = set()  # waiting jobs for which larger requests have once given way
        self._paused_in_cache: OrderedDict[Job, None] = OrderedDict()

    def add(self, job: Job) -> None:
        job.reset()
        self.waiting.append(job)

    def remove(self, job: Job) -> None:
        """Drops a job that is done."""
        if job in self.cache.tables:
            self._release(job)
        self.paused.discard(job)
        self._forget(job)
        self.waiting.first_of(job.request)

    def resume(self, job: Job) -> None:
        """Takes back a job that was set aside, if it is no longer paused."""
        if job not in self.paused or job.paused:
            return
        self.paused.remove(job)
        if job.running:
            del self._paused_in_cache[job]
            self.waiting.renew(job)
            self.running.append(job)
        else:
            self.waiting.put_back(job)

    def preempt(self, job: Job) -> None:
        self._release(job)
        if job not in self.paused:
            self.waiting.put_back(job)

    def admit(self, job: Job) -> None:
        """Starts the first job of a waiting request, which the cache has just opened."""
        if job.cached_tokens is None:
            job.cached_tokens = job.computed
        self.waiting.take(job)
        self._forget(job)
        job.running = True
        self.running.append(job)

    def youngest_of_largest(self) -> Job:
        held = Counter(job.request for job in self.running)
        return max(self.running, key=lambda job: (held[job.request], job.turn))

    def _forget(self, job: Job) -> None:
        self.uncached.pop(job, None)
        self.has_asked.discard(job)

    def set_aside(self, job: Job) -> None:
        if job.running:
            self.running.remove(job)
            self._paused_in_cache[job] = None
        self.paused.add(job)
        self.resume(job)  # its reader may have caught up just now, too soon to find it in `paused`

    def _release(self, job: Job) -> None:
        self.cache.close(job)
        if job in self.paused:
            del self._paused_in_cache[job]
        else:
            self.running.remove(job)
        job.reset()

    def paused_job(self) -> Job | None:
        return next(reversed(self._paused_in_cache), None)


def by_request(jobs: Iterable[Job]) -> dict[object, deque[Job]]:
    grouped: dict[object, deque[Job]] = {}
    for job in jobs:
        grouped.setdefault(job.request, deque()).append(job)
    return grouped
