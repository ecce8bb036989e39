"""RoPE frequencies and ALiBi slopes.

These use only correctly rounded arithmetic and the `Powers` that the back end supplies, so they do not vary by CPU.
"""

import math
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self, TypeAlias

from tokenloom.checkpoint.tensor import Tensor
from tokenloom.errors import CheckpointError

Powers: TypeAlias = Callable[[float, Sequence[float]], Sequence[float]]


class LongRope(NamedTuple):
    """LongRoPE's divisors for a context that is longer than the `original` one."""

    original: int
    longest: int
    divisors: tuple[float, ...]


@dataclass(frozen=True)
class Rope:
    """RoPE, which rotates elements i and i + dim / 2 together.

    Every frequency is divided by `factor`, unless `ramp` or `blended` is set. `ramp` is Llama 3's (original window,
    low, high): a frequency that turns fewer than `low` times in that window is divided, one that turns more than
    `high` times is kept, and those between are blended. `blended` is YaRN's: the same, between two indices.
    `divisors` then divide the frequencies one by one, as LongRoPE and GGUF store their scaling.
    """

    dim: int
    base: float
    factor: float = 1.0
    ramp: tuple[int, float, float] | None = None
    divisors: tuple[float, ...] | None = None
    blended: tuple[float, float] | None = None
    turning: int | None = None  # the frequencies after this many are zero
    gain: float = 1.0  # multiplies the cosines and sines
    long_rope: LongRope | None = None
    reach: int = 0  # the window that YaRN stretches the original one to

    def divided_by(self, stored: Tensor) -> Self:
        divisors = tuple(stored.floats())
        if not all(divisor >= 1e-3 for divisor in divisors):
            raise CheckpointError(f"{stored.file.path} is damaged: {stored.name!r} must be positive")
        return replace(self, divisors=divisors)

    def frequencies(self, powers: Powers) -> "array[float]":
        # Rounded to float32 where transformers rounds: at far positions the last bit of a frequency shows.
        exponents = array("f", [i / self.dim for i in range(0, self.dim, 2)])
        plain = array("f", [1 / power for power in array("f", powers(self.base, exponents))])
        divisors = self.divisors or [1] * len(plain)
        return array("f", [self._scaled(i, value) / divisors[i] for i, value in enumerate(plain)])

    def _scaled(self, index: int, frequency: float) -> float:
        if self.turning is not None and index >= self.turning:
            return 0.0
        kept = 0.0
        if self.blended:
            first, last = self.blended
            kept = 1 - min(max((index - first) / (last - first), 0), 1)
        if self.ramp:
            window, low, high = self.ramp
            kept = min(max((window * frequency / math.tau - low) / (high - low), 0), 1)
        return frequency * (kept + (1 - kept) / self.factor)


def alibi_slopes(heads: int, powers: Powers) -> "array[float]":
    whole = 1 << (heads.bit_length() - 1)
    exponents = [-8 * (i + 1) / whole for i in range(whole)] + [-4 * (2 * i + 1) / whole for i in range(heads - whole)]
    return array("f", powers(2.0, exponents))
