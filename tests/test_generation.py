"""The options and results of a request."""

import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from support import toys
from support.steps import spy

import tokenloom
from benchmarks.accuracy import log_softmax
from tokenloom import ArgumentError, Request

pytestmark = pytest.mark.backends("native", "torch", "transformers")
PROMPT = toys.random_ids(20)
FREE = {"max_tokens": 10, "ignore_eos": True}


def assert_same_tokens(model, ours, theirs):
    """Only the native back end promises the same bits."""
    if model.info.backend == "native":
        assert ours == theirs
    for a, b in zip(ours, theirs, strict=True):
        assert (a.id, a.logprob) == (b.id, pytest.approx(b.logprob, abs=1e-3))
        assert_same_tokens(model, a.top, b.top)


@pytest.mark.parametrize("name", ["llama", "bloom", "gpt2"])
def test_greedy_text_with_a_penalty_equals_transformers(toy, name):
    options = {"repetition_penalty": 1.5}
    expected = toys.oracle(toy(name)).generate(torch.tensor([PROMPT]), max_new_tokens=30, do_sample=False, **options)
    completion = tokenloom.load(toy(name), precision="exact").generate(PROMPT, max_tokens=30, temperature=0, **options)
    assert completion.token_ids == expected[0, len(PROMPT) :].tolist()


def test_streamed_pieces_add_up_to_the_completion(model):
    options = {"max_tokens": 60, "seed": 0, "logprobs": 2, "ignore_eos": True}
    pieces, whole = list(model.stream("Hello", **options)), model.generate("Hello", **options)
    assert [piece.completion is None for piece in pieces] == [True] * 59 + [False]
    assert "".join(piece.text for piece in pieces) == pieces[-1].completion.text == whole.text
    assert [id for piece in pieces for id in piece.token_ids] == whole.token_ids
    assert_same_tokens(model, [token for piece in pieces for token in piece.tokens], whole.tokens)


def test_usage_and_timings(model):
    first, again = model.generate(PROMPT, **FREE), model.generate(PROMPT, **FREE)
    assert (first.usage, again.usage) == (tokenloom.Usage(20, 10, 0), tokenloom.Usage(20, 10, 19))
    assert 0 < first.timings.first_token_seconds < first.timings.total_seconds
    assert min(first.timings.prefill_rate, first.timings.decode_rate) > 0
    assert first.tokens is None
    assert model.generate([*PROMPT, *first.token_ids, 5], **FREE).usage.cached_tokens == 29


@pytest.mark.parametrize("shared", [16, 100, 512, 600])
def test_a_start_that_a_batch_shares_is_computed_once(toy, model, shared):
    starts = [toys.random_ids(shared, seed) for seed in (1, 2)]
    prompts = [[*starts[group], 10 + i, 5, 5] for i, group in enumerate([0, 0, 1, 0, 1, 1, 0])]
    steps, options = spy(model), {"max_tokens": 3, "ignore_eos": True, "speculate": False, "temperature": 0}
    completions = model.generate_many(prompts, **options)
    whole_pages = shared // 16 * 16
    assert [c.usage.cached_tokens >= whole_pages for c in completions] == [0, 1, 0, 1, 1, 1, 1]
    assert sum(count for step in steps for _, count in step) <= 2 * whole_pages + 7 * (shared % 16 + 3 + 2)
    alone = [tokenloom.load(toy("llama")).generate(prompt, **options) for prompt in prompts]
    assert [c.token_ids for c in completions] == [c.token_ids for c in alone]


def test_a_request_waits_only_for_a_start_that_it_shares(model):
    steps = spy(model)
    model.generate_many([PROMPT, PROMPT, [*PROMPT[:9], *[5] * 20]], max_tokens=1)
    assert steps == [[(0, 20), (0, 29)], [(19, 1)]]


def test_a_request_takes_over_a_start_from_one_that_is_cancelled(model):
    prompt = toys.random_ids(600)
    leader = model.stream(prompt, **FREE)
    steps = spy(model, lambda batch: leader.close())
    assert model.generate(prompt, max_tokens=1).usage.cached_tokens == 512
    assert steps == [[(0, 512)], [(512, 88)]]


@pytest.mark.parametrize("seed", [0, 42, -1, 2**64 - 1])
def test_a_seed_repeats_whatever_ran_between(model, seed):
    first = model.generate(PROMPT, seed=seed, **FREE)
    other = model.generate(PROMPT, **FREE)
    assert model.generate_many([PROMPT, PROMPT], seed=seed, **FREE)[0].token_ids == first.token_ids != other.token_ids
    assert first.seed == seed
    assert model.generate(PROMPT, seed=other.seed, **FREE).token_ids == other.token_ids


