"""RoPE frequencies, ALiBi slopes and biases by distance.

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

    A picture's tokens have a place in time, a row and a column, and `axes` says which of the three each frequency goes
    by. If `axial`, the second half of the frequencies repeats the first.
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
    axes: tuple[int, ...] | None = None
    axial: bool = False
    two_rotations: bool = False  # each half of a head is rotated on its own

    def with_sections(self, sections: Sequence[float]) -> Self:
        """Qwen's M-RoPE: the frequencies take the axes in turn, until the rows and columns have their `sections`."""
        return replace(self, axes=tuple(i % 3 if i < 3 * sections[i % 3] else 0 for i in range(self.dim // 2)))

    def divided_by(self, stored: Tensor) -> Self:
        divisors = tuple(stored.floats())
        if not all(divisor >= 1e-3 for divisor in divisors):
            raise CheckpointError(f"{stored.file.path} is damaged: {stored.name!r} must be positive")
        return replace(self, divisors=divisors)

    def frequencies(self, powers: Powers) -> "array[float]":
        if self.axial:
            return Rope(self.dim // 2, self.base).frequencies(powers) * 2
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


@dataclass(frozen=True)
class DistanceBias:
    """MPNet's bias of a score: a row of `table`, [32 buckets, heads], by the key's distance from the query.

    Each direction has 8 buckets for the nearest keys, and 8 more that widen by a factor of the root of 2.
    """

    table: Tensor

    def by_head(self, reach: int) -> "array[float]":
        """Returns [heads, 2 * reach], for the distances from `-reach` on."""
        stored, heads = self.table.floats(), self.table.shape[1]
        near = (abs(n) if abs(n) < 8 else min((n * n).bit_length() + 1, 15) for n in range(-reach, reach))
        buckets = [bucket + 16 * (at > reach) for at, bucket in enumerate(near)]
        return array("f", [stored[bucket * heads + head] for head in range(heads) for bucket in buckets])


def alibi_slopes(heads: int, powers: Powers) -> "array[float]":
    whole = 1 << (heads.bit_length() - 1)
    exponents = [-8 * (i + 1) / whole for i in range(whole)] + [-4 * (2 * i + 1) / whole for i in range(heads - whole)]
    return array("f", powers(2.0, exponents))
