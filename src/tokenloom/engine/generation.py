"""The job that generates tokens: how each is drawn, and when to stop. It knows ids, and no text."""

import math
import time
from abc import abstractmethod
from collections.abc import Sequence, Set
from dataclasses import dataclass, replace
from enum import Enum, auto

from tokenloom.backends import Choice, Outcome, Sampling, Work
from tokenloom.engine.bans import Bans
from tokenloom.engine.job import Job
from tokenloom.grammar.constraint import Constraint

_UNSTABLE_TOKENS = 8  # a prompt's last, which the next may lack: a generation prompt, or a word cut short


class StopCause(Enum):
    END_TOKEN = auto()
    GRAMMAR = auto()  # it allows nothing more
    LIMIT = auto()


@dataclass(frozen=True, slots=True)
class Decoding:
    """How a job draws its tokens, and when it stops. `top` is how many likeliest tokens to list beside each."""

    sampling: Sampling
    min_tokens: int
    max_tokens: int
    end_ids: Set[int]
    top: int | None
    speculate: bool
    bans: Bans | None
    constraint: Constraint | None


class GenerationJob(Job):
    """Draws tokens, and hands each to `report`.

    Tokens that a grammar forces join `tokens` before they are generated. One step then draws them all.
    """

    def __init__(self, prompt: Sequence[int], decoding: Decoding) -> None:
        super().__init__(prompt)
        self.prompt_tokens = len(prompt)
        self.generated = 0
        self.stable = max(len(prompt) - _UNSTABLE_TOKENS, 0)
        self.created = time.perf_counter()
        self.first_token_seconds = self.prefill_seconds = self.decode_seconds = 0.0
        self.decoding = decoding
        self.sampling = sampling = decoding.sampling
        if decoding.min_tokens:
            self.sampling = replace(sampling, bias={**sampling.bias, **dict.fromkeys(decoding.end_ids, -math.inf)})
        # A step's rows share one sampling, so drafts stop where that changes.
        self._stretch_end = min(decoding.min_tokens or decoding.max_tokens, decoding.max_tokens)
        self._constraint = decoding.constraint
        if not decoding.max_tokens:
            self.report(None, StopCause.LIMIT)
        elif self._is_complete():
            self.report(None, StopCause.GRAMMAR)
        elif self._constraint:
            self._run_ahead(self._constraint)

    @abstractmethod
    def report(self, choice: Choice | None, stop: StopCause | None) -> None:
        """Takes each new token, or None if the job ends before its first. Sets `done` on a `stop`, or sooner."""

    @property
    @abstractmethod
    def report_room(self) -> int:
        """How many more tokens `report` will take before the job has to sit out steps."""

    @property
    def prompt(self) -> Sequence[int]:
        return self.tokens[: self.prompt_tokens]

    @property
    def end(self) -> int:
        return len(self.tokens)

    @property
    def first_wanted(self) -> int:
        return self.prompt_tokens + self.generated - 1

    @property
    def paused(self) -> bool:
        return self.report_room <= 0

    @property
    def draft_room(self) -> int:
        if not (self.decoding.speculate and self.generated) or self._constraint:  # drafts never delay the first token
            return 0
        left, room = self._stretch_end - self.generated, self.report_room
        return (left if left < room else room) - 1

    def describe(self, work: Work) -> None:
        work.sampling = self.sampling
        work.top = self.decoding.top
        if bans := self.decoding.bans:
            first, grammar = work.start + work.count - work.wanted + 1, self._constraint
            work.allowed = b"".join(
                bans.mask(work.tokens, first + row, grammar.mask(row) if grammar else None)
                for row in range(work.wanted)
            )
        elif self._constraint:
            work.allowed = b"".join(map(self._constraint.mask, range(work.wanted)))

    def accept(self, outcome: Outcome, seconds: float) -> None:
        if self.generated:
            self.decode_seconds += seconds
        else:
            self.prefill_seconds += seconds
            self.first_token_seconds = time.perf_counter() - self.created
        for choice in outcome.choices:
            self.report(choice, self._take(choice.id))
            if self.done:
                return
        if self._constraint:
            self._run_ahead(self._constraint)

    def _run_ahead(self, constraint: Constraint) -> None:
        count = min(len(constraint.forced) - constraint.closed, self._stretch_end - self.generated - 1)
        self.tokens.extend(list(constraint.forced)[len(self.tokens) - self.first_wanted - 1 : count])

    def _is_complete(self) -> bool:
        return self._constraint is not None and self._constraint.closed and not self._constraint.forced

    def _take(self, id: int) -> StopCause | None:
        decoding = self.decoding
        if len(self.tokens) == self.prompt_tokens + self.generated:
            self.tokens.append(id)
        self.generated += 1
        if self.generated == decoding.min_tokens:
            self.sampling, self._stretch_end = decoding.sampling, decoding.max_tokens
        if id in decoding.end_ids:
            return StopCause.END_TOKEN
        if self._constraint:
            self._constraint.take(id)
            if self._is_complete():
                return StopCause.GRAMMAR
        return StopCause.LIMIT if self.generated == decoding.max_tokens else None
