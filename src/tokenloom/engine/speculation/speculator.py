"""Chooses the drafts that a decode step checks. They change its speed, never its results."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import NamedTuple, Protocol, TypeAlias

from tokenloom.backends import Backend
from tokenloom.engine.job import Job
from tokenloom.engine.speculation.costs import StepCosts

_MARGIN = 0.015  # drafts must promise so many tokens for each job beyond their cost, since the estimates are rough
_SPEEDUP_GAIN = 0.15

Room: TypeAlias = Mapping[Job, int]  # the most tokens that may be drafted for each job


class Draft(NamedTuple):
    tokens: Sequence[int]
    chances: Sequence[float]  # for each token, that it and all before it are right


@dataclass(slots=True)
class Budget:
    """Prices one step's drafts in tokens. Time is in the units of `StepCosts.relative`."""

    costs: StepCosts
    size: int  # the step's tokens without drafts
    rate: float  # the tokens that a unit of time has lately made, and so what it is worth
    least_gain: float
    spent: float = 0.0  # on drafting
    model_seconds: float = 0.0  # the same by the clock

    def checking(self, count: int, beside: int = 0) -> float:
        """Returns the price of checking `count` drafted tokens in a step that has `beside` already."""
        size, relative = self.size + beside, self.costs.relative
        return self.rate * (relative[size + count] - relative[size]) if size + count < len(relative) else float("inf")

    def best(self, chances: Sequence[float]) -> tuple[float, int]:
        """Returns the most that checking the first few of some tokens gains, and how many. Put the likeliest first."""
        best, expected = (self.least_gain, 0), 0.0
        for count, chance in enumerate(chances, 1):
            expected += chance
            if (gain := expected - self.checking(count)) > best[0]:
                best = gain, count
        return best


class Drafter(Protocol):
    """Proposes tokens for a decode step to check. What it learns about a job goes in `job.drafting`."""

    decode_bytes: int  # of weights that it reads for each token, from which its cost is first estimated

    def propose(self, room: Room, budget: Budget, drafts: dict[Job, Draft]) -> None:
        """Adds to the earlier drafters' `drafts`, or betters them, before each step that could take any."""

    def finish(self, job: Job) -> None:
        """Hears that a job has ended, perhaps more than once."""

    def shed_memory(self) -> None:
        """Frees some of what it has cached, since the machine is short of memory."""


class Speculator:
    """Gives a step's room to the likeliest drafted tokens of any job, while they pay. Put cheap drafters first."""

    def __init__(self, backend: Backend, drafters: Sequence[Drafter]) -> None:
        draft_share = sum(drafter.decode_bytes for drafter in drafters) / backend.decode_bytes
        self.costs = StepCosts(min(backend.limits.step_tokens, backend.limits.step_rows), draft_share)
        self.drafters = drafters
        self.model_seconds = 0.0  # that drafting models took in the last `propose`. They have a cost of their own
        self._most_jobs = backend.limits.drafting_sequences
        self._tokens = self._time = 1.0  # expected of the latest steps, as multiples of the same steps without drafts

    def propose(self, jobs: Collection[Job], size: int) -> Mapping[Job, Sequence[int]]:
        """Drafts for some of `jobs`, whose step has `size` tokens so far."""
        self.model_seconds = 0.0
        if (count := len(jobs)) > self._most_jobs:
            return {}
        room = {}
        for job in jobs:
            if (most := job.draft_room) > 0:
                room[job] = most
        if not room:
            return {}
        relative = self.costs.relative
        drafts: dict[Job, Draft] = {}
        budget = Budget(self.costs, size, max(self._tokens / self._time, 1) * count / relative[count], _MARGIN * count)
        for drafter in self.drafters:
            drafter.propose(room, budget, drafts)
        self.model_seconds = budget.model_seconds
        chosen, taken, expected = _choose(drafts, budget) if drafts else ({}, 0, 0.0)
        self._tokens += (1 + expected / count - self._tokens) * _SPEEDUP_GAIN
        added = relative[size + taken] - relative[size] + budget.spent
        self._time += (1 + max(added, 0) / relative[count] - self._time) * _SPEEDUP_GAIN
        return chosen

    def finish(self, job: Job) -> None:
        for drafter in self.drafters:
            drafter.finish(job)


def _choose(drafts: Mapping[Job, Draft], budget: Budget) -> tuple[dict[Job, Sequence[int]], int, float]:
    """Returns the starts of the drafts that are worth checking, their tokens, and how many of those should be right."""
    ranked = [(chance, job) for job, draft in drafts.items() for chance in draft.chances]
    ranked.sort(key=itemgetter(0), reverse=True)
    chances = [chance for chance, _ in ranked]
    taken, lengths = budget.best(chances)[1], dict[Job, int]()
    for _, job in ranked[:taken]:
        lengths[job] = lengths.get(job, 0) + 1
    return {job: drafts[job].tokens[:length] for job, length in lengths.items()}, taken, sum(chances[:taken])
