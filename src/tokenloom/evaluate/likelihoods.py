"""The likelihoods of many continuations, ordered so that the cache computes what they share once."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import TypeAlias

from tokenloom.model import Model, pipeline_of

Pair: TypeAlias = tuple[list[int], list[int]]  # a context and its continuation

_BATCH_TOKENS = 8192


def likelihoods(model: Model, pairs: Sequence[Pair]) -> Iterator[tuple[int, tuple[float, bool]]]:
    """Yields, in any order, each pair's index, its log-probability, and whether greedy decoding would give it.

    Running sequences share only whole pages. So a context's first continuation runs to its end before the others start,
    and they find all of the context in the cache.
    """
    pipeline = pipeline_of(model)
    for groups in _batches(pairs, min(_BATCH_TOKENS, pipeline.engine.limits.longest_text // 2)):
        for indices in ([group[0] for group in groups], [index for group in groups for index in group[1:]]):
            texts = [(pairs[index][0] + pairs[index][1], len(pairs[index][0])) for index in indices]
            for index, tokens in zip(indices, pipeline.score_many(texts, top=1, cache=True), strict=True):
                greedy = all(token.top[0].id == token.id for token in tokens)
                yield index, (math.fsum(token.logprob for token in tokens), greedy)


def _batches(pairs: Sequence[Pair], budget: int) -> Iterator[list[list[int]]]:
    """Groups the pairs' indices by context, in batches that the cache can hold. Like prefixes sort together."""
    batch: list[list[int]] = []
    size = 0
    for context, members in groupby(sorted(range(len(pairs)), key=pairs.__getitem__), lambda index: pairs[index][0]):
        group = list(members)
        tokens = len(context) + sum(len(pairs[index][1]) for index in group)
        if batch and size + tokens > budget:
            yield batch
            batch, size = [], 0
        batch.append(group)
        size += tokens
    if batch:
        yield batch
