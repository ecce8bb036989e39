"""Whether a model fits its devices, and how much is left for the cache."""

import bisect
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tokenloom import _native
from tokenloom.backends.devices import is_gpu
from tokenloom.backends.stages import PAGE_TOKENS, Stage
from tokenloom.errors import ArgumentError, OutOfMemoryError
from tokenloom.inputs import checks
from tokenloom.inputs.sizes import format_bytes
from tokenloom.system import address_space, host

_RESERVED_TOKENS = 8192
_CHUNK_TOKENS = 256  # of a prompt, which pass through window pages in one step
_AMPLE_BYTES = 256 * 2**20
_AMPLE_SEQUENCES = 16
_MOST_SEQUENCES = 64  # that are given states or whole windows


class CacheSize(NamedTuple):
    pages: int
    window_pages: int
    states: int

    def bytes_in(self, holder: "Stage | DeviceMemory") -> int:
        paged = self.pages * holder.page_bytes + self.window_pages * holder.window_page_bytes
        return paged + self.states * holder.state_bytes


@dataclass(frozen=True)
class DeviceMemory:
    """One device's memory, and its share of each page, window page and recurrent state."""

    device: str
    available: int
    taken: int  # by weights and activations
    page_bytes: int
    advice: str  # ends the error if memory is short
    window: int = 0
    window_page_bytes: int = 0
    state_bytes: int = 0
    kind: str = "memory"

    @property
    def spare(self) -> int:
        return self.available - self.taken

    @property
    def name(self) -> str:
        return f"{self.device}'s memory" if is_gpu(self.device) else self.kind


def within_address_space(pool: DeviceMemory, mapped_bytes: int) -> DeviceMemory:
    """Returns the CPU's pool as `ulimit -v` leaves it, if that is tighter. There, weights in a file count too."""
    if is_gpu(pool.device) or address_space.limit() is None:
        return pool
    limited = replace(
        pool,
        available=host.free_address_space(),
        taken=pool.taken + mapped_bytes + address_space.headroom(),
        advice=f"{address_space.advice()}. While a model loads, both its files and its weights count",
        kind="address space",
    )
    return limited if limited.spare < pool.spare else pool


def should_map(weight_bytes: int, available: int, working_bytes: int, needs_room: bool = False) -> bool:
    """Whether native weights go in a file: by default, when they would leave too little memory for the cache."""
    asked = os.environ.get("TOKENLOOM_WEIGHTS") or "auto"
    if checks.one_of("TOKENLOOM_WEIGHTS", asked, ("auto", "file", "memory")) != "auto":
        return asked == "file"
    if needs_room or available <= working_bytes or weight_bytes <= 0.9 * (available - working_bytes):
        return False
    if weight_bytes > 0.9 * (host.free_address_space() - working_bytes):  # a file would need just as much of that
        return False
    warnings.warn(
        f"The weights take {format_bytes(weight_bytes)} and {format_bytes(available)} of memory is available, so they "
        "are read from a file, which can be much slower. `tokenloom cache` shows it",
        stacklevel=6,
    )
    return True


def _pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def _largest(fits: Callable[[int], bool]) -> int:
    return bisect.bisect_left(range(1, _native.MAX_SIZE + 1), True, key=lambda scale: not fits(scale))


