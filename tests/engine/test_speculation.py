"""Drafts are accepted, and change nothing but the number of steps."""

import dataclasses
import json
import math
import random
import subprocess
import sys
import weakref
from array import array
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from support import toys
from support.steps import assert_idle, engine_of, fix_costs, force_drafts, ids_of, spy, touched_pages

import tokenloom
from benchmarks.speculation import PASSAGE
from tokenloom import ArgumentError, Request
from tokenloom.engine.generation import MAX_UNREAD
from tokenloom.engine.speculation.costs import StepCosts
from tokenloom.engine.speculation.lookup import NgramMatcher
from tokenloom.evaluate import speed

pytestmark = pytest.mark.timeout(120)
PROMPT = toys.random_ids(21)
FREE = {"max_tokens": 60, "ignore_eos": True, "seed": 1}
LOOP = FREE | {"logit_bias": {70: 100}}  # the reply is one token over and over


def draft_from(model, whole, wrong=(), length=7, spoil=lambda token: token ^ 1):
    """Makes the model draft from the text `whole`, with the tokens at `wrong` places spoiled. Returns that text."""
    tokens = [spoil(token) if place in wrong else token for place, token in enumerate(whole)] + [9] * length
    force_drafts(model, lambda job: tokens[len(job.tokens) :][:length])
    return tokens


def untimed(completion):
    return dataclasses.replace(completion, timings=None)


def pieces_of(model, prompt, **options):
    pieces = list(model.stream(prompt, **options))
    return [(piece.text, piece.token_ids, piece.tokens) for piece in pieces], untimed(pieces[-1].completion)


@pytest.fixture(scope="module")
def plain(toy):
    return tokenloom.load(toy("llama"), speculate=False)


@given(
    st.fixed_dictionaries(
        {"seed": st.integers(0, 99), "max_tokens": st.integers(1, 50)},
        optional={
            "temperature": st.sampled_from([0, 0.7]),
            "top_p": st.just(0.9),
            "top_k": st.just(5),
            "repetition_penalty": st.just(1.5),
            "presence_penalty": st.just(0.5),
            "frequency_penalty": st.just(0.5),
            "logprobs": st.integers(0, 3),
            "logit_bias": st.just({2: 5}),
            "stop": st.sampled_from(["e", "th"]),
        },
    ),
    st.integers(0, 20),
    st.sets(st.integers(21, 70), max_size=12),
    st.integers(1, 31),
)
def test_whatever_is_drafted_the_pieces_are_the_same(toy, options, min_tokens, wrong, length):
    options["min_tokens"] = min(min_tokens, options["max_tokens"])
    expected = pieces_of(tokenloom.load(toy("llama")), PROMPT, speculate=False, **options)
    model, whole = tokenloom.load(toy("llama")), PROMPT + expected[1].token_ids
    draft_from(model, whole, wrong, length)
    assert pieces_of(model, PROMPT, **options) == expected
    assert_idle(model)
    assert model.generate([*whole, 9, 9], max_tokens=1).usage.cached_tokens == len(whole) - 1


@pytest.mark.parametrize(("name", "load"), [("llama", {"bits": 4}), ("bloom", {}), ("gpt2", {"precision": "exact"})])
def test_a_draft_is_kept_up_to_its_first_wrong_token(toy, name, load):
    options = FREE | {"max_tokens": 20, "logprobs": 2}
    expected = untimed(tokenloom.load(toy(name), **load).generate(PROMPT, speculate=False, **options))
    model = tokenloom.load(toy(name), **load)
    draft_from(model, PROMPT + expected.token_ids, wrong={24, 25})
    steps = spy(model)
    assert untimed(model.generate(PROMPT, **options)) == expected
    assert steps == [[(0, 21)], [(21, 8)], [(24, 8)], [(25, 8)], [(33, 7)]]


