"""Jobs that read the model's opinion of tokens that are already there."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tokenloom.backends import Outcome, Work, not_finite
from tokenloom.engine.job import Job
from tokenloom.engine.tokens import to_token
from tokenloom.results import Token
from tokenloom.text.codec import Codec

if TYPE_CHECKING:
    import numpy as np
    import numpy.typing as npt


def _check_finite(rows: "npt.NDArray[np.float32]") -> None:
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
    """Every position's logits."""

    def __init__(self, tokens: Sequence[int], vocab_size: int) -> None:
        import numpy as np  # a tenth of a second that generating does not need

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
            rows = self.logits[self._filled :][: outcome.logits.nbytes // self.logits[0].nbytes]
            rows.data.cast("B")[:] = outcome.logits
            _check_finite(rows)
            self._filled += len(rows)
        self.done = self._filled == self.end


class RowsJob(Job):
    """The logits that predict `tokens[first:]`, a step's worth at a time: it waits until each has been taken."""

    def __init__(self, tokens: Sequence[int], first: int, vocab_size: int) -> None:
        super().__init__(tokens)
        self.cacheable = 0
        self.rows: npt.NDArray[np.float32] | None = None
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
