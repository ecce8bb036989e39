"""Drafts from a smaller model, as requests to its own engine."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from tokenloom.backends import Outcome
from tokenloom.engine.engine import Engine
from tokenloom.engine.job import Job
from tokenloom.engine.speculation.costs import StepCosts
from tokenloom.engine.speculation.speculator import Drafts, Proposal, Room
from tokenloom.errors import TokenloomError

_MAX_DEPTH = 12
_CAUGHT_UP = 16  # with more tokens than this to prefill first, the time taken says little about drafting
_ASSUMED_RATE = 0.75
_RATE_GAIN = 0.04
_RECOVERY = 0.003  # in each step that leaves the draft model out, the rate drifts back, so that it is tried again


@dataclass(slots=True)
class _Acceptance:
    """How the draft model has fared on one job."""

    rate: float = _ASSUMED_RATE  # how often it draws the same token as the main model
    pending: tuple[int, Sequence[int]] = 0, ()  # where its last draft starts, and the draft
    prefilled: bool = False
    given_up: bool = False  # the job has outgrown its context window, or it is closed or fails on the job

    def score_pending(self, tokens: Sequence[int]) -> None:
        (start, draft), self.pending = self.pending, (0, ())
        if not draft:
            self.rate += max(_ASSUMED_RATE - self.rate, 0) * _RECOVERY
        for drafted, token in zip(draft, tokens[start : start + len(draft)], strict=False):
            self.rate += ((drafted == token) - self.rate) * _RATE_GAIN
            if drafted != token:
                break


class _DraftJob(Job):
    """Draws with its parent's sampling. The noise is then the same, so like distributions give the same token."""

    def __init__(self, parent: Job, count: int, window: int) -> None:
        super().__init__(parent.tokens, parent.end - 1, parent.end)
        self.cacheable = self.reusable_prefix = self.end
        self.sampling = parent.sampling
        self._last = min(self.end + count, window + 1)
        self.done = self._last <= self.end

    def accept(self, outcome: Outcome, seconds: float) -> None:
        self.tokens.extend(choice.id for choice in outcome.choices)
        self.end = len(self.tokens)
        self.first_wanted, self.done = self.end - 1, self.end == self._last


@dataclass(eq=False)
class DraftModel:
    """A `Drafter` that runs a second model, and drafts equally deep for every job that has the room."""

    engine: Engine
    window: int  # the most tokens that it can hold
    vocab_size: int  # the main model's
    decode_bytes: int

    def propose(self, room: Room, jobs: int, size: int, costs: StepCosts, rate_to_beat: float) -> Proposal | None:
        rates = {}
        for job in room:
            acceptance = job.drafting[DraftModel] = job.drafting.get(DraftModel) or _Acceptance()
            if not acceptance.given_up:
                acceptance.score_pending(job.tokens)
                rates[job] = acceptance.rate
        best_depth, expected, drafting = 0, float(jobs), 0.0
        for depth in range(1, _MAX_DEPTH + 1):
            chances = [rates[job] ** depth for job in rates if room[job] >= depth]
            size += len(chances)
            if not chances or size > costs.most_tokens:
                break
            gain, price = sum(chances), costs.draft_share * costs.relative[len(chances)]
            if gain <= rate_to_beat * price:  # it would not pay even if checking were free, nor would any deeper
                break
            expected, drafting = expected + gain, drafting + price
            if (rate := expected / (costs.relative[size] + drafting)) > rate_to_beat:
                rate_to_beat, best_depth = rate, depth
        drafts = best_depth and self._draft({job: min(room[job], best_depth) for job in rates}, costs)
        return (rate_to_beat, drafts) if drafts else None

    def _draft(self, lengths: Room, costs: StepCosts) -> Drafts:
        started = time.perf_counter()
        jobs = {parent: _DraftJob(parent, count, self.window) for parent, count in lengths.items()}
        caught_up = self._run(jobs)
        if caught_up or all(parent.drafting[DraftModel].prefilled for parent in jobs):  # a second prefill is a cost too
            costs.record_draft(len(jobs), (time.perf_counter() - started) / max(lengths.values()))
        drafts = {}
        for parent, job in jobs.items():
            acceptance: _Acceptance = parent.drafting[DraftModel]
            if draft := list(takewhile(self.vocab_size.__gt__, job.tokens[parent.end :])):
                drafts[parent] = draft
            acceptance.pending, acceptance.given_up, acceptance.prefilled = (parent.end, draft), not draft, True
        return drafts

    def _run(self, jobs: dict[Job, _DraftJob]) -> bool:
        """Runs each parent's draft job, and returns whether they all had little to prefill."""
        try:
            try:
                self.engine.submit(job for job in jobs.values() if not job.done)
            except TokenloomError:  # the draft model is closed
                return False
            self.engine.wait(lambda: all(job.done or parent.cancelled for parent, job in jobs.items()))
        finally:
            self.engine.cancel(jobs.values())
        return all(job.cacheable - (job.cached_tokens or 0) <= _CAUGHT_UP for job in jobs.values())
