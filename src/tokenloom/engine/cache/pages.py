"""Who holds which cache page, and which token prefixes the pages stand for."""

import bisect
import heapq
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from operator import attrgetter

_TOKENS = attrgetter("tokens")
_KEPT_IDLE_PAGES = 512


@dataclass(eq=False, slots=True)
class _Node:
    """A page that others may use. Its tokens follow its parent's. Only a leaf can be less than full."""

    page: int
    tokens: tuple[int, ...]
    parent: "_Node | None"
    children: list["_Node"] = field(default_factory=list)  # sorted by their tokens
    holders: int = 0

    def place_of(self, tokens: tuple[int, ...]) -> int:
        return bisect.bisect_left(self.children, tokens, key=_TOKENS)

    def closest_child(self, tokens: tuple[int, ...]) -> "tuple[int, _Node]":
        """The child that starts with most of `tokens`, and how many. In sorted order it is a neighbour."""
        place = self.place_of(tokens)
        if place < len(self.children) and self.children[place].tokens == tokens:
            return len(tokens), self.children[place]
        best = 0, self
        for child in self.children[max(0, place - 1) : place + 1]:
            common = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(tokens, child.tokens, strict=False)))
            if common > best[0]:
                best = common, child
        return best


@dataclass(eq=False, slots=True)
class Lease:
    """A sequence's pages. The first `len(shared)` are full and shared; it alone may write to the rest."""

    pages: "array[int]" = field(default_factory=lambda: array("i"))
    shared: list[_Node] = field(default_factory=list)


class PageTable:
    """Every page is free, idle (kept for its prefix until the space is needed) or held by leases."""

    def __init__(self, pages: int, page_tokens: int, copy_page: Callable[[int, int], None]) -> None:
        self.pages = pages
        self._page_tokens = page_tokens
        self._copy_page = copy_page
        self.evict_early = False  # whether idle pages go before the cache grows, once they outnumber those in use
        self._root = _Node(-1, (), None)
        # Low pages go first and untouched ones last, so the cache takes no more memory than it has needed.
        self._returned: list[int] = []
        self._untouched = 0
        # Oldest first. A page goes idle no later than its parent, so the oldest is always a leaf.
        self._idle: dict[_Node, None] = {}

    @property
    def available(self) -> int:
        return self.pages - self._untouched + len(self._returned) + len(self._idle)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self._page_tokens)

    def _take(self) -> int:
        if self._returned:
            return heapq.heappop(self._returned)
        enough = self.evict_early and len(self._idle) > max(self._untouched // 2, _KEPT_IDLE_PAGES)
        if self._untouched < self.pages and not enough:
            self._untouched += 1
            return self._untouched - 1
        return self._evict(next(iter(self._idle)))

    def _evict(self, node: _Node) -> int:
        del self._idle[node]
        assert node.parent is not None
        assert not node.children
        del node.parent.children[node.parent.place_of(node.tokens)]
        return node.page

    def _hold(self, node: _Node) -> None:
        node.holders += 1
        self._idle.pop(node, None)

    def _find(self, prefix: Sequence[int]) -> tuple[list[_Node], int, _Node]:
        """The full pages that `prefix` starts with, then how many more of its tokens are in which page."""
        path: list[_Node] = []
        while True:
            start = len(path) * self._page_tokens
            parent = path[-1] if path else self._root
            common, child = parent.closest_child(tuple(prefix[start : start + self._page_tokens]))
            if common < self._page_tokens:
                return path, common, child
            path.append(child)

    def known(self, prefix: Sequence[int]) -> int:
        """How much of `prefix` the pages hold."""
        path, common, _ = self._find(prefix)
        return len(path) * self._page_tokens + common

    def open(self, prefix: Sequence[int], length: int, spare: int) -> tuple[Lease, int] | None:
        """Pages for `length` tokens, and how much of `prefix` they already hold. None unless `spare` pages are left."""
        path, common, child = self._find(prefix)
        if self.pages_for(length) - sum(node.holders > 0 for node in path) + spare > self.available:
            return None
        for node in path:
            self._hold(node)
        lease = Lease(array("i", [node.page for node in path]), path)
        if common:
            # Taking a page may evict the very one to copy from. Its contents are still there.
            lease.pages.append(self._take())
            self._copy_page(child.page, lease.pages[-1])
        self.grow(lease, length)
        return lease, len(path) * self._page_tokens + common

    def grow(self, lease: Lease, length: int, spare: int = 0) -> bool:
        """Makes room for `length` tokens, if that takes no pages or leaves `spare`."""
        missing = self.pages_for(length) - len(lease.pages)
        if missing <= 0:
            return True
        if missing + spare > self.available:
            return False
        lease.pages.extend(self._take() for _ in range(missing))
        return True

    def share(self, lease: Lease, tokens: Sequence[int], computed: int) -> None:
        """Offers the pages that the first `computed` tokens fill to other sequences."""
        while (len(lease.shared) + 1) * self._page_tokens <= computed:
            self._share_next(lease, tokens, computed)

    def _share_next(self, lease: Lease, tokens: Sequence[int], computed: int) -> None:
        index = len(lease.shared)
        start = index * self._page_tokens
        content = tuple(tokens[start : min(start + self._page_tokens, computed)])
        parent = lease.shared[-1] if lease.shared else self._root
        common, node = parent.closest_child(content)
        if common == len(content):  # another sequence computed the same tokens, and so the same bits
            heapq.heappush(self._returned, lease.pages[index])
            lease.pages[index] = node.page
        else:
            place = parent.place_of(content)
            if place and (before := parent.children[place - 1]).tokens == content[: len(before.tokens)]:
                place -= 1  # a partial page that the new one continues is of no more use
                heapq.heappush(self._returned, self._evict(before))
            node = _Node(lease.pages[index], content, parent)
            parent.children.insert(place, node)
        self._hold(node)
        lease.shared.append(node)

    def close(self, lease: Lease, tokens: Sequence[int], computed: int) -> None:
        """Gives the pages back, keeping the first `computed` tokens for reuse."""
        while len(lease.shared) * self._page_tokens < computed:
            self._share_next(lease, tokens, computed)
        for page in lease.pages[len(lease.shared) :]:
            heapq.heappush(self._returned, page)
        for node in reversed(lease.shared):
            node.holders -= 1
            if not node.holders:
                self._idle[node] = None
