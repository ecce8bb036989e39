"""`no_repeat_ngram_size`, `bad_words_ids`, and the rules that a generation config states."""

import json
import random

import pytest
import torch
from support import toys
from support.steps import engine_of, limit_steps, spy
from test_speculation import Oracle

import tokenloom
from tokenloom import ArgumentError, CheckpointError, Request
from tokenloom.tokenizer import codec_of

EVERY_BACKEND = pytest.mark.backends("native", "torch", "transformers")
FEW = [70, 71, 72, 256, 257]  # 256 and 257 hold the bytes of other ids at odd offsets
PROMPT = [70, 71, 256, 70, 1, 0, 257]
PULL = dict.fromkeys(FEW, 12.0)  # so that replies repeat themselves
GREEDY = {"max_tokens": 40, "temperature": 0, "logit_bias": PULL}
RULES = [
    *({"no_repeat_ngram_size": size} for size in (1, 2, 3, 8, 9)),
    {"bad_words_ids": [[2], [72], [257, 70], [70, 70], [71, 71, 71], [*PROMPT, 71], [5, *PROMPT, 256]]},
    {"no_repeat_ngram_size": 3, "bad_words_ids": [[a, b] for a in FEW for b in FEW[:2]]},
]


def generated_by_transformers(oracle, **options):
    return oracle.generate(torch.tensor([PROMPT]), do_sample=False, **options)[0, len(PROMPT) :].tolist()


@EVERY_BACKEND
def test_bans_equal_those_of_transformers(toy):
    oracle, model = toys.oracle(toy("llama")), tokenloom.load(toy("llama"), precision="exact", threads=1)
    pull = [[[id], bias] for id, bias in PULL.items()]
    expected = [generated_by_transformers(oracle, max_new_tokens=40, sequence_bias=pull, **rule) for rule in RULES]
    replies = model.generate_many([PROMPT, *(Request(PROMPT, **rule) for rule in RULES)], **GREEDY)
    assert [reply.token_ids for reply in replies[1:]] == expected
    assert len({tuple(reply.token_ids) for reply in replies}) >= 6


@EVERY_BACKEND
def test_drafted_rows_are_banned_as_others_are(toy):
    plain = tokenloom.load(toy("llama"), speculate=False, threads=1)
    unbanned = plain.generate(PROMPT, **GREEDY).token_ids
    for rule in RULES[1::2]:
        expected = plain.generate(PROMPT, **GREEDY, **rule).token_ids
        for drafts in (expected, unbanned):
            model = tokenloom.load(toy("llama"), threads=1)
            Oracle(model, PROMPT + drafts)
            steps = spy(model)
            assert model.generate(PROMPT, **GREEDY, **rule).token_ids == expected
            assert drafts != expected or len(steps) < 10


@pytest.mark.parametrize("name", ["llama", "mistral", "qwen3.5"])
def test_same_bits_in_batches_with_drafts(toy, name, monkeypatch):
    options = {"max_tokens": 30, "logit_bias": PULL, "logprobs": 3, "ignore_eos": True}
    requests = [Request(PROMPT * 3, seed=seed, **rule) for seed, rule in enumerate([{}, *RULES])]
    plain = tokenloom.load(toy(name), speculate=False, threads=1)
    alone = [plain.generate(each.prompt, **each.options, **options).tokens for each in requests]
    limit_steps(monkeypatch, 16)
    model, rng = tokenloom.load(toy(name), threads=1), random.Random(0)
    engine_of(model).speculator.propose = lambda jobs, size: {
        job: rng.choices(FEW, k=min(job.draft_room, 1)) for job in jobs[: 16 - size]
    }
    assert [reply.tokens for reply in model.generate_many(requests, **options)] == alone


