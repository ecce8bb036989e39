"""The likelihoods of many continuations."""

import math
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from tokenloom.model import Model, pipeline_of

Pair: TypeAlias = tuple[list[int], list[int]]  # a context and its continuation


def likelihoods(model: Model, pairs: Sequence[Pair]) -> Iterator[tuple[int, tuple[float, bool]]]:
    """Yields, in any order, each pair's index, its log-probability, and whether greedy decoding would give it."""
    pipeline = pipeline_of(model)
    jobs = [pipeline.prepare_ids_score(context + continuation, len(context), 1) for context, continuation in pairs]
    for done in pipeline.run_scores(jobs):
        for index in done:
            tokens, jobs[index].scores = jobs[index].scores, []
            greedy = all(token.top[0].id == token.id for token in tokens)
            yield index, (math.fsum(token.logprob for token in tokens), greedy)
