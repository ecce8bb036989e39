"""Logits processors with the names, fields and calls of Transformers' own."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from tokenloom.compat._arrays import id_rows, is_tensor, like
from tokenloom.errors import ArgumentError


class LogitsProcessor(ABC):
    def __call__(self, input_ids: Any, scores: Any) -> Any:
        """Returns new scores, [rows, vocabulary], with minus infinity for what is filtered out."""
        import numpy as np

        values = np.array(scores.detach().float().cpu().numpy() if is_tensor(scores) else scores, np.float32)
        if values.ndim != 2:
            raise ArgumentError(f"scores must be shaped [rows, vocabulary], not {list(values.shape)}")
        self._apply(input_ids, values)
        return like(scores, values, "float32")

    @abstractmethod
    def _apply(self, input_ids: Any, scores: Any) -> None:
        """Changes a float32 NumPy array in place."""


@dataclass
class TemperatureLogitsWarper(LogitsProcessor):
    temperature: float

    def _apply(self, input_ids: Any, scores: Any) -> None:
        scores /= self.temperature


@dataclass
class RepetitionPenaltyLogitsProcessor(LogitsProcessor):
    penalty: float

    def _apply(self, input_ids: Any, scores: Any) -> None:
        import numpy as np

        if input_ids is None:  # nothing has been seen
            return
        rows = id_rows("input_ids", input_ids, scores.shape[1])
        if len(rows) != len(scores):
            raise ArgumentError(f"input_ids has {len(rows)} rows, but scores has {len(scores)}")
        for row, ids in zip(scores, rows, strict=True):
            seen = row[ids]
            row[ids] = np.where(seen < 0, seen * self.penalty, seen / self.penalty)


@dataclass
class TopPLogitsWarper(LogitsProcessor):
    top_p: float

    def _apply(self, input_ids: Any, scores: Any) -> None:
        import numpy as np

        for row in scores:
            order = np.argsort(-row, kind="stable")
            mass = np.cumsum(np.exp(row[order] - row[order[0]], dtype=np.float64))
            # The slack is the sampler's: a sum that is top_p on paper must not miss it by a rounding error.
            row[order[np.searchsorted(mass, self.top_p * mass[-1] * (1 - 1e-6)) + 1 :]] = -np.inf


@dataclass
class TopKLogitsWarper(LogitsProcessor):
    top_k: int

    def _apply(self, input_ids: Any, scores: Any) -> None:
        import numpy as np

        rank = max(scores.shape[1] - self.top_k, 0)
        scores[scores < np.partition(scores, rank)[:, rank, None]] = -np.inf


class LogitsProcessorList(list[LogitsProcessor]):
    def __call__(self, input_ids: Any, scores: Any) -> Any:
        for processor in self:
            scores = processor(input_ids, scores)
        return scores