@pytest.mark.parametrize("ending", [{"stop_ids": [70]}, {"max_tokens": 6}])
def test_rejected_drafts_and_those_past_the_end_stay_out_of_the_cache(model, plain, ending):
    options = FREE | {"logit_bias": {70: 100}, "min_tokens": 5} | ending
    whole = PROMPT + plain.generate(PROMPT, **options).token_ids
    drafted = draft_from(model, whole + [70] * 40, wrong={23}, length=30)
    assert PROMPT + model.generate(PROMPT, **options).token_ids == whole
    for prompt, cached in ((drafted, 23), (whole + [70] * 40, len(whole) - 1)):
        completion = model.generate(prompt, speculate=False, logprobs=1, **FREE)
        assert completion.usage.cached_tokens == cached
        assert completion.tokens == plain.generate(prompt, logprobs=1, **FREE).tokens


def test_a_rejected_draft_that_gives_nan_fails_nothing(copy_of):
    folder = copy_of("llama")
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][0] = torch.nan
    save_file(tensors, folder / "nan.safetensors")
    model, options = tokenloom.load(folder / "nan.safetensors"), FREE | {"logit_bias": {0: -math.inf}}
    expected = model.generate(PROMPT, speculate=False, **options).token_ids
    draft_from(model, PROMPT + expected, wrong=range(24, 80, 5), spoil=lambda token: 0)
    assert model.generate(PROMPT, **options).token_ids == expected

    draft_from(model, PROMPT + [0] * 60)  # now it is really drawn
    pieces = []
    with pytest.raises(tokenloom.GenerationError, match="NaN"):
        pieces.extend(model.stream(PROMPT, **FREE | {"logit_bias": {0: 100}}))
    assert ids_of(pieces) == [0]


@given(st.lists(st.sampled_from([0, 1, 0xD800, 70_000]), min_size=2, max_size=45), st.integers(1, 44))
def test_lookup_continues_the_latest_of_the_longest_matches(tokens, seen):
    lookup, tokens = NgramMatcher(), array("i", tokens)
    lookup.draft(tokens[:seen], 9)
    draft, chances = lookup.draft(tokens, 50) or ([], [])
    assert chances == sorted(chances, reverse=True)

    def matched(end):
        return next(n for n in range(33) if n in (end, 32) or tokens[end - n - 1] != tokens[-n - 1])

    length, source = max((matched(end), end) for end in range(1, len(tokens)))
    if 0 < length < 32:
        assert draft == (list(tokens[source:]) * 50)[: len(chances)]
    assert length or not chances
    assert chances or length < 16


def test_a_real_model_quotes_in_few_steps(smol_folder):
    model = fix_costs(tokenloom.load(smol_folder, bits=8), lambda count: 0.85 + 0.15 * count)
    prompt, options = f"{PASSAGE}\n\n{PASSAGE[:150]}", {"max_tokens": 60, "temperature": 0.5, "seed": 0, "logprobs": 1}
    expected = model.generate(prompt, speculate=False, **options).tokens
    steps = spy(model)
    assert model.generate(prompt, **options).tokens == expected
    assert len(steps) < 15


@pytest.mark.parametrize(
    ("cost", "longest"),
    [(lambda n: n, 1), (lambda n: 1 if n <= 4 else n, 4), (lambda n: 1, MAX_UNREAD)],
    ids=["none", "knee", "free"],
)
def test_the_length_of_a_draft_follows_its_cost(model, cost, longest):
    steps = spy(fix_costs(model, cost))
    assert model.generate([5], **LOOP | {"max_tokens": 200}).token_ids == [70] * 200
    assert max(count for ((_, count),) in steps) == longest


def test_a_batch_shares_the_room_for_drafts_and_gives_it_to_the_likeliest(model):
    steps = spy(fix_costs(model, lambda n: 1 if n <= 6 else n))
    model.generate_many([Request([70] * 40, logit_bias={70: 100}), [5], [6]], **FREE)
    assert [[count for _, count in step] for step in steps[1:9]] == [[4, 1, 1]] * 8
    steps.clear()
    model.generate_many([[70]] * 6, **LOOP)
    assert {count for step in steps for _, count in step} == {1}


