"""Keeps the KV cache's full pages and some recurrent states on disk, for later processes."""

import hashlib
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from tokenloom.backends import SlotKind, StoringBackend
from tokenloom.engine.cache.entry_folder import EntryFolder
from tokenloom.engine.cache.snapshots import common_tokens
from tokenloom.engine.job import Job

_FETCH_BYTES = 32 * 2**20  # for one job between two steps, so that the others go on


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


@dataclass(eq=False, slots=True)
class _Trail:
    """What is known of a running job's pages on disk."""

    opened_ns: int
    digests: list[bytes]  # of the model and the scope, and then of the tokens through each page
    reused: int = 0  # pages that it did not compute, and which so may be on disk already
    kept: dict[SlotKind, int] = field(default_factory=dict)  # the pages of each kind that have been dealt with
    like: "tuple[_Trail, int] | None" = None  # an earlier choice of the same prompt, and the pages that they share

    def catch_up(self) -> None:
        """Takes over what that choice has worked out since this one was admitted."""
        if self.like:
            other, pages = self.like
            self.digests += other.digests[len(self.digests) : pages + 1]
            self.kept |= {kind: max(min(kept, pages), self.kept.get(kind, 0)) for kind, kept in other.kept.items()}


class DiskCache:
    """An entry is one page, window page or state. Its key covers the model, the scope, and all input so far.

    A state is stored only at a page's end, under that page's index. `identity` stands for all else that bits depend on.
    """

    least_tokens = 64  # a shorter text is not worth its files

    def __init__(self, folder: EntryFolder, identity: bytes, backend: StoringBackend) -> None:
        self._folder, self._identity, self._backend = folder, identity, backend
        self._page_tokens = backend.limits.page_tokens
        self._trails: dict[Job, _Trail] = {}
        self.pages_per_fetch = _FETCH_BYTES // max(backend.slot_bytes("paged"), 2**16) + 1

    def open(self, job: Job) -> None:
        trail = _Trail(time.time_ns(), [_digest(self._identity + repr(job.cache_scope).encode())])
        other = next(reversed(self._trails), None)
        if other and other.request is job.request and other.cache_scope == job.cache_scope:  # choices of one prompt
            pages = common_tokens(job.cache_key.tobytes(), other.cache_key.tobytes()) // self._page_tokens
            trail.like = self._trails[other], pages
        self._trails[job] = trail

    def forget(self, job: Job | None = None) -> None:
        """Ends a job's stay, or every job's."""
        for each in [job] if job else list(self._trails):
            if trail := self._trails.pop(each, None):
                trail.like = None  # or a long run of requests would all stay in memory

    def close(self) -> None:
        self._folder.close()

    def has(self, job: Job, kind: SlotKind, index: int) -> bool:
        return self._folder.has(self._key(job, kind, index))

    def load(self, job: Job, kind: SlotKind, index: int, slot: int) -> bool:
        """Reads an entry into a slot. A miss leaves the slot as it was."""
        data = self._folder.read(self._key(job, kind, index), self._backend.slot_bytes(kind))
        if data is not None:
            self._backend.write_slot(kind, slot, data)
        return data is not None

    def start_computing(self, job: Job) -> None:
        """Notes that later pages were missed. They are then written even over an entry, which may be damaged."""
        self._trails[job].reused = job.computed // self._page_tokens

    def touch(self, job: Job, kind: SlotKind, index: int) -> bool:
        return self._folder.touch(self._key(job, kind, index), self._used_ns(job, index))

    def save(self, job: Job, kind: SlotKind, index: int, slot: int) -> bool:
        if self._folder.is_behind:
            return False
        self._folder.write(self._key(job, kind, index), self._backend.read_slot(kind, slot), self._used_ns(job, index))
        return True

    def keep(self, job: Job, kind: SlotKind, slots: Sequence[int], first: int = 0) -> None:
        """Stores the pages that a job has filled, from the `first` that it holds. A slow disk defers some."""
        if job.computed < self.least_tokens or not (trail := self._trails.get(job)):
            return
        trail.catch_up()
        for index in range(max(trail.kept.get(kind, 0), first), min(job.computed, job.cacheable) // self._page_tokens):
            if not (
                (index < trail.reused and self.touch(job, kind, index)) or self.save(job, kind, index, slots[index])
            ):
                return
            trail.kept[kind] = index + 1

    def _used_ns(self, job: Job, index: int) -> int:
        """A later page counts as older, so that a text is deleted from its end."""
        return self._trails[job].opened_ns - 1000 * index

    def _key(self, job: Job, kind: SlotKind, index: int) -> bytes:
        digests, size = self._trails[job].digests, self._page_tokens
        if len(digests) < index + 2:
            self._trails[job].catch_up()
        while len(digests) < index + 2:
            start = (len(digests) - 1) * size
            insets = b"".join(each.key for each in job.insets if start <= each.span.start < start + size)
            digests.append(_digest(digests[-1] + job.tokens[start : start + size].tobytes() + insets))
        return _digest(digests[index + 1] + kind.encode())
