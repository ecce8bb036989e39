"""Qwen4's table of n-gram embeddings. It can outweigh the model, so it stays in its files, and steps read its rows."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from tokenloom.checkpoint.matrix import Matrix, rows_from


@dataclass(frozen=True, eq=False)
class NgramTable:
    """A token's embedding is one row for each head, side by side. The `shards` hold the rows in turn.

    Equally many heads hash its last 2, 3 and more tokens: each id times its multiplier, XORed as 64-bit integers,
    modulo the head's size, plus its offset. `end_id` stands for tokens before the text, and before an earlier `end_id`.
    """

    shards: tuple[Matrix, ...]
    multipliers: tuple[int, ...]
    sizes: tuple[int, ...]
    offsets: tuple[int, ...]
    end_id: int

    @property
    def width(self) -> int:
        return len(self.sizes) * self.shards[0].shape[1]

    @cached_property
    def _starts(self) -> list[int]:
        return list(accumulate((shard.shape[0] for shard in self.shards), initial=0))

    def rows_at(self, tokens: Sequence[int], position: int) -> Iterator[int]:
        heads, ended = len(self.sizes) // (len(self.multipliers) - 1), False
        mixed = tokens[position] * self.multipliers[0]
        for back, multiplier in enumerate(self.multipliers[1:], 1):
            ended = ended or back > position or tokens[position - back] == self.end_id
            mixed ^= (self.end_id if ended else tokens[position - back]) * multiplier
            signed = (mixed + 2**63) % 2**64 - 2**63
            yield from (signed % self.sizes[i] + self.offsets[i] for i in range((back - 1) * heads, back * heads))

    def gathered(self, spans: Iterable[tuple[Sequence[int], int, int]]) -> Matrix:
        """Returns every head's row for some tokens. A span is a text, a first position and a count."""
        places = ((tokens, at) for tokens, start, count in spans for at in range(start, start + count))
        rows = [row for place in places for row in self.rows_at(*place)]
        owners = [bisect_right(self._starts, row) - 1 for row in rows]
        return rows_from([(self.shards[i], row - self._starts[i]) for i, row in zip(owners, rows, strict=True)])
