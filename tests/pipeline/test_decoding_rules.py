"""The decoding rules that a checkpoint's generation config states, and the checks on a caller's."""

import pytest
import torch
from support import toys

import tokenloom
from tokenloom import ArgumentError, CheckpointError

EVERY_BACKEND = pytest.mark.backends("native", "torch", "transformers")
FEW = [70, 71, 72, 256, 257]
PROMPT = [70, 71, 256, 70, 1, 0, 257]
PULL = dict.fromkeys(FEW, 12.0)  # so that replies repeat themselves
BANS = {"no_repeat_ngram_size": 3, "bad_words_ids": [[a, b] for a in FEW for b in FEW[:2]]}


def with_config(copy_of, **stated):
    folder = copy_of("llama")
    toys.edit_json(folder / "generation_config.json", **stated)
    return folder


@EVERY_BACKEND
def test_a_checkpoints_rules_are_defaults(toy, copy_of):
    pull = [[[id], bias] for id, bias in PULL.items()]
    folder = with_config(copy_of, max_new_tokens=25, sequence_bias=pull, **BANS)
    model = tokenloom.load(folder, precision="exact", threads=1)
    reply = model.generate(PROMPT, temperature=0)
    assert PROMPT + reply.token_ids == toys.oracle(folder).generate(torch.tensor([PROMPT]), do_sample=False)[0].tolist()
    assert (len(reply.token_ids), reply.cut_by) == (25, "max_tokens")
    lifted = model.generate(PROMPT, temperature=0, max_tokens=40, no_repeat_ngram_size=0, bad_words_ids=[])
    plain = tokenloom.load(toy("llama"), precision="exact", threads=1).generate(
        PROMPT, max_tokens=40, temperature=0, logit_bias=PULL
    )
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
