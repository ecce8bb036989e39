"""The job that generates tokens: how each is drawn, and when to stop. It knows ids, and no text."""

import math
import time
from abc import abstractmethod
from array import array
from collections.abc import Callable, Iterable, Sequence, Set, Sized
from dataclasses import dataclass, replace
from functools import reduce
from itertools import takewhile
from typing import TYPE_CHECKING, Literal, TypeAlias

from tokenloom.backends import Choice, Outcome, Sampling, Work
from tokenloom.engine.bans import Bans
from tokenloom.engine.job import Job
from tokenloom.engine.slow_lane import SLOW_SECONDS
from tokenloom.errors import GenerationError
from tokenloom.grammar.constraint import Constraint

if TYPE_CHECKING:
    from tokenloom.engine.processing import Processing

MAX_UNREAD = 32  # a stream this far ahead of its reader sits out steps. It also bounds a draft's length
_UNREUSED_TOKENS = 8  # a prompt's last, which the next may lack: a generation prompt, or a word cut short

StopCause: TypeAlias = Literal["end_token", "grammar", "limit"]  # "grammar" means that it allows nothing more


@dataclass(frozen=True, slots=True)
class Decoding:
    """How a job draws its tokens, and when it stops. `top` is how many likeliest tokens to list beside each."""

    sampling: Sampling
    vocab_size: int
    min_tokens: int
    max_tokens: int
    end_ids: Set[int]
    top: int | None
    speculate: bool
    bans: Bans | None
    start_constraint: Callable[[], Constraint] | None
    processing: "Processing | None" = None


