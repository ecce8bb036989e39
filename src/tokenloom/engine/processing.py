"""Draws the tokens of a job whose caller has a function of its own for the logits."""

import math
import reprlib
from array import array
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from tokenloom.backends import Choice, Sampling, Work
from tokenloom.backends.cpu.row_sampler import Row, RowSampler
from tokenloom.errors import GenerationError, literal


class Processing:
    """The function comes after the bans, bias and penalties, as in Transformers. What they rule out stays so."""

    def __init__(self, function: Callable[[Any, Any], Any], sampler: RowSampler, sampling: Sampling) -> None:
        self._function, self._sampler = function, sampler
        self._filters = replace(sampling, bias={}, repetition_penalty=1.0, presence_penalty=0.0, frequency_penalty=0.0)

    def choices(self, work: Work, logits: memoryview) -> Iterator[Choice]:
        """Yields a token for each wanted row. The function sees a row only once the last token has been taken."""
        rows, first = logits.cast("f"), work.start + work.count - work.wanted + 1
        width, mask_bytes = len(rows) // work.wanted, len(work.allowed or b"") // work.wanted
        for row in range(work.wanted):
            allowed = work.allowed[row * mask_bytes : (row + 1) * mask_bytes] if work.allowed else None
            yield self._choose(work, rows[row * width : (row + 1) * width], work.tokens[: first + row], allowed)

    def _choose(self, work: Work, logits: Row, tokens: "array[int]", allowed: bytes | None) -> Choice:
        assert work.sampling
        adjusted = np.empty(len(logits), np.float32)
        self._sampler.adjust(logits, tokens, work.sampling, allowed, adjusted.data)
        banned = adjusted == -math.inf
        processed = self._call(np.array(tokens, np.int64), adjusted)
        processed[banned] = -math.inf
        if not (peak := processed.max()) < math.inf:
            raise GenerationError("<opt:logits_processor> returned NaN or +inf", code="not_finite")
        if peak == -math.inf:
            raise GenerationError(
                "<opt:logits_processor>, with any bans and grammar, rules out every token", code="no_token_allowed"
            )
        drawn = self._sampler.draw(processed.data, tokens, self._filters, work.top)
        if work.top is None:
            return drawn
        return replace(self._sampler.score(logits, drawn.id, work.top), sampled_from=drawn.sampled_from)

    def _call(self, ids: Any, logits: Any) -> Any:
        try:
            result = self._function(ids, logits)
            processed = np.empty_like(logits)
            if np.shape(result) == logits.shape:
                with np.errstate(over="ignore"):
                    processed[:] = result
                return processed
        except Exception as error:
            raise GenerationError(f"<opt:logits_processor> raised {literal(repr(error)):.500}") from error
        found = f"the shape {tuple(result.shape)}" if hasattr(result, "shape") else literal(reprlib.repr(result))
        raise GenerationError(f"<opt:logits_processor> must return logits of the shape {logits.shape}, not {found}")
