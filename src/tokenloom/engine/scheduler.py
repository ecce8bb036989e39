"""Chooses what each step computes."""

from collections import deque
from collections.abc import Callable

from tokenloom.backends import Limits, Work
from tokenloom.engine.job import Job
from tokenloom.engine.pages import PageTable


class Scheduler:
    """First come, first served, with decoding before prompts in each step's token budget.

    When pages run out, paused jobs and then the newest give theirs up and later compute their tokens again. A job never
    needs more pages than there are, so the oldest can always go on.
    """

    def __init__(self, limits: Limits, copy_page: Callable[[int, int], None]) -> None:
        self._limits = limits
        self.table = PageTable(limits.pages, limits.page_tokens, copy_page)
        self._waiting: deque[Job] = deque()
        self._running: list[Job] = []  # those with a lease, oldest first

    def add(self, job: Job) -> None:
        job.lease, job.computed = None, 0
        self._waiting.append(job)

    def _release(self, job: Job) -> None:
        assert job.lease is not None
        self.table.close(job.lease, job.tokens, job.computed)
        self._running.remove(job)
        job.lease, job.computed = None, 0

    def sweep(self) -> list[Job]:
        """Drops the running jobs that are over, and returns them. Waiting ones are skipped when their turn comes."""
        over = [job for job in self._running if job.done]
        for job in over:
            self._release(job)
        while self._waiting and self._waiting[0].done:
            self._waiting.popleft()
        return over

    def _preempt(self, job: Job) -> None:
        self._release(job)
        if job.paused:
            self._waiting.append(job)
        else:
            self._waiting.appendleft(job)

    def _paused_job(self) -> Job | None:
        return next((job for job in reversed(self._running) if job.paused), None)

    def _admit(self, job: Job) -> bool:
        # A page to spare for each running job, or admitting this one would soon undo itself.
        while not (opened := self.table.open(job.tokens[: job.first_wanted], job.end, len(self._running))):
            if not (victim := self._paused_job()):
                return False
            self._release(victim)
            self._waiting.append(victim)
        job.lease, job.computed = opened
        if job.cached_tokens is None:
            job.cached_tokens = job.computed
        self._running.append(job)
        return True

    def plan(self) -> list[tuple[Job, Work]]:
        for job in list(self._running):
            while job.lease and not job.paused and not self.table.grow(job.lease, job.end):
                self._preempt(self._paused_job() or self._running[-1])

        planned: list[tuple[Job, Work]] = []
        tokens, rows = self._limits.step_tokens, self._limits.step_rows

        def schedule(job: Job) -> None:
            nonlocal tokens, rows
            assert job.lease is not None
            unwanted = job.first_wanted - job.computed
            count = min(job.end - job.computed, tokens, unwanted + rows)
            work = Work(job.tokens, job.lease.pages, job.computed, count, max(0, count - unwanted))
            job.describe(work)
            planned.append((job, work))
            tokens -= work.count
            rows -= work.wanted

        # A reader may unpause a job at any moment, so its pages are checked again here.
        ready = [job for job in self._running if not job.paused and job.lease and self.table.grow(job.lease, job.end)]
        for job in sorted(ready, key=lambda job: job.end - job.computed > 1):
            if tokens and rows:
                schedule(job)

        skipped = []
        while tokens and rows and self._waiting:
            job = self._waiting.popleft()
            if job.done:
                continue
            if job.paused:
                skipped.append(job)
            elif self._admit(job):
                schedule(job)
            else:
                skipped.append(job)
                break
        self._waiting.extendleft(reversed(skipped))
        return planned

    def advance(self, job: Job, work: Work) -> None:
        """Records that the back end has computed `work`."""
        assert job.lease is not None
        job.computed += work.count
        self.table.share(job.lease, job.tokens, job.computed)
