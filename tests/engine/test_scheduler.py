"""The scheduler over each kind of KV cache: every read is right, all comes back, and little is computed twice."""

import random

import pytest
from support import toys
from support.checked_engine import (
    KINDS,
    PAGE,
    Generating,
    Scoring,
    assert_all_comes_back,
    computed,
    drafter,
    each_kind,
    engine_for,
    run,
    text,
)
from support.steps import engine_of, spy

import tokenloom
from tokenloom.engine.scheduler import SchedulingPolicy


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


def play(kind, seed, disk=None, again=0):
    """Returns how many tokens were found in a cache."""
    rng, luck_of_memory = random.Random(seed), random.Random(again)
    other = rng.choice(["paged", *KINDS])
    draft = drafter(other, rng.choice([2, 9, 0]), **random_limits(rng, other)) if seed % 2 else None
    engine = engine_for(kind, draft, disk, **random_limits(rng, kind))
    if disk:
        engine.disk.pages_per_fetch = rng.choice([1, 3, 100])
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
            jobs[-1].request = rng.choice([None, "one", "another"])
            engine.submit(jobs[-1:])
        if luck_of_memory.random() < 0.03:
            engine.shed_memory()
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
        if not (disk or any(job.done for job in live)) and any(not job.paused for job in live):
            assert len(engine.backend.steps) > taken, "no job could go on"
    assert all(job.done for job in jobs)
    assert [job.error for job in jobs if job.error and not (job in spoiled and type(job.error) is ValueError)] == []
    assert_all_comes_back(engine)
    if draft:
        assert_all_comes_back(draft.engine)
    engine.close()
    return sum(job.cached_tokens or 0 for job in jobs)


@pytest.mark.parametrize("kind", ["paged", *KINDS])
def test_random_requests_read_only_what_their_own_tokens_wrote(kind, request):
    for seed in range(400 if request.config.getoption("--full", False) else 30):
        play(kind, seed)


@pytest.mark.parametrize("kind", ["paged", *KINDS])
def test_random_requests_read_only_their_own_tokens_from_a_disk_that_loses_some(kind, request, tmp_path):
    first = second = 0
    for seed in range(200 if request.config.getoption("--full", False) else 20):
        first += play(kind, seed, folder := tmp_path / str(seed))
        for path in sorted(folder.iterdir())[:: 9 + seed % 20]:
            path.write_bytes(bytes(path.stat().st_size)) if seed % 3 else path.unlink()
        second += play(kind, seed, folder, again=1)
    assert second > 1.05 * first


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
