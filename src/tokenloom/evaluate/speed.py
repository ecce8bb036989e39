"""Measures a model's speed through the same calls that users make."""

import itertools
import random
import statistics
import time
from dataclasses import dataclass

from tokenloom.backends.cpu.peaks import read_bandwidth
from tokenloom.backends.cpu.runtime import Runtime, choose_isa
from tokenloom.backends.devices import is_gpu
from tokenloom.errors import ArgumentError
from tokenloom.model import Model
from tokenloom.options import NO_CHECKPOINT_RULES, Options


@dataclass(frozen=True)
class Speed:
    """A benchmark's results. Rates are medians in tokens a second, and bandwidths are in bytes a second.

    A model on several devices has no one memory to compare with, so its last two fields are None.
    """

    prompt_tokens: int
    new_tokens: int
    prefill_rate: float
    decode_rate: float
    decode_bandwidth: float
    memory_bandwidth: float | None
    bandwidth_share: float | None


class Stopwatch:
    """Measures median rates on random prompts, greedy and without speculation, each after an untimed warm-up."""

    def __init__(self, model: Model, repeats: int) -> None:
        self._model, self._repeats = model, repeats
        self._ids = range(model.info.vocab_size)
        if repeats >= len(self._ids):
            raise ArgumentError(f"<opt:repeats> must be less than the vocabulary's {len(self._ids)} tokens")
        self._random = random.Random()
        # No two prompts start alike until the vocabulary is used up, so none is served from the cache.
        self._firsts = itertools.cycle(self._random.sample(self._ids, len(self._ids)))

    def prefill_rate(self, tokens: int) -> float:
        seconds = [self._seconds(1, tokens, 1) for _ in range(self._repeats + 1)]
        return tokens / statistics.median(seconds[1:])

    def decode_rate(self, tokens: int, batch: int = 1) -> float:
        """The total rate of `batch` replies to one-token prompts."""
        compiles = self._model.info.backend != "native"  # and may do so again at any depth
        self._seconds(batch, 1, tokens if compiles else min(8, tokens))
        return batch * tokens / statistics.median(self._seconds(batch, 1, tokens) for _ in range(self._repeats))

    def _seconds(self, batch: int, prompt_tokens: int, new_tokens: int) -> float:
        prompts = [[next(self._firsts), *self._random.choices(self._ids, k=prompt_tokens - 1)] for _ in range(batch)]
        options: Options = {"max_tokens": new_tokens, "temperature": 0, "ignore_eos": True, "speculate": False}
        options = NO_CHECKPOINT_RULES | options
        model, start = self._model, time.perf_counter()
        replies = model.generate_many(prompts, **options) if batch > 1 else [model.generate(prompts[0], **options)]
        seconds = time.perf_counter() - start
        if (made := replies[0].usage.completion_tokens) < new_tokens:
            raise ArgumentError(f"The window has room for {made} new tokens, not {new_tokens}")
        return seconds


def memory_bandwidth(device: str, threads: int) -> float:
    if not is_gpu(device):
        return read_bandwidth(Runtime(threads, choose_isa()))
    from tokenloom.backends.torch.peaks import copy_bandwidth

    return copy_bandwidth(device)


def measure(model: Model, prompt_tokens: int, new_tokens: int, repeats: int) -> Speed:
    info, watch = model.info, Stopwatch(model, repeats)
    prefill_rate, decode_rate = watch.prefill_rate(prompt_tokens), watch.decode_rate(new_tokens)
    used = decode_rate * info.decode_bytes
    bandwidth = None if "+" in info.device else memory_bandwidth(info.device, info.threads)
    return Speed(prompt_tokens, new_tokens, prefill_rate, decode_rate, used, bandwidth, bandwidth and used / bandwidth)
