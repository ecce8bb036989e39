"""Drafts from earlier replies: they are found, take bounded memory, and never cross from one tenant to another."""

import random
from array import array

import pytest
from starlette.testclient import TestClient
from support import toys
from support.server import app_of
from support.steps import fix_costs, spy

from tokenloom.engine.speculation import history, lookup
from tokenloom.model import pipeline_of

PROMPT = toys.random_ids(21)
FREE = {"max_tokens": 40, "ignore_eos": True, "seed": 1, "temperature": 50}  # the reply is noise, with no repeats


@pytest.fixture
def steps_for(model):
    """Counts the steps for one same reply. Drafts from its own text are too unlikely to pay."""
    steps, pipeline, replies = spy(fix_costs(model, lambda count: 0.7 + 0.3 * count)), pipeline_of(model), set()

    def run(tenant, **options):
        steps.clear()
        job = pipeline.prepare(PROMPT, FREE | options)
        job.tenant = tenant
        pipeline.run([job])
        replies.add(job.completion.text)
        assert len(replies) == 1
        return len(steps)

    return run


def test_only_the_same_tenant_drafts_from_a_reply(steps_for):
    assert [steps_for(tenant) for tenant in ("a", "b", None, None)] == [40] * 4
    assert max(steps_for("a"), steps_for("b")) < 15
    assert steps_for(None) == 40


def test_a_request_without_speculation_neither_gives_nor_takes(steps_for):
    assert [steps_for("a", speculate=False), steps_for("a"), steps_for("a", speculate=False)] == [40] * 3


def test_only_the_latest_tenants_are_remembered(steps_for, monkeypatch):
    monkeypatch.setattr(lookup, "_TENANTS", 2)
    assert [steps_for(tenant) < 40 for tenant in "abacab"] == [False, False, True, False, True, False]


@pytest.mark.parametrize("keys", [["sesame", "sesame"], ["local", "local"], ["sesame", "other"], [None, None]])
def test_a_server_shares_replies_only_under_one_key(toy, keys):
    with app_of(toy("llama"), filter(None, keys)) as (app, model):
        steps = spy(fix_costs(model, lambda count: 0.7 + 0.3 * count))
        model.generate(PROMPT, **FREE)  # the program that holds the model is no client
        client, counts = TestClient(app, "http://localhost"), []
        for key in keys:
            steps.clear()
            headers = {"Authorization": f"Bearer {key}"}
            assert client.post("/v1/completions", json={"prompt": PROMPT} | FREE, headers=headers).status_code == 200
            counts.append(len(steps))
    assert [count < 40 for count in counts] == [False, bool(keys[0]) and keys[0] == keys[1]]


def test_the_ring_keeps_the_latest_replies_and_drafts_nothing_but_their_text(monkeypatch):
    monkeypatch.setattr(history, "CAPACITY", 256)
    rng, kept, replies = random.Random(0), history.History(), []
    for _ in range(300):
        reply = array("i", rng.choices(range(50), k=rng.choice([0, 2, 9, 60, 253, 254, 255, 700])))
        kept.add(reply)
        replies.append(reply.tobytes())
        assert len(kept.tokens) == 256
        for text in (reply, array("i", rng.choice(replies))):
            matcher = lookup.HistoryMatcher()
            for end in range(max(len(text) - 20, 1), len(text) + 1):
                draft = matcher.draft(kept, text[:end], 31)
                if text is reply and 16 <= end < len(text):
                    assert draft.tokens == list(text[end : end + len(draft.tokens)])
                if draft:
                    assert any((text[end - 3 : end] + array("i", draft.tokens)).tobytes() in each for each in replies)
