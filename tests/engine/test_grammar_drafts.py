"""Under a grammar, drafts of every kind are accepted, and change nothing but the number of steps."""

import dataclasses
import functools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import toys
from support.steps import assert_idle, engine_of, fix_costs, force_drafts, spy

import tokenloom
from benchmarks.structured import SCHEMAS
from tokenloom import Request
from tokenloom.grammar import compiler, constraint
from tokenloom.tokenizer import codec_of

PROMPT = toys.random_ids(13)
WORDS = {"regex": "([a-d]{4} over the lazy dog ){4}[0-9]{3} and that is all"}
ENDLESS = {"grammar": 'start: /[ab]{6}/ ("x" endless | /[ab]{4}/)\nendless: "z" endless'}  # it fails after an x
DIGIT = {"type": "integer", "minimum": 1, "maximum": 6}
UNIQUE = {"json_schema": {"type": "array", "items": DIGIT, "uniqueItems": True, "minItems": 5, "maxItems": 5}}
GRAMMARS = [
    WORDS,
    {"regex": "[a-c ]{3,40}"},  # the model may end it
    {"grammar": 'root ::= "(" root ")" root? | [xy]+ "--"'},
    {"grammar": 'start: (word ", and then ")~3\nword[max_tokens=4]: /[a-z]+/'},  # llguidance cannot roll this back
    {"json_schema": SCHEMAS["a shop's order"]},
    UNIQUE,
    ENDLESS,
]
OPTIONS = st.fixed_dictionaries(
    {"seed": st.integers(0, 99), "max_tokens": st.sampled_from([9, 30, 60, 60])},
    optional={
        "temperature": st.just(0),
        "min_tokens": st.integers(0, 9),
        "repetition_penalty": st.just(1.5),
        "no_repeat_ngram_size": st.just(3),
        "logprobs": st.integers(0, 2),
        "stop": st.just("lazy"),
        "stop_ids": st.just([3 + ord("c")]),
    },
)


@pytest.fixture(scope="module")
def models(toy):
    """A toy and its drafter by their names, with drafts nearly free."""

    @functools.cache
    def load(name, draft=None):
        return fix_costs(tokenloom.load(toy(name), threads=1, draft_model=draft and toy(draft)))

    return load


def written(model, **options):
    """A reply's pieces, and its completion or error. Whitespace is made rare, so that JSON gets somewhere."""
    bias = {id: -9 for id in range(toys.VOCAB_SIZE) if codec_of(model).bytes[id].isspace()}
    pieces = []
    try:
        for piece in model.stream(PROMPT, logit_bias=bias, **options):
            pieces.append((piece.text, piece.token_ids, piece.tokens))
    except tokenloom.GenerationError as error:
        return pieces, str(error)
    return pieces, dataclasses.replace(piece.completion, timings=None, usage=None)


@pytest.mark.parametrize("name", ["llama", "qwen3.5"])
@given(
    grammar=st.sampled_from(GRAMMARS),
    options=OPTIONS,
    wrong=st.dictionaries(st.integers(1, 59), st.sampled_from([2, *(3 + byte for byte in b'ab1,"x) ')]), max_size=12),
    length=st.integers(1, 31),
)
def test_whatever_is_drafted_under_a_grammar_the_pieces_are_the_same(models, name, grammar, options, wrong, length):
    """Wrong tokens are often ones that the grammar allows, and so lead it astray."""
    model = models(name)
    expected = written(model, speculate=False, **grammar, **options)
    reply = [wrong.get(at, ids[0]) for at, (_, ids, _) in enumerate(expected[0])] + [3 + ord("a")] * length
    force_drafts(model, lambda job: reply[len(job.tokens) - len(PROMPT) :][:length])
    assert written(model, **grammar, **options) == expected
    assert_idle(model)


@pytest.mark.parametrize("draft", ["llama", "llama3"], ids=["right", "wrong"])
@settings(max_examples=25)
@given(grammar=st.sampled_from(GRAMMARS), options=OPTIONS)
def test_a_draft_model_under_a_grammar_changes_nothing(models, draft, grammar, options):
    model = models("llama", draft)
    assert written(model, **grammar, **options) == written(model, speculate=False, **grammar, **options)


def draft_text(model, text):
    """Drafts a text a byte at a time, whatever the reply has been so far."""
    force_drafts(model, lambda job: [3 + byte for byte in text[len(job.tokens) - len(PROMPT) :]])


def test_drafts_cannot_repeat_a_unique_item(model):
    options = UNIQUE | {"logit_bias": {3 + ord("1"): 30, 3 + ord(","): 30, 3 + ord("["): 30}, "temperature": 0}
    expected = model.generate(PROMPT, speculate=False, **options).text
    for text in (b"[1,1,1,1,1]", expected.encode()):
        draft_text(model, text)
        assert model.generate(PROMPT, **options).text == expected


