"""Allocates the KV cache's pages, and keeps them in a tree by their tokens: the prefix cache."""

import bisect
import heapq
from array import array
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from tokenloom.engine.prefixes import common_length

_TOKENS = attrgetter("tokens")
_KEPT_IDLE_PAGES = 512


@dataclass(eq=False, slots=True)
class _Node:
    """A page in the prefix cache. Its tokens follow its parent's. Only a leaf can be less than full."""

    page: int
    tokens: tuple[int, ...]
    parent: "_Node | None"
    children: list["_Node"] = field(default_factory=list)  # sorted by their tokens
    refs: int = 0

    def place_of(self, tokens: tuple[int, ...]) -> int:
        return bisect.bisect_left(self.children, tokens, key=_TOKENS)

    def closest_child(self, tokens: tuple[int, ...]) -> "tuple[int, _Node]":
        """Returns the most of `tokens` that any child starts with, and that child: a neighbour in sorted order."""
        place = self.place_of(tokens)
        if place < len(self.children) and self.children[place].tokens == tokens:
            return len(tokens), self.children[place]
        best = 0, self
        for child in self.children[max(0, place - 1) : place + 1]:
            if (common := common_length(tokens, child.tokens)) > best[0]:
                best = common, child
        return best


@dataclass(eq=False, slots=True)
class BlockTable:
    """A sequence's pages. The first `len(shared)` are full and shared; it alone may write to the rest."""

    pages: "array[int]" = field(default_factory=lambda: array("i"))
    shared: list[_Node] = field(default_factory=list)


class PagePool:
    """Hands out pages. Each is free, held by block tables, or idle: cached for its prefix until it is evicted."""

    def __init__(self, pages: int, page_tokens: int, copy_page: Callable[[int, int], None]) -> None:
        self.pages = pages
        self._page_tokens = page_tokens
        self.copy_page = copy_page
        self.evict_early = False  # whether idle pages go before the cache grows, once they outnumber those in use
        self._root = _Node(-1, (), None)
        # Low pages go first and untouched ones last, so the cache takes no more memory than it has needed.
        self._free: list[int] = []
        self.touched = 0  # pages that have ever been used
        # Oldest first. A page goes idle no later than its parent, so the oldest is always a leaf.
        self._idle: OrderedDict[_Node, None] = OrderedDict()  # a plain dict finds its oldest key by a scan

    @property
    def available(self) -> int:
        return self.pages - self.touched + len(self._free) + len(self._idle)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self._page_tokens)

    def _take(self) -> int:
        if self._free:
            return heapq.heappop(self._free)
        enough = self.evict_early and len(self._idle) > max(self.touched // 2, _KEPT_IDLE_PAGES)
        if self.touched < self.pages and not enough:
            self.touched += 1
            return self.touched - 1
        return self._evict(next(iter(self._idle)))

    def _evict(self, node: _Node) -> int:
        del self._idle[node]
        assert node.parent is not None
        assert not node.children
        del node.parent.children[node.parent.place_of(node.tokens)]
        return node.page

    def shed(self) -> list[int]:
        """Evicts the older half of the idle pages, and returns all that are free."""
        for _ in range(-(-len(self._idle) // 2)):
            heapq.heappush(self._free, self._evict(next(iter(self._idle))))
        return self._free

    def _retain(self, node: _Node) -> None:
        node.refs += 1
        self._idle.pop(node, None)

    def _find(self, prefix: Sequence[int]) -> tuple[list[_Node], int, _Node]:
        """Returns the full pages that `prefix` starts with, then how many more of its tokens are in which page."""
        path: list[_Node] = []
        while True:
            start = len(path) * self._page_tokens
            parent = path[-1] if path else self._root
            common, child = parent.closest_child(tuple(prefix[start : start + self._page_tokens]))
            if common < self._page_tokens:
                return path, common, child
            path.append(child)

    def match(self, prefix: Sequence[int]) -> int:
        """Returns how many tokens of `prefix` are cached."""
        path, common, _ = self._find(prefix)
        return len(path) * self._page_tokens + common

    def open(self, prefix: Sequence[int], length: int, spare: int) -> tuple[BlockTable, int] | None:
        """Returns pages for `length` tokens and how much of `prefix` they hold. None unless `spare` are left."""
        path, common, child = self._find(prefix)
        if self.pages_for(length) - sum(node.refs > 0 for node in path) + spare > self.available:
            return None
        for node in path:
            self._retain(node)
        table = BlockTable(array("i", [node.page for node in path]), path)
        if common:
            # Taking a page may evict the very one to copy from. Its contents are still there.
            table.pages.append(self._take())
            self.copy_page(child.page, table.pages[-1])
        self.grow(table, length)
        return table, len(path) * self._page_tokens + common

    def grow(self, table: BlockTable, length: int, spare: int = 0) -> bool:
        """Makes room for `length` tokens, if that takes no pages or leaves `spare`."""
        missing = self.pages_for(length) - len(table.pages)
        if missing <= 0:
            return True
        if missing + spare > self.available:
            return False
        table.pages.extend(self._take() for _ in range(missing))
        return True

    def share(self, table: BlockTable, tokens: Sequence[int], computed: int) -> None:
        """Adds the pages that the first `computed` tokens fill to the prefix cache."""
        while (len(table.shared) + 1) * self._page_tokens <= computed:
            self._share_next(table, tokens, computed)

    def _share_next(self, table: BlockTable, tokens: Sequence[int], computed: int) -> None:
        index = len(table.shared)
        start = index * self._page_tokens
        content = tuple(tokens[start : min(start + self._page_tokens, computed)])
        parent = table.shared[-1] if table.shared else self._root
        common, node = parent.closest_child(content)
        if common == len(content):  # another sequence computed the same tokens, and so the same bits
            heapq.heappush(self._free, table.pages[index])
            table.pages[index] = node.page
        else:
            place = parent.place_of(content)
            if place and (before := parent.children[place - 1]).tokens == content[: len(before.tokens)]:
                place -= 1  # a partial page that the new one continues is of no more use
                heapq.heappush(self._free, self._evict(before))
            node = _Node(table.pages[index], content, parent)
            parent.children.insert(place, node)
        self._retain(node)
        table.shared.append(node)

    def close(self, table: BlockTable, tokens: Sequence[int], computed: int) -> None:
        """Takes the pages back, and keeps the first `computed` tokens in the prefix cache."""
        while len(table.shared) * self._page_tokens < computed:
            self._share_next(table, tokens, computed)
        for page in table.pages[len(table.shared) :]:
            heapq.heappush(self._free, page)
        for node in reversed(table.shared):
            node.refs -= 1
            if not node.refs:
                self._idle[node] = None