class GenerationJob(Job):
    """Draws tokens, and hands each to `report`. It is paused while `unread` holds `MAX_UNREAD` reports.

    Tokens that a grammar forces join `tokens` before they are generated. One step then draws them all.
    """

    imposed: int | None = None  # `report` may set it: the next token, unless the grammar forces or forbids that

    def __init__(self, prompt: Sequence[int], decoding: Decoding, unread: Sized) -> None:
        super().__init__(prompt, len(prompt) - 1, len(prompt))
        self.prompt_tokens = len(prompt)
        self.generated = 0
        self.reusable_prefix = max(len(prompt) - _UNREUSED_TOKENS, 0)
        self.created = time.perf_counter()
        self.first_token_seconds = self.prefill_seconds = self.decode_seconds = 0.0
        self._decoding = decoding
        self._unread = unread
        self.sampling = sampling = decoding.sampling
        self.top, self.raw = decoding.top, decoding.processing is not None
        self._work: Work | None = None  # its latest, if it draws from raw rows
        if decoding.min_tokens:
            self.sampling = replace(sampling, bias={**sampling.bias, **dict.fromkeys(decoding.end_ids, -math.inf)})
        # A step's rows share one sampling, so drafts stop where that changes.
        self._sampling_end = min(decoding.min_tokens or decoding.max_tokens, decoding.max_tokens)
        self._constraint = decoding.start_constraint() if decoding.start_constraint else None  # compiling is timed too
        if not decoding.max_tokens or self._is_complete():
            self.report(None, "grammar" if decoding.max_tokens else "limit")
        elif self._constraint:
            self._append_forced(self._constraint)
            self.own_seconds = min(self._constraint.seconds, SLOW_SECONDS / 10)  # a first mask also warms the lexer

    @abstractmethod
    def report(self, choice: Choice | None, stop: StopCause | None) -> None:
        """Takes each new token, or None if the job ends before its first. Sets `done` on a `stop`, or sooner."""

    @property
    def prompt(self) -> Sequence[int]:
        return self.tokens[: self.prompt_tokens]

    @property
    def paused(self) -> bool:
        return len(self._unread) >= MAX_UNREAD

    @property
    def draft_room(self) -> int:
        if self.raw or not (self._decoding.speculate and self.generated):  # drafts never delay the first token
            return 0
        left, room = self._sampling_end - self.generated, MAX_UNREAD - len(self._unread)
        if self.imposed is not None or (self._constraint and self._constraint.closed):
            return 0
        return (left if left < room else room) - (self.end - self.first_wanted)

    @property
    def draftable_reply(self) -> Sequence[int]:
        return self.tokens[self.prompt_tokens : self.first_wanted + 1] if self._decoding.speculate else ()

    def fit_draft(self, draft: Sequence[int]) -> Sequence[int]:
        draft = list(takewhile(lambda token: token not in self._decoding.end_ids, draft))
        if not self._constraint:
            return draft
        forced = self._constraint.forced
        states = self._constraint.follow([*forced, *draft])
        return [*draft[: len(states) - 1 - len(forced)], *states[-1].forced_ahead]

    def allowed_after(self, tokens: "array[int]") -> bytes | None:
        grammar = self._constraint.follow(tokens[self.first_wanted + 1 :])[-1].mask(0) if self._constraint else None
        return bans.mask(tokens, len(tokens), grammar) if (bans := self._decoding.bans) else grammar

    def describe(self, work: Work) -> None:
        super().describe(work)
        self._work, bans, constraint = work if self.raw else None, self._decoding.bans, self._constraint
        if work.wanted and (token := self._imposable()) is not None:
            work.allowed = (1 << token).to_bytes(4 * -(-self._decoding.vocab_size // 32), "little")
            return
        if not (bans or constraint):
            return
        first, masks = work.start + work.count - work.wanted + 1, []
        if constraint and work.drafted:
            masks = [state.mask(0) for state in constraint.follow(work.tokens[first:])]
        elif constraint:
            masks = [constraint.mask(row) for row in range(work.wanted)]
        if bans:
            masks = [bans.mask(work.tokens, first + row, masks[row] if masks else None) for row in range(work.wanted)]
        work.allowed = b"".join(masks)

    def accept(self, outcome: Outcome, seconds: float) -> None:
        if self.generated:
            self.decode_seconds += seconds
        else:
            self.prefill_seconds += seconds
            self.first_token_seconds = time.perf_counter() - self.created
        decoding, constraint = self._decoding, self._constraint
        choices: Iterable[Choice] = outcome.choices
        if decoding.processing and self._work and outcome.logits:
            choices = decoding.processing.choices(self._work, outcome.logits)
        for choice in choices:
            self.generated += 1
            self.first_wanted += 1
            if self.first_wanted == self.end:  # or else the grammar had forced it
                self.tokens.append(choice.id)
                self.end += 1
            if self.generated == decoding.min_tokens:
                self.sampling, self._sampling_end = decoding.sampling, decoding.max_tokens
            stop: StopCause | None = "limit" if self.generated == decoding.max_tokens else None
            if choice.id in decoding.end_ids:
                stop = "end_token"
            elif constraint:
                constraint = self._constraint = self._state_after(constraint, choice.id)
                stop = "grammar" if self._is_complete() else stop
            self.report(choice, stop)
            if self.done:
                return
            if self._imposable() is not None:  # the later rows are dropped
                break
        if constraint:
            self._append_forced(constraint)
            self.own_seconds = constraint.seconds

    def kept(self, work: Work) -> int:
        return min(self.first_wanted - work.start, work.count)

    def _imposable(self) -> int | None:
        token, constraint = self.imposed, self._constraint
        if (
            token is not None
            and constraint
            and (constraint.forced or not constraint.mask(0)[token // 8] >> token % 8 & 1)
        ):
            return None
        return token

    def _state_after(self, constraint: Constraint, token: int) -> Constraint:
        try:
            return constraint.take(token)
        except GenerationError:
            if not (alone := constraint.restarted()):
                raise
        return reduce(Constraint.take, self.tokens[self.prompt_tokens : self.first_wanted + 1], alone)

    def _append_forced(self, constraint: Constraint) -> None:
        most = self._sampling_end - self.generated - 1
        self.tokens.extend(constraint.forced_ahead[self.end - self.first_wanted - 1 : most])
        self.end = len(self.tokens)

    def _is_complete(self) -> bool:
        return self._constraint is not None and self._constraint.closed and not self._constraint.forced
