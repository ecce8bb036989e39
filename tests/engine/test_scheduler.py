"""The scheduler over each kind of KV cache: every read is right, all comes back, and little is computed twice."""

import random
from array import array

import pytest
from support import toys
from support.steps import engine_of, fix_engine_costs, spy

import tokenloom
from tokenloom.backends import Choice, Limits, Outcome
from tokenloom.engine.draft_model import DraftModel
from tokenloom.engine.engine import Engine
from tokenloom.engine.job import Job
from tokenloom.engine.scheduler import SchedulingPolicy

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


def engine_for(kind, draft=None, **changes):
    window, states = KINDS.get(kind, (0, 0))
    limits = {"step_tokens": 64, "step_rows": 32, "pages": 400, "page_tokens": PAGE}
    limits |= {"window": window, "window_pages": 200 * bool(window), "states": states}
    engine = Engine(CheckingBackend(Limits(**limits | changes)), draft)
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


def random_limits(rng, kind):
    limits = {"step_tokens": rng.choice([1, 7, 40, 200]), "step_rows": rng.choice([1, 6, 40])}
    limits["pages"] = rng.choice([4, 12, 30, 200])
    if kind in ("windowed", "both"):
        limits |= {"window": rng.choice([1, 16, 17, 18, 40]), "window_pages": rng.choice([2, 4, 5, 9, 20, 100])}
    if kind in ("recurrent", "both"):
        limits["states"] = rng.choice([2, 3, 4, 7, 40])
    return limits


def random_job(rng, texts, longest):
    earlier = rng.choice(texts)
    prompt = earlier[: rng.choice([len(earlier), rng.randint(0, len(earlier))])]
    prompt = (prompt + text(rng.choice([0, 1, 9, 50]), rng.random()))[: longest - 1] or [1]
    texts.append(prompt)
    if rng.random() < 0.2:
        job = Scoring(prompt, rng.randrange(len(prompt)))
        job.cacheable = rng.choice([0, job.cacheable])
        return job
    count = rng.randint(1, min(40, longest - len(prompt)))
    job = Generating(prompt, count, rng.choice([0, 0, 0, 5]), rng.choice([0, 3, 31]))
    texts.append(job.expected)
    return job


def play(kind, seed):
    rng = random.Random(seed)
    other = rng.choice(["paged", *KINDS])
    draft = drafter(other, rng.choice([2, 9, 0]), **random_limits(rng, other)) if seed % 2 else None
    engine = engine_for(kind, draft, **random_limits(rng, kind))
    engine.set_policy(SchedulingPolicy(prefill_chunk=rng.choice([None, 5])))
    texts, jobs, spoiled = [text(70, seed)], [], []

    def trouble(batch):
        if any(work.tokens is job.tokens for work in batch for job in spoiled):
            raise ValueError
        if not spoiled and rng.random() < 0.01:
            engine._consistent = rng.random() < 0.7  # as if it had landed in the bookkeeping
            raise KeyboardInterrupt

    engine.backend.trouble = trouble
    for step in range(20_000):
        if len(jobs) < 12 and rng.random() < 0.2:
            jobs.append(random_job(rng, texts, min(engine.limits.longest_text, 170)))
            engine.submit(jobs[-1:])
        live = [job for job in jobs if not job.done]
        if len(jobs) == 12 and not live:
            break
        if live and step < 100:
            job, luck = rng.choice(live), rng.random()
            job.sitting_out = luck < 0.1
            if luck > 0.98:
                engine.cancel([job])
            elif luck > 0.97:
                spoiled.append(job)
        elif step == 100:
            for job in jobs:
                job.sitting_out = False
        engine.wait(lambda: True, live)  # as their readers would
        taken = len(engine.backend.steps)
        try:
            engine._step()
        except KeyboardInterrupt:
            continue
        if not any(job.done for job in live) and any(not job.paused for job in live):
            assert len(engine.backend.steps) > taken, "no job could go on"
    assert all(job.done for job in jobs)
    assert [job.error for job in jobs if job.error and not (job in spoiled and type(job.error) is ValueError)] == []
    assert_all_comes_back(engine)
    if draft:
        assert_all_comes_back(draft.engine)


@pytest.mark.parametrize("kind", ["paged", *KINDS])
def test_random_requests_read_only_what_their_own_tokens_wrote(kind, request):
    for seed in range(400 if request.config.getoption("--full", False) else 30):
        play(kind, seed)


def test_window_pages_come_back_as_they_leave_the_window():
    engine = engine_for("windowed", window=64)
    pages, held = engine.scheduler.cache.snapshots.pages, []
    engine.backend.trouble = lambda batch: held.append(len(pages.job_refs))
    run(engine, Generating(text(10), 640))
    assert max(held) == 5
    assert pages.touched == 6  # with the prompt's snapshot


