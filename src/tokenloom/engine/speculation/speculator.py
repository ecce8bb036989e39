"""Chooses the drafts that a decode step checks. They change its speed, never its results."""

from collections.abc import Collection, Mapping, Sequence
from typing import Protocol, TypeAlias

from tokenloom.backends import Backend
from tokenloom.engine.job import Job
from tokenloom.engine.speculation.costs import StepCosts

_MARGIN = 1.03  # drafts must promise this gain, since the estimates are rough

Room: TypeAlias = Mapping[Job, int]  # the most tokens that may be drafted for each job
Drafts: TypeAlias = Mapping[Job, Sequence[int]]
Proposal: TypeAlias = tuple[float, Drafts]  # with their rate: the tokens expected in a unit of `StepCosts.relative`


class Drafter(Protocol):
    """Proposes tokens for a decode step to check. What it learns about a job goes in `job.drafting`."""

    decode_bytes: int  # of weights that it reads for each token, from which its cost is first estimated

    def propose(self, room: Room, jobs: int, size: int, costs: StepCosts, rate_to_beat: float) -> Proposal | None:
        """Drafts at the lengths within `room` that promise the best rate, if that is above `rate_to_beat`.

        It is called before each step that could take drafts. Without them, the step has `size` tokens of `jobs` jobs.
        """


class Speculator:
    """Takes the drafts that promise most tokens a second, over all the jobs in a step. Put cheap drafters first."""

    def __init__(self, backend: Backend, drafters: Sequence[Drafter]) -> None:
        draft_share = sum(drafter.decode_bytes for drafter in drafters) / backend.decode_bytes
        self.costs = StepCosts(min(backend.limits.step_tokens, backend.limits.step_rows), draft_share)
        self.drafters = drafters
        self._most_jobs = backend.limits.drafting_sequences

    def propose(self, jobs: Collection[Job], size: int) -> Drafts:
        """Drafts for some of `jobs`, each of which has one new token. With those replayed, the step has `size`."""
        if (count := len(jobs)) > self._most_jobs:
            return {}
        room = {}
        for job in jobs:
            if (most := job.draft_room) > 0:
                room[job] = most
        drafts: Drafts = {}
        if room:
            rate = _MARGIN * count / self.costs.relative[size]
            for drafter in self.drafters:
                rate, drafts = drafter.propose(room, count, size, self.costs, rate) or (rate, drafts)
        return drafts
