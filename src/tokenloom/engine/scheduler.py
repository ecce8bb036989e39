"""Chooses what each step computes."""

from array import array
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tokenloom.backends import Limits, States, Work
from tokenloom.engine.cache.pages import Lease, PageTable
from tokenloom.engine.cache.private_pages import PrivatePages
from tokenloom.engine.job import Job


@dataclass(frozen=True)
class SchedulingPolicy:
    prefill_chunk: int | None = None  # the most prompt tokens in a step that also decodes
    evict_early: bool = False  # whether idle pages are evicted before the cache grows, once they outnumber those in use


class Scheduler:
    """First come, first served, with decoding before prompts in each step's token budget.

    When pages run out, paused jobs and then the newest give theirs up and later compute their tokens again. A job never
    needs more pages than there are, so the oldest can always go on.
    """

    def __init__(self, limits: Limits, copy_page: Callable[[int, int], None], states: States | None = None) -> None:
        self._limits = limits
        self.table = PrivatePages(limits, states) if states else PageTable(limits.pages, limits.page_tokens, copy_page)
        self._waiting: deque[Job] = deque()
        self._running: list[Job] = []  # those with a lease, oldest first

    def add(self, job: Job) -> None:
        job.lease, job.computed = None, 0
        self._waiting.append(job)

    def _release(self, job: Job) -> None:
        assert job.lease is not None
        self.table.close(job.lease, job.tokens, min(job.computed, job.cacheable))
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

    def _open(self, job: Job) -> tuple[Lease, int] | None:
        # A page to spare for each running job, or admitting this one would soon undo itself.
        return self.table.open(job.tokens[: job.first_wanted], job.end, len(self._running))

    def _admit(self, job: Job) -> bool:
        while not (opened := self._open(job)):
            if not (victim := self._paused_job()):
                return False
            self._release(victim)
            self._waiting.append(victim)
        job.lease, job.computed = opened
        if job.cached_tokens is None:
            job.cached_tokens = job.computed
        self._running.append(job)
        return True

    def plan(self, prompt_chunk: int | None = None) -> tuple[list[Job], list[Work]]:
        """A step that decodes takes at most `prompt_chunk` tokens of prompts."""
        jobs: list[Job] = []
        batch: list[Work] = []
        reading: list[Job] = []
        tokens, rows = self._limits.step_tokens, self._limits.step_rows
        # A reader may unpause a job at any moment, but only a step pauses one. So none that is chosen is preempted.
        for job in self._running[:]:
            if job.paused:
                continue
            end = job.end
            while job.lease and end > len(job.lease.pages) * self._limits.page_tokens:
                if not self.table.grow(job.lease, end):
                    self._preempt(self._paused_job() or self._running[-1])
            if not job.lease:
                continue
            if end - job.computed > 1:
                reading.append(job)
            elif tokens and rows:
                work = Work(job.tokens, job.lease.pages, job.computed, 1, 1)
                job.describe(work)
                jobs.append(job)
                batch.append(work)
                tokens, rows = tokens - 1, rows - 1
        if reading or self._waiting:
            self._plan_prompts(jobs, batch, deque(reading), tokens, rows, prompt_chunk)
        return jobs, batch

    def _plan_prompts(
        self, jobs: list[Job], batch: list[Work], reading: deque[Job], tokens: int, rows: int, chunk: int | None
    ) -> None:
        """A job waits a step if this one fills a page of its prompt for another. Those behind it may pass."""
        if jobs and chunk:
            tokens = min(tokens, chunk)
        coming: list[array[int]] = []
        skipped = []
        while tokens and rows and (reading or self._waiting):
            job = (reading or self._waiting).popleft()
            if job.done:
                continue
            if not job.lease:
                if job.paused or any(len(p) <= job.first_wanted and job.tokens[: len(p)] == p for p in coming):
                    skipped.append(job)
                    continue
                if not self._admit(job):
                    skipped.append(job)
                    break
            work = self._chunk(job, tokens, rows)
            jobs.append(job)
            batch.append(work)
            tokens, rows = tokens - work.count, rows - work.wanted
            if promised := self._promise(job, work):
                coming.append(job.tokens[:promised])
        self._waiting.extendleft(reversed(skipped))

    def _chunk(self, job: Job, tokens: int, rows: int) -> Work:
        """As much of what the job has to compute as fits in so many tokens and wanted rows."""
        assert job.lease is not None
        unwanted = job.first_wanted - job.computed
        count = min(job.end - job.computed, tokens, unwanted + rows)
        work = Work(job.tokens, job.lease.pages, job.computed, count, max(0, count - unwanted))
        job.describe(work)
        return work

    def _promise(self, job: Job, work: Work) -> int:
        """The next prefix of the job's that others will be able to start from, or 0."""
        page_end = (work.start // self._limits.page_tokens + 1) * self._limits.page_tokens
        return page_end if page_end <= work.start + work.count else 0

    def add_draft(self, job: Job, work: Work, draft: Sequence[int]) -> None:
        """Extends a decoding step, if that leaves a page for each other job. The job's own tokens are not touched."""
        assert job.lease is not None
        if self.table.grow(job.lease, job.end + len(draft), len(self._running) - 1):
            work.tokens = job.tokens + array("i", draft)
            work.drafted = len(draft)
            work.count += len(draft)
            work.wanted += len(draft)
            job.describe(work)

    def advance(self, job: Job, count: int) -> None:
        """Records that the back end has computed `count` more of the job's tokens."""
        assert job.lease is not None
        job.computed += count
        if job.computed % self._limits.page_tokens < count:
            self.table.share(job.lease, job.tokens, min(job.computed, job.cacheable))