def test_a_draft_that_the_grammar_cannot_go_on_from_fails_only_if_it_is_drawn(model):
    draft_text(model, b"aaaaaaxzz")
    a, x = 3 + ord("a"), 3 + ord("x")
    assert model.generate(PROMPT, logit_bias={a: 99}, **ENDLESS).text == "a" * 10
    with pytest.raises(tokenloom.GenerationError, match="cannot go on"):
        model.generate(PROMPT, logit_bias={a: 50, x: 99}, **ENDLESS)


def spellings(model, characters):
    """Every token that has one of the characters, as words to ban."""
    return [[id] for id in range(3, toys.VOCAB_SIZE) if set(characters) & set(codec_of(model).bytes[id])]


@pytest.mark.parametrize("stop", [None, "lazy"])
def test_forced_tokens_before_a_banned_one_arrive_with_or_without_drafts(model, stop):
    options = {"regex": "a[ab]{2}, lazy dog![ab]", "bad_words_ids": spellings(model, b"!b"), "stop": stop, "seed": 0}
    pieces, end = written(model, speculate=False, **options)
    assert "".join(piece for piece, _, _ in pieces) == ("aaa, " if stop else "aaa, lazy dog")
    assert end.finish_reason == "stop" if stop else "every token" in end.lower()
    force_drafts(model, lambda job: [ids[0] for _, ids, _ in pieces][job.generated :])
    assert written(model, **options) == (pieces, end)
    assert_idle(model)


@pytest.fixture
def small_lexer(model, monkeypatch):
    """A grammar whose lexer gains a few states with each token, and has room for one reply's."""
    monkeypatch.setattr(compiler, "LLParserLimits", functools.partial(compiler.LLParserLimits, max_lexer_states=300))
    return {"regex": "[ab]*a[ab]{14}c", "temperature": 1e9, "bad_words_ids": spellings(model, b"c"), "max_tokens": 40}


def test_wrong_drafts_that_exhaust_the_lexer_fail_nothing(model, small_lexer):
    expected, rng = written(model, seed=0, speculate=False, **small_lexer), random.Random(0)
    assert expected[1].finish_reason == "length"
    force_drafts(model, lambda job: [3 + byte for byte in rng.choices(b"ab", k=30)])
    assert written(model, seed=0, **small_lexer) == expected


def test_a_lexer_is_exhausted_only_by_the_reply_itself(model, small_lexer):
    for seed in range(12):
        assert len(model.generate(PROMPT, seed=seed, speculate=False, **small_lexer).token_ids) == 40
        if seed == 8:
            assert "too many states" in written(model, seed=0, **small_lexer | {"max_tokens": 230})[1]


@pytest.mark.parametrize("drafter", ["model", "text"])
def test_drafts_run_through_and_past_forced_text(toy, drafter):
    draft = tokenloom.load(toy("llama")) if drafter == "model" else None
    model = fix_costs(tokenloom.load(toy("llama"), draft_model=draft))
    steps = spy(model)
    expected = written(model, seed=0, speculate=drafter == "text", **WORDS)
    plain = len(steps)
    assert written(model, seed=0, **WORDS) == expected
    assert len(steps) - plain <= 7
    assert plain >= 15


def test_a_draft_model_takes_no_step_for_a_forced_token(toy):
    draft = tokenloom.load(toy("llama"))
    model, steps = fix_costs(tokenloom.load(toy("llama"), draft_model=draft)), spy(draft)
    engine_of(model).speculator.drafters.pop(0)
    assert len(model.generate(PROMPT, seed=0, **WORDS).token_ids) > 2 * len(steps) > 10


def test_one_requests_forced_text_stops_no_others_drafts(model):
    loop = Request([70] * 9, logit_bias={70: 100}, max_tokens=200, ignore_eos=True)
    steps = spy(fix_costs(model))
    model.generate_many([loop, Request(PROMPT, regex="([ab] over the lazy dog ){9}", speculate=False)], seed=0)
    drafting, forced = zip(*((first, second) for (_, first), (_, second) in steps[1:5]), strict=True)
    assert min(drafting) > 1 < max(forced)


def test_nothing_is_drafted_where_masks_are_slow(model, monkeypatch):
    monkeypatch.setattr(constraint, "_SLOW_MASK", -1)
    force_drafts(model, lambda job: [3 + ord("a")] * 5)
    steps = spy(model)
    model.generate(PROMPT, regex="[ab]{20}", seed=0)
    assert {count for ((_, count),) in steps[1:]} == {1}
