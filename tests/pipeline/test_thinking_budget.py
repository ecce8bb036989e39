"""A budget closes the thinking of a random model, which would never close it."""

import json

import pytest
from support.actors import ASK, write_model
from support.steps import force_drafts
from support.tool_templates import ENDS, MARKERS, OWN, PLAIN

import tokenloom

OPENED, NEXT = PLAIN + "<think>\n", "<|end|><|start|>assistant<|channel|>"


@pytest.fixture(scope="module", params=["text", "special"])
def folder(request, tmp_path_factory):
    return write_model(
        tmp_path_factory.mktemp("thinker"), dict.fromkeys([*ENDS, *MARKERS * (request.param == "special")], True)
    )


def load(folder, template=OPENED):
    """The model says only letters, unless it is made to say something else."""
    model = tokenloom.load(folder, chat_template=template)
    return model, {"logit_bias": {model.encode(letter)[0]: 30 for letter in "abcdefg"}, "max_tokens": 60, "seed": 1}


@pytest.mark.parametrize("budget", [0, 1, 9])
def test_the_thinking_has_so_many_tokens_and_the_answer_follows_whatever_is_drafted(folder, budget):
    model, options = load(folder)
    free = model.generate(ASK, split_reasoning=True, **options)
    reply = model.generate(ASK, thinking_budget=budget, **options)
    assert (len(free.reasoning), reply.reasoning) == (60, free.reasoning[:budget])
    assert model.decode(reply.token_ids) == f"{reply.reasoning}</think>{reply.text}"
    assert len(reply.text) > 40
    for known in (free, reply):
        force_drafts(model, lambda job, known=known: known.token_ids[job.generated :][:6])
        assert model.generate(ASK, thinking_budget=budget, **options).token_ids == reply.token_ids


def test_a_constraint_starts_after_the_closed_thinking(folder):
    model, options = load(folder)
    reply = model.generate(ASK, thinking_budget=5, json_schema={"const": {"a": 1}}, **options)
    assert (len(reply.reasoning), json.loads(reply.text), reply.finish_reason) == (5, {"a": 1}, "stop")


def test_a_character_is_finished_first(folder):
    model, options = load(folder)
    first, second = model.encode("é")
    options |= {"logit_bias": {first: 60, second: 50}, "presence_penalty": 40}
    assert model.generate(ASK, thinking_budget=1, **options).reasoning == "é"


def test_channels_go_on_to_the_final_one(folder):
    model, options = load(folder, OWN["oss"] + "<|channel|>analysis<|message|>")
    reply = model.generate(ASK, thinking_budget=4, **options | {"max_tokens": 90})
    assert model.decode(reply.token_ids) == f"{reply.reasoning}{NEXT}final<|message|>{reply.text}"
    assert (len(reply.reasoning), len(reply.text) > 9) == (4, True)


def test_a_reply_that_does_not_think_is_unchanged(folder):
    model, options = load(folder, PLAIN)
    assert model.generate(ASK, thinking_budget=0, **options).token_ids == model.generate(ASK, **options).token_ids
    with pytest.raises(tokenloom.ArgumentError, match="needs split_reasoning"):
        model.generate(ASK, thinking_budget=0, split_reasoning=False)


@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen3.5"])
def test_a_budget_that_ends_among_a_grammars_forced_tokens(toy, name):
    model = tokenloom.load(toy(name), chat_template=PLAIN + "{# <think> #}")
    opening = model.encode("\n<", add_special_tokens=False)[-1]
    reply = model.generate(ASK, thinking_budget=0, regex="yes|no", logit_bias={opening: 50}, seed=1, logprobs=0)
    assert (reply.reasoning, reply.text in ("yes", "no")) == ("", True)
    assert "<think></think>" in model.decode(reply.token_ids)
    assert [each.logprob for each in reply.tokens] == [each.logprob for each in model.score(ASK, reply.token_ids)]
