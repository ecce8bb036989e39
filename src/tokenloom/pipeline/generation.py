"""Turns a job's tokens into what its caller reads: text, tool calls, pieces and a completion."""

import time
from collections import deque
from collections.abc import Callable, Sequence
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

MAX_UNREAD = 32  # a stream this far ahead of its reader sits out steps. It also bounds a draft's length


class Generation(GenerationJob):
    """One request for text. `limited_by` is the option that sets its most tokens; only a `streamed` one has pieces."""

    def __init__(
        self,
        prompt: Sequence[int],
        decoding: Decoding,
        options: ResolvedOptions,
        codec: Codec,
        reader: "ReplyReader | None",
        limited_by: str,
        streamed: bool,
        observe: Callable[[Choice], object] | None,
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
        self._observe = observe
        super().__init__(prompt, decoding)  # last, since it may report at once

    @property
    def report_room(self) -> int:
        return MAX_UNREAD - len(self.pieces)

    def report(self, choice: Choice | None, stop: StopCause | None) -> None:
        if choice is None:
            return self._emit("", [], "length" if stop is StopCause.LIMIT else "stop")
        if self._observe:
            self._observe(choice)
        if self._details is not None:
            self._details.append(to_token(choice, self.codec))
        id, detokenizer = choice.id, self._detokenizer
        if stop is StopCause.END_TOKEN:
            return self._emit(detokenizer.flush(), [id], "stop", id)
        may_stop = self.generated >= self.options.min_tokens
        text, stop_string = detokenizer.feed(self.codec.bytes[id], may_stop=may_stop, hidden=id in self._hidden)
        if stop_string is not None:
            return self._emit(text, [id], "stop", stop_string)
        if stop is None:
            return self._emit(text, [id], None)
        if stop is StopCause.GRAMMAR:
            return self._emit(text + detokenizer.flush(), [id], "stop")
        return self._emit(
            text + (self._reader.flush(cut=True) if self._reader else detokenizer.flush()), [id], "length"
        )

    def _emit(self, text: str, ids: list[int], finish_reason: str | None, stopped_by: str | int | None = None) -> None:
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
            token_ids=self.tokens[self.prompt_tokens :][: self.generated].tolist(),
            finish_reason=finish_reason,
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
            cut_by=self._limited_by if finish_reason == "length" else None,
        )