def test_fresh_processes_differ_without_a_seed_and_never_import_torch(toy):
    script = (
        "import sys, tokenloom;"
        "print(tokenloom.load(sys.argv[1]).generate('Hi', max_tokens=20, ignore_eos=True).token_ids);"
        "assert not {'torch', 'numpy', 'transformers', 'huggingface_hub', 'jinja2', 'asyncio'} & sys.modules.keys();"
        "assert not {'fastapi', 'ray', 'rich', 'click'} & sys.modules.keys()"
    )
    assert len({subprocess.check_output([sys.executable, "-c", script, toy("llama")]) for _ in range(2)}) == 2


def test_many_requests_with_their_own_options(model):
    items = [PROMPT, Request(PROMPT, max_tokens=3, seed=None), Request("Hi", seed=99), np.array(PROMPT)]
    completions = model.generate_many(iter(items), seed=10, **FREE)
    assert [(c.seed, len(c.token_ids)) for c in completions] == [(10, 10), (11, 3), (99, 10), (13, 10)]
    assert model.generate_many([]) == []


def test_failures_in_a_batch(model):
    hopeless = Request(PROMPT, logit_bias=dict.fromkeys(range(toys.VOCAB_SIZE), -math.inf))
    results = model.generate_many([PROMPT, "", hopeless, PROMPT], return_errors=True, **FREE)
    assert [type(r) for r in results] == [
        tokenloom.Completion,
        ArgumentError,
        tokenloom.GenerationError,
        tokenloom.Completion,
    ]
    with pytest.raises(ArgumentError, match="Prompt 1: The prompt is empty"):
        model.generate_many([PROMPT, ""])
    with pytest.raises(tokenloom.GenerationError, match="every token"):
        model.generate_many([PROMPT, hopeless], **FREE)
    with pytest.raises(ArgumentError, match="list of prompts"):
        model.generate_many("Hello")


def test_end_tokens_stop_ids_and_min_tokens(model):
    def ids(**options):
        return model.generate(PROMPT, temperature=0, max_tokens=6, logit_bias={2: 200, "70": 100}, **options).token_ids

    assert ids() == [2]
    assert ids(ignore_eos=True) == [2] * 6
    assert ids(min_tokens=3) == [70, 70, 70, 2]
    assert ids(ignore_eos=True, stop_ids=[2]) == [2]
    assert ids(min_tokens=2, stop=model.decode([70])) == [70, 70]
    completion = model.generate(PROMPT, logit_bias={70: 100}, stop_ids=[70])
    assert (completion.text, completion.token_ids, completion.stopped_by) == ("", [70], 70)


def test_the_tokenizers_end_token_counts_too(copy_of):
    folder = copy_of("llama")
    toys.edit_json(folder / "tokenizer_config.json", eos_token="<unk>")
    assert tokenloom.load(folder).generate(PROMPT, logit_bias={0: 100}).token_ids == [0]


def test_a_text_configs_end_token_counts_too(copy_of):
    folder = copy_of("llama")
    toys.edit_json(folder / "config.json", text_config={"eos_token_id": 70})
    assert tokenloom.load(folder, backend="native").generate(PROMPT, logit_bias={70: 100}).token_ids == [70]


def test_the_checkpoints_suppressed_tokens_are_banned(copy_of):
    folder = copy_of("llama")
    toys.edit_json(folder / "generation_config.json", suppress_tokens=[*range(5, 1000)])
    model = tokenloom.load(folder)
    assert set(model.generate(PROMPT, logit_bias={3: 1}, **FREE).token_ids) <= set(range(5))
    assert set(model.generate(PROMPT, logit_bias={70: 100}, **FREE).token_ids) == {70}


def test_no_new_tokens(model):
    (piece,) = model.stream(PROMPT, max_tokens=0)
    assert (piece.text, piece.token_ids, piece.completion.finish_reason) == ("", [], "length")
    assert model.generate(PROMPT, max_tokens=0).token_ids == []


@pytest.mark.parametrize(
    ("stated", "asked", "candidates"),
    [
        ({}, {}, 20),
        ({"top_k": 3}, {}, 3),
        ({"top_k": 3}, {"top_k": 0}, 20),
        ({"top_k": 3}, {"top_k": None}, 3),
        ({"do_sample": False, "temperature": 0.7}, {}, 1),
        ({"do_sample": False}, {"temperature": 1}, 20),
    ],
)
def test_unset_options_come_from_the_checkpoint(copy_of, stated, asked, candidates):
    folder = copy_of("llama")
    toys.edit_json(folder / "generation_config.json", **stated)
    (token,) = tokenloom.load(folder).generate(PROMPT, max_tokens=1, logprobs=20, **asked).tokens
    assert len(token.sampled_from) == candidates


def test_scores_are_the_log_softmax_of_the_logits(model):
    expected = log_softmax(model.logits(PROMPT))[np.arange(19), PROMPT[1:]]
    scores = model.score(PROMPT)
    assert [token.id for token in scores] == PROMPT[1:]
    np.testing.assert_allclose([token.logprob for token in scores], expected, atol=1e-5)
    assert_same_tokens(model, model.score(PROMPT[:15], PROMPT[15:]), scores[14:])
    assert_same_tokens(model, model.score("Hello", " world"), model.score("Hello world")[-1:])
    assert model.score([5]) == model.score(PROMPT, "") == []


