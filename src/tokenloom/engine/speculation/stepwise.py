"""Drafting with a model, a token at a time, for as long as it is sure enough to pay."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from tokenloom.backends import Outcome, Work
from tokenloom.engine.job import Job
from tokenloom.engine.speculation.shortlist import Shortlist
from tokenloom.engine.speculation.speculator import Budget, Draft, Room

_MAX_DEPTH = 16
_ASSUMED_RATE = 0.75
_GAIN = 0.04
_RECOVERY = 0.003  # in each step that leaves the drafter out, the estimates drift back, so that it is tried again
# How often a draft is right when the drafter gave it a probability of 0, and of 1. Between them it is close to a line.
# The lead of the drawn token's noisy score over the runner-up's predicts no better.
_UNSURE, _SURE = 0.25, 0.95


@dataclass(slots=True)
class _Acceptance:
    """How a drafter has fared on one job."""

    shortlist: Shortlist
    rate: float = _ASSUMED_RATE  # how often it draws the same token as the main model
    unsure: float = _UNSURE
    sure: float = _SURE
    pending: Sequence[tuple[int, int, float]] = ()  # its last draws: position, token and probability
    prefilled: bool = False
    given_up: bool = False  # the job has outgrown its context window, or it is closed or fails on the job

    def chance(self, probability: float) -> float:
        return min(max(self.unsure + (self.sure - self.unsure) * probability, 0.0), 1.0)

    def score_pending(self, tokens: Sequence[int]) -> None:
        draws, self.pending = self.pending, ()
        if not draws and self.rate < _ASSUMED_RATE:
            self.rate += (_ASSUMED_RATE - self.rate) * _RECOVERY
            self.unsure += (_UNSURE - self.unsure) * _RECOVERY
            self.sure += (_SURE - self.sure) * _RECOVERY
        for position, token, probability in draws:
            if position >= len(tokens):
                break
            right = tokens[position] == token
            self.rate += (right - self.rate) * _GAIN
            correction = (right - self.chance(probability)) * 2 * _GAIN
            self.unsure += correction * (1 - probability)
            self.sure += correction * probability
            if not right:
                break


@dataclass(slots=True)
class _Round:
    """What the draft jobs of one step share."""

    budget: Budget
    vocab_size: int  # the main model's
    mask_bytes: int  # the drafter's
    active: int  # jobs that are still drafting
    drafted: int = 0  # tokens, for all of them

    def pays(self, chance: float, rate: float, most: int) -> bool:
        """Whether to draft on, after tokens that are right with some `chance`, if each more is right at some `rate`."""
        price, gain = self.budget.rate * _drafting_time(self.budget, self.active) / self.active, 0.0
        for count in range(1, most + 1):
            chance *= rate
            if chance <= price:  # it would not pay even if checking were free, nor would any deeper
                break
            gain += chance - price
            if gain > self.budget.checking(count, self.drafted):
                return True
        return False


class DraftJob(Job):
    """Draws with its parent's sampling and masks. The noise is then the same, so like distributions give one token.

    It pauses once a further token would not pay. Tokens that a grammar forces join `tokens` without being drawn.
    """

    def __init__(self, parent: Job, most: int, acceptance: _Acceptance, shared: _Round) -> None:
        super().__init__(parent.tokens, parent.end - 1, parent.end)
        self.parent = parent
        self.tenant = parent.tenant  # a draft model has a prefix cache too, and none of the adapters
        self.start = self.cacheable = self.reusable_prefix = parent.end
        self.sampling, self.top = parent.sampling, 0
        self.chances: list[float] = []
        self.draws: list[tuple[int, int, float]] = []
        self._most, self._acceptance, self._round = most, acceptance, shared
        self._shortlist = acceptance.shortlist.follow(parent.tokens)
        self._paused = False

    @property
    def paused(self) -> bool:
        return self._paused

    @property
    def active(self) -> bool:
        return not (self._paused or self.done)

    def describe(self, work: Work) -> None:
        work.sampling, work.top, work.shortlist = self.sampling, self.top, self._shortlist
        if work.wanted and (allowed := self.parent.allowed_after(self.tokens)):
            work.allowed = allowed.ljust(self._round.mask_bytes, b"\0")
            if 2 * allowed.count(0) > len(allowed):
                work.shortlist = work.allowed

    def accept(self, outcome: Outcome, seconds: float) -> None:
        if not outcome.choices:
            return
        (choice,), shared, before = outcome.choices, self._round, len(self.chances)
        self.draws.append((self.end, choice.id, probability := math.exp(choice.logprob)))
        draft = self.parent.fit_draft([*self.tokens[self.start :], choice.id]) if choice.id < shared.vocab_size else ()
        new = draft[before : self._most]
        chance = self._acceptance.chance(probability) * (self.chances[-1] if before else 1.0)
        self.tokens.extend(new)
        self.chances += [chance] * len(new)
        shared.drafted += len(new)
        if new and shared.pays(chance, self._acceptance.rate, self._most - len(self.chances)):
            self.first_wanted, self.end = len(self.tokens) - 1, len(self.tokens)
        else:
            shared.active -= 1
            self._paused = True


class StepwiseDrafter(ABC):
    """A `Drafter` that runs a model. It decides for which jobs and how far, and a subclass computes the steps."""

    def __init__(
        self, decode_bytes: int, window: int, vocab_size: int, own_vocab_size: int, special_ids: Collection[int]
    ) -> None:
        self.decode_bytes = decode_bytes
        self._window = window  # the most tokens that it can hold
        self._vocab_size = vocab_size
        self._widest = max(vocab_size, own_vocab_size)  # either model may have padded its vocabulary
        self._special_ids = special_ids

    @abstractmethod
    def run(self, jobs: Sequence[DraftJob]) -> bool:
        """Steps the jobs until none is `active`, and returns whether they all had little to prefill."""

    @abstractmethod
    def finish(self, job: Job) -> None: ...

    @abstractmethod
    def shed_memory(self) -> None: ...

    def caught_up(self, jobs: Collection[Job], budget: Budget) -> Collection[Job]:
        """Returns the jobs that it can draft for without first reading much of their text."""
        return jobs

    def propose(self, room: Room, budget: Budget, drafts: dict[Job, Draft]) -> None:
        price = budget.rate * _drafting_time(budget, len(room)) / len(room)
        wanted: dict[Job, tuple[_Acceptance, int]] = {}
        for job, most in room.items():
            if not (acceptance := job.drafting.get(StepwiseDrafter)):
                acceptance = job.drafting[StepwiseDrafter] = _Acceptance(Shortlist(self._widest, self._special_ids))
            if acceptance.given_up or job.end > self._window:
                continue
            acceptance.score_pending(job.tokens)
            # Where the text has a match, the model is wrong about half as often as elsewhere.
            if job not in drafts or drafts[job].chances[0] < (1 + acceptance.rate) / 2 - price:
                wanted[job] = acceptance, min(most, _MAX_DEPTH, self._window + 1 - job.end)
        if wanted and _promises_more(wanted, budget, drafts) and (ready := self.caught_up(wanted, budget)):
            self._draft({job: wanted[job] for job in ready}, budget, drafts)

    def _draft(self, wanted: Mapping[Job, tuple[_Acceptance, int]], budget: Budget, drafts: dict[Job, Draft]) -> None:
        started = time.perf_counter()
        shared = _Round(budget, self._vocab_size, 4 * -(-self._widest // 32), len(wanted))
        jobs = [DraftJob(parent, most, acceptance, shared) for parent, (acceptance, most) in wanted.items()]
        timely = self.run(jobs) or all(each.prefilled for each, _ in wanted.values())  # a second prefill is a cost too
        seconds = time.perf_counter() - started
        budget.model_seconds += seconds
        if steps := sum(len(job.draws) for job in jobs) / len(jobs):
            if timely:
                budget.costs.record_draft(len(jobs), seconds / steps)
            budget.spent += steps * _drafting_time(budget, len(jobs))
        for job, (acceptance, _) in zip(jobs, wanted.values(), strict=True):
            acceptance.pending, acceptance.given_up, acceptance.prefilled = job.draws, not job.draws, True
            if job.chances:
                draft = Draft(job.tokens[job.start :], job.chances)
                drafts[job.parent] = _better(draft, drafts.get(job.parent), acceptance.rate)


def _better(own: Draft, text: Draft | None, rate: float) -> Draft:
    """Chooses between two drafts. A match in the text is seldom right if a good drafter has drawn another token."""
    if text and text.tokens[0] != own.tokens[0]:
        text = Draft(text.tokens, [chance * (1 - rate) for chance in text.chances])
    return text if text and sum(text.chances) > sum(own.chances) else own


def _drafting_time(budget: Budget, jobs: int) -> float:
    return budget.costs.draft_share * budget.costs.relative[jobs]


def _promises_more(wanted: Mapping[Job, tuple[_Acceptance, int]], budget: Budget, drafts: Mapping[Job, Draft]) -> bool:
    """Whether drafting equally deep for the `wanted` jobs should gain more than the drafts that they have."""
    to_beat = budget.best(
        sorted((each for job in wanted if job in drafts for each in drafts[job].chances), reverse=True)
    )
    gain, count = 0.0, 0
    for depth in range(1, _MAX_DEPTH + 1):
        chances = [acceptance.rate**depth for acceptance, most in wanted.values() if most >= depth]
        if (more := sum(chances) - budget.rate * _drafting_time(budget, len(chances))) <= 0:
            break
        gain, count = gain + more, count + len(chances)
        if gain - budget.checking(count) > to_beat[0]:
            return True
    return False
