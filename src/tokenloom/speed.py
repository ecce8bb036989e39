"""Measures a model's speed through the same calls that users make."""

import random
import statistics
import time
from dataclasses import dataclass

from tokenloom.backends.cpu.peaks import read_bandwidth
from tokenloom.backends.cpu.runtime import Runtime
from tokenloom.errors import ArgumentError
from tokenloom.model import Model


@dataclass(frozen=True)
class Speed:
    """Rates are medians, in tokens a second. Bandwidths are in bytes a second."""

    prompt_tokens: int
    new_tokens: int
    prefill_rate: float
    decode_rate: float
    decode_bandwidth: float
    memory_bandwidth: float
    bandwidth_share: float


def measure(model: Model, prompt_tokens: int, new_tokens: int, repeats: int) -> Speed:
    """Times random prompts, and greedy decoding from a one-token prompt without speculation, after a warm-up."""
    vocab_size = model.info.vocab_size
    if repeats >= vocab_size:
        raise ArgumentError(f"repeats must be less than the vocabulary's {vocab_size} tokens")
    generator = random.Random()

    def rate(prompt: list[int], max_tokens: int, counted: int) -> float:
        start = time.perf_counter()
        usage = model.generate(prompt, max_tokens=max_tokens, temperature=0, ignore_eos=True, speculate=False).usage
        seconds = time.perf_counter() - start
        if usage.completion_tokens < max_tokens:
            raise ArgumentError(f"The window has room for {usage.completion_tokens} new tokens, not {max_tokens}")
        return counted / seconds

    # No two prompts start alike, so none is served from the cache.
    firsts = generator.sample(range(vocab_size), repeats + 1)
    prefill = [rate([t, *generator.choices(range(vocab_size), k=prompt_tokens - 1)], 1, prompt_tokens) for t in firsts]
    lengths = [min(8, new_tokens), *[new_tokens] * repeats]
    decode = [rate([first], length, length) for first, length in zip(firsts, lengths, strict=True)]

    decode_rate = statistics.median(decode[1:])
    used = decode_rate * model.info.decode_bytes
    bandwidth = read_bandwidth(Runtime(model.info.threads, model.info.kernels))
    return Speed(
        prompt_tokens, new_tokens, statistics.median(prefill[1:]), decode_rate, used, bandwidth, used / bandwidth
    )
