"""Shares a step's room for prompts between requests, and admits waiting jobs."""

from array import array
from collections import Counter, deque
from itertools import chain, islice
from operator import attrgetter

from tokenloom.backends import Work
from tokenloom.engine.insets import next_after_one
from tokenloom.engine.job import Job
from tokenloom.engine.roster import Roster, by_request

_MOST_SKIPPED = 1024  # waiting jobs that one step looks past
_MOST_BLOCKED = 2  # the oldest request and the shortest. If neither fits the cache, few others would
_MOST_STEPS_AROUND = 4  # no job is admitted to a full step if the running ones already take so many steps in turn
_TURN = attrgetter("turn")


class PrefillPlanner:
    """Plans one step's prompts. The oldest has half of the room, and the shortest have the rest.

    `spare_rows` are those that no decoding job wants. Past them, only a request with less than its share gets a job in.
    """

    def __init__(self, roster: Roster, prefilling: list[Job], tokens: int, spare_rows: int) -> None:
        limits, self._roster = roster.limits, roster
        self._width = min(limits.step_tokens, limits.step_rows)  # the most jobs in one step
        self._held = Counter(job.request for job in roster.running)
        others = sum(request not in self._held for request in islice(roster.waiting.requests, self._width))
        self._share = max(self._width // (len(self._held) + others), 1)
        self._tokens, self._rows = tokens, max(spare_rows, limits.step_rows // 4, 1)
        self._spare_rows = min(spare_rows, self._width - len(roster.running))
        self._begun = by_request(sorted(prefilling, key=_TURN))
        self._step: dict[Job, Work] = {}
        self._coming: list[array[int]] = []  # prefixes that running jobs are about to cache
        self._skipped: list[Job] = []
        self._blocked: set[object] = set()  # requests whose next job the cache has no room for
        for job in prefilling if roster.waiting else ():
            self._announce(job)

    def plan(self) -> dict[Job, Work]:
        waiting = self._roster.waiting
        begun = {request: jobs[0] for request, jobs in self._begun.items()}
        firsts = sorted(({job.request: job for job in waiting.ends()} | begun).values(), key=_TURN)
        if len(firsts) > 1:
            oldest, firsts = firsts[0], sorted(firsts, key=self._need)
            self._serve_beside(oldest, firsts[: firsts.index(oldest)])
        for job in firsts:
            self._serve(job.request)
        for job in reversed(self._skipped):
            waiting.put_back(job)
        return self._step

    def _need(self, job: Job) -> tuple[int, int]:
        """Ranks a request by its running jobs, and then by what is left of its next prompt."""
        if job.running:
            return self._held[job.request] - 1, job.end - job.computed
        if job not in (uncached := self._roster.uncached):
            uncached[job] = job.end - self._roster.cache.pool.match(job.cache_key[: job.first_wanted])
        return self._held[job.request], uncached[job]

    def _serve_beside(self, oldest: Job, shorter: list[Job]) -> None:
        """Serves the shorter prompts, and then the oldest, which has the first claim on the cache."""
        if not oldest.running:
            if not (admitted := self._admit_next(oldest.request)):
                return
            oldest, self._begun[oldest.request] = admitted, deque([admitted])
        tokens = min(self._tokens // 2, oldest.end - oldest.computed)
        rows = min(self._rows // 2, oldest.end - oldest.first_wanted)
        self._tokens, self._rows = self._tokens - tokens, self._rows - rows
        for job in shorter:
            self._serve(job.request)
        self._tokens, self._rows = self._tokens + tokens, self._rows + rows
        self._serve(oldest.request, admitting=False)

    def _serve(self, request: object, admitting: bool = True) -> None:
        """Adds a request's prompts to the step, in order, for as long as there is room."""
        cache = self._roster.cache
        while self._tokens and self._rows:
            if begun := self._begun.get(request):
                job = begun.popleft()
            elif admitting and (admitted := self._admit_next(request)):
                job = admitted
            else:
                return
            if not job.running:  # it has just given way
                continue
            if not cache.fetch(job):
                return
            end = min(job.end, job.computed + min(self._tokens, job.most_tokens), job.first_wanted + self._rows)
            if not (work := self._plan_blocks(job, end) if job.blocks or job.insets else cache.plan(job, end)):
                return
            self._step[job] = work
            job.describe(work)
            self._tokens, self._rows = max(self._tokens - work.count, 0), max(self._rows - work.wanted, 0)

    def _plan_blocks(self, job: Job, end: int) -> Work | None:
        """Runs on to the end of a block, or stops before it if the cache has no room for it yet."""
        cache, end = self._roster.cache, min(end, next_after_one(job.insets, job.computed))
        work = cache.plan(job, block.stop if (block := job.block_around(end)) else end)
        if not (block := job.block_around(work.start + work.count)):
            return work
        return cache.plan(job, block.start) if block.start > job.computed else None

    def _announce(self, job: Job) -> None:
        if 0 < (shared := self._roster.cache.next_shared(job)) <= job.cacheable:
            self._coming.append(job.cache_key[:shared])

    def _admit_next(self, request: object) -> Job | None:
        """Admits a request's next job. One lets the others pass while its prefix is computed for another."""
        roster, waiting = self._roster, self._roster.waiting
        has_share = self._held[request] < self._share and len(roster.running) < _MOST_STEPS_AROUND * self._width
        if request in self._blocked or len(self._blocked) >= _MOST_BLOCKED or not (self._spare_rows > 0 or has_share):
            return None
        while (job := waiting.first_of(request)) and len(self._skipped) < _MOST_SKIPPED:
            if job.paused:
                roster.set_aside(waiting.requests[request].popleft())
            elif any(len(p) <= job.first_wanted and job.cache_key[: len(p)] == p for p in self._coming):
                self._skipped.append(waiting.requests[request].popleft())
            elif self._open(job):
                roster.admit(job)
                self._held[request] += 1
                self._spare_rows -= 1
                self._announce(job)
                return job
            else:
                self._blocked.add(request)
                break
        return None

    def _open(self, job: Job) -> bool:
        """Finds room in the cache, taking it from paused jobs and from those that should give way."""
        roster = self._roster
        may_ask = not self._held[job.request] and job not in roster.has_asked
        while not roster.cache.open(job, (each for each in chain(self._skipped, roster.waiting) if each is not job)):
            if not (victim := roster.paused_job()):
                if not (victim := self._giving_way(job, may_ask)):
                    return False
                roster.has_asked.add(job)
                self._held[victim.request] -= 1
            roster.preempt(victim)
            if victim.request is job.request and victim not in roster.paused:
                roster.waiting.requests[job.request].remove(job)
                roster.waiting.put_back(job)
        return True

    def _giving_way(self, job: Job, may_ask: bool) -> Job | None:
        """Picks a job that has passed this one, once only such jobs run. Or else one of a request that has several."""
        if not (running := self._roster.running):
            return None
        has_waited = job.turn < min(map(_TURN, running))
        if not (has_waited or may_ask):
            return None
        victim = self._roster.youngest_of_largest()
        return victim if victim not in self._step and (has_waited or self._held[victim.request] > 1) else None
