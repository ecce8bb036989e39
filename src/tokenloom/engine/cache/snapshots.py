"""The places from which windowed and recurrent layers can resume, and who holds their pages and states."""

import bisect
import heapq
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from tokenloom.backends import Limits

ID_BYTES = 4
_MOST_SNAPSHOTS = 512  # each new request looks through them


def common_tokens(one: bytes, other: bytes) -> int:
    """How many ids two texts start with alike."""
    lengths = range(1, min(len(one), len(other)) // ID_BYTES + 1)
    return bisect.bisect_left(lengths, True, key=lambda length: not one.startswith(other[: length * ID_BYTES]))


class Slots:
    """Numbered window pages or states. Each is free, held by running sequences, or only kept by snapshots."""

    def __init__(self, count: int, evict: Callable[["Slots"], None]) -> None:
        self.count = count
        self.holders: dict[int, int] = {}
        self.keepers: dict[int, int] = {}
        # Low ones go first and untouched ones last, so the cache takes no more memory than it has needed.
        self.touched = 0
        self._returned: list[int] = []
        self._evict = evict

    @property
    def available(self) -> int:
        return self.count - len(self.holders)

    def take(self) -> int:
        """One to write to. One must be available."""
        while not self._returned and self.touched == self.count:
            self._evict(self)
        if not self._returned:
            self._returned.append(self.touched)
            self.touched += 1
        slot = heapq.heappop(self._returned)
        self.holders[slot] = 1
        return slot

    def add(self, users: dict[int, int], slots: Iterable[int]) -> None:
        """`users` is `holders` or `keepers`."""
        for slot in slots:
            users[slot] = users.get(slot, 0) + 1

    def remove(self, users: dict[int, int], slots: Iterable[int]) -> None:
        for slot in slots:
            users[slot] -= 1
            if not users[slot]:
                del users[slot]
                if slot not in self.holders and slot not in self.keepers:
                    heapq.heappush(self._returned, slot)


@dataclass(eq=False, slots=True)
class Snapshot:
    """Nothing is copied. No one writes to its state again, nor to the part of its pages that `text` fills."""

    text: bytes
    first_page: int  # the place in the text of pages[0]
    pages: Sequence[int]
    states: Sequence[int]  # one, or none
    common: bool = False  # several requests start with it
    passing: bool = False  # of no use once its sequence has a later one


class Snapshots:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self.pages = Slots(limits.window_pages, self._evict)
        self.states = Slots(limits.states, self._evict)
        self.kept: dict[bytes, Snapshot] = {}  # oldest first

    def keep(self, snapshot: Snapshot) -> Snapshot:
        """Returns the one that is kept, as its text may have had one already."""
        if known := self.kept.get(snapshot.text):
            known.common |= snapshot.common
            self.refresh(known)
            return known
        self.kept[snapshot.text] = snapshot
        self.pages.add(self.pages.keepers, snapshot.pages)
        self.states.add(self.states.keepers, snapshot.states)
        if len(self.kept) > _MOST_SNAPSHOTS:
            self.drop(next(iter(self.kept.values())))
        return snapshot

    def refresh(self, snapshot: Snapshot) -> None:
        if snapshot.text in self.kept:
            self.kept[snapshot.text] = self.kept.pop(snapshot.text)

    def drop(self, snapshot: Snapshot) -> None:
        if self.kept.get(snapshot.text) is snapshot:
            del self.kept[snapshot.text]
            self.pages.remove(self.pages.keepers, snapshot.pages)
            self.states.remove(self.states.keepers, snapshot.states)

    def _evict(self, slots: Slots) -> None:
        """Drops the oldest that keeps any of these slots from being free."""
        for snapshot in self.kept.values():
            if any(slot not in slots.holders for slot in (snapshot.pages if slots is self.pages else snapshot.states)):
                return self.drop(snapshot)
        raise AssertionError("A slot was taken when none was available")

    def _earliest(self, snapshot: Snapshot) -> int:
        """A state resumes only where it was left. Pages resume wherever they hold the whole window."""
        if snapshot.states:
            return len(snapshot.text) // ID_BYTES
        return snapshot.first_page and snapshot.first_page * self._limits.page_tokens + self._limits.window - 1

    def best(self, text: bytes) -> tuple[int, Snapshot | None]:
        """The most tokens of `text` that can be resumed, and from what."""
        most, best = 0, None
        for snapshot in reversed(self.kept.values()):
            size = max(self._earliest(snapshot), most + 1) * ID_BYTES
            if size <= len(snapshot.text) and text.startswith(snapshot.text[:size]):
                most, best = common_tokens(text, snapshot.text), snapshot
        return most, best
