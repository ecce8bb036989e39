"""A model's perplexity on a text, and its distance from another model."""

import math
from array import array
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import NoReturn, TypeAlias

from tokenloom.errors import ArgumentError, GenerationError, errors_within
from tokenloom.evaluate import DEFAULT_WINDOW
from tokenloom.evaluate.windows import WindowSpan, first_tokens, halves, sliding, start_token
from tokenloom.inputs import checks
from tokenloom.model import Model, pipeline_of
from tokenloom.options import Array
from tokenloom.results import Progress
from tokenloom.text.compatibility import check_vocabulary

_Window: TypeAlias = tuple[list[int], int]  # its tokens, and the index of the first to score

_LARGEST_LOSS = 700  # its exponential is near the largest float


@dataclass(frozen=True, slots=True)
class Perplexity:
    """The result of scoring `tokens` tokens. Each `_error` is a standard error, or None if the text is too short.

    The fields from `reference_perplexity` on are set when there is a model to compare against.
    """

    perplexity: float
    perplexity_error: float | None
    tokens: int
    windows: int
    context_length: int
    stride: int
    reference_perplexity: float | None = None
    perplexity_ratio: float | None = None
    perplexity_ratio_error: float | None = None
    mean_kl: float | None = None
    mean_kl_error: float | None = None
    p99_kl: float | None = None
    top_agreement: float | None = None
    top_agreement_error: float | None = None


def perplexity(
    model: Model,
    text: str | Sequence[int] | Array,
    *,
    context_length: int | None = None,
    stride: int | None = None,
    max_tokens: int | None = None,
    second_halves: bool = False,
    against: Model | None = None,
    progress: Progress | None = None,
    **unknown: NoReturn,
) -> Perplexity:
    """Scores a text or its token ids in windows. docs/evaluate.md describes the options."""
    checks.known_names(unknown, perplexity.__kwdefaults__ or {})
    if not isinstance(model, Model):
        checks.refuse("model", model, "a Model from tokenloom.load")
    if not isinstance(against, Model | None):
        checks.refuse("against", against, "a Model from tokenloom.load")
    if progress is not None and not callable(progress):
        checks.refuse("progress", progress, "a function of (task, done, total)")
    check_options(context_length, stride, max_tokens, second_halves)
    length = _window_length(context_length, model, against)
    stride = length if stride is None else checks.integer("stride", stride, 1, length)
    if against is not None:
        own, other = pipeline_of(model), pipeline_of(against)
        with errors_within("<opt:against>"):
            check_vocabulary(other.codec, other.info.vocab_size, own.codec, own.info.vocab_size)
    ids = first_tokens(model, text, None if max_tokens is None else int(max_tokens))
    spans = halves(ids, length) if second_halves else sliding(ids, length, stride)
    windows = _windows(ids, spans, start_token(model) if second_halves else [], progress)
    if against is None:
        return _alone(model, windows, length, stride)
    with errors_within("<opt:against>"):
        checks.token_ids("the text", ids, against.info.vocab_size)
    return _compared(model, against, windows, length, stride)


def check_options(context_length: object, stride: object, max_tokens: object, second_halves: object) -> None:
    """Checks the options as far as that can be done before a model is loaded."""
    if checks.boolean("second_halves", second_halves) and stride is not None:
        raise ArgumentError(
            "<opt:second_halves> puts its windows side by side, so it takes no <opt:stride>. Set one of the two"
        )
    if context_length is not None:
        context_length = checks.integer("context_length", context_length, 3 if second_halves else 2)
    if stride is not None:
        checks.integer("stride", stride, 1, context_length)
    if max_tokens is not None:
        checks.integer("max_tokens", max_tokens, 2)


def _window_length(asked: int | None, model: Model, against: Model | None) -> int:
    models = {"the model": model} | ({} if against is None else {"the model to compare against": against})
    if asked is None:
        asked = max(3, min(DEFAULT_WINDOW, *(each.info.context_length for each in models.values())))
    for name, each in models.items():
        if asked > (most := each.info.usable_context_length):
            option = "<opt:context_length>, if it allows" if most == each.info.context_length else "<opt:cache_bytes>"
            raise ArgumentError(
                f"A window has {asked} tokens, but {name} takes {most}. "
                f"Lower <opt:context_length>, or load the model with a larger {option}"
            )
    return int(asked)


def _windows(ids: list[int], spans: list[WindowSpan], bos: list[int], progress: Progress | None) -> Iterator[_Window]:
    """Yields each window, with `bos` written over its start, and reports progress."""
    report, total = progress or (lambda task, done, total: None), len(spans)
    for done, (start, first, end) in enumerate(spans):
        report("Scoring windows", done, total)
        yield bos + ids[start + len(bos) : end], first - start
    report("Scoring windows", total, total)


def _alone(model: Model, windows: Iterator[_Window], length: int, stride: int) -> Perplexity:
    from tokenloom.evaluate.statistics import mean_and_error

    pipeline, losses = pipeline_of(model), []
    for window in windows:
        job = pipeline.prepare_ids_score(*window, top=0)
        job.cacheable = 0  # or a long text would grow the cache
        pipeline.run([job])
        losses.append(array("d", (-token.logprob for token in job.scores)))
    return Perplexity(*_exponential(*mean_and_error(losses)), sum(map(len, losses)), len(losses), length, stride)


def _compared(model: Model, against: Model, windows: Iterator[_Window], length: int, stride: int) -> Perplexity:
    from tokenloom.evaluate.statistics import compare, mean_and_error, percentile

    found = []
    for ids, first in windows:
        own, reference = (pipeline_of(each).logit_rows(ids, first) for each in (model, against))
        with closing(own), closing(reference):
            found.append(compare(own, reference, ids[first:]))
    losses, reference_losses, kl, agreed = ([window[row] for window in found] for row in range(4))
    return Perplexity(
        *_exponential(*mean_and_error(losses)),
        sum(map(len, losses)),
        len(losses),
        length,
        stride,
        _exponential(*mean_and_error(reference_losses))[0],
        *_exponential(*mean_and_error([window[0] - window[1] for window in found])),
        *mean_and_error(kl),
        percentile(kl, 99),
        *mean_and_error(agreed),
    )


def _exponential(loss: float, error: float | None) -> tuple[float, float | None]:
    if not loss < _LARGEST_LOSS:
        raise GenerationError(
            f"The perplexity is too large to state: the mean loss is {loss:.4g}. The weights may be damaged"
        )
    return math.exp(loss), None if error is None else math.exp(loss) * error
