"""Schedules a model with windowed or recurrent layers, which cannot go on from just any prefix."""

from array import array
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice

from tokenloom.backends import Limits, Work
from tokenloom.engine.cache.pages import Lease
from tokenloom.engine.cache.snapshots import ID_BYTES, Snapshot, Snapshots, common_tokens
from tokenloom.engine.job import Job
from tokenloom.engine.scheduler import Scheduler

_LOOKAHEAD = 32  # waiting jobs that a new one is compared with
_MOST_REPLAYED = 16  # so many tokens of a prompt cost less to compute twice than to give a step of their own


@dataclass(eq=False, slots=True)
class _Hold:
    """What a running job has besides its lease. Its `computed` is the place from which all its layers can go on."""

    resumed: int
    seen: int  # tokens that steps have covered. Those past `computed` have yet to reach the state, and are replayed
    origin: Snapshot | None
    pages: "array[int]" = field(default_factory=lambda: array("i"))  # by position. It holds those from first to last
    first: int = 0
    last: int = 0
    states: list[int] = field(default_factory=list)  # the one at `computed`, and the one that the next step writes
    marks: list[int] = field(default_factory=list)  # where snapshots are still to be taken, in order
    forks: set[int] = field(default_factory=set)  # the marks that other requests share
    work: Work | None = None
    lucky: bool = True  # whether its last draft was all accepted


