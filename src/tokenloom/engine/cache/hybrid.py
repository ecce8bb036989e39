"""The KV cache of a model with sliding-window or recurrent layers, which cannot go on from just any prefix."""

from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import chain, islice
from typing import TYPE_CHECKING

from tokenloom.backends import Limits, SlotKind, Work
from tokenloom.engine.cache.kv_cache import KVCache
from tokenloom.engine.cache.snapshots import ID_BYTES, Snapshot, Snapshots, common_tokens
from tokenloom.engine.job import Job

if TYPE_CHECKING:
    from tokenloom.engine.cache.disk import DiskCache

_LOOKAHEAD = 32  # the waiting jobs, and the running ones, that a new one is compared with
_MOST_REPLAYED = 16  # so many tokens of a prompt cost less to compute twice than to give a step of their own


@dataclass(eq=False, slots=True)
class _Allocation:
    """A running job's window pages and recurrent states, and the snapshots that it has yet to take."""

    resumed: int  # the position that it started from
    origin: Snapshot | None
    pages: "array[int]" = field(default_factory=lambda: array("i"))  # by position. It holds pages[first:last]
    first: int = 0
    last: int = 0
    states: list[int] = field(default_factory=list)  # the one at `computed`, and the one that the next step writes
    snapshot_at: list[int] = field(default_factory=list)  # positions, in order
    branch_points: set[int] = field(default_factory=set)  # those of them where other requests part from this one
    draft_accepted: bool = True  # whether all of its last draft was
    stored_at: set[int] = field(default_factory=set)  # positions in `snapshot_at` whose states go to disk
    disk_only: set[int] = field(default_factory=set)  # those of them that get no snapshot
    unread: range | None = None  # the pages that it has yet to read from disk, once that is known


def _reusable(job: Job) -> int:
    return job.first_wanted if job.reusable_prefix is None else job.reusable_prefix


