"""Drafts from a head that runs inside the main model's back end, on its hidden states and its pages."""

import sys
from array import array
from collections.abc import Collection, Sequence
from typing import Protocol

from tokenloom.backends import Outcome, Step, Work
from tokenloom.engine.job import Job
from tokenloom.engine.speculation.shortlist import frequent_tokens
from tokenloom.engine.speculation.speculator import Budget, Draft, Room
from tokenloom.engine.speculation.stepwise import DraftJob, StepwiseDrafter


class Head(Protocol):
    decode_bytes: int
    head_bytes: int
    spare_pages: range

    def step(self, batch: Step) -> list[Outcome]:
        """Draws a token for each Work's one row, and gives the `hidden` that the next row needs."""


def _resumed(job: Job) -> Work | None:
    """Returns a head's Work for the job's newest token. None if no step has given the hidden state before that."""
    if not job.last_step:
        return None
    work, hidden = job.last_step
    row, size = job.first_wanted - 1 - (work.start + work.count - work.wanted), len(hidden) // work.wanted
    if not 0 <= row < work.wanted:
        return None
    before = hidden[row * size : (row + 1) * size]
    return Work(job.tokens, work.pages, job.first_wanted, 1, 1, hidden=before, window_pages=work.window_pages)


class HeadDrafter(StepwiseDrafter):
    """A `Drafter` that takes each job on from where its last step left it, so it has no prompt to read."""

    def __init__(self, head: Head, vocab_size: int, special_ids: Collection[int]) -> None:
        decode_bytes = head.decode_bytes + head.head_bytes * frequent_tokens(vocab_size) // vocab_size
        super().__init__(decode_bytes, sys.maxsize, vocab_size, vocab_size, special_ids)
        self.head = head

    def propose(self, room: Room, budget: Budget, drafts: dict[Job, Draft]) -> None:
        if room := {job: most for job, most in room.items() if job.last_step}:
            super().propose(room, budget, drafts)

    def run(self, jobs: Sequence[DraftJob]) -> bool:
        step = {}
        for job, spare in zip(jobs, self.head.spare_pages, strict=False):
            if work := _resumed(job.parent):
                work.tokens, work.pages = job.tokens, work.pages + array("i", [spare])
                step[job] = work
        while step:
            for job, work in step.items():
                job.describe(work)
            for (job, work), outcome in zip(step.items(), self.head.step([*step.values()]), strict=True):
                if outcome.error:
                    job.fail(outcome.error)
                elif work.start == job.first_wanted:  # or else a grammar has forced the next token
                    job.accept(outcome, 0.0)
                work.start, work.drafted, work.hidden = work.start + 1, work.drafted + 1, outcome.hidden
            step = {job: work for job, work in step.items() if job.active}
        return True

    def finish(self, job: Job) -> None:
        pass

    def shed_memory(self) -> None:
        pass
