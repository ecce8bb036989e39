"""The page table for a back end that keeps each sequence's state whole."""

from collections.abc import Sequence

from tokenloom.backends import Limits, States
from tokenloom.engine.cache.pages import Lease, PageTable


class PrivatePages(PageTable):
    """Pages only count memory, and are never shared. The back end says how much of a prefix it can resume."""

    def __init__(self, limits: Limits, states: States) -> None:
        super().__init__(limits.pages, limits.page_tokens, lambda source, target: None)
        self._states = states
        self._vacant = states.most
        states.clear()

    def open(self, prefix: Sequence[int], length: int, spare: int) -> tuple[Lease, int] | None:
        if not self._vacant or self.pages_for(length) + spare > self.available:
            return None
        self._vacant -= 1
        lease = Lease()
        super().grow(lease, length)
        resumed = self._states.open(lease.pages[0], prefix)
        self._states.trim(self.available, self._vacant)
        return lease, resumed

    def grow(self, lease: Lease, length: int, spare: int = 0) -> bool:
        grown = super().grow(lease, length, spare)
        self._states.trim(self.available, self._vacant)
        return grown

    def share(self, lease: Lease, tokens: Sequence[int], computed: int) -> None:
        pass

    def close(self, lease: Lease, tokens: Sequence[int], computed: int) -> None:
        self._vacant += 1
        self._states.close(lease.pages[0])
        super().close(lease, tokens, 0)
        self._states.trim(self.available, self._vacant)
