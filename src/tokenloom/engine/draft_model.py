"""Drafts from a smaller model, as requests to its own engine."""

from collections.abc import Sequence
from itertools import takewhile
from typing import TYPE_CHECKING

from tokenloom.backends import Outcome, Work
from tokenloom.engine.job import Job
from tokenloom.errors import ArgumentError, TokenloomError
from tokenloom.text.codec import Codec

if TYPE_CHECKING:
    from tokenloom.engine.engine import Engine

_CAUGHT_UP = 16  # with more tokens than this to read first, the time taken says little about drafting


def check_vocabulary(draft: Codec, draft_size: int, main: Codec, main_size: int) -> None:
    """The sizes are the models' own. Either the models or their tokenizers may be padded to different sizes."""
    advice = "Choose one with the same tokenizer"
    if draft.size != main.size and draft_size != main_size:
        raise ArgumentError(f"Its vocabulary has {draft.size} tokens, and the model's {main.size}. {advice}")
    for id in range(min(draft.size, main.size)):
        if draft.id_to_token(id) != main.id_to_token(id) and draft.bytes[id] != main.bytes[id]:
            raise ArgumentError(
                f"Its vocabulary differs: token {id} is {draft.id_to_token(id)!r} there, and "
                f"{main.id_to_token(id)!r} in the model. {advice}"
            )


class _DraftJob(Job):
    """Draws with the other job's sampling. The noise is then the same, so like distributions give the same token."""

    def __init__(self, parent: Job, count: int, window: int) -> None:
        super().__init__(parent.tokens)
        self.cacheable = self.stable = len(self.tokens)
        self.sampling = parent.sampling
        self._last = min(self.cacheable + count, window + 1)
        self.done = self._last <= self.cacheable

    @property
    def end(self) -> int:
        return len(self.tokens)

    @property
    def first_wanted(self) -> int:
        return len(self.tokens) - 1

    def describe(self, work: Work) -> None:
        work.sampling = self.sampling

    def accept(self, outcome: Outcome, seconds: float) -> None:
        self.tokens.extend(choice.id for choice in outcome.choices)
        self.done = len(self.tokens) == self._last


class DraftModel:
    """`vocab_size` is the main model's."""

    def __init__(self, engine: "Engine", window: int, vocab_size: int, decode_bytes: int) -> None:
        self._engine = engine
        self._window = window
        self._vocab_size = vocab_size
        self.decode_bytes = decode_bytes

    def draft(self, wanted: Sequence[tuple[Job, int]]) -> tuple[list[list[int]], bool]:
        """Up to so many tokens for each job, and whether little had to be read first.

        A job gets none if it has outgrown this model's window, or this model is closed or fails on it.
        """
        jobs = [_DraftJob(job, count, self._window) for job, count in wanted]

        def finished() -> bool:
            return all(job.done or parent.cancelled for job, (parent, _) in zip(jobs, wanted, strict=True))

        try:
            try:
                self._engine.submit(job for job in jobs if not job.done)
            except TokenloomError:
                return [[] for _ in jobs], False
            self._engine.wait(finished)
        finally:
            self._engine.cancel(jobs)
        drafts = [list(takewhile(self._vocab_size.__gt__, job.tokens[job.cacheable :])) for job in jobs]
        return drafts, all(job.cacheable - (job.cached_tokens or 0) <= _CAUGHT_UP for job in jobs)
