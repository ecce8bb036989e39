"""Logits processors and stopping criteria with the names, fields and calls of Transformers' own."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Any

from tokenloom.compat._arrays import as_numpy, id_rows, like, plain
from tokenloom.errors import ArgumentError
from tokenloom.inputs import checks


class LogitsProcessor(ABC):
    @abstractmethod
    def __call__(self, input_ids: Any, scores: Any) -> Any:
        """Returns new scores, [rows, vocabulary], with minus infinity for what is filtered out."""


class OnNumpy(LogitsProcessor):
    """A processor that takes any kind of array, and returns the same kind."""

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        values = as_numpy(scores)
        if values.ndim != 2:
            raise ArgumentError(f"scores must be shaped [rows, vocabulary], not {list(values.shape)}")
        self._apply(input_ids, values)
        return like(scores, values, "float32")

    @abstractmethod
    def _apply(self, input_ids: Any, scores: Any) -> None:
        """Changes a float32 NumPy array in place."""


@dataclass
class TemperatureLogitsWarper(OnNumpy):
    temperature: float

    def __post_init__(self) -> None:
        checks.number("temperature", self.temperature, 1e-29, 1e30)

    def _apply(self, input_ids: Any, scores: Any) -> None:
        scores /= self.temperature


@dataclass
class RepetitionPenaltyLogitsProcessor(OnNumpy):
    penalty: float

    def __post_init__(self) -> None:
        checks.number("penalty", self.penalty, 1e-29, 1e30)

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
class TopPLogitsWarper(OnNumpy):
    top_p: float

    def __post_init__(self) -> None:
        checks.number("top_p", self.top_p, 0, 1)

    def _apply(self, input_ids: Any, scores: Any) -> None:
        import numpy as np

        for row in scores:
            total = (weights := np.exp(row - row.max(), dtype=np.float64)).sum()
            order = np.flatnonzero(weights >= (1 - self.top_p) * total / len(row) / 2)  # the rest are too light
            order = order[np.argsort(-row[order], kind="stable")]
            # The slack is the sampler's: a sum that is top_p on paper must not miss it by a rounding error.
            kept = order[: np.searchsorted(np.cumsum(weights[order]), self.top_p * total * (1 - 1e-6)) + 1]
            row[:], row[kept] = -np.inf, row[kept]


@dataclass
class TopKLogitsWarper(OnNumpy):
    top_k: int

    def __post_init__(self) -> None:
        checks.integer("top_k", self.top_k, 1)

    def _apply(self, input_ids: Any, scores: Any) -> None:
        import numpy as np

        rank = max(scores.shape[1] - self.top_k, 0)
        scores[scores < np.partition(scores, rank)[:, rank, None]] = -np.inf


@dataclass
class MinPLogitsWarper(OnNumpy):
    min_p: float

    def _apply(self, input_ids: Any, scores: Any) -> None:
        scores[scores < scores.max(1, keepdims=True) + math.log(self.min_p)] = -math.inf


class LogitsProcessorList(list[Any]):
    def __call__(self, input_ids: Any, scores: Any) -> Any:
        for processor in self:
            scores = processor(input_ids, scores)
        return scores


class StoppingCriteria(ABC):
    @abstractmethod
    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        """Says whether to stop: for each row, or for all."""


class StoppingCriteriaList(list[Any]):
    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        none = like(input_ids, [False] * len(input_ids), "bool")
        return reduce(or_, (like(input_ids, plain(each(input_ids, scores, **kwargs)), "bool") for each in self), none)
