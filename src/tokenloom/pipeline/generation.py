"""Turns a job's tokens into what its caller reads: text, tool calls, pieces and a completion."""

import time
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tokenloom.backends import Choice
from tokenloom.engine.generation import Decoding, GenerationJob, StopCause
from tokenloom.options import ResolvedOptions
from tokenloom.pipeline.scoring import to_token
from tokenloom.results import Completion, Piece, Timings, Token, Usage
from tokenloom.text.codec import Codec
from tokenloom.text.detokenizer import Detokenizer

if TYPE_CHECKING:
    from tokenloom.chat.replies.reader import ReplyReader


class Generation(GenerationJob):
    """A request for text. `limited_by` names the option that caps its length. Only a `streamed` one makes pieces."""

    def __init__(
        self,
        prompt: Sequence[int],
        decoding: Decoding,
        options: ResolvedOptions,
        codec: Codec,
        reader: "ReplyReader | None",
        limited_by: str,
        streamed: bool,
    ) -> None:
        self.options = options
        self.codec = codec
        self.pieces: deque[Piece] = deque()  # unread
        self.completion: Completion | None = None
        self._reader = reader
        self._detokenizer = reader or Detokenizer(options.stop)
        self._hidden = codec.special_ids if options.skip_special_tokens else frozenset()
        if reader:
            self._hidden = self._hidden.difference(map(codec.token_to_id, reader.markers))
        self._texts: list[str] = []
        self._details: list[Token] | None = None if options.logprobs is None else []
        self._limited_by = limited_by
        self._streamed = streamed
        self.has_enough = False  # any thread may set it, and the reply then ends with its next token
        self._budget = None
        if reader and options.thinking_budget is not None:
            from tokenloom.pipeline.thinking_budget import ThinkingBudget

            self._budget = ThinkingBudget(options.thinking_budget, reader, codec, decoding.vocab_size)
            self.imposed = self._budget.imposed
        super().__init__(prompt, decoding, self.pieces)  # last, since it may report at once

    def keep_pieces(self) -> None:
        """Lets the pieces gather until the job is done, where it would pause for a reader."""
        self._unread = ()

    def report(self, choice: Choice | None, stop: StopCause | None) -> None:
        text, detokenizer = "", self._detokenizer
        stopped_by: str | int | None = None
        stop = stop or ("grammar" if self.has_enough else None)
        if choice:
            if self._details is not None:
                self._details.append(to_token(choice, self.codec))
            if stop == "end_token":
                text, stopped_by = detokenizer.flush(), choice.id
            else:
                may_stop, hidden = self.generated >= self.options.min_tokens, choice.id in self._hidden
                text, stopped_by = detokenizer.feed(self.codec.bytes[choice.id], may_stop=may_stop, hidden=hidden)
                if self._budget:
                    self._budget.take(choice.id)
                    self.imposed = self._budget.imposed
            if stop and stopped_by is None:
                text += self._reader.flush(cut=True) if self._reader and stop == "limit" else detokenizer.flush()
        self._texts.append(text)
        if stop or stopped_by is not None:
            completion = self._complete(stop == "limit" and stopped_by is None, stopped_by)
            self.completion = self._reader.add_to_completion(completion) if self._reader else completion
        if self._streamed:
            details = None if self._details is None else self._details[-1:]
            piece = Piece(text, [choice.id] if choice else [], details, self.completion)
            self.pieces.append(self._reader.add_to_piece(piece) if self._reader else piece)
        self.done = self.completion is not None

    def _complete(self, cut: bool, stopped_by: str | int | None) -> Completion:
        cached = self.cached_tokens or 0
        return Completion(
            text="".join(self._texts),
            token_ids=self.tokens[self.prompt_tokens :][: self.generated].tolist(),
            finish_reason="length" if cut else "stop",
            stopped_by=stopped_by,
            seed=self.options.seed,
            usage=Usage(self.prompt_tokens, self.generated, cached),
            timings=Timings(
                first_token_seconds=self.first_token_seconds,
                total_seconds=time.perf_counter() - self.created,
                prefill_rate=(self.prompt_tokens - cached) / self.prefill_seconds if self.prefill_seconds else 0.0,
                decode_rate=(self.generated - 1) / self.decode_seconds if self.decode_seconds else 0.0,
            ),
            tokens=self._details,
            cut_by=self._limited_by if cut else None,
        )
