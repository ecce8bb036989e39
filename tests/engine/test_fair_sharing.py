"""No request waits long for another, whatever that one's length, choices, grammar or draft model."""

import itertools
import mmap
import time

import pytest
from support import toys
from support.checked_engine import KINDS, PAGE, Generating, assert_all_comes_back, drafter, engine_for, run, text
from support.steps import engine_of, spy

import tokenloom
from tokenloom.engine.scheduler import SchedulingPolicy
from tokenloom.grammar.constraint import Constraint
from tokenloom.model import pipeline_of

every_kind = pytest.mark.parametrize("kind", ["paged", *KINDS])


def steps_until(engine, condition):
    before = len(engine.backend.steps)
    engine.wait(condition)
    return len(engine.backend.steps) - before


def steps_to_first_token(engine, job):
    prompt = job.length
    engine.submit([job])
    return steps_until(engine, lambda: job.length > prompt)


def finish(engine, jobs):
    engine.wait(lambda: all(job.done for job in jobs))
    assert [job.error for job in jobs] == [None] * len(jobs)
    assert_all_comes_back(engine)


@every_kind
def test_a_short_request_passes_a_long_prompt(kind):
    engine, long = engine_for(kind), Generating(text(2000), 2)
    engine.submit([long])
    engine.wait(lambda: long.computed > 100)
    short = Generating(text(20, 1), 3)
    assert steps_to_first_token(engine, short) == 1
    finish(engine, [long, short])


def test_a_long_prompt_has_half_of_each_step_however_many_short_ones_come():
    engine, jobs = engine_for("paged"), [Generating(text(1280), 1)]
    engine.submit(jobs)
    for seed in range(1, 43):
        for job in (new := [Generating(text(20, 3 * seed + each), 1) for each in range(3)]):
            engine.submit([job])
        jobs += new
        engine._step()
    assert jobs[0].done
    finish(engine, jobs)


def test_a_cached_prefix_does_not_count_towards_a_prompts_length():
    engine = engine_for("paged")
    run(engine, Generating(text(1000), 1))
    others = [Generating(text(500, seed), 1) for seed in (1, 2)]
    for job in others:
        engine.submit([job])
    turn = Generating([*text(1000), 5, 6], 1)
    assert steps_to_first_token(engine, turn) == 1
    finish(engine, [*others, turn])


def test_short_requests_pass_a_prompt_that_does_not_fit_yet_and_it_waits_only_for_older_ones():
    engine = engine_for("paged", pages=32)
    first, long = Generating(text(40), 100), Generating(text(30 * PAGE, 1), 2)
    steps_to_first_token(engine, first)
    engine.submit([long])
    passing = [Generating(text(10, seed), 300) for seed in (2, 3)]
    assert [steps_to_first_token(engine, job) for job in passing] == [1, 1]
    engine.wait(lambda: first.done)
    assert not long.running
    assert steps_until(engine, lambda: long.done) <= 30 * PAGE / 64 + 3
    finish(engine, [first, long, *passing])


@every_kind
@pytest.mark.parametrize("together", [True, False], ids=["choices", "requests"])
def test_a_short_request_passes_more_replies_than_a_step_has_rows_for(kind, together):
    states = {"states": 9 if together else 200} if KINDS.get(kind, (0, 0))[1] else {}
    engine, many = engine_for(kind, step_rows=24, **states), [Generating(text(30), 40) for _ in range(48)]
    engine.set_policy(SchedulingPolicy(prefill_chunk=32))
    for jobs in [many] if together else ([job] for job in many):
        engine.submit(jobs)
    for _ in range(20):
        engine._step()
    short = Generating(text(12, 1), 6)
    assert steps_to_first_token(engine, short) <= 2
    assert steps_until(engine, lambda: short.done) <= (5 if together else 15)
    finish(engine, [*many, short])


def test_two_requests_share_the_rows_equally_whatever_their_choices():
    engine = engine_for("paged", step_rows=16)
    large, small = ([Generating(text(5, n), 60) for _ in range(n)] for n in (64, 8))
    engine.submit(large)
    engine.wait(lambda: large[0].length > 10)
    engine.submit(small)
    assert steps_until(engine, lambda: all(job.done for job in small)) <= 60 + 4
    finish(engine, large + small)


