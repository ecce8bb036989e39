"""Logits and seeded samples depend on nothing but the weights, the precision and the tokens."""

import contextlib
import itertools

import pytest
from support import replay, toys
from support.native import PORTABLE, assert_same_bits
from support.steps import assert_idle, engine_of, fix_costs, force_drafts, forget_cache, spy

import tokenloom
from tokenloom import Request
from tokenloom.backends.cpu import backend
from tokenloom.loading import loader as loading

SETTINGS = [
    ("llama", {"bits": 4}),
    ("llama3", {}),
    ("llama-linear-biases", {"precision": "exact", "bits": 3}),
    ("bloom", {"bits": 8, "cache_bits": 8}),
    ("gpt2", {"bits": 2, "group_size": 64}),
    ("gpt2-options", {"precision": "exact"}),
]
SAMPLED = {
    "max_tokens": 12,
    "temperature": 1.2,
    "top_p": 0.95,
    "repetition_penalty": 1.1,
    "logprobs": 3,
    "ignore_eos": True,
}
each_setting = pytest.mark.parametrize(("name", "options"), SETTINGS, ids=[name for name, _ in SETTINGS])
_WAYS = [{"bits": 4}, {}, {"precision": "exact"}, {"bits": 8, "cache_bits": 8}]
FAMILIES = list(zip(toys.FAMILY_TOYS, itertools.cycle(_WAYS)))
_EVERY_OPERATION = ("gemma2", "gemma4-moe", "gpt-oss", "deepseek-v3", "qwen4-moe", "qwen3.5-moe", "lfm3", "nemotron-h")
each_family = pytest.mark.parametrize(("name", "options"), FAMILIES, ids=list(toys.FAMILY_TOYS))


@pytest.mark.parametrize(("name", "options"), SETTINGS + FAMILIES, ids=[name for name, _ in SETTINGS + FAMILIES])
def test_every_instruction_set(runtime, toy, monkeypatch, name, options):
    """From rounding the weights to drawing the tokens."""
    if isinstance(runtime, replay.ReplayRuntime) and name in toys.FAMILY_TOYS and name not in _EVERY_OPERATION:
        pytest.skip("replaying is slow")
    monkeypatch.setattr(backend, "STEP_TOKENS", 64)  # a replayed step carries its buffers with it

    def results(on):
        monkeypatch.setattr(loading, "Runtime", lambda threads, isa: on)
        with tokenloom.load(toy(name), cache_bytes=600_000, **options) as model:
            assert model.info.kernels == on.isa
            prompts = [toys.random_ids(30 if "emulated" in runtime.isa else 270), [7]]
            return model.logits(toys.random_ids(9)), [c.tokens for c in model.generate_many(prompts, seed=3, **SAMPLED)]

    (logits, tokens), (expected_logits, expected_tokens) = results(runtime), results(PORTABLE)
    assert_same_bits(logits, expected_logits)
    assert tokens == expected_tokens


@each_setting
def test_threads_and_chunks(toy, monkeypatch, name, options):
    ids = toys.random_ids(300)
    expected = tokenloom.load(toy(name), threads=1, **options).logits(ids)
    for threads, step_tokens in ((2, 512), (3, 37), (2, 1), (7, 256)):
        monkeypatch.setattr(backend, "STEP_TOKENS", step_tokens)
        assert_same_bits(tokenloom.load(toy(name), threads=threads, **options).logits(ids), expected)


@each_setting
def test_alone_in_a_batch_and_from_the_cache(toy, name, options):
    start = toys.random_ids(260)
    prompts = [start[:length] + toys.random_ids(3, length) for length in (1, 15, 16, 40, 41, 250, 255, 260)]
    alone = [tokenloom.load(toy(name), **options).generate(p, seed=i, **SAMPLED) for i, p in enumerate(prompts)]
    assert not any(completion.usage.cached_tokens for completion in alone)

    model = tokenloom.load(toy(name), **options)
    batched = model.generate_many(prompts, seed=0, **SAMPLED)
    warm = model.generate_many([Request(p, seed=i) for i, p in enumerate(prompts)][::-1], **SAMPLED)[::-1]
    assert [c.usage.cached_tokens for c in warm] == [len(prompt) - 1 for prompt in prompts]
    assert [c.tokens for c in batched] == [c.tokens for c in warm] == [c.tokens for c in alone]


