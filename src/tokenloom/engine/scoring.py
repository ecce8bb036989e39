"""Jobs that read the model's opinion of tokens that are already there."""

from collections.abc import Sequence

import numpy as np

from tokenloom.backends import Outcome, Work
from tokenloom.engine.job import Job
from tokenloom.engine.tokens import to_token
from tokenloom.results import Token
from tokenloom.text.codec import Codec


class ScoreJob(Job):
    """A Token for each of `tokens[first:]`."""

    def __init__(self, tokens: Sequence[int], first: int, top: int, codec: Codec) -> None:
        super().__init__(tokens)
        self._first = first
        self._top = top
        self._codec = codec
        self.scores: list[Token] = []
        self.done = first == len(tokens)

    @property
    def end(self) -> int:
        return len(self.tokens) - 1

    @property
    def first_wanted(self) -> int:
        return self._first - 1 + len(self.scores)

    def describe(self, work: Work) -> None:
        work.top = self._top

    def accept(self, outcome: Outcome, seconds: float) -> None:
        self.scores += [to_token(choice, self._codec) for choice in outcome.choices]
        self.done = self.first_wanted == self.end


class LogitsJob(Job):
    """Every position's logits."""

    def __init__(self, tokens: Sequence[int], vocab_size: int) -> None:
        super().__init__(tokens)
        self.logits = np.empty((len(tokens), vocab_size), np.float32)
        self._filled = 0

    @property
    def end(self) -> int:
        return len(self.tokens)

    @property
    def first_wanted(self) -> int:
        return self._filled

    def describe(self, work: Work) -> None:
        work.raw = True

    def accept(self, outcome: Outcome, seconds: float) -> None:
        if outcome.logits is not None:
            self.logits[self._filled : self._filled + len(outcome.logits)] = outcome.logits
            self._filled += len(outcome.logits)
        self.done = self._filled == self.end
