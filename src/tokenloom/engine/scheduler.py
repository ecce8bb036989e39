"""Chooses what each step computes."""

from array import array
from collections import Counter, OrderedDict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, islice, zip_longest
from operator import attrgetter

from tokenloom.backends import Limits, Work
from tokenloom.engine.cache.kv_cache import KVCache
from tokenloom.engine.job import Job
from tokenloom.engine.queue import Queue
from tokenloom.engine.slow_lane import SLOW_SECONDS, SlowLane

_MOST_SKIPPED = 1024  # waiting jobs that one step looks past
_MOST_BLOCKED = 2  # the oldest request and the shortest. If neither fits the cache, few others would
_MOST_STEPS_AROUND = 4  # no job is admitted to a full step if the running ones already take so many steps in turn
_TURN, _OWN_SECONDS = attrgetter("turn"), attrgetter("own_seconds")


@dataclass(frozen=True)
class SchedulingPolicy:
    prefill_chunk: int | None = None  # the most prompt tokens in a step that also decodes
    evict_early: bool = False  # whether idle pages are evicted before the cache grows, once they outnumber those in use


@dataclass(slots=True)
class _Prefill:
    """What a step still has for prompts, while they are planned."""

    step: dict[Job, Work]
    tokens: int
    rows: int
    spare_rows: int  # that no decoding job wants. Past those, only a request with less than its `share` gets a job in
    share: int
    held: Counter[object]  # running jobs, by request
    coming: "list[array[int]]"  # prefixes that running jobs are about to cache
    skipped: list[Job]
    blocked: set[object]  # requests whose next job the cache has no room for