def test_drafting_stops_when_it_keeps_missing(model):
    """Random text in four tokens has matches everywhere, and they go on one time in four."""
    steps = spy(fix_costs(model, lambda n: 0.4 + 0.6 * n))
    prompt = random.Random(0).choices(range(70, 74), k=400)
    model.generate(prompt, **FREE | {"max_tokens": 290, "logit_bias": dict.fromkeys(range(70, 74), 1e9)})
    drafted = [count > 1 for ((_, count),) in steps[1:]]
    assert any(drafted[:10])
    assert sum(drafted[10:]) < 10


def test_costs_are_learned_through_noise_and_a_change_of_pace():
    costs, generator, true = StepCosts(64), random.Random(0), {1: 1, 2: 1.05, 4: 2, 8: 3.5}
    for step in range(900):
        count = generator.choice([1, 1, 1, 2, 4, 8]) if step < 600 else 1
        noise = 20 if step % 50 == 49 else generator.uniform(0.95, 1.05)
        costs.record(count, true[count] * noise * (0.004 if step < 700 else 0.012))
    costs.record(4, 2 * 0.012)
    learned = {count: costs.relative[count] / costs.relative[1] for count in [*true, 6]}
    assert learned == pytest.approx(true | {6: 2.75}, rel=0.15)


def test_a_cost_that_came_out_too_high_is_forgotten():
    costs = StepCosts(8)
    for count, seconds in [(1, 1)] * 5 + [(2, 50)] + [(1, 1)] * 5:
        costs.record(count, seconds)
    assert costs.relative[2] > 1.8 * costs.relative[1]
    for _ in range(2100):
        costs.record(1, 1)
    assert costs.relative[2] < 1.2 * costs.relative[1]


@pytest.mark.parametrize(
    ("loaded", "asked", "drafts"), [(True, None, True), (True, False, False), (False, None, False), (False, True, True)]
)
def test_it_can_be_turned_off(toy, loaded, asked, drafts):
    model = fix_costs(tokenloom.load(toy("llama"), speculate=loaded))
    steps = spy(model)
    model.generate([5], speculate=asked, **LOOP)
    assert (len(steps) < 60) == drafts


def test_speed_is_measured_without_it(model, monkeypatch):
    monkeypatch.setattr(speed, "read_bandwidth", lambda runtime: 1.0)
    steps = spy(fix_costs(model))
    speed.measure(model, 1, 300, 1)
    assert {count for ((_, count),) in steps} == {1}


def test_an_unread_stream_runs_no_further_ahead(model):
    unread = fix_costs(model).stream([5], **LOOP | {"max_tokens": 200})
    model.generate(PROMPT, **FREE)
    assert len(unread._job.pieces) == MAX_UNREAD
    assert ids_of(unread) == [70] * 200


@pytest.mark.parametrize("limit", [{"context_length": 40}, {"cache_bytes": 8000}])
@pytest.mark.backends("native", "torch")
def test_drafts_stop_at_the_window_and_the_caches_end(toy, limit):
    model = fix_costs(tokenloom.load(toy("llama"), **limit))
    assert model.generate([70] * 9, **LOOP).token_ids == model.generate([70] * 9, speculate=False, **LOOP).token_ids


@pytest.mark.parametrize("draft", ["none", "source", "cramped"])
def test_a_batch_that_is_preempted(toy, plain, draft):
    drafts = {"none": None, "source": toy("llama"), "cramped": tokenloom.load(toy("llama"), bits=4, cache_bytes=20_000)}
    model = fix_costs(tokenloom.load(toy("llama"), cache_bytes=45_000, draft_model=drafts[draft]))
    prompts = [toys.random_ids(3 + 5 * i, i) for i in range(12)]
    options = FREE | {"logit_bias": {70: 9, 71: 6}, "logprobs": 1}
    steps = spy(model)
    completions = model.generate_many(prompts, **options)
    assert [c.tokens for c in completions] == [c.tokens for c in plain.generate_many(prompts, **options)]
    assert sum(map(len, steps)) < 0.9 * 12 * 60
    assert_idle(model)
    assert_idle(drafts["cramped"])