def test_the_window_and_the_cache_bound_a_request(toy):
    short = tokenloom.load(toy("llama"), context_length=24)
    assert len(short.generate(PROMPT, ignore_eos=True).token_ids) == 4
    assert len(short.score([5] * 24)) == 23
    with pytest.raises(ArgumentError, match="24 tokens and the context window is 24, which leaves no room"):
        short.generate([5] * 24)
    with pytest.raises(ArgumentError, match="1000000 characters"):
        short.generate("x" * 1_000_000)

    small = tokenloom.load(toy("llama"), cache_bytes=16_000, cache_bits=32)
    assert len(small.generate(PROMPT, ignore_eos=True).token_ids) == 12
    with pytest.raises(ArgumentError, match=r"40 tokens and the cache holds 32.*cache_bytes"):
        small.logits([5] * 40)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "prompt is empty"),
        ([], {}, "prompt is empty"),
        (None, {}, "prompt must be a string, a list"),
        (b"Hi", {}, "prompt must be a string, a list"),
        ("\ud800", {}, "lone surrogate"),
        ([397], {}, "token id in the prompt must be an integer from 0 to 396, not 397"),
        ([-1], {}, "from 0 to 396"),
        ([1.0], {}, "from 0 to 396"),
        ([True], {}, "from 0 to 396"),
        (np.ones((1, 3), int), {}, "from 0 to 396"),
        ([{"role": "user"}], {}, "content of message 0"),
        ([{"content": "Hi"}], {}, "role of message 0"),
        ([{"role": "user", "content": "Hi"}, "Hi"], {}, "message 1 must be a dict"),
        ([5], {"add_special_tokens": True}, "needs a text prompt"),
        ("Hi", {"template_args": {"a": 1}}, "needs a list of messages"),
        ("Hi", {"max_token": 3}, "Unknown option 'max_token'. Did you mean 'max_tokens'"),
        ("Hi", {"json_schema": "{}"}, "a JSON schema as a dict"),
        ("Hi", {"max_tokens": -1}, "max_tokens"),
        ("Hi", {"max_tokens": 1, "min_tokens": 2}, r"min_tokens \(2\) is more than max_tokens \(1\)"),
        ("Hi", {"temperature": math.nan}, "temperature"),
        ("Hi", {"temperature": "1"}, "temperature"),
        ("Hi", {"temperature": 10**400}, "temperature"),
        ("Hi", {"top_p": 1.5}, "top_p must be a number from 0 to 1"),
        ("Hi", {"top_k": -1}, "top_k"),
        ("Hi", {"repetition_penalty": 0}, "repetition_penalty"),
        ("Hi", {"logit_bias": {397: 1}}, "token id in logit_bias"),
        ("Hi", {"logit_bias": {3: math.inf}}, r"logit_bias\[3\]"),
        ("Hi", {"seed": 2**64}, "seed"),
        ("Hi", {"stop": ""}, "stop string"),
        ("Hi", {"stop": [3]}, "stop string"),
        ("Hi", {"stop_ids": [999]}, "token id in stop_ids"),
        ("Hi", {"ignore_eos": "no"}, "True or False"),
        ("Hi", {"logprobs": True}, "logprobs"),
        ("Hi", {"speculate": 4}, "speculate must be True or False"),
    ],
)
def test_bad_requests_are_refused_at_once(model, prompt, options, message):
    for call in (model.generate, model.stream, model.astream):
        with pytest.raises(ArgumentError, match=message) as caught:
            call(prompt, **options)
        assert isinstance(caught.value, ValueError)


def test_the_limit_that_cut_a_reply_is_named(toy):
    short = tokenloom.load(toy("llama"), context_length=24)
    small = tokenloom.load(toy("llama"), cache_bytes=16_000, cache_bits=32)
    assert (short.info.context_length, short.info.usable_context_length) == (24, 24)
    assert (small.info.context_length, small.info.usable_context_length) == (700, 32)
    for model, room, limit in ((short, 4, "context_length"), (small, 12, "cache_bytes")):
        for asked, cause in ((None, limit), (room + 1, limit), (room, "max_tokens"), (0, "max_tokens")):
            *_, piece = model.stream(PROMPT, ignore_eos=True, max_tokens=asked)
            assert (piece.completion.finish_reason, piece.completion.cut_by) == ("length", cause)
        assert model.generate(PROMPT, min_tokens=room - 1, logit_bias={2: 100}).cut_by is None


def test_messages_need_a_template(toy):
    with pytest.raises(ArgumentError, match="no chat template"):
        tokenloom.load(toy("gpt2")).generate([{"role": "user", "content": "Hi"}])
