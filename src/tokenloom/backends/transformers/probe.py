"""Finds out which short cuts a model takes correctly, by trying each on a few tokens against one uncached pass."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tokenloom.backends import not_finite
from tokenloom.backends.torch.guard import is_out_of_memory
from tokenloom.backends.transformers import caches
from tokenloom.backends.transformers.caller import Caller
from tokenloom.backends.transformers.config import NOT_CAUSAL
from tokenloom.errors import CheckpointError

_LENGTH, _HEAD = 12, 7
_ROUNDING = {torch.float32: 3e-4, torch.float16: 0.05, torch.bfloat16: 0.15}  # a larger error is a fault


@dataclass(frozen=True)
class Traits:
    """A sequence's cache takes at most `fixed_bytes`, and `token_bytes` for each token."""

    caller: Caller
    chunks: bool = False  # several tokens can follow those in a cache
    plain: bool = False  # a cache can be cropped and shared
    batches: bool = False
    token_bytes: int = 0
    fixed_bytes: int = 0


def _distance(found: Tensor, expected: Tensor) -> float:
    """As a share of the logits' spread."""
    return float(((found - expected).square().mean(1).sqrt() / expected.std(1).clamp(min=1e-20)).mean())


def _error(attempt: Callable[[], Tensor], expected: Tensor) -> float:
    try:
        return _distance(attempt(), expected)
    except Exception as error:  # a model refuses in any way at all
        if isinstance(error, MemoryError) or is_out_of_memory(error):
            raise
        return math.inf


class _Probe:
    def __init__(self, caller: Caller, length: int) -> None:
        draw = random.Random(0)
        self.tokens, self.others = ([draw.randrange(caller.vocab_size) for _ in range(length)] for _ in range(2))
        self.uncached = replace(caller, cache_name=None, positions=False)
        self.whole = self.in_one(self.uncached, self.tokens)

    def in_one(self, caller: Caller, tokens: Sequence[int]) -> Tensor:
        return caller.run(tokens, 0, None, len(tokens))[0]

    def cache(self, caller: Caller, length: int) -> Any:
        return caller.run(self.tokens[:length], 0, None, 0)[1]

    def in_pieces(self, caller: Caller, *ends: int) -> Tensor:
        """The rows after the head. Another sequence comes between, as a model may keep a state in its layers."""
        cache, rows = self.cache(caller, _HEAD), []
        caller.run(self.others[:2], 0, None, 0)
        for start, end in pairwise((_HEAD, *ends)):
            logits, cache = caller.run(self.tokens[start:end], start, cache, end - start)
            rows.append(logits)
        return torch.cat(rows)

    def after_cropping(self, caller: Caller) -> Tensor:
        cache = caller.run(self.tokens[:_HEAD] + self.others[_HEAD:], 0, None, 0)[1]
        return caller.run(self.tokens[_HEAD:], _HEAD, caches.cropped(cache, _HEAD), _LENGTH - _HEAD)[0]

    def together(self, caller: Caller, starts: list[int]) -> Tensor:
        own = [self.cache(caller, start) for start in starts]
        return caller.run_together([self.tokens[start] for start in starts], starts, own)[0]


def _with_cache(probe: _Probe, caller: Caller, rounding: float) -> Traits | None:
    tail = probe.whole[_HEAD:]
    noise = _error(lambda: probe.in_pieces(caller, *range(_HEAD + 1, _LENGTH + 1)), tail)
    if not noise <= rounding:
        return None
    allowed = min(3 * noise + rounding / 10, rounding)  # single tokens have shown how much this model rounds
    chunks = _error(lambda: probe.in_pieces(caller, _LENGTH - 2, _LENGTH), tail) <= allowed
    short, long = caches.size_of(probe.cache(caller, 2)), probe.cache(caller, _LENGTH)
    plain = chunks and caches.is_plain(long, _LENGTH) and _error(lambda: probe.after_cropping(caller), tail) <= allowed
    starts = [2, _LENGTH - 1]
    batches = plain and _error(lambda: probe.together(caller, starts), probe.whole[starts]) <= allowed
    token_bytes = max(-((short - caches.size_of(long)) // (_LENGTH - 2)), 0)
    return Traits(caller, chunks, plain, batches, token_bytes, max(caches.size_of(long) - _LENGTH * token_bytes, 0))


def find_traits(caller: Caller, window: int, origin: Path) -> Traits:
    """`window` is the model's own."""
    probe, rounding = _Probe(caller, min(window, _LENGTH)), _ROUNDING[caller.model.dtype]
    if probe.whole.shape != (len(probe.tokens), caller.vocab_size):
        raise CheckpointError(f"{origin} does not give one row of logits for each token, so it is no model of text")
    if not probe.whole.isfinite().all():
        raise not_finite()
    changed = probe.in_one(probe.uncached, probe.tokens[:_HEAD] + probe.others[_HEAD:])
    # An encoder changes every row. Rounding may change a few, by sending a token to another expert.
    if all(_distance(new[None], old[None]) > rounding for new, old in zip(changed[:_HEAD], probe.whole, strict=False)):
        raise CheckpointError(f"{origin} {NOT_CAUSAL}")
    if caller.cache_name and window >= _LENGTH:
        # Some models must be told their positions, and some do not count them from 0.
        for positions in (True, False) if caller.positions else (False,):
            for given_cache in (False, True):
                if traits := _with_cache(
                    probe, replace(caller, positions=positions, given_cache=given_cache), rounding
                ):
                    return traits
    return Traits(replace(caller, cache_name=None, positions=False))