@pytest.mark.parametrize("options", [{"temperature": 0, "repetition_penalty": 3}, {"top_p": 0.95, "min_tokens": 9}])
@pytest.mark.backends("native", "torch")
def test_a_draft_model_draws_with_the_same_noise(toy, plain, options):
    """Independent draws from this model would agree a few times in a hundred."""
    model = fix_costs(tokenloom.load(toy("llama"), draft_model=tokenloom.load(toy("llama"))))
    steps = spy(model)
    assert model.generate(PROMPT, **FREE, **options).token_ids == plain.generate(PROMPT, **FREE, **options).token_ids
    assert len(steps) < 20


@pytest.mark.parametrize(("name", "draft_share"), [("llama3", 0.2), ("llama", 1.0)], ids=["wrong", "slow"])
def test_a_draft_model_that_does_not_pay_is_mostly_left_out(toy, plain, name, draft_share):
    draft = tokenloom.load(toy(name))
    model = fix_costs(tokenloom.load(toy("llama"), draft_model=draft), lambda n: 0.8 + 0.2 * n, draft_share)
    steps, options = spy(draft), FREE | {"max_tokens": 600, "temperature": 0.3, "frequency_penalty": 1}
    assert model.generate(PROMPT, **options).token_ids == plain.generate(PROMPT, **options).token_ids
    assert len(steps) < (100 if draft_share < 1 else 1)


def test_a_step_is_charged_for_fitting_its_drafts_but_not_for_a_draft_model(toy, monkeypatch):
    """By a clock on which a text match takes one second, and the draft model a hundred."""
    model, ticks, charged = fix_costs(tokenloom.load(toy("llama"), draft_model=toy("llama"))), [], []
    speculator = engine_of(model).speculator
    speculator.costs.record = lambda count, seconds: charged.append(seconds)
    text, draft_model = speculator.drafters
    monkeypatch.setattr(text, "propose", lambda *_: ticks.append(1))
    monkeypatch.setattr(draft_model, "run", lambda jobs, run=draft_model.run: ticks.append(100) or run(jobs))
    for module in ("engine", "speculation.stepwise"):
        monkeypatch.setattr(f"tokenloom.engine.{module}.time", SimpleNamespace(perf_counter=lambda: sum(ticks)))
    model.generate(toys.random_ids(12), **FREE | {"max_tokens": 20})
    assert 100 in ticks
    assert 1 in charged
    assert set(charged) <= {0, 1}


def test_a_draft_model_that_keeps_losing_its_cache_is_charged_for_it(toy):
    draft = tokenloom.load(toy("llama"), cache_bytes=25_000)
    model, charged = fix_costs(tokenloom.load(toy("llama"), draft_model=draft)), []
    engine_of(model).speculator.costs.record_draft = lambda count, seconds: charged.append(count)
    steps = spy(draft)
    model.generate_many([toys.random_ids(30, seed) for seed in range(3)], **FREE | {"max_tokens": 60})
    assert sum(count > 16 for step in steps for _, count in step) > 3  # each prompt once, and some again
    assert 3 in charged


def test_a_draft_models_cache_holds_only_the_text(toy):
    draft = tokenloom.load(toy("llama"), bits=2)
    model = fix_costs(tokenloom.load(toy("llama"), draft_model=draft))
    steps = spy(draft)
    model.generate(PROMPT, **FREE | {"max_tokens": 100})
    assert max(count for ((_, count),) in steps[1:]) <= 13
    assert touched_pages(draft) <= (21 + 100) // 16 + 3


