"""Jobs that return log-probabilities or logits for given tokens, and generate none."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

from tokenloom.backends import Choice, Outcome, not_finite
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


def _finite_rows(logits: memoryview | bytes, vocab_size: int) -> Logits:
    import numpy as np

    rows = np.frombuffer(logits, np.float32).reshape(-1, vocab_size)
    if not -math.inf < rows.min() <= rows.max() < math.inf:
        raise not_finite()
    return rows


class ScoreJob(Job):
    """Collects a `Token`, with its log-probability, for each of `tokens[first:]`."""

    def __init__(self, tokens: Sequence[int], first: int, top: int, codec: Codec) -> None:
        super().__init__(tokens, first - 1, len(tokens) - 1)
        self.top = top
        self._codec = codec
        self.scores: list[Token] = []
        self.done = first == len(tokens)

    def accept(self, outcome: Outcome, seconds: float) -> None:
        self.scores += [to_token(choice, self._codec) for choice in outcome.choices]
        self.first_wanted += len(outcome.choices)
        self.done = self.first_wanted == self.end


class LogitsJob(Job):
    """Collects the logits of every position from `first` on."""

    def __init__(self, tokens: Sequence[int], first: int, vocab_size: int) -> None:
        import numpy as np  # a tenth of a second that generating does not need

        super().__init__(tokens, first, len(tokens))
        self.logits = np.empty((len(tokens) - first, vocab_size), np.float32)
        self.raw = True

    def accept(self, outcome: Outcome, seconds: float) -> None:
        if outcome.logits:
            rows = _finite_rows(outcome.logits, self.logits.shape[1])
            self.logits[self.first_wanted - self.end :][: len(rows)] = rows
            self.first_wanted += len(rows)
        self.done = self.first_wanted == self.end


class RowsJob(Job):
    """Gives the logits that predict `tokens[first:]`, a step's worth at a time. It pauses until `rows` is taken."""

    def __init__(self, tokens: Sequence[int], first: int, vocab_size: int) -> None:
        super().__init__(tokens, first - 1, len(tokens) - 1)
        self.cacheable, self.raw = 0, True
        self.rows: Logits | None = None
        self._vocab_size = vocab_size

    @property
    def paused(self) -> bool:
        return self.rows is not None

    def accept(self, outcome: Outcome, seconds: float) -> None:
        if outcome.logits:
            self.rows = rows = _finite_rows(bytes(outcome.logits), self._vocab_size)
            self.first_wanted += len(rows)
        self.done = self.first_wanted == self.end