class Scheduler:
    """Shares each step between requests. The jobs of one request go in order.

    Decoding comes first, but leaves a quarter of a full step to prompts. Of those, the oldest has half of the room, and
    the shortest have the rest. When the KV cache is full, paused jobs and then the youngest of the largest request are
    preempted, and later compute their tokens again. A job never needs more than the whole cache, so the oldest can
    always go on. A paused job is set aside until it is resumed, so a step's cost does not grow with the jobs that take
    no part in it.
    """

    def __init__(self, limits: Limits, cache: KVCache) -> None:
        self.limits = limits
        self.cache = cache
        self.waiting = Queue()
        self.running: list[Job] = []  # those that the last step left out come first
        self.paused: set[Job] = set()  # any thread may read it
        self.slow_lane = SlowLane()
        self._paused_in_cache: OrderedDict[Job, None] = OrderedDict()
        self._uncached: dict[Job, int] = {}  # the tokens that a waiting job seemed to need, when it was first asked
        self._has_asked: set[Job] = set()  # waiting jobs for which larger requests have once given way

    @property
    def _width(self) -> int:
        """The most jobs in one step."""
        return min(self.limits.step_tokens, self.limits.step_rows)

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

    def plan(self, prefill_chunk: int | None = None) -> dict[Job, Work]:
        """Returns each job's work in the next step. A step that decodes prefills at most `prefill_chunk` tokens."""
        for job in self.running[:]:
            if job.running and job.paused:
                self._set_aside(job)
            while job.running and job.end > job.reserved and job not in self.paused and not self.cache.reserve(job):
                self.preempt(self._paused_job() or self._youngest_of_largest())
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
        step: dict[Job, Work] = {}
        if prefilling or self.waiting:
            most = max(tokens, self.limits.step_tokens // 4, 1)
            self._plan_prefill(step, prefilling, min(most, prefill_chunk) if decoding and prefill_chunk else most, rows)
        if not (step or decoding):  # the company that they rest for has no room in the cache
            decoding = list(resting)[-1:]
        return self._with_decoding(step, decoding)

    def add_draft(self, job: Job, work: Work, draft: Sequence[int]) -> None:
        """Appends a draft to a decoding job's work, if the cache has room. The job's own tokens are not touched."""
        draft = job.fit_draft(draft)[: len(draft)]
        if draft and self.cache.reserve_draft(job, work, len(draft)):
            work.tokens = job.tokens + array("i", draft)
            work.drafted = len(draft)
            work.count += len(draft)
            work.wanted += len(draft)
            job.describe(work)

    def _with_decoding(self, prompts: dict[Job, Work], decoding: list[Job]) -> dict[Job, Work]:
        """Gives what the prompts have left of the step to the decoding jobs: if that is short, to requests in turn."""
        tokens, rows = self.limits.step_tokens, self.limits.step_rows
        for work in prompts.values():
            tokens, rows = tokens - work.count, rows - work.wanted
        if len(decoding) > min(tokens, rows):
            decoding = [job for layer in zip_longest(*_by_request(decoding).values()) for job in layer if job]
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

    def _plan_prefill(self, step: dict[Job, Work], prefilling: list[Job], tokens: int, spare_rows: int) -> None:
        """Fills the step with chunks of prompts."""
        held = Counter(job.request for job in self.running)
        requests = len(held) + sum(request not in held for request in islice(self.waiting.requests, self._width))
        rows, share = max(spare_rows, self.limits.step_rows // 4, 1), max(self._width // requests, 1)
        room = _Prefill(step, tokens, rows, min(spare_rows, self._width - held.total()), share, held, [], [], set())
        for job in prefilling if self.waiting else ():
            self._announce(job, room)
        begun = _by_request(sorted(prefilling, key=_TURN))
        firsts = {job.request: job for job in self.waiting.ends()} | {key: jobs[0] for key, jobs in begun.items()}
        if len(firsts) > 1:
            self._serve_shortest(sorted(firsts.values(), key=_TURN), begun, room)
        for request in sorted(firsts, key=lambda request: firsts[request].turn):
            self._serve(request, begun, room)
        for job in reversed(room.skipped):
            self.waiting.put_back(job)

    def _serve_shortest(self, firsts: list[Job], begun: dict[object, deque[Job]], room: _Prefill) -> None:
        """Serves the requests that have fewer jobs or shorter prompts than the oldest, and keeps it half the room."""

        def need(job: Job) -> tuple[int, int]:
            if job.running:
                return room.held[job.request] - 1, job.end - job.computed
            if job not in self._uncached:
                self._uncached[job] = job.end - self.cache.pool.match(job.cache_key[: job.first_wanted])
            return room.held[job.request], self._uncached[job]

        oldest, ranked = firsts[0], sorted(firsts, key=need)
        if not oldest.running:  # it has the first claim on the cache
            if not (admitted := self._admit_next(oldest.request, room)):
                for job in ranked:
                    self._serve(job.request, begun, room)
                return
            begun[oldest.request] = deque([admitted])
        kept_tokens = min(room.tokens // 2, oldest.end - oldest.computed)
        kept_rows = min(room.rows // 2, oldest.end - oldest.first_wanted)
        room.tokens, room.rows = room.tokens - kept_tokens, room.rows - kept_rows
        for job in ranked[: ranked.index(oldest)]:
            self._serve(job.request, begun, room)
        room.tokens, room.rows = room.tokens + kept_tokens, room.rows + kept_rows
        self._serve(oldest.request, begun, room, only_begun=True)
        for job in ranked:
            self._serve(job.request, begun, room)

    def _serve(
        self, request: object, begun: dict[object, deque[Job]], room: _Prefill, only_begun: bool = False
    ) -> None:
        """Adds a request's prompts to the step, in order, for as long as there is room."""
        while room.tokens and room.rows:
            if jobs := begun.get(request):
                job: Job | None = jobs.popleft()
            else:
                job = None if only_begun else self._admit_next(request, room)
            if job is None:
                return
            if job.running and self.cache.fetch(job):
                end = min(job.end, job.computed + min(room.tokens, job.most_tokens), job.first_wanted + room.rows)
                work = room.step[job] = self.cache.plan(job, end)
                job.describe(work)
                room.tokens, room.rows = room.tokens - work.count, room.rows - work.wanted

    def _announce(self, job: Job, room: _Prefill) -> None:
        if 0 < (shared := self.cache.next_shared(job)) <= job.cacheable:
            room.coming.append(job.cache_key[:shared])

    def _admit_next(self, request: object, room: _Prefill) -> Job | None:
        """Admits a request's next job. One lets the others pass while its prefix is computed for another."""
        has_share = room.held[request] < room.share and len(self.running) < _MOST_STEPS_AROUND * self._width
        if request in room.blocked or len(room.blocked) >= _MOST_BLOCKED or not (room.spare_rows > 0 or has_share):
            return None
        while job := self.waiting.first_of(request):
            if job.paused:
                self._set_aside(self.waiting.requests[request].popleft())
                continue
            if any(len(p) <= job.first_wanted and job.cache_key[: len(p)] == p for p in room.coming):
                if len(room.skipped) == _MOST_SKIPPED:
                    return None
                room.skipped.append(self.waiting.requests[request].popleft())
                continue
            if not self._open(job, room):
                room.blocked.add(request)
                return None
            if job.cached_tokens is None:
                job.cached_tokens = job.computed
            self.waiting.take(job)
            self._forget(job)
            job.running = True
            self.running.append(job)
            room.held[request] += 1
            room.spare_rows -= 1
            self._announce(job, room)
            return job
        return None

    def _open(self, job: Job, room: _Prefill) -> bool:
        """Finds room in the cache, taking it from paused jobs and from those that should give way."""
        may_ask = not room.held[job.request] and job not in self._has_asked
        while not self.cache.open(job, (other for other in chain(room.skipped, self.waiting) if other is not job)):
            if not (victim := self._paused_job()):
                if not (victim := self._giving_way(job, may_ask, room)):
                    return False
                self._has_asked.add(job)
                room.held[victim.request] -= 1
            self.preempt(victim)
            if victim.request is job.request and victim not in self.paused:
                self.waiting.requests[job.request].remove(job)
                self.waiting.put_back(job)
        return True

    def _giving_way(self, job: Job, may_ask: bool, room: _Prefill) -> Job | None:
        """Picks a job that has passed this one, once only such jobs run. Or else one of a request that has several."""
        if not self.running:
            return None
        has_waited = job.turn < min(map(_TURN, self.running))
        if not (has_waited or may_ask):
            return None
        victim = self._youngest_of_largest()
        return victim if victim not in room.step and (has_waited or room.held[victim.request] > 1) else None

    def _youngest_of_largest(self) -> Job:
        held = Counter(job.request for job in self.running)
        return max(self.running, key=lambda job: (held[job.request], job.turn))

    def _forget(self, job: Job) -> None:
        self._uncached.pop(job, None)
        self._has_asked.discard(job)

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


def _by_request(jobs: Sequence[Job]) -> dict[object, deque[Job]]:
    grouped: dict[object, deque[Job]] = {}
    for job in jobs:
        grouped.setdefault(job.request, deque()).append(job)
    return grouped
