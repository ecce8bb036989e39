"""An engine over a back end that checks every read of its cache, and jobs that check every token."""

import random
from array import array

import pytest

from support.steps import fix_engine_costs
from tokenloom.backends import Choice, Limits, Outcome
from tokenloom.engine.cache.disk import DiskCache
from tokenloom.engine.cache.entry_folder import EntryFolder
from tokenloom.engine.draft_model import DraftModel
from tokenloom.engine.engine import Engine
from tokenloom.engine.job import Job

PAGE = 16
KINDS = {"windowed": (40, 0), "recurrent": (0, 9), "both": (40, 9)}
each_kind = pytest.mark.parametrize("kind", KINDS)  # of those that take snapshots


def prefixes(tokens):
    """A name for each prefix, by its length."""
    names = [0]
    for token in tokens:
        names.append(hash((names[-1], token)))
    return names


def next_token(name):
    return name % 5


def continuation(prompt, count):
    name, tokens = prefixes(prompt)[-1], []
    for _ in range(count):
        tokens.append(next_token(name))
        name = hash((name, tokens[-1]))
    return tokens


class CheckingBackend:
    """A back end whose pages and states hold the names of the prefixes that they were computed from."""

    decode_bytes = 1

    def __init__(self, limits, wrong=0):
        self.limits = limits
        self.pages = [None] * limits.pages * PAGE
        self.window = [None] * limits.window_pages * PAGE
        self.states = [None] * limits.states
        self.steps = []
        self.wrong = wrong  # as a draft model, it errs once in so many tokens
        self.trouble = lambda batch: None

    def step(self, batch):
        assert sum(work.count for work in batch) <= self.limits.step_tokens
        assert sum(work.wanted for work in batch) <= self.limits.step_rows
        names = [prefixes(work.tokens) for work in batch]
        for work, name in zip(batch, names, strict=True):  # all write first, so that a clash shows
            assert 0 <= work.wanted <= work.count > 0
            for position in range(work.start, work.start + work.count):
                self.pages[self._place(work.pages, position)] = name[position + 1]
                if self.limits.window:
                    self.window[self._place(work.window_pages, position)] = name[position + 1]
            if self.limits.states:
                assert 1 <= work.state_after <= work.count
                assert work.state_to not in [other.state_from for other in batch]
                self.states[work.state_to] = name[work.start + work.state_after]
        self.trouble(batch)
        self.steps.append([(work.start, work.count) for work in batch])
        return [self._read(work, name) for work, name in zip(batch, names, strict=True)]

    def _place(self, pages, position):
        return pages[position // PAGE] * PAGE + position % PAGE

    def _read(self, work, names):
        end = work.start + work.count
        assert [self.pages[self._place(work.pages, p)] for p in range(end)] == names[1 : end + 1]
        if self.limits.window:
            assert len(work.window_pages) == len(work.pages)
            first = max(work.start - self.limits.window + 1, 0)
            assert [self.window[self._place(work.window_pages, p)] for p in range(first, end)] == names[
                first + 1 : end + 1
            ]
        if self.limits.states and work.start:
            assert self.states[work.state_from] == names[work.start]
        rows = names[end - work.wanted + 1 : end + 1]
        return Outcome([Choice(next_token(name + bool(self.wrong and name // 5 % self.wrong == 0))) for name in rows])

    def copy_page(self, source, target):
        self.pages[target * PAGE : (target + 1) * PAGE] = self.pages[source * PAGE : (source + 1) * PAGE]

    def release(self, kind, slots):
        cells, size = self._cells(kind)
        cells[slots.start * size : slots.stop * size] = [None] * len(slots) * size

    def _cells(self, kind):
        return {"paged": (self.pages, PAGE), "windowed": (self.window, PAGE), "recurrent": (self.states, 1)}[kind]

    def slot_bytes(self, kind):
        return 8 * self._cells(kind)[1]

    def read_slot(self, kind, slot):
        cells, size = self._cells(kind)
        return array("q", cells[slot * size : (slot + 1) * size]).tobytes()

    def write_slot(self, kind, slot, data):
        cells, size = self._cells(kind)
        cells[slot * size : (slot + 1) * size] = array("q", bytes(data))

    def copy_window_page(self, source, target):
        self.window[target * PAGE : (target + 1) * PAGE] = self.window[source * PAGE : (source + 1) * PAGE]


class Generating(Job):
    """Generates `count` tokens. Now and then it knows the next `forced` beforehand, as under a grammar."""

    def __init__(self, prompt, count, forced=0, room=0):
        super().__init__(prompt, len(prompt) - 1, len(prompt))
        self.reusable_prefix = max(len(prompt) - 5, 0)
        self.expected = [*prompt, *continuation(prompt, count)]
        self.length, self.forced, self.room, self.sitting_out = len(prompt), forced, room, False

    paused = property(lambda self: self.sitting_out)
    draft_room = property(lambda self: min(self.room, len(self.expected) - self.end - 1))

    def accept(self, outcome, seconds):
        for choice in outcome.choices:
            assert choice.id == self.expected[self.length]
            if len(self.tokens) == self.length:
                self.tokens.append(choice.id)
            self.length += 1
        if self.forced and self.length % 3 == 0:
            self.tokens.extend(self.expected[len(self.tokens) : min(self.length + self.forced, len(self.expected) - 1)])
        self.first_wanted, self.end = self.length - 1, len(self.tokens)
        self.done = self.length == len(self.expected)


class Scoring(Job):
    sitting_out = False

    def __init__(self, tokens, first):
        super().__init__(tokens, first, len(tokens))
        self.names = prefixes(tokens)

    def accept(self, outcome, seconds):
        for choice in outcome.choices:
            self.first_wanted += 1
            assert choice.id == next_token(self.names[self.first_wanted])
        self.done = self.first_wanted == self.end


def engine_for(kind, draft=None, disk=None, disk_bytes=2**30, **changes):
    window, states = KINDS.get(kind, (0, 0))
    limits = {"step_tokens": 64, "step_rows": 32, "pages": 400, "page_tokens": PAGE}
    limits |= {"window": window, "window_pages": 200 * bool(window), "states": states}
    backend = CheckingBackend(Limits(**limits | changes))
    engine = Engine(backend, draft, disk=disk and DiskCache(EntryFolder(disk, disk_bytes), b"model", backend))
    fix_engine_costs(engine)
    return engine


def drafter(kind, wrong, **changes):
    engine = engine_for(kind, **changes)
    engine.backend.wrong = wrong
    return DraftModel(engine, engine.limits.longest_text, 1000, 1, 1000, ())


def run(engine, *jobs):
    """Returns the steps that they took."""
    engine.backend.steps = []
    engine.submit(jobs)
    engine.wait(lambda: all(job.done for job in jobs))
    assert [job.error for job in jobs] == [None] * len(jobs)
    return engine.backend.steps


def computed(steps):
    return sum(count for step in steps for _, count in step)


def text(length, seed=0):
    return random.Random(seed).choices(range(10, 1000), k=length)


def assert_all_comes_back(engine):
    engine.stats()
    cache = engine.scheduler.cache
    assert cache.pool.available == cache.pool.pages
    assert not cache.tables
    if not cache.takes_snapshots:
        return
    assert not cache.allocations
    snapshots = cache.snapshots
    for snapshot in list(snapshots.kept.values()):
        snapshots.drop(snapshot)
    for slots in (snapshots.pages, snapshots.states):
        assert not slots.job_refs
        assert not slots.snapshot_refs
        assert sorted(slots.free) == list(range(slots.touched))