def test_a_draft_model_that_is_outgrown_or_closed_is_left_out(toy, plain):
    draft = tokenloom.load(toy("llama"), context_length=40)
    model = fix_costs(tokenloom.load(toy("llama"), draft_model=draft))
    steps, expected = spy(draft), plain.generate(PROMPT, **FREE).token_ids
    assert model.generate(PROMPT, **FREE).token_ids == expected
    assert max(start + count for ((start, count),) in steps) <= 40
    assert draft.generate(PROMPT, **FREE).token_ids == expected[:19]
    draft.close()
    assert model.generate(PROMPT, **FREE).token_ids == expected


def test_closing_frees_a_draft_model_only_if_it_came_from_a_source(toy):
    with tokenloom.load(toy("llama"), draft_model=toy("llama")) as model:
        cpu = weakref.ref(engine_of(model).speculator.drafters[-1].engine.backend)
        fix_costs(model).generate(PROMPT, **FREE)
    assert cpu() is None
    draft = tokenloom.load(toy("llama"))
    tokenloom.load(toy("llama"), draft_model=draft).close()
    assert draft.generate(PROMPT, **FREE).finish_reason == "length"


@pytest.mark.filterwarnings("ignore:The model has")
def test_either_model_may_have_padded_its_vocabulary(toy, copy_of, plain):
    folder = copy_of("llama")
    tensors = load_file(folder / "model.safetensors")
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        tensors[name] = torch.cat([tensors[name], tensors[name][:51] * 1.1])
    save_file(tensors, folder / "model.safetensors")
    toys.edit_json(folder / "config.json", vocab_size=toys.VOCAB_SIZE + 51)
    for main, draft in ((folder, toy("llama")), (toy("llama"), folder)):
        model = fix_costs(tokenloom.load(main, draft_model=draft))
        expected = model.generate(PROMPT, speculate=False, **FREE).token_ids
        assert model.generate(PROMPT, **FREE).token_ids == expected


def test_bad_draft_models_are_refused(toy, copy_of, smol_folder, tmp_path):
    swapped = copy_of("llama")
    stored = json.loads((swapped / "tokenizer.json").read_text())
    vocab = stored["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (swapped / "tokenizer.json").write_text(json.dumps(stored))
    for draft, error, message in (
        (swapped, ArgumentError, r"draft_model: Its vocabulary differs: token \d+ is 'b' there, and 'a' in the model"),
        (tokenloom.load(toy("gpt2")), ArgumentError, "vocabulary differs"),
        (smol_folder, ArgumentError, "vocabulary has 49152 tokens"),
        (3, ArgumentError, "draft_model must be a path, a hub id or a Model"),
        (tmp_path / "absent", tokenloom.CheckpointError, "draft_model: .*absent does not exist"),
    ):
        with pytest.raises(error, match=message):
            tokenloom.load(toy("llama"), draft_model=draft)
    with pytest.raises(ArgumentError, match="speculate must be True or False"):
        tokenloom.load(toy("llama"), speculate="no")


def test_the_flags(toy):
    def run(command, *flags):
        line = [sys.executable, "-m", "tokenloom", command, toy("llama"), *flags]
        return subprocess.run(line, capture_output=True, text=True)

    request = ["Hello", "--seed", "1", "--max-tokens", "20", "--ignore-eos"]
    without, drafted = (
        run("generate", *request, "--no-speculate"),
        run("generate", *request, "--draft-model", toy("llama")),
    )
    assert (without.returncode, drafted.returncode, drafted.stdout) == (0, 0, without.stdout)
    for refused, message in (
        (run("generate", "Hello", "--draft-model", toy("gpt2")), "vocabulary differs"),
        (run("bench", "--draft-model", toy("llama")), "without speculation"),
    ):
        assert refused.returncode == 2
        assert message in refused.stderr
