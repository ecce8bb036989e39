"""Chooses the drafts that a decode step checks. They change its speed, never its results."""

from collections.abc import Collection, Mapping, Sequence
from typing import Protocol, TypeAlias

from tokenloom.backends import Backend
from tokenloom.engine.job import Job
from tokenloom.engine.speculation.costs import StepCosts

_MARGIN = 1.03  # drafts must promise this gain, since the estimates are rough

Lengths: TypeAlias = Mapping[Job, int]
Drafts: TypeAlias = Mapping[Job, Sequence[int]]
Offer: TypeAlias = tuple[float, Lengths]  # the tokens expected in a unit of `StepCosts.relative`, and from what drafts


class Drafter(Protocol):
    """Proposes tokens for a decode step to check. What it learns about a job goes in `job.drafting`."""

    decode_bytes: int  # of weights that it reads for each token, from which its cost is first estimated

    def offer(self, room: Lengths, jobs: int, size: int, costs: StepCosts, rate_to_beat: float) -> Offer | None:
        """Chooses the draft lengths within `room` that promise the best rate, if that is above `rate_to_beat`.

        It is called before each step that could take drafts. Without them, the step has `size` tokens of `jobs` jobs.
        """

    def draft(self, lengths: Lengths, costs: StepCosts) -> Drafts:
        """Drafts what it has just offered. It may give a job fewer tokens, or leave it out."""


class Speculator:
    """Picks the drafter that promises most tokens a second, over all the jobs in a step."""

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
        rate = _MARGIN * count / self.costs.relative[size]
        offers: list[tuple[Drafter, Lengths]] = []  # best first
        for drafter in self.drafters if room else ():
            if offer := drafter.offer(room, count, size, self.costs, rate):
                rate, lengths = offer
                offers.insert(0, (drafter, lengths))
        for drafter, lengths in offers:
            if drafts := drafter.draft(lengths, self.costs):
                return drafts
        return {}
