"""The job that generates: when it stops, and what it reports."""

import math
import time
from collections import deque
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from tokenloom.backends import Choice, Outcome, Sampling, Work
from tokenloom.engine.bans import Bans
from tokenloom.engine.job import Job
from tokenloom.engine.tokens import to_token
from tokenloom.options import Settings
from tokenloom.results import Completion, Piece, Timings, Token, Usage
from tokenloom.structure.constraint import Constraint
from tokenloom.text.codec import Codec
from tokenloom.text.detokenizer import Detokenizer

if TYPE_CHECKING:
    from tokenloom.replies.reader import ReplyReader

MAX_UNREAD = 32  # a stream this far ahead of its reader sits out steps. It also bounds a draft's length
_UNSTABLE_TOKENS = 8  # a prompt's last, which the next may lack: a generation prompt, or a word cut short


Constrain: TypeAlias = Callable[[Set[int], Set[int]], Constraint]  # from the end tokens, and those never to force


class Window(NamedTuple):
    """The most tokens in a prompt and its reply, and the load option that sets that limit."""

    tokens: int
    option: str


@dataclass(frozen=True)
class Extras:
    """Sampler settings that are not public options. `observe` sees each Choice, listed `top` deep, before its piece."""

    top_p_first: bool = False
    runners_up: int = 0
    top: int | None = None
    observe: Callable[[Choice], object] | None = None