def test_bans_inside_a_grammar(model):
    options = {"seed": 0, "max_tokens": 60}
    schema = {"type": "array", "items": {"const": "Hello"}, "minItems": 3, "maxItems": 3}
    reply = model.generate(PROMPT, json_schema=schema, no_repeat_ngram_size=2, max_tokens=300, seed=0)
    assert json.loads(reply.text) == ["Hello"] * 3
    ids = model.generate(PROMPT, regex="[0-9]{8}", no_repeat_ngram_size=1, **options).token_ids
    assert len(set(ids)) == len(ids)
    spellings = [[id for id in range(toys.VOCAB_SIZE) if codec_of(model).bytes[id] == c] for c in (b"7", b"8")]
    words = [[seven, eight] for seven in spellings[0] for eight in spellings[1]]
    assert {r.text for r in model.generate_many([PROMPT] * 8, regex="7[89]", bad_words_ids=words, **options)} == {"79"}
    with pytest.raises(tokenloom.GenerationError, match="every token"):
        model.generate(PROMPT, regex="78", bad_words_ids=words, **options)


def with_config(copy_of, **stated):
    folder = copy_of("llama")
    toys.edit_json(folder / "generation_config.json", **stated)
    return folder


@EVERY_BACKEND
def test_a_checkpoints_rules_are_defaults(toy, copy_of):
    pull = [[[id], bias] for id, bias in PULL.items()]
    folder = with_config(copy_of, max_new_tokens=25, sequence_bias=pull, **RULES[-1])
    model = tokenloom.load(folder, precision="exact", threads=1)
    reply = model.generate(PROMPT, temperature=0)
    assert reply.token_ids == generated_by_transformers(toys.oracle(folder))
    assert (len(reply.token_ids), reply.cut_by) == (25, "max_tokens")
    lifted = model.generate(PROMPT, temperature=0, max_tokens=40, no_repeat_ngram_size=0, bad_words_ids=[])
    plain = tokenloom.load(toy("llama"), precision="exact", threads=1).generate(PROMPT, **GREEDY)
    assert lifted.token_ids == plain.token_ids
    assert plain.token_ids[:25] != reply.token_ids


def test_a_checkpoints_lengths_and_stop_strings(copy_of):
    model = tokenloom.load(with_config(copy_of, max_new_tokens=6, min_new_tokens=3, stop_strings=["DD"]), threads=1)

    def ids(bias, **options):
        return model.generate(PROMPT, temperature=0, logit_bias=bias, **options).token_ids

    ending, (letter,) = {2: 200, 70: 100}, model.encode("D", add_special_tokens=False)[-1:]
    assert ids(ending, stop=[]) == [70, 70, 70, 2]
    assert ids(ending, stop=[], max_tokens=2) == [70, 70]
    assert ids(ending, stop=[], min_tokens=8) == [70] * 8
    assert ids(ending, min_tokens=0) == [2]
    assert ids({letter: 100}, min_tokens=0) == [letter] * 2
    assert ids({letter: 100}, stop=[]) == [letter] * 6


def test_rules_that_change_nothing_are_accepted(copy_of):
    folder = with_config(copy_of, max_new_tokens=-1, bad_words_ids=[[], [70, 9999], [2]], no_repeat_ngram_size=0)
    model = tokenloom.load(folder, context_length=20, threads=1)
    assert model.generate(PROMPT, logit_bias={70: 100}).token_ids == [70] * 13
    assert model.generate(PROMPT, logit_bias={2: 100}).token_ids == [2]


@pytest.mark.parametrize("stated", [{"max_new_tokens": "9"}, {"bad_words_ids": [7]}, {"no_repeat_ngram_size": 1.5}])
def test_a_damaged_rule_is_named(copy_of, stated):
    with pytest.raises(CheckpointError, match=rf"generation_config\.json: .*{next(iter(stated))}"):
        tokenloom.load(with_config(copy_of, **stated))


@pytest.mark.parametrize(
    "options",
    [{"no_repeat_ngram_size": size} for size in (-1, True, 1025)]
    + [{"bad_words_ids": words} for words in ("word", [7], [[]], [[397]], [["a"]])],
)
def test_bad_bans_are_refused(model, options):
    with pytest.raises(ArgumentError, match=next(iter(options))):
        model.generate(PROMPT, **options)
