"""Runs steps for every request, on the thread of whichever caller is waiting."""

import queue
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

from tokenloom.backends import Backend, Outcome, States, Work
from tokenloom.engine.cache import create_cache
from tokenloom.engine.cache.kv_cache import KVCache
from tokenloom.engine.job import Job
from tokenloom.engine.scheduler import Scheduler, SchedulingPolicy
from tokenloom.engine.speculation.lookup import TextLookup
from tokenloom.engine.speculation.speculator import Drafter, Speculator
from tokenloom.engine.waiters import Waiter, Waiters
from tokenloom.errors import GenerationError, TokenloomError
from tokenloom.system import host, signals

if TYPE_CHECKING:
    from tokenloom.engine.cache.disk import DiskCache

MEMORY_CHECK_SECONDS = 2.0
_IDLE_SECONDS = 0.5  # how long the thread that drives for async readers outlives them
_ENGINES: "weakref.WeakSet[Engine]" = weakref.WeakSet()


class EngineStats(NamedTuple):
    running: int
    waiting: int
    pages: int
    held_pages: int


class Engine:
    """Runs jobs. One thread at a time is the driver, and only the driver touches the scheduler and the back end.

    The lock guards the hand-over. It is reentrant because a stream's finaliser can cancel at any moment. Ctrl-C can
    land on any line of Python, so there is no Condition, whose methods are Python, and a hand-over can be repeated.
    """

    def __init__(
        self,
        backend: Backend,
        drafter: Drafter | None = None,
        states: States | None = None,
        disk: "DiskCache | None" = None,
    ) -> None:
        self.backend: Backend | None = backend
        self.limits = backend.limits
        self.states = states
        self.disk = disk
        self.scheduler = Scheduler(self.limits, create_cache(backend, states, disk))
        self.speculator = Speculator(backend, [TextLookup(), drafter] if drafter else [TextLookup()])
        self._policy = SchedulingPolicy()
        self._lock = threading.RLock()
        self._sleepers = Waiters()  # threads that wait while another drives
        self._watchers = Waiters()  # async readers
        self._changed: list[Job] = []  # computed or ended by the driver, since waiters were last told
        self._driver: int | None = None
        self._jobs: dict[Job, None] = {}  # all that are not done, oldest first
        self._inbox: deque[Job] = deque()  # submitted, cancelled or done, and not yet seen by a driver
        self._awaited: deque[Job] = deque()  # set aside as paused, and waited for since
        self._consistent = True  # false while the bookkeeping is being changed
        self._accepting: Job | None = None
        self._background: queue.SimpleQueue[None] | None = None  # calls the thread that drives for watchers
        self._closing = False
        self._shedding = False
        self._next_memory_check = time.perf_counter() + MEMORY_CHECK_SECONDS
        _ENGINES.add(self)

    def set_policy(self, policy: SchedulingPolicy) -> None:
        """Sets how steps and the cache are shared out from now on. No policy changes a result."""
        self._policy = policy
        self.scheduler.cache.pool.evict_early = policy.evict_early

    def submit(self, jobs: Iterable[Job]) -> None:
        with self._lock:
            if self._closing:
                raise _closed()
            request = object()
            for job in jobs:
                job.request = job.request or request
                self._jobs[job] = None
                self._inbox.append(job)

    def cancel(self, jobs: Iterable[Job]) -> None:
        """Ends the jobs without waiting. Their pages come back at once, or at the end of the step that is running."""
        for job in jobs:
            if not job.done and not job.cancelled:
                job.cancelled = True
                self._inbox.append(job)
        self._update_if_idle()

    def wait(self, ready: Callable[[], bool], jobs: Collection[Job] = ()) -> None:
        """Returns once `ready()`, which steps must be able to make true. Drives whenever no one else does.

        Any thread may call `ready`. Name the `jobs` that it depends on, and it is not called while they are queued.
        A job that has paused goes on only once it is waited for again.
        """
        me = threading.get_ident()
        if self._driver == me:
            raise GenerationError(
                "The model was called from inside one of its own steps, such as by a logits processor"
            )
        sleeper = None
        try:
            if self.scheduler.paused:
                self._resume(jobs)
            while True:
                with self._lock:
                    if ready():
                        if self._sleepers.all:
                            self._leave(sleeper)
                        return
                    if self._driver is None:
                        self._driver = me
                    elif sleeper not in self._sleepers.all:
                        wakeup: queue.SimpleQueue[None] = queue.SimpleQueue()
                        sleeper = Waiter(ready, partial(_ring, wakeup), jobs)
                        self._sleepers.add(sleeper)
                        continue  # a finaliser may have ended its jobs meanwhile
                if self._driver == me:
                    self._step()
                    self._hand_over(me)
                else:
                    signals.wait_for(wakeup)
        except BaseException:
            self._hand_over(me)
            self._leave(sleeper)
            raise

    def watch(self, ready: Callable[[], bool], wake: Callable[[], None], jobs: Collection[Job] = ()) -> None:
        """Like `wait`, but calls `wake` from any thread once `ready()`. A background thread drives meanwhile."""
        self._resume(jobs)
        watcher = Waiter(ready, wake, jobs)
        with self._lock:
            self._watchers.add(watcher)
            if ready():
                self._watchers.remove(watcher)
                return wake()
            if self._background is None:
                wakeup: queue.SimpleQueue[None] = queue.SimpleQueue()
                driver = threading.Thread(target=self._drive_for_watchers, args=[wakeup], name="tokenloom", daemon=True)
                try:
                    driver.start()
                except RuntimeError as error:
                    self._watchers.remove(watcher)
                    raise GenerationError(
                        f"The system would not start a thread for astream ({error}). Use stream, which needs none"
                    ) from None
                self._background = wakeup
            else:
                _ring(self._background)

    def stats(self) -> EngineStats:
        """Counts jobs and pages without waiting, so it may be a step out of date."""
        self._update_if_idle()
        with self._lock:
            running = [job.running for job in list(self._jobs) if not job.done]
        pool = self.scheduler.cache.pool
        return EngineStats(running.count(True), running.count(False), pool.pages, pool.pages - pool.available)

    def shed_memory(self) -> None:
        """Gives the system back half of the cache that no job uses: at once, or before the next step."""
        self._shedding = True
        self._update_if_idle()

    def close(self) -> None:
        """Fails every open request and lets go of the back end, after any step that is running."""
        with self._lock:
            self._closing = True
        self._update_if_idle()
        if self._driver != threading.get_ident():
            self.wait(lambda: self.backend is None)

    def _drive_for_watchers(self, wakeup: "queue.SimpleQueue[None]") -> None:
        while True:
            try:
                self.wait(lambda: not self._watchers.all)
                wakeup.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                with self._lock:
                    if not self._watchers.all:
                        self._background = None
                        return
            except Exception as error:  # there is no caller to raise it to
                with self._lock:
                    for job in (jobs := list(self._jobs)):
                        job.fail(error)
                        self._inbox.append(job)
                    self._notify(jobs)

    def _resume(self, jobs: Collection[Job]) -> None:
        paused = self.scheduler.paused
        self._awaited.extend([job for job in jobs if job in paused] if jobs else list(paused))

    def _notify(self, changed: list[Job]) -> None:
        self._watchers.notify(changed)
        self._sleepers.notify(changed)

    def _hand_over(self, me: int) -> None:
        with self._lock:
            if self._driver == me:
                self._driver = None
                if self._sleepers.all or self._watchers.all:
                    self._notify(self._changed)
                self._changed = []

    def _leave(self, sleeper: Waiter | None = None) -> None:
        """Ends a thread's stay in the engine. If that leaves no driver, the newest sleeper is woken to take over."""
        with self._lock:
            if sleeper:
                self._sleepers.remove(sleeper)
            if self._driver is None and (newest := next(iter(self._sleepers.all), None)):
                newest.wake()

    def _update_if_idle(self) -> None:
        me = threading.get_ident()
        if self._driver == me or not (self._inbox or self._closing or self._shedding or not self._consistent):
            return
        try:
            with self._lock:
                if self._driver is not None:
                    return
                self._driver = me
            self._update_queues()
            self._hand_over(me)
            self._leave()
        except BaseException:
            self._hand_over(me)
            self._leave()
            raise

    def _update_queues(self) -> None:
        """Takes in what was submitted, cancelled or finished, and mends what an interruption left half done."""
        if self.backend is None:
            return
        if self._closing:
            self._changed += list(self._jobs)
            for job in list(self._jobs):
                job.fail(_closed())
                self.speculator.finish(job)
            self._jobs.clear()
            self._inbox.clear()
            self._awaited.clear()
            self.scheduler = Scheduler(self.limits, KVCache(self.limits))
            self.speculator.drafters = []
            if self.disk:
                self.disk.close()
            self.backend = self.states = self.disk = None
            return
        if not self._consistent:
            self._reset_cache(self.backend)
        self._consistent = False
        while self._inbox:
            job = self._inbox.popleft()
            if job.cancelled or job.done:
                self._changed.append(job)
                job.done = True
                self.speculator.finish(job)
                self._jobs.pop(job, None)
                self.scheduler.remove(job)
            else:
                self.scheduler.add(job)
        while self._awaited:
            self.scheduler.resume(self._awaited.popleft())
        if self._shedding:
            self._shedding = False
            for kind, free in self.scheduler.cache.shed().items():
                for run in _runs(free):
                    self.backend.release(kind, run)
            for drafter in self.speculator.drafters:
                drafter.shed_memory()
        self._consistent = True

    def _reset_cache(self, backend: Backend) -> None:
        """Starts over with an empty KV cache. Jobs compute their tokens again, and get the same bits."""
        if self._accepting:
            self._accepting.fail(GenerationError("The request was interrupted while it took in a token"))
            self._accepting = None
        self.scheduler = Scheduler(self.limits, create_cache(backend, self.states, self.disk))
        self.set_policy(self._policy)
        with self._lock:
            self._inbox = deque(list(self._jobs))

    def _step(self) -> None:
        """Plans, computes and records a step. It leaves the CPU's caches cold, so each call costs microseconds."""
        started = time.perf_counter()
        if started > self._next_memory_check:
            self._next_memory_check = started + MEMORY_CHECK_SECONDS
            self._shedding |= host.is_short_of_memory()
        if self._inbox or self._awaited or self._closing or self._shedding or not self._consistent:
            self._update_queues()
        if self.backend is None:
            return
        self._consistent = False
        step = self.scheduler.plan(self._policy.prefill_chunk)
        self._consistent = True
        if not step:
            return
        # Ctrl-C nearly always surfaces in a draft model or the back end, where it has changed nothing: the step is
        # simply planned again.
        planned = time.perf_counter()
        tokens, batch = self._add_drafts(step), [*step.values()]
        try:
            outcomes = self.backend.step(batch)
        except Exception as error:
            outcomes = _compute_apart(self.backend, batch, error)
        finished = time.perf_counter()
        if tokens:  # a draft's cost includes its masks, which take longer as a constrained reply grows
            self.speculator.costs.record(tokens, finished - planned - self.speculator.model_seconds)

        self.scheduler.slow_lane.earn(finished - started)
        self._changed += step
        self._consistent = False
        for index, job in enumerate(step):
            work, outcome = batch[index], outcomes[index]
            if outcome.hidden:
                job.last_step = work, outcome.hidden
            if work.drafted:
                outcome = _without_rejected(work, outcome)
            if outcome.choices or not outcome.error:  # rows before an error count, as they would in steps of their own
                self._accepting = job
                try:
                    job.accept(outcome, finished - started)
                except TokenloomError as error:
                    job.fail(error)
                self._accepting = None
            if not outcome.error:
                self.scheduler.cache.advance(job, work, job.kept(work))
            elif not job.done:
                job.fail(outcome.error)
            if job.done:
                self._inbox.append(job)
        self._consistent = True
        if self._inbox or self._closing:
            self._update_queues()

    def _add_drafts(self, step: dict[Job, Work]) -> int:
        """If the step only decodes, adds the drafts that are worth checking and returns its size. Otherwise 0."""
        size = 0
        for job, work in step.items():  # a job wants several rows if its grammar has forced some tokens
            if work.count != work.wanted + work.replayed or work.start + work.count != job.end or not work.wanted:
                return 0
            size += work.count
        if size > self.speculator.costs.most_tokens:
            return 0
        if not (drafts := self.speculator.propose(step, size)):
            return size
        self._consistent = False
        for job, work in step.items():
            if job in drafts:
                self.scheduler.add_draft(job, work, drafts[job])
        self._consistent = True
        return sum(work.count for work in step.values())

    def _after_fork(self) -> None:
        """Resets a child process's copy, whose only thread is the one that forked, and fails the parent's jobs."""
        self._lock = threading.RLock()
        self._sleepers, self._watchers = Waiters(), Waiters()
        self._driver = self._background = None
        for job in list(self._jobs):
            job.fail(GenerationError("This request belongs to the parent process: make a new one after a fork"))
            self._inbox.append(job)


