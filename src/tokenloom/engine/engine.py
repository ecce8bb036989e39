"""Runs steps for every request, on the thread of whichever caller is waiting."""

import contextlib
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from functools import cache

from tokenloom.backends import Backend, Outcome, Work
from tokenloom.engine.job import Job
from tokenloom.engine.scheduler import Scheduler
from tokenloom.errors import GenerationError, TokenloomError

_IDLE_SECONDS = 0.5  # how long the thread that drives for async readers outlives them


class Engine:
    """One thread at a time is the driver, and only the driver touches the scheduler and the back end.

    The condition guards the hand-over. It is reentrant because a stream's finaliser can cancel at any moment.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend: Backend | None = backend
        self._limits = backend.limits
        self.scheduler = Scheduler(backend.limits, backend.copy_page)
        self._changed = threading.Condition()
        self._driver: int | None = None
        self._jobs: dict[Job, None] = {}  # all that are not done, oldest first
        self._inbox: deque[Job] = deque()  # submitted or cancelled, and not yet seen by a driver
        self._consistent = True  # false while the bookkeeping is being changed
        self._accepting: Job | None = None
        self._watchers: list[tuple[Callable[[], bool], Callable[[], None]]] = []
        self._background: threading.Thread | None = None
        self._closing = False
        _engines().add(self)

    def submit(self, jobs: Iterable[Job]) -> None:
        with self._changed:
            if self._closing:
                raise _closed()
            for job in jobs:
                self._jobs[job] = None
                self._inbox.append(job)

    def cancel(self, jobs: Iterable[Job]) -> None:
        """Never waits. The pages come back at once, or at the end of the step that is running."""
        for job in jobs:
            if not job.done and not job.cancelled:
                job.cancelled = True
                self._inbox.append(job)
        self._tidy_if_idle()

    def wait(self, ready: Callable[[], bool]) -> None:
        """Returns once `ready()`, which steps must be able to make true. Drives whenever no one else does."""
        me = threading.get_ident()
        if self._driver == me:
            raise GenerationError("The model was called from inside one of its own steps, such as by a signal handler")
        while True:
            try:
                with self._changed:
                    while not ready() and self._driver is not None:
                        self._changed.wait()
                    if ready():
                        return
                    self._driver = me
                self._step()
            finally:
                self._hand_over(me)

    def watch(self, ready: Callable[[], bool], wake: Callable[[], None]) -> None:
        """Calls `wake` from any thread once `ready()`. A background thread drives meanwhile."""
        with self._changed:
            self._watchers.append((ready, wake))
            self._announce()
            if self._watchers and not self._background:
                self._background = threading.Thread(target=self._drive_for_watchers, name="tokenloom", daemon=True)
                self._background.start()

    def close(self) -> None:
        """Fails every open request and lets go of the back end, after any step that is running."""
        with self._changed:
            self._closing = True
        self._tidy_if_idle()
        if self._driver != threading.get_ident():
            self.wait(lambda: self._backend is None)

    def _drive_for_watchers(self) -> None:
        while True:
            try:
                self.wait(lambda: not self._watchers)
            except Exception as error:  # there is no caller to raise it to
                with self._changed:
                    for job in list(self._jobs):
                        job.fail(error)
                    self._announce()
            with self._changed:
                if not self._changed.wait_for(lambda: self._watchers, _IDLE_SECONDS):
                    self._background = None
                    return

    def _announce(self) -> None:
        self._changed.notify_all()
        for watcher in list(self._watchers):
            ready, wake = watcher
            if ready():
                with contextlib.suppress(ValueError):
                    self._watchers.remove(watcher)
                wake()

    def _hand_over(self, me: int) -> None:
        with self._changed:
            if self._driver == me:
                self._driver = None
                self._announce()

    def _tidy_if_idle(self) -> None:
        me = threading.get_ident()
        if self._driver == me:
            return
        try:
            with self._changed:
                if self._driver is not None:
                    return
                self._driver = me
            self._tidy()
        finally:
            self._hand_over(me)

    def _tidy(self) -> None:
        """Takes in what was submitted, cancelled or finished, and mends what an interruption left half done."""
        if self._backend is None:
            return
        if self._closing:
            for job in list(self._jobs):
                job.fail(_closed())
            self._jobs.clear()
            self._inbox.clear()
            self.scheduler = Scheduler(self._limits, lambda source, target: None)
            self._backend = None
            return
        if not self._consistent:
            self._start_afresh(self._backend)
        self._consistent = False
        while self._inbox:
            job = self._inbox.popleft()
            if job.cancelled:
                job.done = True
            if job.done:
                self._jobs.pop(job, None)
            else:
                self.scheduler.add(job)
        for job in self.scheduler.sweep():
            self._jobs.pop(job, None)
        self._consistent = True

    def _start_afresh(self, backend: Backend) -> None:
        """Forgets the cache. Jobs compute their tokens again, and get the same bits."""
        if self._accepting:
            self._accepting.fail(GenerationError("The request was interrupted while it took in a token"))
            self._accepting = None
        self.scheduler = Scheduler(self._limits, backend.copy_page)
        with self._changed:
            self._inbox = deque(list(self._jobs))

    def _step(self) -> None:
        started = time.perf_counter()
        self._tidy()
        if self._backend is None:
            return
        self._consistent = False
        planned = self.scheduler.plan()
        self._consistent = True
        # Ctrl-C nearly always surfaces here, where it has changed nothing: the step is simply planned again.
        outcomes = _compute(self._backend, [work for _, work in planned]) if planned else []
        seconds = time.perf_counter() - started

        self._consistent = False
        for (job, work), outcome in zip(planned, outcomes, strict=True):
            if outcome.error:
                job.fail(outcome.error)
                continue
            self.scheduler.advance(job, work)
            self._accepting = job
            try:
                job.accept(outcome, seconds)
            except Exception as error:
                job.fail(error)
            self._accepting = None
        self._consistent = True
        self._tidy()

    def _after_fork(self) -> None:
        """In the child, whose only thread is the one that forked."""
        self._changed = threading.Condition()
        self._driver = self._background = None
        self._watchers = []
        for job in list(self._jobs):
            job.fail(GenerationError("This request belongs to the parent process: make a new one after a fork"))
            self._inbox.append(job)


def _closed() -> TokenloomError:
    return TokenloomError("The model is closed. Load it again")


def _compute(backend: Backend, batch: list[Work]) -> list[Outcome]:
    """If a step fails, its sequences run one by one, so that only those at fault fail."""
    try:
        return backend.step(batch)
    except Exception as error:
        if len(batch) == 1:
            return [Outcome(error=error)]
    outcomes = []
    for work in batch:
        (outcome,) = _compute(backend, [work])
        outcome.logits = None if outcome.logits is None else memoryview(bytes(outcome.logits))
        outcomes.append(outcome)
    return outcomes


@cache
def _engines() -> "weakref.WeakSet[Engine]":
    engines: weakref.WeakSet[Engine] = weakref.WeakSet()

    def reset() -> None:
        for engine in engines:
            engine._after_fork()

    os.register_at_fork(after_in_child=reset)
    return engines
