"""Drafts from a head that runs inside the main model's back end, on its hidden states and its pages."""

import sys
from array import array
from typing import Protocol

from tokenloom.backends import Outcome, Step, Work
from tokenloom.engine.draft_model import DraftModel
from tokenloom.engine.draft_model import _DraftJob as DraftJob
from tokenloom.engine.job import Job
from tokenloom.engine.speculation.costs import StepCosts
from tokenloom.engine.speculation.speculator import Proposal, Room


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
    row, size = job.end - 2 - (work.start + work.count - work.wanted), len(hidden) // work.wanted
    if not 0 <= row < work.wanted:
        return None
    before = hidden[row * size : (row + 1) * size]
    return Work(job.tokens, work.pages, job.end - 1, 1, 1, hidden=before, window_pages=work.window_pages)


class HeadDrafter(DraftModel):
    """A `Drafter` that takes each job on from where its last step left it, so it has no prompt to read."""

    def __init__(self, head: Head, vocab_size: int) -> None:
        self.head, self.vocab_size, self.window = head, vocab_size, sys.maxsize
        self.decode_bytes = head.decode_bytes + head.head_bytes

    def propose(self, room: Room, jobs: int, size: int, costs: StepCosts, rate_to_beat: float) -> Proposal | None:
        room = {job: most for job, most in room.items() if job.last_step}
        return super().propose(room, jobs, size, costs, rate_to_beat)

    def _run(self, jobs: dict[Job, DraftJob]) -> bool:
        step = {}
        for (parent, job), spare in zip(jobs.items(), self.head.spare_pages, strict=False):
            if not job.done and (work := _resumed(parent)):
                work.tokens, work.pages = job.tokens, work.pages + array("i", [spare])
                step[job] = work
        while step:
            for job, work in step.items():
                job.describe(work)
            for (job, work), outcome in zip(step.items(), self.head.step([*step.values()]), strict=True):
                job.fail(outcome.error) if outcome.error else job.accept(outcome, 0.0)
                work.start, work.drafted, work.hidden = work.start + 1, work.drafted + 1, outcome.hidden
            step = {job: work for job, work in step.items() if not job.done}
        return True
