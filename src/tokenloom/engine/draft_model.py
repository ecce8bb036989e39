"""Drafts from a smaller model, as requests to its own engine."""

from collections.abc import Collection, Sequence
from itertools import takewhile
from operator import eq

from tokenloom.engine.engine import Engine
from tokenloom.engine.job import Job
from tokenloom.engine.speculation.stepwise import DraftJob, StepwiseDrafter
from tokenloom.errors import TokenloomError

_CAUGHT_UP = 16  # with more tokens than this to prefill first, the time taken says little about drafting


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

    def run(self, jobs: Sequence[DraftJob]) -> bool:
        for job in jobs:
            self.finish(job.parent)
            job.parent.drafting[DraftModel] = job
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
        held: DraftJob | None = job.drafting.get(DraftModel)
        if held:
            if not self.engine.scheduler.cache.takes_snapshots:  # such a cache can resume only where the draft began
                right = takewhile(bool, map(eq, held.tokens[held.start :], job.tokens[held.start :]))
                held.cacheable = held.start + sum(right)
            self.engine.cancel([held])
            del job.drafting[DraftModel]
