"""`no_repeat_ngram_size` and `bad_words_ids`, alone and with drafts and grammars."""

import json
import random
from array import array

import pytest
import torch
from support import toys
from support.steps import force_drafts, limit_steps, spy

import tokenloom
from tokenloom import Request
from tokenloom.engine import bans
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
            force_drafts(model, lambda job, drafts=drafts: drafts[job.generated :][:7])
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
    force_drafts(model, lambda job: [rng.choice(FEW)])
    assert [reply.tokens for reply in model.generate_many(requests, **options)] == alone


@pytest.mark.parametrize("size", [1, 2, 4, 32, 33])
def test_a_long_sequence_is_indexed_and_may_still_change(size, monkeypatch):
    rng, rule, search, searched = random.Random(0), bans.Bans(size, [], 2048), bans._repeats, []
    monkeypatch.setattr(bans, "_repeats", lambda tokens, size: searched.append(len(tokens)) or search(tokens, size))
    phrase = rng.choices(range(2048), k=40)
    tokens = array("i", [id for _ in range(30) for id in (*phrase, rng.randrange(2048))])
    for position in [*range(1, len(tokens), 41), *range(40, len(tokens), 41), *rng.choices(range(1, 1200), k=30)]:
        tokens[rng.randrange(position)] = rng.randrange(2048)
        ending = tokens[position - size + 1 : position]
        repeats = {tokens[at] for at in range(size - 1, position) if tokens[at - size + 1 : at] == ending}
        banned = ~int.from_bytes(rule.mask(tokens, position, None), "little")
        assert {id for id in range(2048) if banned >> id & 1} == repeats
    assert (max(searched) < 320 + size) == (size <= 32)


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
