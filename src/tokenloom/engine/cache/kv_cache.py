"""What the scheduler asks of a KV cache, and the pages that every kind of cache has."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from tokenloom.backends import Limits, SlotKind, Work
from tokenloom.engine.cache.page_pool import BlockTable, PagePool
from tokenloom.engine.job import Job

if TYPE_CHECKING:
    from tokenloom.engine.cache.disk import DiskCache


class KVCache:
    """Gives each running job a block table, which is all that full attention needs. Subclasses add other layers' needs.

    A cache sets a job's `computed`, `replay` and `reserved`. It says when it has no room, and never preempts.
    """

    takes_snapshots = False  # whether a job's `reusable_prefix` matters

    def __init__(self, limits: Limits, copy_page: Callable[[int, int], None] = lambda source, target: None) -> None:
        self._limits = limits
        self.pool = PagePool(limits.pages, limits.page_tokens, copy_page)
        self.tables: dict[Job, BlockTable] = {}
        self.disk: DiskCache | None = None
        self._fetching: dict[Job, bool] = {}  # jobs that have yet to read from disk, and whether it is their first run

    def open(self, job: Job, waiting: Iterable[Job]) -> bool:
        """Admits a job if there is room, starting it from the longest prefix that can be reused."""
        return self._open_table(job, job.first_wanted)

    def fetch(self, job: Job) -> bool:
        """Reads some of a newly admitted job's prefix from disk. False means that there is more, for the next step."""
        if not (self.disk and job in self._fetching):
            return True
        if not self._read_some(job, self.disk):
            return False
        self.disk.start_computing(job)
        if self._fetching.pop(job):
            job.cached_tokens = job.computed
        return True

    def reserve(self, job: Job) -> bool:
        """Makes room for the job to advance by at least a token. False means that some job must be preempted."""
        grown = self._grow_table(job, job.end)
        job.reserved = len(self.tables[job].pages) * self._limits.page_tokens
        return grown

    def plan(self, job: Job, end: int) -> Work:
        """Returns the job's part in the next step, which stops at `end` or sooner. It may be planned again."""
        wanted = end - job.first_wanted if end > job.first_wanted else 0
        return Work(job.tokens, self.tables[job].pages, job.computed, end - job.computed, wanted, adapter=job.adapter)

    def next_shared(self, job: Job) -> int:
        """Returns the length of the job's next prefix that others should wait for and reuse, or 0."""
        page_end = (job.computed // self._limits.page_tokens + 1) * self._limits.page_tokens
        return page_end if page_end <= job.end else 0

    def reserve_draft(self, job: Job, work: Work, count: int) -> bool:
        """Makes room for `count` drafted tokens after `work`, if that leaves a page for each other job."""
        return self._grow_table(job, job.end + count, len(self.tables) - 1)

    def advance(self, job: Job, work: Work, count: int) -> None:
        """Records that a step has computed `work`, of which the job keeps the first `count` tokens."""
        job.computed += count
        if job.computed % self._limits.page_tokens < count:
            self.pool.share(self.tables[job], job.cache_key, min(job.computed, job.cacheable))
        if self.disk:
            self._fetching.pop(job, None)
            self.disk.keep(job, "paged", self.tables[job].pages)

    def shed(self) -> dict[SlotKind, list[int]]:
        """Evicts half of what is cached and not in use. Returns the slots that are then free."""
        return {"paged": self.pool.shed()}

    def close(self, job: Job) -> None:
        """Takes back the job's memory, and keeps what it computed in the prefix cache."""
        if self.disk:
            self._fetching.pop(job, None)
            self.disk.forget(job)
        self.pool.close(self.tables.pop(job), job.cache_key, min(job.computed, job.cacheable))

    def _open_table(self, job: Job, most_reused: int) -> bool:
        # A page to spare for each running job, or admitting this one would soon undo itself.
        if opened := self.pool.open(job.cache_key[:most_reused], job.end, len(self.tables)):
            self.tables[job], job.computed = opened
            if self.disk and job.cacheable:
                self.disk.open(job)
                self._fetching[job] = job.cached_tokens is None
        return bool(opened)

    def _read_some(self, job: Job, disk: "DiskCache") -> bool:
        """Moves the job on over pages from disk, and says whether there are no more."""
        table, size = self.tables[job], self._limits.page_tokens
        for index in range(job.computed // size, job.computed // size + disk.pages_per_fetch):
            if (index + 1) * size > job.first_wanted or not disk.load(job, "paged", index, table.pages[index]):
                return True
            job.computed = (index + 1) * size
            self.pool.share(table, job.cache_key, min(job.computed, job.cacheable))
        return job.computed + size > job.first_wanted

    def _grow_table(self, job: Job, length: int, spare: int = 0) -> bool:
        return self.pool.grow(self.tables[job], length, spare)
