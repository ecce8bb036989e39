"""`score_many`, `logits_processor`, `progress` and `to_json`."""

import json
import math
import re
import threading

import numpy as np
import pytest
import torch
from support import toys
from support.native import assert_same_bits
from support.steps import assert_idle, spy

import tokenloom
from tokenloom import ArgumentError, GenerationError, Request

IDS = toys.random_ids(21, 0)
OPTIONS = {"max_tokens": 12, "seed": 3, "logprobs": 3, "ignore_eos": True}


def unchanged(ids, logits):
    return logits


def only(token):
    return lambda ids, logits: np.where(np.arange(len(logits)) == token, logits, -np.inf)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.7, "top_k": 9, "top_p": 0.9, "repetition_penalty": 1.3, "frequency_penalty": 0.2},
        {"logit_bias": {7: 3.0}, "no_repeat_ngram_size": 1, "min_tokens": 4, "ignore_eos": False},
        {"regex": "The quick (brown|red) fox"},
    ],
)
def test_a_processor_that_changes_nothing_changes_no_bit(model, options):
    plain, processed = (model.generate(IDS, **OPTIONS | options, logits_processor=each) for each in (None, unchanged))
    assert processed.tokens == plain.tokens


@pytest.mark.parametrize("backend", ["native", "torch", "transformers"])
def test_it_comes_where_transformers_puts_it(toy, backend):
    def halve_and_tilt(ids, logits):
        return logits / 2 + np.sin(np.arange(len(logits)) * ids[-1])

    def theirs(ids, scores):
        return torch.tensor(halve_and_tilt(ids[0].numpy(), scores[0].numpy()))[None]

    rules, model = {"repetition_penalty": 1.7}, tokenloom.load(toy("llama"), precision="exact", backend=backend)
    expected = toys.oracle(toy("llama")).generate(
        torch.tensor([IDS]), logits_processor=[theirs], max_new_tokens=12, do_sample=False, **rules
    )
    found = model.generate(IDS, logits_processor=halve_and_tilt, max_tokens=12, temperature=0, **rules)
    assert IDS + found.token_ids == expected[0].tolist()


def test_it_sees_each_position_once_and_logprobs_stay_the_models_own(model):
    seen = []

    def repeat(ids, logits):
        seen.append((ids.tolist(), logits.copy()))
        logits[IDS[len(ids) % len(IDS)]] += 1000  # in place, and just what a draft would guess
        return logits

    reply = model.generate(IDS, logits_processor=repeat, **OPTIONS)
    assert reply.token_ids == IDS[:12]
    assert [ids for ids, _ in seen] == [IDS + IDS[:count] for count in range(12)]
    assert_same_bits(np.stack([logits for _, logits in seen]), model.logits(IDS + IDS[:11])[-12:])
    assert [each.logprob for each in reply.tokens] == [each.logprob for each in model.score(IDS, IDS[:12])]
    assert [[(one.id, one.logprob) for one in each.sampled_from] for each in reply.tokens] == [
        [(id, 0)] for id in IDS[:12]
    ]


def test_it_cannot_lift_a_grammar(model):
    reply = model.generate(IDS, regex="[ab]{5}", logits_processor=lambda ids, logits: np.zeros(len(logits)))
    assert re.fullmatch("[ab]{5}", reply.text)


@pytest.mark.parametrize(
    ("processor", "message", "code"),
    [
        (lambda ids, logits: 1 / 0, "raised ZeroDivisionError", "generation_failed"),
        (lambda ids, logits: None, "must return logits of the shape .* not None", "generation_failed"),
        (lambda ids, logits: logits[None], r"not the shape \(1, ", "generation_failed"),
        (lambda ids, logits: logits * math.nan, "returned NaN", "not_finite"),
        (only(-1), "rules out every token", "no_token_allowed"),
    ],
)
def test_a_processor_fails_alone_and_leaves_its_neighbours_bits(model, processor, message, code):
    alone = model.generate(IDS, **OPTIONS)
    late = lambda ids, logits: logits if len(ids) < len(IDS) + 3 else processor(ids, logits)  # noqa: E731
    requests = [Request(IDS, logits_processor=each, **OPTIONS) for each in (late, None, only(9))]
    failed, neighbour, forced = model.generate_many(requests, return_errors=True)
    assert (neighbour.tokens, forced.token_ids) == (alone.tokens, [9] * 12)
    assert (bool(re.search(message, str(failed))), failed.code) == (True, code)
    assert_idle(model)


