"""Forward passes for callers who run their own decoding loop."""

from array import array
from collections.abc import Sequence
from typing import Any

from tokenloom.backends import Outcome
from tokenloom.engine.scoring import LogitsJob
from tokenloom.model import Model


class _TailJob(LogitsJob):
    """The logits from position `first` on. What comes before it is found in the cache, or else computed again."""

    def __init__(self, tokens: Sequence[int], first: int, vocab_size: int) -> None:
        super().__init__(tokens[first:], vocab_size)
        self.tokens = array("i", tokens)
        self._first = first

    @property
    def first_wanted(self) -> int:
        return self._first + self._filled

    def accept(self, outcome: Outcome, seconds: float) -> None:
        super().accept(outcome, seconds)
        self.done = self.first_wanted == self.end


def last_logits(model: Model, rows: Sequence[Sequence[int]], count: int) -> Any:
    """[rows, count, vocabulary], for the last `count` positions of equally long rows."""
    import numpy as np

    model._check_length(len(rows[0]), 0)
    jobs = [_TailJob(row, len(row) - count, model.info.vocab_size) for row in rows]
    failed = model._run_all(jobs, stop_at_failure=True)
    if failed and failed.error:
        raise failed.error
    return np.stack([job.logits for job in jobs])
