"""Pictures in a prompt, as the scheduler and the KV cache see them: runs of tokens whose rows come from elsewhere."""

import sys
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from tokenloom.backends import InsetRows


@dataclass(eq=False)
class Inset:
    """A picture, or one tile of it. `key` is a digest of all that its rows depend on."""

    span: range
    key: bytes
    compute: Callable[[str | None], Sequence[memoryview]]  # for a tenant
    columns: int = 0  # of its tokens, if their positions lie on a grid
    held_bytes: int = 0  # of the picture, counted with its first tile
    _rows: Sequence[memoryview] | None = None  # kept between the steps that share them

    def in_step(self, end: int, tenant: str | None) -> InsetRows:
        return InsetRows(self.span.start, len(self.span), partial(self._read, end, tenant))

    def _read(self, end: int, tenant: str | None) -> Sequence[memoryview]:
        rows = self._rows or self.compute(tenant)
        self._rows = rows if end < self.span.stop else None
        return rows


def next_after_one(insets: Sequence[Inset], start: int) -> int:
    """Returns where a step from `start` would reach a second inset. It stops there, so that others get their turns."""
    ahead = [inset.span.start for inset in insets if inset.span.stop > start]
    return ahead[1] if len(ahead) > 1 else sys.maxsize


def grid_positions(insets: Sequence[Inset], span: range) -> "array[int]":
    """Returns the time, row and column of each token of `span`. The text after a grid goes on from its longer side."""
    places, at, behind = array("i"), span.start, 0
    for inset in insets:
        first, columns = inset.span.start - behind, inset.columns
        for token in range(at, min(inset.span.stop, span.stop)):
            row, column = divmod(token - inset.span.start, columns)
            places.extend((token - behind,) * 3 if row < 0 else (first, first + row, first + column))
        at = max(at, inset.span.stop)
        behind += len(inset.span) - max(len(inset.span) // columns, columns)
    places.extend(token - behind for token in range(at, span.stop) for _ in range(3))
    return places