def test_its_error_keeps_its_cause_and_it_may_not_call_its_model(model):
    with pytest.raises(GenerationError, match="Prompt 0") as raised:
        model.generate_many([IDS], logits_processor=lambda ids, logits: {}["key"])
    assert isinstance(raised.value.__cause__, KeyError)
    with pytest.raises(GenerationError, match="inside one of its own steps"):
        model.generate(IDS, logits_processor=lambda ids, logits: model.logits(ids)[-1])
    with pytest.raises(ArgumentError, match="logits_processor must be a function"):
        model.generate(IDS, logits_processor=[unchanged])
    assert_idle(model)


def test_score_many_gives_the_bits_of_score(model):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}]
    pairs = [("Hello", " world"), ("Hello", " weaver of cloth"), ("Hello", ""), (IDS, [5]), (IDS, [5]), (IDS, [6, 7])]
    pairs += [(np.array(IDS), "a"), (chat, "ho"), (chat, "hum")]
    alone = ["Hello world", "Hello there", (5, 6), [5, 6], np.array([5, 6]), chat, [5]]
    expected = [model.score(*each, logprobs=2) for each in pairs] + [model.score(each, logprobs=2) for each in alone]
    assert model.score_many(iter([*pairs, *alone]), 2) == expected
    assert model.score_many([]) == []
    with pytest.raises(ArgumentError, match="Item 1: The prompt is empty"):
        model.score_many(["a", ("", "b")])
    with pytest.raises(ArgumentError, match="items must be a list"):
        model.score_many("text")


@pytest.mark.parametrize(("name", "count"), [("llama", 1000), ("gemma3", 60), ("qwen3.5", 60)])
def test_each_question_is_computed_once(toy, name, count):
    """The choices come question after question, and the cache holds only a few of those."""
    model, questions = (
        tokenloom.load(toy(name), cache_bytes=2**21),
        [toys.random_ids(5 + n % 40, n) for n in range(count)],
    )
    items = [(question, choice) for choice in ([5], [6], [7, 8], [9, 8, 7]) for question in questions]
    steps = spy(model)
    scores = model.score_many(items)
    assert sum(tokens for step in steps for _, tokens in step) <= sum(map(len, questions)) + 3 * count
    assert scores[:: count // 3] == [model.score(*item) for item in items[:: count // 3]]


def test_progress_counts_up_on_the_callers_thread(model):
    reports = []

    def progress(*report):
        assert threading.current_thread() is threading.main_thread()
        reports.append(report)

    model.generate_many(
        [Request(IDS, max_tokens=n) for n in (40, 1, 20, -1)], ignore_eos=True, return_errors=True, progress=progress
    )
    assert reports == [("Generating", done, 4) for done in (1, 2, 3, 4)]
    reports.clear()
    model.score_many([toys.random_ids(200, n) for n in range(50)], progress=progress)
    done = [each for _, each, _ in reports]
    assert (reports[0], reports[-1], done) == (("Scoring", 0, 50), ("Scoring", 50, 50), sorted(set(done)))
    assert len(done) > 2
    with pytest.raises(ZeroDivisionError):
        model.generate_many([Request(IDS, max_tokens=n) for n in (1, 99)], progress=lambda _, done, __: 1 / (1 - done))
    assert_idle(model)


def test_any_result_turns_into_json(model):
    replies = model.generate_many([IDS, ""], return_errors=True, **OPTIONS)
    results = {"replies": replies, "logits": model.logits([5]), "info": model.info, "odd": [math.inf]}
    found = json.loads(tokenloom.to_json(results, indent=1))
    first = found["replies"][0]["tokens"][0]
    assert (bytes(first["bytes"]), first["top"][0]["logprob"]) == (
        replies[0].tokens[0].bytes,
        replies[0].tokens[0].top[0].logprob,
    )
    assert found["replies"][1] == {"error": str(replies[1]), "code": "invalid_argument"}
    assert_same_bits(np.float32(found["logits"]), results["logits"])
    assert (found["info"]["family"], found["odd"]) == ("llama", [None])
    with pytest.raises(TypeError, match="not Model"):
        tokenloom.to_json(model)