def _runs(slots: Iterable[int]) -> Iterator[range]:
    for _, run in groupby(enumerate(sorted(slots)), lambda pair: pair[1] - pair[0]):
        pairs = list(run)
        yield range(pairs[0][1], pairs[-1][1] + 1)


def _ring(wakeup: "queue.SimpleQueue[None]") -> None:
    if wakeup.empty():
        wakeup.put(None)


def _closed() -> TokenloomError:
    return TokenloomError("The model is closed. Load it again")


def _without_rejected(work: Work, outcome: Outcome) -> Outcome:
    """Drops the rows after a rejected draft. A later row's error goes too: if it is real, the next step has it."""
    choices, kept = outcome.choices, 1
    while kept < len(choices) and choices[kept - 1].id == work.tokens[work.start + work.replayed + kept]:
        kept += 1
    return Outcome(choices[:kept]) if choices else outcome


def _compute_apart(backend: Backend, batch: list[Work], error: Exception) -> list[Outcome]:
    """Runs a failed step's sequences one by one, so that only those at fault fail.

    If none is, the exception came from elsewhere, such as a signal handler, and belongs to the caller.
    """
    outcomes = [_compute_alone(backend, work) for work in batch]
    if isinstance(error, MemoryError) or any(type(outcome.error) is type(error) for outcome in outcomes):
        return outcomes
    raise error


def _compute_alone(backend: Backend, work: Work) -> Outcome:
    try:
        (outcome,) = backend.step([work])
    except Exception as error:
        return Outcome(error=error)
    outcome.logits = None if outcome.logits is None else memoryview(bytes(outcome.logits))
    return outcome


def _reset_after_fork() -> None:
    for engine in _ENGINES:
        engine._after_fork()


signals.after_fork(_reset_after_fork)
