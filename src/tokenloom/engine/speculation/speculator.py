"""Chooses the drafts that a decoding step checks. They change its speed, never its results."""

import time
from collections.abc import Sequence

from tokenloom.backends import Backend
from tokenloom.engine.job import Job
from tokenloom.engine.speculation.costs import Costs
from tokenloom.engine.speculation.draft_model import DraftModel
from tokenloom.engine.speculation.lookup import Lookup

_MAX_MODEL_DRAFT = 12
_MARGIN = 1.03  # drafts must promise this gain, since the estimates are rough
_ASSUMED_AGREEMENT = 0.75
_AGREEMENT_GAIN = 0.04
_RECOVERY = 0.003  # in each step that leaves the draft model out, agreement drifts back, so that it is tried again


class Guesses:
    """What has been learned about drafting for one job."""

    def __init__(self) -> None:
        self.lookup = Lookup()
        self.agreement = _ASSUMED_AGREEMENT  # how often the draft model draws the same token
        self.pending: tuple[int, Sequence[int]] = 0, ()  # the draft model's last draft, and where it starts
        self.beyond_draft_model = False
        self.drafted = False  # by the draft model, which has then read the prompt

    def score_pending(self, tokens: Sequence[int]) -> None:
        (start, draft), self.pending = self.pending, (0, ())
        if not draft:
            self.agreement += max(_ASSUMED_AGREEMENT - self.agreement, 0) * _RECOVERY
        for guess, token in zip(draft, tokens[start : start + len(draft)], strict=False):
            self.agreement += ((guess == token) - self.agreement) * _AGREEMENT_GAIN
            if guess != token:
                break


class Speculator:
    """Picks the source and the lengths that promise most tokens a second, over all the jobs in a step."""

    def __init__(self, backend: Backend, draft_model: DraftModel | None) -> None:
        self.most_tokens = min(backend.limits.step_tokens, backend.limits.step_rows)
        self.costs = Costs(self.most_tokens, draft_model.decode_bytes / backend.decode_bytes if draft_model else 1.0)
        self.draft_model = draft_model
        self._most_jobs = backend.limits.drafting_sequences

    def propose(self, jobs: Sequence[Job], size: int) -> dict[Job, Sequence[int]]:
        """Drafts for some of `jobs`, each of which has one new token. With those replayed, the step has `size`."""
        if (plain := len(jobs)) > self._most_jobs:
            return {}
        rooms: list[tuple[Job, Guesses, int]] = []
        offers: list[tuple[float, int]] = []
        for job in jobs:
            if (room := job.draft_room) > 0:
                guesses = job.guesses = job.guesses or Guesses()
                for chance in guesses.lookup.chances(job.tokens, room):
                    offers.append((chance, len(rooms)))
                rooms.append((job, guesses, room))
        if not offers and not self.draft_model:
            return {}

        offers.sort(reverse=True)
        relative = self.costs.relative
        best_rate, taken, expected = _MARGIN * plain / relative[size], 0, float(plain)
        for count, (chance, _) in enumerate(offers[: self.most_tokens - size], 1):
            expected += chance
            if (rate := expected / relative[size + count]) > best_rate:
                best_rate, taken = rate, count
        if self.draft_model and (drafts := self._from_model(self.draft_model, rooms, plain, size, best_rate)):
            return drafts
        if not taken:
            return {}
        counts = [0] * len(rooms)
        for _, index in offers[:taken]:
            counts[index] += 1
        return {
            job: guesses.lookup.draft(job.tokens, count)
            for (job, guesses, _), count in zip(rooms, counts, strict=True)
            if count
        }

    def _from_model(
        self, model: DraftModel, rooms: list[tuple[Job, Guesses, int]], plain: int, size: int, rate_to_beat: float
    ) -> dict[Job, Sequence[int]]:
        rooms = [each for each in rooms if not each[1].beyond_draft_model]
        for job, guesses, _ in rooms:
            guesses.score_pending(job.tokens)
        relative = self.costs.relative
        best_depth, count, expected, drafting = 0, size, float(plain), 0.0
        for depth in range(1, _MAX_MODEL_DRAFT + 1):
            chances = [guesses.agreement**depth for _, guesses, room in rooms if room >= depth]
            count += len(chances)
            if not chances or count > self.most_tokens:
                break
            gain, price = sum(chances), self.costs.draft_share * relative[len(chances)]
            if gain <= rate_to_beat * price:  # it would not pay even if checking were free, nor would any deeper
                break
            expected, drafting = expected + gain, drafting + price
            if (rate := expected / (relative[count] + drafting)) > rate_to_beat:
                rate_to_beat, best_depth = rate, depth
        if not best_depth:
            return {}

        started = time.perf_counter()
        drafts, caught_up = model.draft([(job, min(room, best_depth)) for job, _, room in rooms])
        if caught_up or all(guesses.drafted for _, guesses, _ in rooms):  # reading a text again is a cost too
            self.costs.record_draft(len(rooms), (time.perf_counter() - started) / best_depth)
        for (job, guesses, _), draft in zip(rooms, drafts, strict=True):
            guesses.pending = len(job.tokens), draft
            guesses.beyond_draft_model, guesses.drafted = not draft, True
        return {job: draft for (job, _, _), draft in zip(rooms, drafts, strict=True) if draft}