class ResumingScheduler(Scheduler):
    """A job starts from a snapshot. It has two states, which steps write in turn, and only its window's pages."""

    def __init__(
        self, limits: Limits, copy_page: Callable[[int, int], None], copy_window_page: Callable[[int, int], None]
    ) -> None:
        super().__init__(limits, copy_page)
        self._copy_page = copy_page
        self._copy_window_page = copy_window_page
        self.snapshots = Snapshots(limits)
        self._holds: dict[Job, _Hold] = {}

    def _first_page(self, position: int) -> int:
        """Where the first key is that a query at `position` sees."""
        return max(position - self._limits.window + 1, 0) // self._limits.page_tokens

    def _open(self, job: Job) -> tuple[Lease, int] | None:
        limits, pages, running = self._limits, self.snapshots.pages, len(self._running)
        if limits.states and 2 * (running + 1) > limits.states:
            return None
        prefix = job.tokens[: job.first_wanted]
        start, origin = self.snapshots.best(prefix[: self.table.known(prefix)].tobytes())
        hold = _Hold(start, start, origin)
        shared: Sequence[int] = ()
        if limits.window:
            hold.first, hold.last = self._first_page(start), start // limits.page_tokens
            if origin:
                shared = origin.pages[hold.first - origin.first_page : hold.last - origin.first_page]
            needed = min(self.table.pages_for(job.end) - hold.first, limits.window_span)
            if needed - sum(page in pages.holders for page in shared) + running > pages.available:
                return None
        if not (opened := self.table.open(prefix[:start], job.end, running)):
            return None
        self._holds[job] = hold
        self._choose_marks(job, hold)
        self._resume(hold, shared)
        return opened

    def _resume(self, hold: _Hold, shared: Sequence[int]) -> None:
        pages, states, origin = self.snapshots.pages, self.snapshots.states, hold.origin
        if origin:
            self.snapshots.refresh(origin)
            hold.states += origin.states
        states.add(states.holders, hold.states)
        pages.add(pages.holders, shared)
        if self._limits.window:
            hold.pages.extend([0] * hold.first + [*shared, pages.take()])
            if origin and hold.resumed % self._limits.page_tokens:
                # Taking a page may evict the very one to copy from. Its contents are still there.
                self._copy_window_page(origin.pages[hold.last - origin.first_page], hold.pages[-1])
            hold.last += 1
        while self._limits.states and len(hold.states) < 2:
            hold.states.append(states.take())

    def _choose_marks(self, job: Job, hold: _Hold) -> None:
        """Where the next request is likely to part from this one, and where others that are known do."""
        if not job.cacheable:
            return
        stable = job.first_wanted if job.stable is None else job.stable
        text, page_tokens = job.tokens[:stable].tobytes(), self._limits.page_tokens
        others = chain(self._running, islice(self._waiting, _LOOKAHEAD))
        texts = chain(self.snapshots.kept, (other.tokens[:stable].tobytes() for other in others))
        least = text[: (hold.resumed + page_tokens) * ID_BYTES]
        for common in {common_tokens(text, other) for other in texts if other.startswith(least)}:
            # Rounding down passes over the first words that two questions happen to share.
            hold.forks.add(common if common == stable else common - common % page_tokens)
        marks = {stable, *hold.forks}
        if not self._limits.states:  # then a mark cuts no step short, so the same prompt again gets one too
            marks.add(max(stable, job.first_wanted))
        hold.marks = sorted(mark for mark in marks if hold.resumed < mark <= job.cacheable)

    def _snapshot(self, job: Job, hold: _Hold, length: int) -> None:
        first = self._first_page(length)
        pages = hold.pages[first : self.table.pages_for(length)]
        passing = job.cacheable == length
        snapshot = Snapshot(job.tokens[:length].tobytes(), first, pages, hold.states[:1], length in hold.forks, passing)
        snapshot, origin = self.snapshots.keep(snapshot), hold.origin
        if origin and origin is not snapshot:
            if origin.common:  # it must outlast the snapshots of the requests that start from it
                self.snapshots.refresh(origin)
            elif origin.passing and passing:
                self.snapshots.drop(origin)
        if snapshot.common:
            hold.origin = snapshot

    def _offer_partial_page(self, job: Job, length: int) -> None:
        """A lease shares its last page only when it closes, and other jobs may resume at `length` before that."""
        assert job.lease is not None
        index, filled = divmod(length, self._limits.page_tokens)
        if not filled or index < len(job.lease.shared):
            return
        if opened := self.table.open(job.tokens[: length - filled], length, 0):
            self._copy_page(job.lease.pages[index], opened[0].pages[index])
            self.table.close(opened[0], job.tokens, length)

    def _release(self, job: Job) -> None:
        hold, pages, states = self._holds.pop(job), self.snapshots.pages, self.snapshots.states
        if hold.resumed < job.computed <= job.cacheable:
            self._snapshot(job, hold, job.computed)
        pages.remove(pages.holders, hold.pages[hold.first : hold.last])
        states.remove(states.holders, hold.states)
        super()._release(job)

    def _reach(self, hold: _Hold, length: int, spare: int = 0) -> int:
        """Takes window pages for as many of `length` tokens as it can, and says how many that is."""
        if not self._limits.window:
            return length
        pages, page_tokens = self.snapshots.pages, self._limits.page_tokens
        while hold.last * page_tokens < length and pages.available > spare:
            hold.pages[hold.last : hold.last + 1] = array("i", [pages.take()])
            hold.last += 1
        return min(length, hold.last * page_tokens)

    def _make_room(self, job: Job, hold: _Hold) -> bool:
        """For one more token at least. Returns False if the job itself had to give way."""
        while job.lease:
            if self.table.grow(job.lease, job.end) and self._reach(hold, job.computed + 1) > job.computed:
                return True
            self._preempt(self._paused_job() or self._running[-1])
        return False

    def plan(self, prompt_chunk: int | None = None) -> tuple[list[Job], list[Work]]:
        jobs: list[Job] = []
        batch: list[Work] = []
        reading: list[Job] = []
        tokens, rows = self._limits.step_tokens, self._limits.step_rows
        for job in self._running[:]:
            if job.paused or not job.lease or not self._make_room(job, hold := self._holds[job]):
                continue
            if job.end - hold.seen > 1:
                reading.append(job)
            elif tokens and rows:
                work = self._chunk(job, tokens, rows)
                jobs.append(job)
                batch.append(work)
                tokens, rows = tokens - work.count, rows - work.wanted
        if reading or self._waiting:
            self._plan_prompts(jobs, batch, deque(reading), tokens, rows, prompt_chunk)
        return jobs, batch

    def _chunk(self, job: Job, tokens: int, rows: int) -> Work:
        """A step leaves one state. So it ends at a mark, or goes a little further and has that part replayed."""
        hold, start = self._holds[job], job.computed
        end = min(job.end, start + tokens, job.first_wanted + rows)
        mark = hold.marks[0] if hold.states and hold.marks else end
        if mark < end and (end < job.end or end - mark > _MOST_REPLAYED or len(hold.marks) > 1):
            end = mark
        hold.work = work = super()._chunk(job, self._reach(hold, end) - start, rows)
        if hold.states:
            work.state_from, work.state_to = hold.states
            work.state_after = min(mark - start, work.count)
            work.replayed = min(hold.seen - start, work.count)
        self._lend_window(hold, work)
        return work

    def _lend_window(self, hold: _Hold, work: Work) -> None:
        if self._limits.window:
            if (missing := len(work.pages) - len(hold.pages)) > 0:
                hold.pages.extend([0] * missing)
            work.window_pages = hold.pages

    def _promise(self, job: Job, work: Work) -> int:
        hold = self._holds[job]
        return next((mark for mark in hold.marks if mark - hold.resumed >= self._limits.page_tokens), 0)

    def add_draft(self, job: Job, work: Work, draft: Sequence[int]) -> None:
        """The state is left before the draft, and what is accepted is replayed.

        But while drafts are accepted whole it is left after them, and thrown away when one is not.
        """
        assert job.lease is not None
        hold, length, others = self._holds[job], job.end + len(draft), len(self._running) - 1
        if self.table.grow(job.lease, length, others) and self._reach(hold, length, others) == length:
            super().add_draft(job, work, draft)
            if hold.states and hold.lucky:
                work.state_after = work.count
        self._lend_window(hold, work)

    def advance(self, job: Job, count: int) -> None:
        hold = self._holds[job]
        assert hold.work is not None
        hold.seen = max(hold.seen, job.computed + count)
        if hold.work.drafted:
            hold.lucky = count == hold.work.count
        if hold.states:
            if count < hold.work.state_after:
                return
            count = hold.work.state_after
            hold.states.reverse()
        super().advance(job, count)
        while hold.marks and hold.marks[0] <= job.computed:
            mark = hold.marks.pop(0)
            self._snapshot(job, hold, mark)
            if mark < job.cacheable:
                self._offer_partial_page(job, mark)
        self._let_go(hold, job.computed)

    def _let_go(self, hold: _Hold, computed: int) -> None:
        """Of the pages that have left the window, and of the last state if anyone else may need it."""
        pages, states = self.snapshots.pages, self.snapshots.states
        if self._limits.window and (first := self._first_page(computed)) > hold.first:
            pages.remove(pages.holders, hold.pages[hold.first : first])
            hold.first = first
        if hold.states and (hold.states[1] in states.keepers or states.holders[hold.states[1]] > 1):
            states.remove(states.holders, [hold.states.pop()])
            hold.states.append(states.take())
