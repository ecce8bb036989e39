"""Jobs that give a text's vector, a pair's score or a prompt's hidden states."""

import decimal
import math
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from tokenloom.backends import Extras, Outcome, Work
from tokenloom.checkpoint.pooling import PoolingSettings
from tokenloom.engine.job import Job
from tokenloom.errors import ArgumentError, GenerationError
from tokenloom.inputs import checks
from tokenloom.pipeline.pooled_texts import PooledEncoder, PooledText

if TYPE_CHECKING:
    from tokenloom.pipeline.scoring import Logits

_ROUND_TOKENS = 4096  # of the texts that a long request has in the engine at once
_LEAST_LENGTH = 1e-12  # that a vector is divided by, as in PyTorch


def _not_finite() -> GenerationError:
    return GenerationError("The model produced NaN or infinite values. Its weights may be damaged", code="not_finite")


def _vector(dimensions: int, normalised: int, row: Sequence[float]) -> "array[float]":
    """Python's own sums and roots are correctly rounded, where NumPy's vary with the CPU.

    The first `normalised` numbers, if any, are scaled to a length of 1.
    """
    values = array("f", row[: normalised or dimensions])
    if not math.isfinite(length := math.sqrt(math.fsum([value * value for value in values]))):
        raise _not_finite()
    length = max(length, _LEAST_LENGTH)
    return array("f", [value / length for value in values[:dimensions]]) if normalised else values


def _score(answers: Sequence[int], sigmoid: bool, row: Sequence[float]) -> "array[float]":
    """The score is the first answer's logit, less that of any second."""
    if not math.isfinite(logit := row[answers[0]] - sum(row[answer] for answer in answers[1:])):
        raise _not_finite()
    if not sigmoid:
        return array("f", [logit])
    odds = float(decimal.Context(prec=20, traps=[]).exp(decimal.Decimal.from_float(min(-logit, 700))))
    return array("f", [1 / (1 + odds)])


class PooledJob(Job):
    """Runs a text for one row, which `finish` turns into the `result`."""

    def __init__(self, text: PooledText, is_block: bool, finish: Callable[[Sequence[float]], "array[float]"]) -> None:
        super().__init__(text.ids, len(text.ids) - 1, len(text.ids))
        self._text, self._finish, self.raw = text, finish, True
        self.blocks = [range(self.end)] if is_block else ()
        self.cacheable = self.reusable_prefix = 0 if is_block else text.shared
        self.result = array("f")

    def describe(self, work: Work) -> None:
        super().describe(work)
        if work.extras:
            work.extras.pooled_from, work.extras.second_segment = self._text.pooled_from, self._text.second_segment

    def accept(self, outcome: Outcome, seconds: float) -> None:
        if outcome.logits:
            self.result, self.done = self._finish(outcome.logits.cast("f")), True


@dataclass(frozen=True)
class PooledRequest:
    """Checked texts, each of which will give `width` numbers."""

    texts: list[PooledText]
    width: int
    new_job: Callable[[PooledText], PooledJob]

    @property
    def tokens(self) -> int:
        return sum(len(text.ids) for text in self.texts)

    def rounds(self) -> Iterator[list[PooledJob]]:
        """Yields the jobs a few steps' worth at a time, so that their memory does not grow with the request."""
        jobs, tokens = [], 0
        for text in self.texts:
            jobs.append(self.new_job(text))
            if (tokens := tokens + len(text.ids)) >= _ROUND_TOKENS:
                yield jobs
                jobs, tokens = [], 0
        if jobs:
            yield jobs


def _texts(name: str, given: object) -> Iterable[object]:
    if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
        checks.refuse(name, given, "a list of strings")
    if not (listed := list(given)):
        raise ArgumentError(f"<opt:{name}> is empty. Give at least one text")
    return listed


@dataclass(frozen=True)
class Pooling:
    """How a model embeds or reranks. `width` is that of the row which the back end gives for a text."""

    settings: PoolingSettings
    encoder: PooledEncoder
    width: int
    whole_texts: bool  # whether each must be in one step
    answers: tuple[int, ...]  # the entries of that row which make a score
    adapter: int | None = None

    def embedding(
        self, texts: object, kind: object, dimensions: object, truncate: object, normalise: bool = False
    ) -> PooledRequest:
        prompt, cuts = self.encoder.prompt(kind), checks.boolean("truncate", truncate)
        read = (self.encoder.text(f"Text {at}", text, prompt, cuts) for at, text in enumerate(_texts("texts", texts)))
        return self.vectors(read, dimensions, normalise)

    def vectors(self, texts: Iterable[PooledText], dimensions: object, normalise: bool = False) -> PooledRequest:
        usual = min(self.settings.dimensions or self.width, self.width)
        width = usual if dimensions is None else checks.integer("dimensions", dimensions, 1, self.width)
        # sentence-transformers normalises before it cuts to the checkpoint's own `truncate_dim`.
        normalised = width if normalise or dimensions is not None else self.width
        return self._request(
            list(texts), width, partial(_vector, width, normalised * (normalise or self.settings.normalise))
        )

    def reranking(self, query: object, documents: object, truncate: object, most: int | None = None) -> PooledRequest:
        """With `truncate`, `most` may cut each document to fewer tokens than would fit."""
        text, cuts = checks.text("query", query), checks.boolean("truncate", truncate)
        read = list(self.encoder.pairs(text, _texts("documents", documents), cuts, most))
        return self._request(read, 1, partial(_score, self.answers, self.settings.sigmoid))

    def _request(
        self, texts: list[PooledText], width: int, finish: Callable[[Sequence[float]], "array[float]"]
    ) -> PooledRequest:
        def new_job(text: PooledText) -> PooledJob:
            job = PooledJob(text, self.whole_texts, finish)
            job.adapter = self.adapter
            return job

        return PooledRequest(texts, width, new_job)


class Port(NamedTuple):
    """The hidden states at one depth: their width, and what takes them to Transformers' scale."""

    width: int
    scale: float


class HiddenJob(Job):
    """Collects every token's hidden state at one port. With `vocab_size`, the back end may leave out all the logits."""

    def __init__(self, tokens: Sequence[int], index: int, port: Port, vocab_size: int) -> None:
        import numpy as np

        super().__init__(tokens, 0, len(tokens))
        self.cacheable, self.raw = 0, True
        self.rows: Logits = np.empty((len(tokens), port.width), np.float32)
        self._index, self._scale, self._shortlist = index, port.scale, bytes(4 * -(-vocab_size // 32))
        self._through = 0

    def describe(self, work: Work) -> None:
        super().describe(work)
        self._through, work.shortlist = work.start + work.count, self._shortlist
        work.extras = work.extras or Extras()
        work.extras.tap = self._index
        work.extras.tapped = (
            self.rows[self._through - work.wanted : self._through].data.cast("B") if work.wanted else None
        )

    def accept(self, outcome: Outcome, seconds: float) -> None:
        self.first_wanted = max(self.first_wanted, self._through)
        if self.first_wanted == self.end:
            self.rows *= self._scale
            if not -math.inf < self.rows.min() <= self.rows.max() < math.inf:
                raise _not_finite()
            self.done = True