class _CacheSizer:
    """The sizes that a cache can have. At scale n it holds a text of n pages.

    Window pages and states come first as far as one sequence needs them. Beyond that, each kind gets half as many
    bytes as the pages do, for more sequences and for snapshots.
    """

    def __init__(
        self, holders: Sequence[Stage | DeviceMemory], context_length: int, reserved_tokens: int = _RESERVED_TOKENS
    ) -> None:
        self._holders = holders
        self._reserved_tokens = reserved_tokens
        self._context_length = context_length
        self._window_pages = _pages_for(max(each.window for each in holders) + _CHUNK_TOKENS) + 1  # for one sequence
        self._page_bytes = sum(each.page_bytes for each in holders)
        self._window_page_bytes = sum(each.window_page_bytes for each in holders)
        self._state_bytes = sum(each.state_bytes for each in holders)

    def size(self, scale: int) -> CacheSize:
        half = scale * (self._page_bytes or self._window_page_bytes or self._state_bytes) // 2
        pages, window_pages, states = scale, 0, 0
        if self._window_page_bytes:
            window_pages = scale
            if self._page_bytes:
                shared = 2 * self._window_pages + half // self._window_page_bytes
                window_pages = min(scale, shared, _MOST_SEQUENCES * self._window_pages)
        if self._state_bytes:
            # Two for each sequence, and one over so that a start that they share can stay.
            states = max(2 * min((half // self._state_bytes + 1) // 2, _MOST_SEQUENCES) + 1, 2)
        if not self._page_bytes:  # they cost nothing, and only say which prefixes are known
            sequences = max(window_pages // self._window_pages, states, 4)
            pages = min(max(scale, sequences * _pages_for(self._context_length)), _native.MAX_SIZE)
        return CacheSize(pages, window_pages, states)

    def bytes(self, scale: int) -> int:
        return sum(map(self.size(scale).bytes_in, self._holders))

    def within(self, budget: int, holder: DeviceMemory | None = None) -> int:
        """Returns the largest scale whose cache fits `budget`, on one device or on all together. It may be 0."""
        return _largest(lambda scale: (self.size(scale).bytes_in(holder) if holder else self.bytes(scale)) <= budget)

    def _scale_for(self, tokens: int, sequences: int) -> int:
        pages = _pages_for(tokens)
        return sequences * (pages if self._page_bytes else min(pages, 2 * self._window_pages))

    @property
    def reserved(self) -> int:
        return self._scale_for(min(self._context_length, self._reserved_tokens), 1)

    @property
    def ample(self) -> int:
        scale = max(self._scale_for(self._context_length, 4), self.within(_AMPLE_BYTES))
        if self._state_bytes:
            scale = max(scale, _largest(lambda scale: self.size(scale).states < 2 * _AMPLE_SEQUENCES) + 1)
        return min(scale, _native.MAX_SIZE)


def reserved_size(model: Stage, context_length: int, cache_bytes: int | None) -> CacheSize:
    """Returns the cache that a GPU keeps room for as it is filled with layers: as asked, or for up to 8,192 tokens."""
    sizer = _CacheSizer([model], context_length)
    return sizer.size(sizer.within(cache_bytes) if cache_bytes else sizer.reserved)


def _short(pool: DeviceMemory, cache_bytes: int, message: str) -> OutOfMemoryError:
    error = OutOfMemoryError(message)
    error.missing = pool.device, cache_bytes - pool.spare
    return error


def check_fit(pool: DeviceMemory, cache_bytes: int = 0) -> None:
    if pool.spare < cache_bytes:
        raise _short(
            pool,
            cache_bytes,
            f"This model needs {format_bytes(pool.taken + cache_bytes)} of {pool.name}, but only "
            f"{format_bytes(pool.available)} is available. {pool.advice}",
        )


def cache_beside_others(pools: Sequence[DeviceMemory], context_length: int, theirs: Mapping[str, int]) -> CacheSize:
    """Sizes a cache for a text of 8,192 tokens, or as long a one as if `theirs` were free too, or else refuses."""
    tokens = _RESERVED_TOKENS
    if theirs:
        alone = [replace(pool, available=pool.available + theirs.get(pool.device, 0)) for pool in pools]
        tokens = cache_size(alone, context_length, None).pages * PAGE_TOKENS
    sizer = _CacheSizer(pools, context_length, tokens)
    for pool in pools:
        check_fit(pool, sizer.size(sizer.reserved).bytes_in(pool))
    return cache_size(pools, context_length, None, tokens)


def check_cache_fits(pool: DeviceMemory, cache_bytes: int, share: int, split: bool = False) -> None:
    """Refuses a `cache_bytes` whose `share` on one device is more than the weights leave."""
    if share > pool.spare:
        there = f", of which {pool.device} would hold {format_bytes(share)}" if split else ""
        raise _short(
            pool,
            share,
            f"<opt:cache_bytes> is {format_bytes(cache_bytes)}{there}, but only {format_bytes(pool.spare)} of "
            f"{pool.name} is available beside the weights. Lower it, or leave it unset",
        )


def cache_size(
    pools: Sequence[DeviceMemory], context_length: int, cache_bytes: int | None, reserved_tokens: int = _RESERVED_TOKENS
) -> CacheSize:
    """Sizes the KV cache: as asked, or by default four contexts or 256 MiB, whichever is more.

    By default it takes more than half of a device's spare memory only to hold one text of up to `reserved_tokens`.
    """
    sizer = _CacheSizer(pools, context_length, reserved_tokens)
    for pool in pools:
        check_fit(pool, sizer.size(1).bytes_in(pool))
    pools = [pool for pool in pools if sizer.size(1).bytes_in(pool)]
    if cache_bytes is None:
        scale = sizer.ample
        for pool in pools:
            half = max(sizer.within(pool.spare // 2, pool), sizer.reserved)
            scale = min(scale, sizer.within(pool.spare, pool), half)
        return sizer.size(scale)
    if cache_bytes < sizer.bytes(1):
        raise ArgumentError(
            f"<opt:cache_bytes> is {cache_bytes}, but this model needs at least {sizer.bytes(1)} for one page of "
            f"{PAGE_TOKENS} tokens"
        )
    size = sizer.size(sizer.within(cache_bytes))
    for pool in pools:
        check_cache_fits(pool, cache_bytes, size.bytes_in(pool), split=len(pools) > 1)
    return size
