"""Snapshots: the positions from which windowed and recurrent layers can resume, with their pages and states."""

import bisect
import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from tokenloom.backends import Limits

ID_BYTES = 4
_MOST_SNAPSHOTS = 512  # each new request looks through them


def common_tokens(one: bytes, other: bytes) -> int:
    """Returns how many ids two cache keys start with alike."""
    lengths = range(1, min(len(one), len(other)) // ID_BYTES + 1)
    return bisect.bisect_left(lengths, True, key=lambda length: not one.startswith(other[: length * ID_BYTES]))


class SlotPool:
    """Hands out window pages or states, by number, and counts the references from running jobs and from snapshots."""

    def __init__(self, count: int, evict: Callable[["SlotPool"], None]) -> None:
        self.count = count
        self.job_refs: Counter[int] = Counter()
        self.snapshot_refs: Counter[int] = Counter()
        # Low ones go first and untouched ones last, so the cache takes no more memory than it has needed.
        self.touched = 0
        self.free: list[int] = []
        self._evict = evict

    @property
    def available(self) -> int:
        return self.count - len(self.job_refs)

    def take(self) -> int:
        """Returns a slot for a job to write to, evicting snapshots if need be. One must be available."""
        while not self.free and self.touched == self.count:
            self._evict(self)
        if not self.free:
            self.free.append(self.touched)
            self.touched += 1
        slot = heapq.heappop(self.free)
        self.job_refs[slot] = 1
        return slot

    def remove(self, refs: Counter[int], slots: Iterable[int]) -> None:
        """Drops a reference to each slot from `refs`, which is `job_refs` or `snapshot_refs`."""
        for slot in slots:
            refs[slot] -= 1
            if not refs[slot]:
                del refs[slot]
                if slot not in self.job_refs and slot not in self.snapshot_refs:
                    heapq.heappush(self.free, slot)


@dataclass(eq=False, slots=True)
class Snapshot:
    """References, not copies, of the window pages and state at the end of `key`. What `key` fills is read-only."""

    key: bytes
    first_page: int  # the index of pages[0] in the sequence
    pages: Sequence[int]
    states: Sequence[int]  # one, or none
    shared: bool = False  # several requests start with it
    transient: bool = False  # of no use once its sequence has a later one
    needed: bytes | memoryview = b""  # the start of `key` that a sequence must share to resume from it


class Snapshots:
    """The prefix cache of windowed and recurrent layers. The least recently used snapshot is evicted first."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self.pages = SlotPool(limits.window_pages, self._evict)
        self.states = SlotPool(limits.states, self._evict)
        self.kept: dict[bytes, Snapshot] = {}  # oldest first

    def keep(self, snapshot: Snapshot) -> Snapshot:
        """Stores a snapshot unless its key has one already, and returns the one that is stored."""
        if known := self.kept.get(snapshot.key):
            known.shared |= snapshot.shared
            self.refresh(known)
            return known
        snapshot.needed = memoryview(snapshot.key)[: self._earliest(snapshot) * ID_BYTES]
        self.kept[snapshot.key] = snapshot
        self.pages.snapshot_refs.update(snapshot.pages)
        self.states.snapshot_refs.update(snapshot.states)
        if len(self.kept) > _MOST_SNAPSHOTS:
            self.drop(next(iter(self.kept.values())))
        return snapshot

    def refresh(self, snapshot: Snapshot) -> None:
        if snapshot.key in self.kept:
            self.kept[snapshot.key] = self.kept.pop(snapshot.key)

    def drop(self, snapshot: Snapshot) -> None:
        if self.kept.get(snapshot.key) is snapshot:
            del self.kept[snapshot.key]
            self.pages.remove(self.pages.snapshot_refs, snapshot.pages)
            self.states.remove(self.states.snapshot_refs, snapshot.states)

    def _evict(self, slots: SlotPool) -> None:
        """Drops the oldest snapshot that keeps any of these slots from being free."""
        for snapshot in self.kept.values():
            if any(slot not in slots.job_refs for slot in (snapshot.pages if slots is self.pages else snapshot.states)):
                return self.drop(snapshot)
        raise AssertionError("A slot was taken when none was available")

    def _earliest(self, snapshot: Snapshot) -> int:
        """Returns the first position that a snapshot can resume: its end with a state, else its first whole window."""
        if snapshot.states:
            return len(snapshot.key) // ID_BYTES
        return snapshot.first_page and snapshot.first_page * self._limits.page_tokens + self._limits.window - 1

    def best(self, key: bytes) -> tuple[int, Snapshot | None]:
        """Returns the most tokens of `key` that can be resumed, and the snapshot to resume from."""
        most, best, longer = 0, None, key[:ID_BYTES]
        for snapshot in reversed(self.kept.values()) if key else ():
            if snapshot.key.startswith(longer) and key.startswith(snapshot.needed):
                most, best = common_tokens(key, snapshot.key), snapshot
                if most * ID_BYTES == len(key):
                    break
                longer = key[: (most + 1) * ID_BYTES]
        return most, best