class GenerationJob(Job):
    """Tokens that a grammar forces join `tokens` before they are generated. One step then draws them all."""

    def __init__(
        self,
        prompt: Sequence[int],
        settings: Settings,
        codec: Codec,
        vocab_size: int,
        end_ids: Set[int],
        window: Window,
        streamed: bool,
        extras: Extras,
        constrain: Constrain | None = None,
        reader: "ReplyReader | None" = None,
    ) -> None:
        super().__init__(prompt)
        self._settings = s = settings
        self._extras = extras
        self._codec = codec
        self._prompt_tokens = len(prompt)
        self.stable = max(len(prompt) - _UNSTABLE_TOKENS, 0)
        self._limit, self._limited_by = window.tokens - len(prompt), window.option
        if s.max_tokens is not None and s.max_tokens <= self._limit:
            self._limit, self._limited_by = s.max_tokens, "max_tokens"
        self._end_ids = {*s.stop_ids, *(() if s.ignore_eos else end_ids)}
        # As in Transformers, a lone end token is no bad word. Other lone tokens are biases, which drafts see too.
        lone = {word[0] for word in s.bad_words_ids if len(word) == 1} - self._end_ids
        bias = {**s.logit_bias, **dict.fromkeys(lone, -math.inf)}
        words = [word for word in s.bad_words_ids if len(word) > 1]
        self._bans = Bans(s.no_repeat_ngram_size, words, vocab_size) if words or s.no_repeat_ngram_size else None
        self._sampling = Sampling(
            seed=s.seed,
            prompt_tokens=len(prompt),
            temperature=s.temperature,
            top_k=s.top_k,
            top_p=s.top_p,
            min_p=s.min_p,
            repetition_penalty=s.repetition_penalty,
            presence_penalty=s.presence_penalty,
            frequency_penalty=s.frequency_penalty,
            bias=bias,
            top_p_first=extras.top_p_first,
            runners_up=extras.runners_up,
        )
        self.sampling = self._sampling
        if s.min_tokens:
            self.sampling = replace(self._sampling, bias={**bias, **dict.fromkeys(self._end_ids, -math.inf)})
        self._top = s.logprobs if extras.top is None else extras.top
        self._generated = 0
        # A step's rows share one sampling, so drafts stop where that changes.
        self._stretch_end = min(s.min_tokens or self._limit, self._limit)
        self._reader = reader
        self._detokenizer = reader or Detokenizer(s.stop)
        self._hidden = codec.special_ids if s.skip_special_tokens else frozenset()
        if reader:
            self._hidden = self._hidden.difference(map(codec.token_to_id, reader.markers))
        self._texts: list[str] = []
        self._details: list[Token] | None = None if s.logprobs is None else []
        self._streamed = streamed
        self._created = time.perf_counter()
        self._first_token_seconds = self._prefill_seconds = self._decode_seconds = 0.0
        self.pieces: deque[Piece] = deque()  # unread
        self.completion: Completion | None = None
        banned = {id for id, value in bias.items() if value == -math.inf} | {word[-1] for word in words}
        self._constraint = constrain(self._end_ids, banned) if constrain else None
        if not self._limit:
            self._emit("", [], "length", None)
        elif self._is_complete():
            self._emit("", [], "stop", None)
        elif self._constraint:
            self._run_ahead(self._constraint)

    @property
    def prompt(self) -> Sequence[int]:
        return self.tokens[: self._prompt_tokens]

    @property
    def end(self) -> int:
        return len(self.tokens)

    @property
    def first_wanted(self) -> int:
        return self._prompt_tokens + self._generated - 1

    @property
    def paused(self) -> bool:
        return len(self.pieces) >= MAX_UNREAD

    @property
    def draft_room(self) -> int:
        if not (self._settings.speculate and self._generated) or self._constraint:  # drafts never delay the first token
            return 0
        left, unread = self._stretch_end - self._generated, MAX_UNREAD - len(self.pieces)
        return (left if left < unread else unread) - 1

    def describe(self, work: Work) -> None:
        work.sampling = self.sampling
        work.top = self._top
        if self._bans:
            first, grammar = work.start + work.count - work.wanted + 1, self._constraint
            work.allowed = b"".join(
                self._bans.mask(work.tokens, first + row, grammar.mask(row) if grammar else None)
                for row in range(work.wanted)
            )
        elif self._constraint:
            work.allowed = b"".join(map(self._constraint.mask, range(work.wanted)))

    def accept(self, outcome: Outcome, seconds: float) -> None:
        if self._generated:
            self._decode_seconds += seconds
        else:
            self._prefill_seconds += seconds
            self._first_token_seconds = time.perf_counter() - self._created
        for choice in outcome.choices:
            self._take(choice)
            if self.done:
                return
        if self._constraint:
            self._run_ahead(self._constraint)

    def _run_ahead(self, constraint: Constraint) -> None:
        count = min(len(constraint.forced) - constraint.closed, self._stretch_end - self._generated - 1)
        self.tokens.extend(list(constraint.forced)[len(self.tokens) - self.first_wanted - 1 : count])

    def _is_complete(self) -> bool:
        return self._constraint is not None and self._constraint.closed and not self._constraint.forced

    def _take(self, choice: Choice) -> None:
        if len(self.tokens) == self._prompt_tokens + self._generated:
            self.tokens.append(choice.id)
        self._generated += 1
        if self._generated == self._settings.min_tokens:
            self.sampling, self._stretch_end = self._sampling, self._limit
        if self._extras.observe:
            self._extras.observe(choice)
        if self._details is not None:
            self._details.append(to_token(choice, self._codec))

        if choice.id in self._end_ids:
            return self._emit(self._detokenizer.flush(), [choice.id], "stop", choice.id)
        if self._constraint:
            self._constraint.take(choice.id)
        text, stop = self._detokenizer.feed(
            self._codec.bytes[choice.id],
            may_stop=self._generated >= self._settings.min_tokens,
            hidden=choice.id in self._hidden,
        )
        if stop is not None:
            return self._emit(text, [choice.id], "stop", stop)
        if self._constraint and self._is_complete():
            return self._emit(text + self._detokenizer.flush(), [choice.id], "stop", None)
        if self._generated == self._limit:
            rest = self._reader.flush(cut=True) if self._reader else self._detokenizer.flush()
            return self._emit(text + rest, [choice.id], "length", None)
        return self._emit(text, [choice.id], None, None)

    def _emit(self, text: str, ids: list[int], finish_reason: str | None, stopped_by: str | int | None) -> None:
        self._texts.append(text)
        if finish_reason:
            completion = self._complete(finish_reason, stopped_by)
            self.completion = self._reader.add_to(completion) if self._reader else completion
        if self._streamed:
            piece = Piece(text, ids, None if self._details is None else self._details[-1:], self.completion)
            self.pieces.append(self._reader.add_news(piece) if self._reader else piece)
        self.done = self.completion is not None

    def _complete(self, finish_reason: str, stopped_by: str | int | None) -> Completion:
        cached = self.cached_tokens or 0
        return Completion(
            text="".join(self._texts),
            token_ids=self.tokens[self._prompt_tokens :][: self._generated].tolist(),
            finish_reason=finish_reason,
            stopped_by=stopped_by,
            seed=self._settings.seed,
            usage=Usage(self._prompt_tokens, self._generated, cached),
            timings=Timings(
                first_token_seconds=self._first_token_seconds,
                total_seconds=time.perf_counter() - self._created,
                prefill_rate=(self._prompt_tokens - cached) / self._prefill_seconds if self._prefill_seconds else 0.0,
                decode_rate=(self._generated - 1) / self._decode_seconds if self._decode_seconds else 0.0,
            ),
            tokens=self._details,
            cut_by=self._limited_by if finish_reason == "length" else None,
        )
