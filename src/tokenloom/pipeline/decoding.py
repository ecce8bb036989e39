"""Turns a request's options into the engine's rules for drawing tokens."""

import math
from collections.abc import Callable, Set
from functools import partial
from typing import TypeAlias

from tokenloom.backends import Sampling
from tokenloom.backends.cpu.row_sampler import RowSampler
from tokenloom.engine.bans import Bans
from tokenloom.engine.generation import Decoding
from tokenloom.grammar.constraint import Constraint
from tokenloom.options import ResolvedOptions
from tokenloom.results import ModelInfo

Constrain: TypeAlias = Callable[[Set[int], Set[int]], Constraint]  # from the end tokens, and those never to force


def plan_decoding(
    options: ResolvedOptions,
    prompt_tokens: int,
    info: ModelInfo,
    end_ids: Set[int],
    constrain: Constrain | None,
    sampler: Callable[[], RowSampler],
) -> Decoding:
    """Turns a request's options into a `Decoding`. `end_ids` are the model's own end tokens."""
    room = info.usable_context_length - prompt_tokens
    end_ids = {*options.stop_ids, *(() if options.ignore_eos else end_ids)}
    # As in Transformers, a lone end token is no bad word. Other lone tokens are biases, which drafts see too.
    lone = {word[0] for word in options.bad_words_ids if len(word) == 1} - end_ids
    bias = {**options.logit_bias, **dict.fromkeys(lone, -math.inf)}
    words, ngram = [word for word in options.bad_words_ids if len(word) > 1], options.no_repeat_ngram_size
    banned = {id for id, value in bias.items() if value == -math.inf} | {word[-1] for word in words}
    sampling = Sampling(
        seed=options.seed,
        prompt_tokens=prompt_tokens,
        temperature=options.temperature,
        top_k=options.top_k,
        top_p=options.top_p,
        min_p=options.min_p,
        repetition_penalty=options.repetition_penalty,
        presence_penalty=options.presence_penalty,
        frequency_penalty=options.frequency_penalty,
        bias=bias,
    )
    processing = None
    if options.logits_processor is not None:
        from tokenloom.engine.processing import Processing  # it needs NumPy

        processing = Processing(options.logits_processor, sampler(), sampling)
    return Decoding(
        sampling,
        info.vocab_size,
        options.min_tokens,
        room if options.max_tokens is None else min(room, options.max_tokens),
        end_ids,
        options.logprobs,
        options.speculate,
        Bans(ngram, words, info.vocab_size) if words or ngram else None,
        partial(constrain, end_ids, banned) if constrain else None,
        processing,
    )
