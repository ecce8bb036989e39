"""Whether a model fits its devices, and how much is left for the cache."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

from tokenloom import _native, checks
from tokenloom.backends.devices import is_card
from tokenloom.errors import ArgumentError, OutOfMemoryError
from tokenloom.units import format_bytes

PAGE_TOKENS = _native.PAGE_TOKENS
_RESERVED_TOKENS = 8192


@dataclass(frozen=True)
class Pool:
    """One device's memory. `taken` is the weights in it and room to work. `way_out` is what to do if it is short."""

    device: str
    available: int
    taken: int
    page_bytes: int
    way_out: str

    @property
    def spare(self) -> int:
        return self.available - self.taken

    @property
    def name(self) -> str:
        return f"{self.device}'s memory" if is_card(self.device) else "memory"


def should_map(weight_bytes: int, available: int, working_bytes: int) -> bool:
    """Whether native weights go in a file: by default, when they would leave too little memory for the cache."""
    asked = os.environ.get("TOKENLOOM_WEIGHTS") or "auto"
    if checks.one_of("TOKENLOOM_WEIGHTS", asked, ("auto", "file", "memory")) != "auto":
        return asked == "file"
    if available <= working_bytes or weight_bytes <= 0.9 * (available - working_bytes):
        return False
    warnings.warn(
        f"The weights take {format_bytes(weight_bytes)} and {format_bytes(available)} of memory is available, so they "
        "are read from a file, which can be much slower. `tokenloom cache` shows it",
        stacklevel=5,
    )
    return True


def reserved_pages(page_bytes: int, context_length: int, cache_bytes: int | None) -> int:
    """The cache that a GPU keeps room for when it is filled with layers: as asked, or a window of up to 8,192."""
    return cache_bytes // page_bytes if cache_bytes else -(-min(context_length, _RESERVED_TOKENS) // PAGE_TOKENS)


def page_count(pools: Sequence[Pool], context_length: int, cache_bytes: int | None) -> int:
    """By default four windows or 256 MiB, whichever is more, but no more than half of any device's spare memory."""
    for pool in pools:
        if pool.spare < pool.page_bytes:
            raise OutOfMemoryError(
                f"This model needs {format_bytes(pool.taken + pool.page_bytes)} of {pool.name}, but only "
                f"{format_bytes(pool.available)} is available. {pool.way_out}"
            )
    pools = [pool for pool in pools if pool.page_bytes]
    page_bytes = sum(pool.page_bytes for pool in pools)
    if cache_bytes is None:
        pages = max(4 * -(-context_length // PAGE_TOKENS), 256 * 2**20 // page_bytes)
        for pool in pools:
            room = pool.spare // pool.page_bytes
            least = reserved_pages(page_bytes, context_length, None) if is_card(pool.device) else 1
            pages = min(pages, room, max(room // 2, least))
        return min(pages, _native.MAX_SIZE)
    if cache_bytes < page_bytes:
        raise ArgumentError(
            f"cache_bytes is {cache_bytes}, but this model needs at least {page_bytes} for one page of "
            f"{PAGE_TOKENS} tokens"
        )
    for pool in pools:
        if (share := cache_bytes // page_bytes * pool.page_bytes) > pool.spare:
            there = f", of which {pool.device} would hold {format_bytes(share)}" if len(pools) > 1 else ""
            raise OutOfMemoryError(
                f"cache_bytes is {format_bytes(cache_bytes)}{there}, but only {format_bytes(pool.spare)} of "
                f"{pool.name} is available beside the weights. Lower it, or leave it unset"
            )
    return min(cache_bytes // page_bytes, _native.MAX_SIZE)
