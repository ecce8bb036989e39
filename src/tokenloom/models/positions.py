"""Rotary frequencies and ALiBi slopes.

These use only correctly rounded arithmetic and the `Powers` that the back end supplies, so they do not vary by CPU.
"""

import math
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeAlias

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.tensor import Tensor
from tokenloom.errors import CheckpointError

Powers: TypeAlias = Callable[[float, Sequence[float]], Sequence[float]]


@dataclass(frozen=True)
class Rotary:
    """Rotates elements i and i + dim / 2 together.

    Every frequency is divided by `factor`, unless `ramp` is set. It is Llama 3's (original window, low, high): a
    frequency that turns fewer than `low` times in that window is divided, one that turns more than `high` times is
    kept, and those between are blended. `divisors` is the same thing worked out, one for each frequency.
    """

    dim: int
    base: float
    factor: float = 1.0
    ramp: tuple[int, float, float] | None = None
    divisors: tuple[float, ...] | None = None

    def magnitude(self, powers: Powers) -> float:
        """What the cosines and sines are multiplied by."""
        return 1.0

    @classmethod
    def from_config(cls, config: Config, dim: int, context_length: int) -> Self:
        """Reads Transformers 4's `rope_theta` and `rope_scaling`, or 5's `rope_parameters`."""
        rope = config.section("rope_scaling") if config.get("rope_scaling") else config.section("rope_parameters")
        for source in (config, rope):
            if source.number("partial_rotary_factor", default=1) != 1:
                source.refuse("partial_rotary_factor", "1 in this family")
        if dim % 2:
            config.refuse("head_dim", "even")
        base = rope.number("rope_theta", default=config.number("rope_theta", default=10000, low=1), low=1)
        kind = rope.choice("rope_type", "type", among=("default", "linear", "llama3"), default="default")
        if kind == "default":
            return cls(dim, base)
        factor = rope.number("factor", low=1e-3)
        if kind == "linear":
            return cls(dim, base, factor)
        low, high = rope.number("low_freq_factor", default=1), rope.number("high_freq_factor", default=4)
        if high <= low:
            rope.refuse("high_freq_factor", "more than low_freq_factor")
        return cls(
            dim, base, factor, (rope.count("original_max_position_embeddings", default=context_length), low, high)
        )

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
        return array("f", [self._scaled(value) / divisor for value, divisor in zip(plain, divisors, strict=True)])

    def _scaled(self, frequency: float) -> float:
        kept = 0.0
        if self.ramp:
            window, low, high = self.ramp
            kept = min(max((window * frequency / math.tau - low) / (high - low), 0), 1)
        return frequency * (kept + (1 - kept) / self.factor)


def alibi_slopes(heads: int, powers: Powers) -> "array[float]":
    whole = 1 << (heads.bit_length() - 1)
    exponents = [-8 * (i + 1) / whole for i in range(whole)] + [-4 * (2 * i + 1) / whole for i in range(heads - whole)]
    return array("f", powers(2.0, exponents))