@each_kind
def test_the_next_turn_starts_from_the_reply_or_from_where_the_prompt_was_stable(kind):
    engine, prompt = engine_for(kind), text(200)
    first = Generating(prompt, 100)
    assert len(run(engine, first)) == 4 + 99  # the snapshot takes no step of its own
    kept, stripped, again = (
        Generating([*first.expected, 7], 1),
        Generating(prompt[:-2] + text(30), 1),
        Generating(prompt, 9),
    )
    for job in (kept, stripped, again):
        run(engine, job)
    assert kept.cached_tokens == 299
    assert (stripped.cached_tokens, again.cached_tokens) == (195, 199 if kind == "windowed" else 195)


@each_kind
def test_a_common_start_is_computed_once_in_a_batch_and_twice_in_a_row(kind):
    def jobs():
        return [Generating(text(200) + text(60, seed), 50) for seed in range(1, 13)]

    batch, row, engine = jobs(), jobs(), engine_for(kind, window_pages=24)
    run(engine_for(kind), *batch)
    for job in row:
        run(engine, job)
    assert [job.cached_tokens for job in batch] == [0] + [192] * 11
    assert [job.cached_tokens for job in row] == [0, 0] + [192] * 10


@each_kind
def test_samples_of_one_prompt_share_it(kind):
    jobs = [Generating(text(200), 5) for _ in range(4)]
    run(engine_for(kind), *jobs)
    assert all(job.cached_tokens >= 195 for job in jobs[1:])


@each_kind
def test_choices_after_one_context_share_it(kind):
    jobs = [Scoring(text(100) + text(30, seed), 99) for seed in range(1, 5)]
    run(engine_for(kind), *jobs)
    assert [job.cached_tokens for job in jobs] == [0, 99, 99, 99]


@pytest.mark.parametrize("wrong", [0, 6])
def test_replay_costs_no_step_and_stops_no_draft(wrong):
    def steps(kind):
        draft = drafter(kind, wrong)
        taken = run(engine_for(kind, draft), Generating(text(30), 200, room=6))
        assert len(draft.engine.scheduler.cache.snapshots.kept) == 1
        assert computed(draft.engine.backend.steps) < 30 + 14 * len(taken)
        return taken

    plain, replaying = steps("windowed"), steps("both")
    assert len(plain) == len(replaying) < 70
    assert computed(replaying) <= computed(plain) + (2 * 200 if wrong else 5)


THINKING = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n<think>\nLet me think this through.\n{% endif %}"
)


@pytest.mark.parametrize("name", ["gemma3", "mistral", "qwen3.5"])
def test_a_second_turn_computes_only_the_reply_and_the_new_message(toy, name):
    model, options = (
        tokenloom.load(toy(name), chat_template=THINKING),
        {"max_tokens": 90, "ignore_eos": True, "seed": 1},
    )
    messages = [{"role": "user", "content": "Hello world, at some length. " * 6}]
    for _ in range(2):
        model.generate(messages, **options)
        history = model.encode(messages, template_args={"add_generation_prompt": False})
        messages += [{"role": "assistant", "content": "Hm.</think>Yes"}, {"role": "user", "content": "Why? " * 9}]
        steps = spy(model)
        second = model.generate(messages, **options)
        assert steps[0][0][0] == second.usage.cached_tokens >= len(history)
    fresh = tokenloom.load(toy(name), chat_template=THINKING)
    assert second.token_ids == fresh.generate(messages, **options).token_ids


@pytest.mark.parametrize("name", ["gemma3", "mistral"])
def test_ten_windows_of_text_take_about_one_of_cache(toy, name):
    model = tokenloom.load(toy(name), threads=1, speculate=False)
    model.generate([5, 6, 7], max_tokens=10 * toys.WINDOW, ignore_eos=True)
    assert 0 < engine_of(model).scheduler.cache.snapshots.pages.touched <= toys.WINDOW / PAGE + 3


def test_a_model_that_is_all_windows_outgrows_any_cache_that_holds_one(toy):
    page_bytes = engine_of(tokenloom.load(toy("mistral"))).backend.window_page_bytes
    ids, span = toys.random_ids(300), -(-(toys.WINDOW - 1) // PAGE) + 1
    model = tokenloom.load(toy("mistral"), cache_bytes=span * page_bytes)
    assert model.info.cache_bytes == span * page_bytes
    assert (model.logits(ids) == tokenloom.load(toy("mistral")).logits(ids)).all()
    with pytest.raises(tokenloom.ArgumentError, match=f"the cache holds {(span - 1) * PAGE}"):
        tokenloom.load(toy("mistral"), cache_bytes=(span - 1) * page_bytes).logits(ids)


@pytest.mark.parametrize("name", ["gemma3", "qwen3.5"])
def test_tokens_that_a_grammar_forces_reach_the_cache(toy, name):
    model, prompt = tokenloom.load(toy(name), threads=1), toys.random_ids(40)
    steps = spy(model)
    reply = model.generate(prompt, regex="Hello there, [a-z]{5} and a good day to all of [a-z]{5}", seed=0)
    assert len(steps) < len(reply.token_ids)
    longer, options = [*prompt, *reply.token_ids, 9], {"max_tokens": 3, "logprobs": 2, "seed": 0}
    resumed = model.generate(longer, **options)
    assert resumed.usage.cached_tokens > len(prompt)
    assert resumed.tokens == tokenloom.load(toy(name), threads=1).generate(longer, **options).tokens