class HybridCache(KVCache):
    """Adds window pages and recurrent states to the full-attention pages.

    A job starts from a snapshot. It holds only its window's pages, and two states, which steps write in turn.
    """

    takes_snapshots = True

    def __init__(
        self, limits: Limits, copy_page: Callable[[int, int], None], copy_window_page: Callable[[int, int], None]
    ) -> None:
        super().__init__(limits, copy_page)
        self._copy_window_page = copy_window_page
        self.snapshots = Snapshots(limits)
        self.allocations: dict[Job, _Allocation] = {}

    def open(self, job: Job, waiting: Iterable[Job]) -> bool:
        limits, pages, running = self._limits, self.snapshots.pages, len(self.tables)
        if limits.states and 2 * (running + 1) > limits.states:
            return False
        prefix = job.cache_key[: job.first_wanted]
        start, origin = self.snapshots.best(prefix[: self.pool.match(prefix)].tobytes())
        held = _Allocation(start, origin)
        shared: Sequence[int] = ()
        if limits.window:
            held.first, held.last = self._first_page(start), start // limits.page_tokens
            if origin:
                shared = origin.pages[held.first - origin.first_page : held.last - origin.first_page]
            needed = min(self.pool.pages_for(job.end) - held.first, limits.window_span)
            if needed - sum(page in pages.job_refs for page in shared) + running > pages.available:
                return False
        if not self._open_table(job, start):
            return False
        self._plan_snapshots(
            job, held, chain(islice(reversed(self.allocations), _LOOKAHEAD), islice(waiting, _LOOKAHEAD))
        )
        self._resume(held, shared)
        self.allocations[job] = held
        return True

    def reserve(self, job: Job) -> bool:
        held, block = self.allocations[job], job.block_around(job.computed + 1) if job.blocks else None
        least = block.stop if block else job.computed + 1
        return self._grow_table(job, job.end) and self._grow_window(held, least) == least

    def plan(self, job: Job, end: int) -> Work:
        """A step leaves one state. So it ends where a snapshot is due, or a little later and has the rest replayed."""
        held = self.allocations[job]
        due = held.snapshot_at[0] if held.states and held.snapshot_at else end
        if due < end and (end < job.end or end - due > _MOST_REPLAYED or len(held.snapshot_at) > 1):
            end = due
        work = super().plan(job, self._grow_window(held, end))
        if held.states:
            work.state_from, work.state_to = held.states
            work.state_after = min(due - job.computed, work.count)
            work.replayed = min(job.replay, work.count)
        self._attach_window(held, work)
        return work

    def next_shared(self, job: Job) -> int:
        held = self.allocations[job]
        return next((due for due in held.snapshot_at if due - held.resumed >= self._limits.page_tokens), 0)

    def reserve_draft(self, job: Job, work: Work, count: int) -> bool:
        """The state is left before the draft, and the accepted tokens are replayed.

        But while drafts are accepted whole it is left after them, and thrown away when one is not.
        """
        held, length, others = self.allocations[job], job.end + count, len(self.tables) - 1
        fits = self._grow_table(job, length, others) and self._grow_window(held, length, others) == length
        if fits and held.states and held.draft_accepted:
            work.state_after = work.count + count
        self._attach_window(held, work)
        return fits

    def advance(self, job: Job, work: Work, count: int) -> None:
        held = self.allocations[job]
        if work.drafted:
            held.draft_accepted = count == work.count
        if held.states:
            job.replay = max(job.replay, count)
            if count < work.state_after:
                return
            count = work.state_after
            job.replay -= count
            held.states.reverse()
        super().advance(job, work, count)
        while held.snapshot_at and held.snapshot_at[0] <= job.computed:
            due = held.snapshot_at.pop(0)
            if self.disk and due in held.stored_at and due == job.computed:
                self.disk.save(job, "recurrent", due // self._limits.page_tokens - 1, held.states[0])
            if due not in held.disk_only:
                self._take_snapshot(job, held, due)
                if due < job.cacheable:
                    self._share_partial_page(job, due)
        if self.disk and self._limits.window:
            self.disk.keep(job, "windowed", held.pages, held.first)
        self._release_behind(held, job.computed)

    def shed(self) -> dict[SlotKind, list[int]]:
        for snapshot in list(self.snapshots.kept.values())[: -(-len(self.snapshots.kept) // 2)]:
            self.snapshots.drop(snapshot)
        return super().shed() | {"windowed": self.snapshots.pages.free, "recurrent": self.snapshots.states.free}

    def close(self, job: Job) -> None:
        held, pages, states = self.allocations.pop(job), self.snapshots.pages, self.snapshots.states
        if held.resumed < job.computed <= job.cacheable:
            self._take_snapshot(job, held, job.computed)
        pages.remove(pages.job_refs, held.pages[held.first : held.last])
        states.remove(states.job_refs, held.states)
        super().close(job)

    def _read_some(self, job: Job, disk: "DiskCache") -> bool:
        """The job moves on only when its full pages, window and state have all been read."""
        held, table = self.allocations[job], self.tables[job]
        unread = self._find_stored(job, held, disk) if held.unread is None else held.unread
        if not (unread and all(disk.load(job, "paged", i, table.pages[i]) for i in unread[: disk.pages_per_fetch])):
            return True
        held.unread = unread[disk.pages_per_fetch :]
        if not held.unread and self._read_window_and_state(job, held, disk, unread.stop):
            job.computed = held.resumed = position = unread.stop * self._limits.page_tokens
            held.snapshot_at = [due for due in held.snapshot_at if due > position]
            self.pool.share(table, job.cache_key, min(position, job.cacheable))
            if position <= job.cacheable:
                held.branch_points.add(position)
                self._take_snapshot(job, held, position)
            self._release_behind(held, position)
        return not held.unread

    def _find_stored(self, job: Job, held: _Allocation, disk: "DiskCache") -> range:
        """Returns the full pages up to the last place that disk can resume."""
        limits, size, has = self._limits, self._limits.page_tokens, cache(partial(disk.has, job))
        first = stored = job.computed // size
        while (stored + 1) * size <= job.first_wanted and has("paged", stored):
            stored += 1

        def resumes(pages: int) -> bool:
            window = range(self._first_page(pages * size), pages) if limits.window else ()
            return (not limits.states or has("recurrent", pages - 1)) and all(has("windowed", i) for i in window)

        end = next(filter(resumes, range(stored, first, -1)), first)
        if limits.states:
            self._plan_stored_states(job, held, disk, end * size, stored * size)
        return range(first, end)

    def _plan_stored_states(self, job: Job, held: _Allocation, disk: "DiskCache", resumes: int, parts: int) -> None:
        """Plans which states go to disk. The job `resumes` from there, and `parts` from earlier requests' pages."""
        size = self._limits.page_tokens
        shared = {job.opening // size * size, parts}
        positions = {*shared, _reusable(job) // size * size, resumes} - {0}
        for position in positions:
            if position <= resumes:
                disk.touch(job, "recurrent", position // size - 1)
        held.stored_at = {at for at in positions if resumes + disk.least_tokens <= at <= job.cacheable}
        if resumes > job.computed:  # it is passed over, unless its entry is damaged
            held.stored_at.add(resumes)
        held.branch_points |= shared & held.stored_at
        held.disk_only = held.stored_at - held.branch_points - set(held.snapshot_at)
        held.snapshot_at = sorted({*held.snapshot_at, *held.stored_at})

    def _read_window_and_state(self, job: Job, held: _Allocation, disk: "DiskCache", end: int) -> bool:
        """Replaces the job's window pages and state by those at the start of the page `end`, or leaves them."""
        pages, first = self.snapshots.pages, self._first_page(end * self._limits.page_tokens)
        count = end + 1 - first if self._limits.window else 0  # the last is to write to
        if count > pages.available:
            return False
        taken = [pages.take() for _ in range(count)]
        is_whole = all(disk.load(job, "windowed", first + at, page) for at, page in enumerate(taken[:-1]))
        if not is_whole or (held.states and not disk.load(job, "recurrent", end - 1, held.states[1])):
            pages.remove(pages.job_refs, taken)
            return False
        held.states.reverse()
        if taken:
            pages.remove(pages.job_refs, held.pages[held.first : held.last])
            held.pages, held.first, held.last = array("i", [0] * first + taken), first, end + 1
        return True

    def _first_page(self, position: int) -> int:
        """Returns the index of the page with the first key that a query at `position` sees."""
        return max(position - self._limits.window + 1, 0) // self._limits.page_tokens

    def _resume(self, held: _Allocation, shared: Sequence[int]) -> None:
        """Gives a new job its origin's state and `shared` window pages, and a page and states to write to."""
        pages, states, origin = self.snapshots.pages, self.snapshots.states, held.origin
        if origin:
            self.snapshots.refresh(origin)
            held.states += origin.states
        states.job_refs.update(held.states)
        pages.job_refs.update(shared)
        if self._limits.window:
            held.pages.extend([0] * held.first + [*shared, pages.take()])
            if origin and held.resumed % self._limits.page_tokens:
                # Taking a page may evict the very one to copy from. Its contents are still there.
                self._copy_window_page(origin.pages[held.last - origin.first_page], held.pages[-1])
            held.last += 1
        while self._limits.states and len(held.states) < 2:
            held.states.append(states.take())

    def _plan_snapshots(self, job: Job, held: _Allocation, others: Iterable[Job]) -> None:
        """Asks for snapshots where the next request is likely to part from this one, and where known ones do."""
        if not job.cacheable:
            return
        reusable = _reusable(job)
        if held.resumed < reusable:
            held.branch_points = self._branch_points(job.cache_key[:reusable].tobytes(), held.resumed, others)
        positions = {reusable, *held.branch_points}
        if not self._limits.states:  # then a snapshot cuts no step short, so the same prompt again gets one too
            positions.add(max(reusable, job.first_wanted))
        held.snapshot_at = sorted(due for due in positions if held.resumed < due <= job.cacheable)

    def _branch_points(self, key: bytes, resumed: int, others: Iterable[Job]) -> set[int]:
        """Returns where snapshots and other jobs part from `key`, if that is at its end or a page past `resumed`."""
        length, page_tokens = len(key) // ID_BYTES, self._limits.page_tokens
        keys = chain(self.snapshots.kept, (other.cache_key[:length].tobytes() for other in others))
        least = key[: (resumed + page_tokens) * ID_BYTES]
        if least == key:
            return {length} if any(other.startswith(key) for other in keys) else set()
        commons = {common_tokens(key, other) for other in keys if other.startswith(least)}
        # Rounding down passes over the first words that two questions happen to share.
        return {common if common == length else common - common % page_tokens for common in commons}

    def _take_snapshot(self, job: Job, held: _Allocation, length: int) -> None:
        key, first = job.cache_key[:length].tobytes(), self._first_page(length)
        pages, transient = held.pages[first : self.pool.pages_for(length)], job.cacheable == length
        snapshot = Snapshot(key, first, pages, held.states[:1], length in held.branch_points, transient)
        snapshot, origin = self.snapshots.keep(snapshot), held.origin
        if origin and origin is not snapshot:
            if origin.shared:  # it must outlast the snapshots of the requests that start from it
                self.snapshots.refresh(origin)
            elif origin.transient and transient:
                self.snapshots.drop(origin)
        if snapshot.shared:
            held.origin = snapshot

    def _share_partial_page(self, job: Job, length: int) -> None:
        """Caches a copy of the page that `length` falls in, so that others can resume there while the job runs."""
        table, (index, filled) = self.tables[job], divmod(length, self._limits.page_tokens)
        if not filled or index < len(table.shared):
            return
        if opened := self.pool.open(job.cache_key[: length - filled], length, 0):
            self.pool.copy_page(table.pages[index], opened[0].pages[index])
            self.pool.close(opened[0], job.cache_key, length)

    def _grow_window(self, held: _Allocation, length: int, spare: int = 0) -> int:
        """Takes window pages for as many of `length` tokens as it can, and returns how many that is."""
        if not self._limits.window:
            return length
        pages, page_tokens = self.snapshots.pages, self._limits.page_tokens
        while held.last * page_tokens < length and pages.available > spare:
            held.pages[held.last : held.last + 1] = array("i", [pages.take()])
            held.last += 1
        return min(length, held.last * page_tokens)

    def _attach_window(self, held: _Allocation, work: Work) -> None:
        if self._limits.window:
            if (missing := len(work.pages) - len(held.pages)) > 0:
                held.pages.extend([0] * missing)
            work.window_pages = held.pages

    def _release_behind(self, held: _Allocation, computed: int) -> None:
        """Releases the pages that have left the window, and the last state if anyone else may need it."""
        pages, states = self.snapshots.pages, self.snapshots.states
        if self._limits.window and (first := self._first_page(computed)) > held.first:
            pages.remove(pages.job_refs, held.pages[held.first : first])
            held.first = first
        if held.states and (held.states[1] in states.snapshot_refs or states.job_refs[held.states[1]] > 1):
            states.remove(states.job_refs, [held.states.pop()])
            held.states.append(states.take())
