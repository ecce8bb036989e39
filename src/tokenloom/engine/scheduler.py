"""Chooses what each step computes."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from operator import attrgetter

from tokenloom.backends import Limits, Work
from tokenloom.engine.cache.kv_cache import KVCache
from tokenloom.engine.job import Job
from tokenloom.engine.prefill import PrefillPlanner
from tokenloom.engine.roster import Roster, by_request
from tokenloom.engine.slow_lane import SLOW_SECONDS, SlowLane

_OWN_SECONDS = attrgetter("own_seconds")


@dataclass(frozen=True)
class SchedulingPolicy:
    prefill_chunk: int | None = None  # the most prompt tokens in a step that also decodes
    evict_early: bool = False  # whether idle pages are evicted before the cache grows, once they outnumber those in use


class Scheduler(Roster):
    """Shares each step between requests. Decoding comes first, but leaves a quarter of a full step to prompts."""

    def __init__(self, limits: Limits, cache: KVCache) -> None:
        super().__init__(limits, cache)
        self.slow_lane = SlowLane()

    def plan(self, prefill_chunk: int | None = None) -> dict[Job, Work]:
        """Returns each job's work in the next step. A step that decodes prefills at most `prefill_chunk` tokens."""
        for job in self.running[:]:
            if job.running and job.paused:
                self.set_aside(job)
            while job.running and job.end > job.reserved and job not in self.paused and not self.cache.reserve(job):
                self.preempt(self.paused_job() or self.youngest_of_largest())
        is_slow = sum(map(_OWN_SECONDS, self.running)) > SLOW_SECONDS
        resting = self.slow_lane.resting(self.running, self.waiting.ends()) if is_slow else {}
        decoding, prefilling = list[Job](), list[Job]()
        tokens, rows = self.limits.step_tokens, self.limits.step_rows
        for job in self.running:
            if job in resting:
                continue
            if (left := job.end - job.computed) > 1 + job.replay:
                prefilling.append(job)
            else:
                decoding.append(job)
                tokens, rows = tokens - left, rows - 1
        step, most = dict[Job, Work](), 0
        if prefilling or self.waiting:
            most = max(tokens, self.limits.step_tokens // 4, 1)
            most = min(most, prefill_chunk) if decoding and prefill_chunk else most
            step = PrefillPlanner(self, prefilling, most, rows).plan()
        if not (step or decoding):  # the company that they rest for has no room in the cache
            decoding = list(resting)[-1:]
        return self._with_decoding(step, decoding, most)

    def add_draft(self, job: Job, work: Work, draft: Sequence[int]) -> None:
        """Appends a draft to a decoding job's work, if the cache has room. The job's own tokens are not touched."""
        draft = job.fit_draft(draft)[: len(draft)]
        if draft and self.cache.reserve_draft(job, work, len(draft)):
            work.tokens = job.tokens + array("i", draft)
            work.drafted = len(draft)
            work.count += len(draft)
            work.wanted += len(draft)
            job.describe(work)

    def _with_decoding(self, prompts: dict[Job, Work], decoding: list[Job], most: int) -> dict[Job, Work]:
        """Gives the decoding jobs what the prompts, with a share of `most`, have left: if that is short, by turns."""
        tokens, rows = self.limits.step_tokens, self.limits.step_rows
        for work in prompts.values():
            tokens, rows = tokens - work.count, rows - work.wanted
        if self.limits.longest_block:  # which may have overrun the prompts' share, into room of its own
            tokens, rows = max(tokens, self.limits.step_tokens - most), max(rows, 0)
        if len(decoding) > min(tokens, rows):
            decoding = [job for layer in zip_longest(*by_request(decoding).values()) for job in layer if job]
        step: dict[Job, Work] = {}
        for job in decoding:
            if not (tokens and rows):
                self.running.sort(key=step.__contains__)
                break
            if job.running and job not in prompts:  # or it has just given way
                work = step[job] = self.cache.plan(job, min(job.end, job.computed + tokens, job.first_wanted + rows))
                job.describe(work)
                tokens, rows = tokens - work.count, rows - work.wanted
        return step | prompts if prompts else step
