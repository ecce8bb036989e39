"""The sampler, against worked examples and a plain float64 version."""

import math
from array import array
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.native import PORTABLE, rows, run, sequence

from tokenloom.backends import Sampling, Work
from tokenloom.backends.cpu import sampling


def sample_rows(runtime, logits, options, history=(0,), top=None):
    """One outcome for each of `options`, all from the same logits."""
    vocab_size = len(logits)
    slots = [sampling.answer_slots(1, sampling.sampling_args(each, vocab_size), top) for each in options]
    batch = [sequence(1, len(history) - 1, 1, history, **each) for each in slots]
    run(runtime, "sample", {"in": rows(np.tile(np.float32(logits), (len(options), 1)), True)}, *batch)
    return [sampling.read_answers(1, each) for each in slots]


def sample(runtime, logits, history=(0,), seed=0, **options):
    (outcome,) = sample_rows(runtime, logits, [Sampling(seed, **options)], history, len(logits))
    if outcome.error:
        raise outcome.error
    return outcome.choices[0]


def survivors(choice):
    return {token: math.exp(logprob) for token, logprob in choice.sampled_from}


def softmax(logits):
    weights = np.exp(np.float64(logits) - max(logits))
    return weights / weights.sum()


@pytest.mark.parametrize("temperature", [0.0, 1e-45, 1e-4])
def test_a_tiny_temperature_is_greedy(runtime, temperature):
    assert sample(runtime, [20, 19], temperature=temperature).sampled_from == [(0, 0.0)]


def test_ties_go_to_the_lowest_id(runtime):
    logits = [1.0] * 20 + [3.0] * 1000
    assert sample(runtime, logits, temperature=0.0).id == 20
    assert list(survivors(sample(runtime, logits, top_k=3))) == [20, 21, 22]
    assert list(survivors(sample(runtime, logits, top_p=0.0015))) == [20, 21]


@pytest.mark.parametrize(("top_p", "kept"), [(0.75, [0, 1]), (0.76, [0, 1, 2]), (0.5, [0]), (0.0, [0]), (1e-9, [0])])
def test_top_p_at_its_boundaries(runtime, top_p, kept):
    assert list(survivors(sample(runtime, np.log([0.5, 0.25, 0.125, 0.125]), top_p=top_p))) == kept


def test_repetition_penalty_applies_once_per_id_prompt_included(runtime):
    choice = sample(runtime, [2, -2, 1], history=[0, 0, 1], prompt_tokens=3, repetition_penalty=2.0)
    assert survivors(choice) == pytest.approx(dict(enumerate(softmax([1, -4, 1]))), rel=1e-5)


def test_presence_and_frequency_count_generated_tokens_only(runtime):
    options = {"prompt_tokens": 2, "presence_penalty": 0.5, "frequency_penalty": 0.25}
    choice = sample(runtime, [0, 0, 0, 0], history=[0, 1, 1, 2, 2, 2], **options)
    assert survivors(choice) == pytest.approx(dict(enumerate(softmax([0, -0.75, -1.25, 0]))), rel=1e-5)


def test_the_models_own_probabilities_ignore_the_options(runtime):
    choice = sample(runtime, [1, 3, 2], temperature=0.0, bias={0: 50.0})
    expected = np.log(softmax([1, 3, 2]))
    assert (choice.id, choice.logprob) == (0, pytest.approx(expected[0]))
    assert choice.top == [(token, pytest.approx(expected[token])) for token in (1, 2, 0)]


def test_top_k_goes_before_top_p(runtime):
    assert list(survivors(sample(runtime, np.log([0.4, 0.3, 0.2, 0.1]), top_k=2, top_p=0.55))) == [0]


def test_adjusted_logits_come_out_and_nothing_is_drawn(runtime):
    rules = Sampling(0, bias={0: 1.0, 3: -math.inf}, repetition_penalty=2.0)
    slots, adjusted = sampling.answer_slots(1, sampling.sampling_args(rules, 4), None), np.zeros(4, np.float32)
    logits = rows(np.float32([[1, 2, -3, 4]]), True)
    run(runtime, "sample", {"in": logits}, sequence(1, 1, 1, [1, 2], adjusted=adjusted, **slots))
    assert (adjusted.tolist(), slots["ids"][0]) == ([2, 1, -6, -math.inf], -1)


@pytest.mark.parametrize("logits", [[1, np.nan], [np.inf, 1], [-np.inf, -np.inf], [0] * 40 + [np.nan]])
def test_logits_that_are_not_finite_are_reported(runtime, logits):
    with pytest.raises(Exception, match="NaN or infinite"):
        sample(runtime, logits)


def test_banning_everything_is_reported(runtime):
    with pytest.raises(Exception, match="rule out every token"):
        sample(runtime, [1, 2], bias={0: -math.inf, 1: -math.inf})


def test_extreme_options_stay_finite(runtime):
    choice = sample(runtime, [3e38, -3e38, 0], [0, 1], bias={0: 1e30}, repetition_penalty=1e-29, temperature=1e30)
    assert all(math.isfinite(logprob) for _, logprob in [*choice.top, *choice.sampled_from])


def filtered_in_float64(logits, temperature, top_k, top_p, min_p):
    order = np.argsort(-logits, kind="stable")[: top_k or None]
    p = softmax(logits[order] / np.float64(temperature))
    keep = (np.cumsum(p) - p < top_p * (1 - 1e-6)) | (top_p == 1)
    keep &= p >= min_p * p[0]
    return dict(zip(order[keep].tolist(), p[keep] / p[keep].sum(), strict=True))


