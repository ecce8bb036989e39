"""/v1/completions and the small endpoints, through the official client, against the library."""

import dataclasses
import json

import numpy as np
import openai
import pytest
import torch
from support import toys
from support.rigged_server import FAILING
from support.server import is_idle, metric, send

PROMPT = "Hello world, the quick brown fox"


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0},
        {"temperature": 1.5, "top_k": 5, "top_p": 0.9, "min_p": 0.3},
        {"temperature": 0, "repetition_penalty": 0.2},
        {"presence_penalty": -2, "frequency_penalty": -1},
        {"logit_bias": {"300": 6}, "stop_ids": [300], "min_tokens": 4},
        {"logit_bias": {"2": 100}, "ignore_eos": True, "skip_special_tokens": False},
        {"stop": ["e", "o"], "add_special_tokens": False, "speculate": False},
        {"regex": "[a-c]{5}"},
        {"grammar": 'root ::= "yes" | "no"'},
        {"json_schema": {"enum": [1, 2]}},
    ],
    ids=str,
)
def test_options_give_the_librarys_answer(client, lax_client, model, options):
    expected = model.generate(PROMPT, max_tokens=20, seed=3, **options)
    request = {"model": "any", "prompt": PROMPT, "max_tokens": 20, "seed": 3, "extra_body": options}
    reply = client.completions.create(**request)
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (expected.text, expected.finish_reason)
    counts = reply.usage.prompt_tokens, reply.usage.completion_tokens
    assert counts == (expected.usage.prompt_tokens, len(expected.token_ids))
    assert reply.usage.total_tokens == sum(counts)
    chunks = [chunk.choices[0] for chunk in lax_client.completions.create(**request, stream=True)]
    assert "".join(chunk.text for chunk in chunks) == expected.text
    assert [chunk.finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + [expected.finish_reason]


@pytest.mark.parametrize("prompts", [[PROMPT, "A loom"], [[1, 300, 301], [1, 302]]])
def test_each_prompts_choices_are_the_librarys(lax_client, model, prompts):
    expected = [each.text for prompt in prompts for each in model.sample(prompt, 3, max_tokens=40, seed=5)]
    request = {"model": "any", "prompt": prompts, "max_tokens": 40, "seed": 5, "n": 3}
    reply = lax_client.completions.create(**request)
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(expected))
    assert reply.usage.prompt_tokens == sum(len(model.encode(prompt)) for prompt in prompts)
    streamed = [""] * 6
    for chunk in lax_client.completions.create(**request, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == expected


def test_a_choice_names_the_seed_that_repeats_it(client, model):
    choices = client.completions.create(model="any", prompt=PROMPT, max_tokens=9, n=2).choices
    assert choices[0].seed != choices[1].seed
    assert [each.text for each in choices] == [model.generate(PROMPT, max_tokens=9, seed=c.seed).text for c in choices]


@pytest.mark.parametrize("new", [0, 3])
def test_echo_scores_the_prompt_as_transformers_does(lax_client, toy, model, new):
    request = {"model": "any", "prompt": PROMPT, "echo": True, "logprobs": 2, "max_tokens": new, "temperature": 0}
    (choice,) = lax_client.completions.create(**request).choices
    expected = model.generate(PROMPT, max_tokens=new, temperature=0)
    ids = model.encode(PROMPT) + expected.token_ids
    oracle = torch.tensor(toys.oracle_logits(toy("llama"), ids)).log_softmax(-1).numpy()[:-1]
    listed = choice.logprobs
    assert choice.text == PROMPT + expected.text
    assert listed.token_logprobs[0] is listed.top_logprobs[0] is None
    np.testing.assert_allclose(listed.token_logprobs[1:], oracle[range(len(oracle)), ids[1:]], atol=0.01)
    np.testing.assert_allclose([max(top.values()) for top in listed.top_logprobs[1:]], oracle.max(-1), atol=0.01)
    in_prompt = slice(2, len(ids) - new)  # after the start token, and the word that is given a space
    for token, offset in zip(listed.tokens[in_prompt], listed.text_offset[in_prompt], strict=True):
        assert choice.text.startswith(token, offset)

    chunks = [chunk.choices[0] for chunk in lax_client.completions.create(**request, stream=True)]
    assert "".join(chunk.text for chunk in chunks) == choice.text
    for column, values in listed:
        assert [value for chunk in chunks for value in getattr(chunk.logprobs, column)] == values


def test_echo_of_one_token(lax_client):
    (choice,) = lax_client.completions.create(model="any", prompt=[300], echo=True, logprobs=0, max_tokens=0).choices
    assert choice.logprobs.token_logprobs == [None]


def test_echo_scores_only_the_prompt_when_a_grammar_forces_the_start(lax_client):
    forced = {"regex": "the quick brown fox[.!]"}
    reply = lax_client.completions.create(model="any", prompt=[1, 300], echo=True, logprobs=0, extra_body=forced)
    assert len(reply.choices[0].logprobs.tokens) == reply.usage.total_tokens


def test_return_tokens_gives_the_librarys_tokens(lax_client, model):
    options = {"max_tokens": 6, "seed": 1, "logprobs": 3, "top_p": 0.5}
    expected = [dataclasses.asdict(token) for token in model.generate([1, 300], **options).tokens]
    chunks = lax_client.completions.create(
        model="any", prompt=[1, 300], stream=True, extra_body={"return_tokens": True}, **options
    )
    assert [token for chunk in chunks for token in chunk.choices[0].tokens] == json.loads(
        json.dumps(expected, default=list)
    )


def test_cached_tokens_and_metrics(client, toy_server):
    names = ("prompt_tokens_total", "cached_tokens_total", "completion_tokens_total", "first_token_seconds_count")
    request = {"model": "any", "prompt": [390, *toys.random_ids(49)], "max_tokens": 2, "logit_bias": {"300": 100}}
    before = [metric(toy_server, name) for name in names]
    first, second = (client.completions.create(**request) for _ in range(2))
    assert [reply.usage.prompt_tokens_details.cached_tokens for reply in (first, second)] == [0, 49]
    assert first.timings["decode_rate"] > 0
    assert [metric(toy_server, name) - old for name, old in zip(names, before, strict=True)] == [100, 49, 4, 2]


def test_a_failure_while_generating_reaches_the_client(lax_client, model, toy_server):
    request = {"model": "any", "prompt": PROMPT, "seed": FAILING, "logprobs": 0, "extra_body": {"speculate": False}}
    with pytest.raises(openai.InternalServerError, match="rigged failure"):
        lax_client.completions.create(**request, n=2)
    stream = lax_client.completions.create(**request, stream=True)
    expected = model.generate(PROMPT, seed=FAILING, max_tokens=3, logprobs=0).tokens
    assert [next(stream).choices[0].logprobs.token_logprobs for _ in range(3)] == [[t.logprob] for t in expected]
    with pytest.raises(openai.APIError, match="rigged failure"):
        next(stream)
    assert is_idle(toy_server)


def test_models(client, toy):
    (listed,) = client.models.list()
    assert (listed.id, listed.context_length, listed.has_chat_template) == (toy("llama").name, 700, True)
    assert listed.defaults == {"temperature": 0.8, "top_k": 40, "top_p": 0.95}
    assert client.models.retrieve(listed.id) == listed
    assert client.models.retrieve("any/other") == listed


def test_tokenize_and_back(toy_server, model):
    ids = model.encode(PROMPT)
    assert send(toy_server, "/tokenize", {"prompt": PROMPT})[2] == {"tokens": ids, "count": len(ids)}
    assert send(toy_server, "/tokenize", {"prompt": PROMPT, "add_special_tokens": False})[2]["tokens"] == ids[1:]
    assert send(toy_server, "/detokenize", {"tokens": ids[1:]})[2] == {"prompt": PROMPT}
    chat = [{"role": "user", "content": "Hi"}]
    assert send(toy_server, "/tokenize", {"messages": chat})[2]["tokens"] == model.encode(chat)
