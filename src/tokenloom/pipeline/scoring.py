"""Jobs that read the model's opinion of tokens that are already there."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

from tokenloom.backends import Choice, Outcome, Work, not_finite
from tokenloom.engine.job import Job
from tokenloom.results import Token
from tokenloom.text.codec import Codec

if TYPE_CHECKING:
    import numpy as np
    import numpy.typing as npt

Logits: TypeAlias = "npt.NDArray[np.float32]"


def to_token(choice: Choice, codec: Codec) -> Token:
    def token(id: int, logprob: float, *listings: Sequence[tuple[int, float]]) -> Token:
        data = codec.bytes[id]
        return Token(
            id, data.decode(errors="replace"), data, logprob, *([token(*c) for c in each] for each in listings)
        )

    return token(choice.id, choice.logprob, choice.top, choice.sampled_from)


def _check_finite(rows: Logits) -> None:
    if not -math.inf < rows.min() <= rows.max() < math.inf:
        raise not_finite()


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
    """The logits of every position from `first` on."""

    def __init__(self, tokens: Sequence[int], first: int, vocab_size: int) -> None:
        import numpy as np  # a tenth of a second that generating does not need

        super().__init__(tokens)
        self.logits = np.empty((len(tokens) - first, vocab_size), np.float32)
        self._first = first
        self._filled = 0

    @property
    def end(self) -> int:
        return len(self.tokens)

    @property
    def first_wanted(self) -> int:
        return self._first + self._filled

    def describe(self, work: Work) -> None:
        work.raw = True

    def accept(self, outcome: Outcome, seconds: float) -> None:
        if outcome.logits is not None:
            rows = self.logits[self._filled :][: outcome.logits.nbytes // self.logits[0].nbytes]
            rows.data.cast("B")[:] = outcome.logits
            _check_finite(rows)
            self._filled += len(rows)
        self.done = self.first_wanted == self.end


class RowsJob(Job):
    """The logits that predict `tokens[first:]`, a step's worth at a time: it waits until each has been taken."""

    def __init__(self, tokens: Sequence[int], first: int, vocab_size: int) -> None:
        super().__init__(tokens)
        self.cacheable = 0
        self.rows: Logits | None = None
        self._next = first - 1
        self._vocab_size = vocab_size

    @property
    def end(self) -> int:
        return len(self.tokens) - 1

    @property
    def first_wanted(self) -> int:
        return self._next

    @property
    def paused(self) -> bool:
        return self.rows is not None

    def describe(self, work: Work) -> None:
        work.raw = True

    def accept(self, outcome: Outcome, seconds: float) -> None:
        import numpy as np

        if outcome.logits is not None and outcome.logits.nbytes:
            rows = np.frombuffer(bytes(outcome.logits), np.float32).reshape(-1, self._vocab_size)
            _check_finite(rows)
            self._next += len(rows)
            self.rows = rows
        self.done = self._next == self.end
