"""A draft model drafts as far as it is sure, scores a shortlist, and computes no accepted token twice."""

import math
import random

import numpy as np
import pytest
from support import toys
from support.steps import assert_idle, backend_of, engine_of, fix_costs, spy

import tokenloom
from benchmarks.speculation import PASSAGE
from tokenloom.engine.speculation.shortlist import Shortlist

PROMPT = toys.random_ids(21)
FREE = {"max_tokens": 120, "ignore_eos": True, "seed": 1, "temperature": 50}
RUSSIAN = "Мельница стояла у самой реки, и её колесо вертелось днём и ночью. По субботам баржа увозила пряжу."  # noqa: RUF001


@pytest.fixture
def draft(toy):
    return tokenloom.load(toy("llama"), threads=1)


@pytest.fixture
def main(toy, draft):
    return fix_costs(tokenloom.load(toy("llama"), threads=1, draft_model=draft), lambda count: 0.7 + 0.3 * count, 0.1)


def mislead(draft, is_wrong, probability):
    """Spoils the draft model's token at some positions, and sets the probability that it gives each."""
    backend = backend_of(draft)
    step = backend.step

    def misleading(batch):
        outcomes = step(batch)
        for work, outcome in zip(batch, outcomes, strict=True):
            wrong = is_wrong(work.start + work.count)
            for choice in outcome.choices:
                choice.id, choice.logprob = (choice.id + wrong) % toys.VOCAB_SIZE, math.log(probability(wrong))
        return outcomes

    backend.step = misleading


def test_a_draft_ends_where_the_drafter_is_unsure(main, draft):
    wrong = set(random.Random(0).sample(range(22, 141), 24))
    mislead(draft, wrong.__contains__, lambda wrong: 0.01 if wrong else 0.99)
    steps, drafting = spy(main), spy(draft)
    main.generate(PROMPT, **FREE)
    checked = [range(start + 1, start + count) for ((start, count),) in steps[1:]]
    assert max(map(len, checked)) >= 6
    assert sum(not wrong.isdisjoint(drafted) for drafted in checked) <= 3
    assert len(drafting) <= 120


def test_a_drafter_that_is_right_when_unsure_comes_to_be_trusted(main, draft):
    mislead(draft, lambda position: False, lambda wrong: 0.01)
    steps = spy(main)
    main.generate(PROMPT, **FREE)
    assert steps[1][0][1] <= 2 < 5 <= max(count for ((_, count),) in steps[1:])


def test_accepted_drafts_are_not_computed_again(main, draft):
    mislead(draft, lambda position: position % 7 == 0, lambda wrong: 0.9)
    steps, drafting = spy(main), spy(draft)
    main.generate(PROMPT, **FREE)
    assert len(steps) < 60
    assert max(count for ((_, count),) in drafting[1:]) <= 2
    assert_idle(draft)


@pytest.mark.parametrize("end", ["cancel", "close"])
def test_a_draft_models_pages_come_back_when_a_request_is_cut_short(main, draft, end):
    stream = main.stream(PROMPT, **FREE)
    next(stream), next(stream)
    assert engine_of(draft).stats().held_pages
    (stream if end == "cancel" else main).close()
    assert_idle(draft)


def test_a_long_match_in_the_text_spares_the_draft_model(main, draft):
    drafting = spy(draft)
    assert main.generate([70] * 40, **FREE | {"temperature": 0, "logit_bias": {70: 100}}).token_ids == [70] * 120
    assert not drafting


def test_a_short_match_gives_way_to_a_drafter_that_contradicts_it(main, draft):
    options = FREE | {"max_tokens": 6, "temperature": 1e9}  # the noise alone decides, whatever the prompt
    reply = main.generate([5] * 30, speculate=False, **options).token_ids
    mislead(draft, lambda position: False, lambda wrong: 0.3)
    works, decoy = [], reply[1] ^ 1
    spy(main, works.extend)
    assert main.generate([8, 9, reply[0], decoy, *range(20, 44), 8, 9], **options).token_ids == reply
    assert works[1].tokens[31] == reply[1]


def listed(bits):
    return set(np.flatnonzero(np.unpackbits(np.frombuffer(bits, np.uint8), bitorder="little")).tolist())


def test_a_shortlist_has_the_frequent_the_special_and_the_used():
    shortlist, text = Shortlist(250_000, [249_999, 250_100]), [5] * 20 + [100_000]
    assert listed(shortlist.follow(text)) == {*range(32768), *range(100_000, 100_008), *range(249_992, 250_000)}
    text += range(110_000, 120_000, 500)  # another script
    assert shortlist.follow(text) is None
    text += [*range(110_000, 120_000, 500)] * 2
    assert set(text) <= listed(shortlist.follow(text))


def test_a_real_vocabularys_shortlist_covers_english_and_gives_way_to_russian(smol_folder):
    tokenizer = tokenloom.load_tokenizer(smol_folder)
    ids, shortlist = tokenizer.encode(PASSAGE), Shortlist(49152, [])
    assert sum(id in listed(shortlist.follow(ids[:at])) for at, id in enumerate(ids)) > 0.9 * len(ids)
    assert Shortlist(49152, []).follow(tokenizer.encode(RUSSIAN)[:30]) is None


def test_only_the_draft_model_is_given_a_shortlist(main, draft):
    mains, drafts = [], []
    spy(main, mains.extend), spy(draft, drafts.extend)
    main.generate([5, 6], **FREE | {"max_tokens": 4})
    assert drafts[0].shortlist
    assert not any(work.shortlist for work in mains)