@each_family
def test_a_family_in_any_threads_and_chunks(toy, monkeypatch, name, options):
    ids = toys.random_ids(290)
    expected = tokenloom.load(toy(name), threads=1, **options).logits(ids)
    for threads, step_tokens, length in ((3, 37, 290), (2, 1, 60)):
        monkeypatch.setattr(backend, "STEP_TOKENS", step_tokens)
        assert_same_bits(tokenloom.load(toy(name), threads=threads, **options).logits(ids[:length]), expected[:length])


@each_family
def test_a_family_however_it_is_scheduled(toy, name, options):
    start, sampled = toys.random_ids(270), SAMPLED | {"max_tokens": 24}
    prompts = [start[:length] + toys.random_ids(3, length) for length in (1, 40, 45, 100, 260)]
    model = tokenloom.load(toy(name), threads=1, speculate=False, **options)

    def together(**more):
        completions = model.generate_many(prompts, seed=0, **sampled | more)
        assert [c.tokens for c in completions] == [c.tokens for c in alone]
        assert_idle(model)
        return [c.usage.cached_tokens for c in completions]

    alone = [forget_cache(model) or model.generate(prompt, seed=i, **sampled) for i, prompt in enumerate(prompts)]
    assert not any(completion.usage.cached_tokens for completion in alone)
    forget_cache(model)
    assert together()[-1] > 90
    assert all(cached >= len(prompt) - 8 for cached, prompt in zip(together(), prompts, strict=True))
    scores = model.score(prompts[3], alone[3].token_ids, logprobs=3)
    assert [(t.id, t.logprob, t.top) for t in scores] == [(t.id, t.logprob, t.top) for t in alone[3].tokens]

    # Drafts that are right but for every eleventh token, and a job that loses its cache every third step.
    replies = {len(prompt): prompt + each.token_ids for prompt, each in zip(prompts, alone, strict=True)}
    spoiled = {key: [id ^ (place % 11 == 0) for place, id in enumerate(ids)] for key, ids in replies.items()}
    force_drafts(model, lambda job: spoiled[job.prompt_tokens][len(job.tokens) :][:4])
    scheduler = engine_of(model).scheduler
    drafted, plan, turns = [], scheduler.plan, itertools.count()
    spy(model, lambda batch: drafted.extend(work.drafted for work in batch))

    def preempting(prefill_chunk):
        if next(turns) % 3 == 2 and scheduler.running:
            scheduler.preempt(scheduler.running[-1])
        return plan(prefill_chunk)

    scheduler.plan = preempting
    together(speculate=True)
    assert sum(drafted) > 40


@pytest.mark.parametrize("name", ["gemma3", "mistral", "qwen3.5"])
def test_a_small_cache_and_a_draft_model_of_the_same_kind(toy, name):
    prompts, sampled = [toys.random_ids(20 + 9 * i, i) for i in range(5)], SAMPLED | {"max_tokens": 40, "seed": 0}
    roomy = tokenloom.load(toy(name), threads=1, speculate=False)
    stage = engine_of(roomy).backend
    cache_bytes = 8 * (stage.page_bytes + stage.window_page_bytes) + 3 * stage.state_bytes
    small = fix_costs(tokenloom.load(toy(name), threads=1, cache_bytes=cache_bytes, draft_model=toy(name)))
    drafted = []
    spy(small, lambda batch: drafted.extend(work.drafted for work in batch))
    assert [c.tokens for c in small.generate_many(prompts, **sampled)] == [
        c.tokens for c in roomy.generate_many(prompts, **sampled)
    ]
    assert sum(drafted) > 40


@each_setting
def test_scoring_a_completion_gives_its_own_probabilities(toy, name, options):
    prompt = toys.random_ids(250)
    completion = tokenloom.load(toy(name), **options).generate(prompt, seed=1, **SAMPLED)
    scores = tokenloom.load(toy(name), **options).score(prompt, completion.token_ids, logprobs=3)
    assert [(t.id, t.logprob, t.top) for t in scores] == [(t.id, t.logprob, t.top) for t in completion.tokens]


@pytest.mark.parametrize("bits", [None, 4])
def test_a_real_model(smol_folder, monkeypatch, bits):
    def results(isa, threads, company):
        with monkeypatch.context() as patch, contextlib.ExitStack() as stack:
            patch.setenv("TOKENLOOM_ISA", isa)
            model = stack.enter_context(tokenloom.load(smol_folder, bits=bits, threads=threads))
            prompts = ["Once upon a time", *(f"Once upon {'a b ' * i}" for i in range(company))]
            return model.generate_many(prompts, seed=0, **SAMPLED | {"max_tokens": 6})[0].tokens

    expected = results("", 2, 0)
    assert results("", 3, 7) == results("avx2", 1, 2) == results("portable", 2, 0) == expected