@given(
    seed=st.integers(0, 2**32),
    size=st.sampled_from([1, 7, 100, 1500]),
    temperature=st.sampled_from([0.5, 1.0, 3.0]),
    top_k=st.sampled_from([0, 1, 5, 600]),
    top_p=st.sampled_from([0.1, 0.8, 0.99, 1.0]),
    min_p=st.sampled_from([0.0, 0.03, 1.0]),
)
def test_filters_agree_with_float64_and_across_kernels(runtime, seed, size, **options):
    logits = np.random.default_rng(seed).normal(0, 2, size).astype(np.float32)
    choice = sample(runtime, logits, seed=seed, **options)
    assert survivors(choice) == pytest.approx(filtered_in_float64(logits, **options), rel=1e-4)
    assert choice == sample(PORTABLE, logits, seed=seed, **options)
    assert choice.id in survivors(choice)


@pytest.mark.parametrize("top_k", [513, 2000, 2999, 0])
@pytest.mark.parametrize("top_p", [0.6, 1.0])
@pytest.mark.parametrize("spread", [0, 1e-3, 1])
def test_many_candidates_are_ranked_as_few_are(runtime, top_k, top_p, spread):
    """With many ties, some of them between the two zeros. Candidates that are not listed need not be sorted."""
    logits = np.float32(np.random.default_rng(0).normal(0, 2, 3000).round(1) * spread)
    options = {"temperature": 1.0, "top_k": top_k, "top_p": top_p, "min_p": 0.0}
    choice, expected = sample(runtime, logits, **options), filtered_in_float64(logits, **options)
    assert list(survivors(choice)) == list(expected)
    assert list(survivors(choice).values()) == pytest.approx(list(expected.values()), rel=1e-4)
    assert [id for id, _ in choice.top] == np.argsort(-logits, kind="stable").tolist()
    seeds = [Sampling(seed, **options) for seed in range(30)]
    listed, unlisted = (
        [each.choices[0].id for each in sample_rows(runtime, logits, seeds, top=top)] for top in (5, None)
    )
    assert listed == unlisted
    assert set(unlisted) <= expected.keys()


@pytest.mark.parametrize("prompt_tokens", [0, 300, 900])
def test_a_tally_stands_in_for_the_history_that_it_covers(runtime, prompt_tokens):
    """The sequence grows, shrinks and changes under one Sampling. What the sampler must read of it stays short."""
    rng, penalties = np.random.default_rng(0), {"presence_penalty": 0.3, "frequency_penalty": 0.01}
    logits, tokens = rng.normal(0, 2, (2, 400)).astype(np.float32), array("i", rng.integers(0, 400, 1200).tolist())
    options = Sampling(0, prompt_tokens, repetition_penalty=1.2, **penalties)
    for end, changed in [(100, 0), (330, 0), (700, 0), (700, 690), (700, 5), (1200, 0), (400, 0)]:
        tokens[changed] = changed % 400
        tallied = sampling.request(Work(tokens, array("i"), end - 2, 2, 2, options, 400), 400)
        whole = sampling.answer_slots(2, tallied["sampling"], 400)
        for fields in (tallied, whole):
            run(runtime, "sample", {"in": rows(logits, True)}, sequence(2, end - 2, 2, tokens, **fields))
        assert sampling.read_answers(2, tallied) == sampling.read_answers(2, whole)
        assert end - tallied.get("tally", {"length": 0})["length"] <= 321


def test_draws_follow_the_distribution():
    p, count = np.array([0.5, 0.3, 0.15, 0.04, 0.01]), 40000
    drawn = Counter(each.choices[0].id for each in sample_rows(PORTABLE, np.log(p), [*map(Sampling, range(count))]))
    chi_squared = sum((drawn[id] - mean) ** 2 / mean for id, mean in enumerate(count * p))
    assert chi_squared < 18.5  # exceeded one time in a thousand with 4 degrees of freedom


def test_noise_differs_by_position_and_is_shared_across_filters():
    logits = np.zeros(1000)
    assert len({sample(PORTABLE, logits, history=[0] * length).id for length in range(1, 30)}) > 25
    chosen = sample(PORTABLE, logits, seed=5).id
    others = [token for token in range(500) if token != chosen]
    assert sample(PORTABLE, logits, seed=5, bias=dict.fromkeys(others, -math.inf)).id == chosen


def test_each_row_draws_only_what_its_mask_allows(runtime):
    allowed = np.random.default_rng(0).random((3, 128)) < [[0.1], [0.9], [0]]
    allowed[:, 32:64], allowed[1, 64:96] = False, True
    slots = sampling.answer_slots(3, sampling.sampling_args(Sampling(0), 101), 101)
    masks = np.packbits(allowed, axis=1, bitorder="little")
    run(runtime, "sample", {"in": rows(np.ones((3, 101), np.float32), True)}, sequence(3, 0, 3, allowed=masks, **slots))
    outcome = sampling.read_answers(3, slots)
    assert [list(survivors(choice)) for choice in outcome.choices] == [
        list(np.flatnonzero(a[:101])) for a in allowed[:2]
    ]
    assert "rule out every token" in str(outcome.error)
    with pytest.raises(ValueError, match="allowed"):
        run(
            runtime,
            "sample",
            {"in": rows(np.ones((3, 101), np.float32), True)},
            sequence(3, 0, 3, allowed=masks[:2], **slots),
        )
