"""Drafts from a smaller model, as requests to its own engine."""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from tokenloom.backends import Outcome
from tokenloom.engine.engine import Engine
from tokenloom.engine.job import Job
from tokenloom.engine.prefixes import common_length
from tokenloom.engine.speculation.speculator import Budget
from tokenloom.engine.speculation.stepwise import DraftJob, StepwiseDrafter
from tokenloom.errors import TokenloomError

_CAUGHT_UP = 16  # with more tokens than this to prefill first, the time taken says little about drafting
_ALONE, _IN_COMPANY = 512, 32  # tokens of a long text that the draft model reads between two of the main model's steps


class _Reading(Job):
    """Brings a job's text into the draft model's cache, pausing after each step."""

    def __init__(self, parent: Job) -> None:
        super().__init__(parent.tokens[: parent.end], parent.end - 2, parent.end - 1)
        self.tenant, self.reusable_prefix = parent.tenant, self.end
        self.has_stepped = False

    @property
    def paused(self) -> bool:
        return self.has_stepped

    def accept(self, outcome: Outcome, seconds: float) -> None:
        self.has_stepped, self.done = True, bool(outcome.choices)


@dataclass(slots=True)
class _Progress:
    """How far the draft model has got with one job's text."""

    read: int = 0  # tokens
    reading: _Reading | None = None
    has_room: bool = True  # false once the text has lost its place in the cache before it was read


def _progress(job: Job) -> _Progress:
    progress: _Progress = job.drafting.get(_Progress) or job.drafting.setdefault(_Progress, _Progress())
    return progress


class DraftModel(StepwiseDrafter):
    """A draft job keeps its pages until the next round, when it is known which of its tokens are worth caching."""

    def __init__(
        self,
        engine: Engine,
        window: int,
        vocab_size: int,
        decode_bytes: int,
        own_vocab_size: int,
        special_ids: Collection[int],
    ) -> None:
        super().__init__(decode_bytes, window, vocab_size, own_vocab_size, special_ids)
        self.engine = engine

    def caught_up(self, jobs: Collection[Job], budget: Budget) -> Collection[Job]:
        """Reads on in one of the long texts. Its reply goes on without drafts meanwhile, and so do the others."""
        most, jobs = _ALONE if budget.size == 1 else _IN_COMPANY, [job for job in jobs if _progress(job).has_room]
        behind = [job for job in jobs if (own := _progress(job)).reading or job.end - own.read > most]
        if behind:
            started = time.perf_counter()
            behind = behind[1:] if self._read_on(behind[0], most) else behind
            budget.model_seconds += time.perf_counter() - started
        return [job for job in jobs if job not in behind]

    def _read_on(self, job: Job, most: int) -> bool:
        """Returns whether the text has been read, or never can be."""
        progress = _progress(job)
        if not (reading := progress.reading):
            self.finish(job)
            reading = _Reading(job)
            try:
                self.engine.submit([reading])
            except TokenloomError:
                return True
            progress.reading = reading
        elif not (reading.running or reading.done):
            self.finish(job)
            progress.has_room = False
            return False
        reading.most_tokens, reading.has_stepped = most, False
        self.engine.wait(lambda: reading.done or reading.has_stepped or job.cancelled, [reading])
        if reading.done:
            progress.read, progress.reading = reading.end, None
        return reading.done

    def shed_memory(self) -> None:
        self.engine.shed_memory()

    def run(self, jobs: Sequence[DraftJob]) -> bool:
        for job in jobs:
            self.finish(job.parent)
            job.parent.drafting[DraftModel], _progress(job.parent).read = job, job.start
        try:
            try:
                self.engine.submit(jobs)
            except TokenloomError:  # the draft model is closed
                return False
            self.engine.wait(lambda: all(not job.active or job.parent.cancelled for job in jobs), jobs)
        finally:
            if unfinished := [job for job in jobs if job.active]:
                self.engine.cancel(unfinished)
        if unfinished:  # another thread may be in their step, and so in their parents' grammars
            self.engine.wait(lambda: not any(job.active for job in unfinished))
        return all(job.start - (job.cached_tokens or 0) <= _CAUGHT_UP for job in jobs)

    def finish(self, job: Job) -> None:
        if reading := (progress := _progress(job)).reading:
            progress.reading = None
            self.engine.cancel([reading])
        held: DraftJob | None = job.drafting.get(DraftModel)
        if held:
            if not self.engine.scheduler.cache.takes_snapshots:  # such a cache can resume only where the draft began
                held.cacheable = held.start + common_length(held.tokens[held.start :], job.tokens[held.start :])
            self.engine.cancel([held])
            del job.drafting[DraftModel]
