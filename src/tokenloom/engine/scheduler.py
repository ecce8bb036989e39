"""Chooses what each step computes."""

from array import array
from collections import OrderedDict, deque
from collections.abc import Sequence
from dataclasses import dataclass

from tokenloom.backends import Limits, Work
from tokenloom.engine.cache.kv_cache import KVCache
from tokenloom.engine.job import Job

_MOST_SKIPPED = 1024  # waiting jobs that one step looks past


@dataclass(frozen=True)
class SchedulingPolicy:
    prefill_chunk: int | None = None  # the most prompt tokens in a step that also decodes
    evict_early: bool = False  # whether idle pages are evicted before the cache grows, once they outnumber those in use


class Scheduler:
    """First come, first served, with decode before prefill in each step's token budget.

    When the KV cache is full, paused jobs and then the newest are preempted, and later compute their tokens again. A
    job never needs more than the whole cache, so the oldest can always go on. A paused job is set aside until it is
    resumed, so a step's cost does not grow with the jobs that take no part in it.
    """

    def __init__(self, limits: Limits, cache: KVCache) -> None:
        self.limits = limits
        self.cache = cache
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []  # oldest first, but a resumed job counts as new
        self.paused: set[Job] = set()  # any thread may read it
        self._paused_in_cache: OrderedDict[Job, None] = OrderedDict()

    def add(self, job: Job) -> None:
        job.reset()
        self.waiting.append(job)

    def remove(self, job: Job) -> None:
        """Drops a job that is done. One in the middle of the queue is skipped when its turn comes."""
        if job in self.cache.tables:
            self._release(job)
        self.paused.discard(job)
        while self.waiting and self.waiting[0].done:
            self.waiting.popleft()

    def resume(self, job: Job) -> None:
        """Takes back a job that was set aside, if it is no longer paused."""
        if job not in self.paused or job.paused:
            return
        self.paused.remove(job)
        if job.running:
            del self._paused_in_cache[job]
            self.running.append(job)
        else:
            self.waiting.appendleft(job)

    def preempt(self, job: Job) -> None:
        self._release(job)
        if job not in self.paused:
            self.waiting.appendleft(job)

    def plan(self, prefill_chunk: int | None = None) -> dict[Job, Work]:
        """Returns each job's work in the next step. A step that decodes prefills at most `prefill_chunk` tokens."""
        step: dict[Job, Work] = {}
        prefilling: list[Job] = []
        tokens, rows = self.limits.step_tokens, self.limits.step_rows
        index = 0
        while tokens and rows and index < len(self.running):
            job = self.running[index]
            if job.paused:
                self._set_aside(job)
                continue
            while job.running and job.end > job.reserved and not self.cache.reserve(job):
                self.preempt(self._paused_job() or self.running[-1])
            if not job.running:
                continue
            index += 1
            if (left := job.end - job.computed) > 1 + job.replay:
                prefilling.append(job)
            else:
                work = step[job] = self.cache.plan(job, job.end if left <= tokens else job.computed + tokens)
                job.describe(work)
                tokens, rows = tokens - work.count, rows - work.wanted
        if prefilling or self.waiting:
            tokens = min(tokens, prefill_chunk) if step and prefill_chunk else tokens
            self._plan_prefill(step, deque(prefilling), tokens, rows)
        return step

    def add_draft(self, job: Job, work: Work, draft: Sequence[int]) -> None:
        """Appends a draft to a decoding job's work, if the cache has room. The job's own tokens are not touched."""
        draft = job.fit_draft(draft)[: len(draft)]
        if draft and self.cache.reserve_draft(job, work, len(draft)):
            work.tokens = job.tokens + array("i", draft)
            work.drafted = len(draft)
            work.count += len(draft)
            work.wanted += len(draft)
            job.describe(work)

    def _plan_prefill(self, step: dict[Job, Work], prefilling: deque[Job], tokens: int, rows: int) -> None:
        """Fills the step with chunks of prompts. A job lets others pass while its prefix is computed for another."""
        coming: list[array[int]] = []
        skipped: list[Job] = []
        while tokens and rows and (prefilling or self.waiting) and len(skipped) < _MOST_SKIPPED:
            job = (prefilling or self.waiting).popleft()
            if job.done:
                continue
            if not job.running:
                if job.paused:
                    self._set_aside(job)
                    continue
                if any(len(p) <= job.first_wanted and job.cache_key[: len(p)] == p for p in coming):
                    skipped.append(job)
                    continue
                if not self.cache.fetch(job):
                    skipped.append(job)
                    continue
                if not self._admit(job):
                    skipped.append(job)
                    break
            work = step[job] = self.cache.plan(job, min(job.end, job.computed + tokens, job.first_wanted + rows))
            job.describe(work)
            tokens, rows = tokens - work.count, rows - work.wanted
            if 0 < (shared := self.cache.next_shared(job, work)) <= job.cacheable:
                coming.append(job.cache_key[:shared])
        self.waiting.extendleft(reversed(skipped))

    def _admit(self, job: Job) -> bool:
        while not self.cache.open(job, self.waiting):
            if not (victim := self._paused_job()):
                return False
            self.preempt(victim)
        if job.cached_tokens is None:
            job.cached_tokens = job.computed
        job.running = True
        self.running.append(job)
        return True

    def _set_aside(self, job: Job) -> None:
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

    def _paused_job(self) -> Job | None:
        return next(reversed(self._paused_in_cache), None)
