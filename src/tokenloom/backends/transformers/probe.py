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
from tokenloom.backends.transformers.config import NOT_CAUSAL
from tokenloom.backends.transformers.runner import ModelRunner
from tokenloom.errors import CheckpointError

_LENGTH, _HEAD = 12, 7
_ROUNDING = {torch.float32: 3e-4, torch.float16: 0.05, torch.bfloat16: 0.15}  # a larger error is a fault


@dataclass(frozen=True)
class Features:
    """What a model's cache can do. One sequence's takes at most `fixed_bytes`, and `token_bytes` for each token."""

    runner: ModelRunner
    chunks: bool = False  # several tokens can follow those in a cache
    plain: bool = False  # a cache can be cropped and shared
    batches: bool = False
    token_bytes: int = 0
    fixed_bytes: int = 0


def _distance(found: Tensor, expected: Tensor) -> float:
    """Returns the RMS difference between logits, as a share of their spread."""
    return float(((found - expected).square().mean(1).sqrt() / expected.std(1).clamp(min=1e-20)).mean())


def _error(attempt: Callable[[], Tensor], expected: Tensor) -> float:
    try:
        return _distance(attempt(), expected)
    except Exception as error:  # a model refuses in any way at all
        if isinstance(error, MemoryError) or is_out_of_memory(error):
            raise
        return math.inf


class _Probe:
    def __init__(self, runner: ModelRunner, length: int) -> None:
        draw = random.Random(0)
        self.tokens, self.others = ([draw.randrange(runner.vocab_size) for _ in range(length)] for _ in range(2))
        self.uncached = replace(runner, cache_name=None, positions=False)
        self.whole = self.in_one(self.tokens)

    def in_one(self, tokens: Sequence[int]) -> Tensor:
        return self.uncached.run(tokens, 0, None, len(tokens))[0]

    def cache(self, runner: ModelRunner, length: int) -> Any:
        return runner.run(self.tokens[:length], 0, None, 0)[1]

    def in_pieces(self, runner: ModelRunner, *ends: int) -> Tensor:
        """Returns the logits after a cached prefix. Another sequence runs between, as layers may keep a state."""
        cache, rows = self.cache(runner, _HEAD), []
        runner.run(self.others[:2], 0, None, 0)
        for start, end in pairwise((_HEAD, *ends)):
            logits, cache = runner.run(self.tokens[start:end], start, cache, end - start)
            rows.append(logits)
        return torch.cat(rows)

    def after_cropping(self, runner: ModelRunner) -> Tensor:
        cache = runner.run(self.tokens[:_HEAD] + self.others[_HEAD:], 0, None, 0)[1]
        return runner.run(self.tokens[_HEAD:], _HEAD, caches.cropped(cache, _HEAD), _LENGTH - _HEAD)[0]

    def together(self, runner: ModelRunner, starts: list[int]) -> Tensor:
        own = [self.cache(runner, start) for start in starts]
        return runner.run_together([self.tokens[start] for start in starts], starts, own)[0]


def _with_cache(probe: _Probe, runner: ModelRunner, rounding: float) -> Features | None:
    tail = probe.whole[_HEAD:]
    noise = _error(lambda: probe.in_pieces(runner, *range(_HEAD + 1, _LENGTH + 1)), tail)
    if not noise <= rounding:
        return None
    allowed = min(3 * noise + rounding / 10, rounding)  # single tokens have shown how much this model rounds
    chunks = _error(lambda: probe.in_pieces(runner, _LENGTH - 2, _LENGTH), tail) <= allowed
    short, long = caches.size_of(probe.cache(runner, 2)), probe.cache(runner, _LENGTH)
    plain = chunks and caches.is_plain(long, _LENGTH) and _error(lambda: probe.after_cropping(runner), tail) <= allowed
    starts = [2, _LENGTH - 1]
    batches = plain and _error(lambda: probe.together(runner, starts), probe.whole[starts]) <= allowed
    token_bytes = max(-((short - caches.size_of(long)) // (_LENGTH - 2)), 0)
    return Features(runner, chunks, plain, batches, token_bytes, max(caches.size_of(long) - _LENGTH * token_bytes, 0))


def find_features(runner: ModelRunner, window: int, origin: Path) -> Features:
    """Probes a model, whose own context window is `window`, and refuses one that is not causal."""
    probe, rounding = _Probe(runner, min(window, _LENGTH)), _ROUNDING[runner.model.dtype]
    if probe.whole.shape != (len(probe.tokens), runner.vocab_size):
        raise CheckpointError(f"{origin} does not give one row of logits for each token, so it is no model of text")
    if not probe.whole.isfinite().all():
        raise not_finite()
    changed = probe.in_one(probe.tokens[:_HEAD] + probe.others[_HEAD:])
    # An encoder changes every row. Rounding may change a few, by sending a token to another expert.
    if all(_distance(new[None], old[None]) > rounding for new, old in zip(changed[:_HEAD], probe.whole, strict=False)):
        raise CheckpointError(f"{origin} {NOT_CAUSAL}")
    if runner.cache_name and window >= _LENGTH:
        # Some models must be told their positions, and some do not count them from 0.
        for positions in (True, False) if runner.positions else (False,):
            for given_cache in (False, True):
                variant = replace(runner, positions=positions, given_cache=given_cache)
                if features := _with_cache(probe, variant, rounding):
                    return features
    return Features(probe.uncached)