def test_a_draft_model_reads_a_long_prompt_a_little_at_a_time():
    draft = drafter("paged", wrong=0)
    engine, long, other = engine_for("paged", draft), Generating(text(1000), 300, room=4), Generating([7], 400)
    sizes, before = [], draft.engine.backend.steps
    engine.backend.trouble = lambda batch: sizes.append(sum(count for step in before for _, count in step))
    engine.submit([long])
    engine.submit([other])
    finish(engine, [long, other])
    assert max(later - earlier for earlier, later in itertools.pairwise(sizes)) <= 32 + 40
    assert sizes[-1] > 1000 + 200  # it did draft in the end


@pytest.mark.parametrize(("choices", "seconds"), [(3, 60.0), (64, 0.004)])
def test_only_a_slow_grammars_own_request_waits_for_it(toy, monkeypatch, choices, seconds):
    look_ahead, masks = Constraint._look_ahead, []

    def slowly(constraint, *taken):
        look_ahead(constraint, *taken)
        masks.append(taken)
        constraint.seconds = seconds

    monkeypatch.setattr(Constraint, "_look_ahead", slowly)
    model = tokenloom.load(toy("llama"), speculate=False)
    pipeline, options = pipeline_of(model), {"regex": "[a-z]{2000}", "max_tokens": 20, "seed": 1}
    slow = pipeline.prepare_choices([5, 6], options, choices)
    pipeline.engine.submit(slow)
    pipeline.engine.wait(lambda: slow[-1].generated)
    masks.clear()
    lane = pipeline.engine.scheduler.slow_lane
    monkeypatch.setattr(lane, "earn", lambda _, earn=lane.earn: earn(0.001))
    assert len(model.generate([7], max_tokens=100, ignore_eos=True).token_ids) == 100
    assert (len(masks) - 2) * seconds < 100 * 0.001
    pipeline.engine.wait(lambda: all(job.done for job in slow))
    assert slow[0].completion.token_ids == model.generate([5, 6], **options).token_ids


def test_choices_are_prepared_and_computed_once_and_have_unrelated_seeds(model, monkeypatch):
    pipeline, encodings, steps = pipeline_of(model), [], spy(model)
    encode, prompt = pipeline.codec.encode, "Hello world, at some length. " * 12
    monkeypatch.setattr(pipeline.codec, "encode", lambda *args, **more: encodings.append(1) or encode(*args, **more))
    options = {"max_tokens": 8, "ignore_eos": True, "speculate": False}
    five = model.sample(prompt, 8, seed=5, **options)
    assert len(encodings) == 1
    assert sum(count for step in steps for _, count in step) < five[0].usage.prompt_tokens + 8 * (PAGE + 8)
    seeds = [each.seed for each in five + model.sample(prompt, 8, seed=6, **options)]
    assert (seeds[:2], len(set(seeds))) == ([5, 27830528418597], 16)
    assert [each.token_ids for each in five] == [
        model.generate(prompt, seed=seed, **options).token_ids for seed in seeds[:8]
    ]
    with pytest.raises(tokenloom.ArgumentError, match="n must be"):
        model.sample(prompt, 0)


def resident_bytes(memory):
    """Untouched and released pages read as zeros."""
    return sum(any(memory[at : at + mmap.PAGESIZE]) for at in range(0, len(memory), mmap.PAGESIZE)) * mmap.PAGESIZE


@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen3.5"])
def test_idle_pages_go_back_when_the_machine_runs_short(toy, name, monkeypatch):
    model = tokenloom.load(toy(name), cache_bytes=2**22)
    engine, prompts = engine_of(model), [toys.random_ids(300, seed) for seed in range(6)]
    options = {"max_tokens": 3, "logprobs": 1, "seed": 1}
    before = [model.generate(prompt, **options).tokens for prompt in prompts]
    caches = [cache.data for each in engine.backend._caches.values() for cache in each]
    held = sum(map(resident_bytes, caches))
    monkeypatch.setattr("tokenloom.system.host.is_short_of_memory", lambda: True)
    monkeypatch.setattr("tokenloom.engine.engine.MEMORY_CHECK_SECONDS", 0)
    engine._next_memory_check = time.perf_counter()
    model.generate([5], max_tokens=12, ignore_eos=True, speculate=False)
    assert sum(map(resident_bytes, caches)) < held / 3
    assert [model.generate(prompt, **options).tokens for prompt in prompts] == before
