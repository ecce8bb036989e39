import itertools
from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from support import toys

from tokenloom import ArgumentError
from tokenloom.compat.fortytwodot import generate_stream, load_model, prepare_logits_processor

from .helpers import EOS, PROMPT, greedy, their_tokenizer, write_parrot

CLI = (0.5, 1.2, 0.95, 20)  # temperature, penalty, top-p, top-k
GREEDY, NEUTRAL = (0, 1, 1, 0), (1, 1, 1, 0)


def their_processors(temperature, penalty, top_p, top_k):
    stages = [
        (transformers.TemperatureLogitsWarper, float(temperature), temperature not in (0, 1)),
        (transformers.RepetitionPenaltyLogitsProcessor, float(penalty), penalty > 1),
        (transformers.TopPLogitsWarper, top_p, 0 < top_p < 1),
        (transformers.TopKLogitsWarper, top_k, top_k > 0),
    ]
    return transformers.LogitsProcessorList(stage(value) for stage, value, is_on in stages if is_on)


def run(loaded, settings, count, debug=False, prompt=PROMPT):
    processors = prepare_logits_processor(*settings) if len(loaded) == 2 else loaded[2]
    return list(generate_stream(*loaded[:2], processors, prompt, *settings, count, "cuda:0", debug))


@pytest.fixture(scope="module")
def loaded(toy):
    return load_model(str(toy("gpt2")), *NEUTRAL, "cuda:0")[:2]


@pytest.fixture(scope="module")
def oracle(toy):
    return toys.oracle(toy("gpt2"))


@pytest.fixture(scope="module")
def ids(toy):
    """This tokenizer adds no BOS of its own accord."""
    return [1, *their_tokenizer(toy("gpt2")).encode(PROMPT)]


def test_the_processors_equal_those_of_transformers():
    rng = np.random.default_rng(0)
    for settings in itertools.product([0, 0.5, 1, 1.7], [0.5, 1, 1.2], [0, 1e-6, 0.3, 0.95, 1], [-1, 0, 1, 20, 999]):
        scores = torch.tensor(rng.normal(0, 3, (2, 300)), dtype=torch.float32)
        seen, before = torch.tensor(rng.integers(0, 300, (2, 100))), scores.clone()
        ours, theirs = prepare_logits_processor(*settings), their_processors(*settings)
        assert [type(each).__name__ for each in ours] == [type(each).__name__ for each in theirs]
        expected = theirs(seen, scores)
        torch.testing.assert_close(ours(seen, scores), expected)
        np.testing.assert_allclose(ours(seen.numpy(), scores.numpy()), expected, rtol=1e-6)
        np.testing.assert_allclose(ours(seen.tolist(), scores.tolist()), expected, rtol=1e-6)
        assert scores.equal(before)


@pytest.mark.parametrize("penalty", [1.0, 1.2])
def test_greedy_text_equals_transformers(toy, loaded, oracle, ids, penalty):
    new = greedy(oracle, ids, 25, repetition_penalty=penalty)
    last = run(loaded, (0, penalty, 0.95, 20), 25)[-1]
    text = their_tokenizer(toy("gpt2")).decode(new, skip_special_tokens=True)
    assert last.pop("text") in (text, text.removesuffix("\ufffd"))  # the limit may fall inside a character
    assert last == {
        "output_ids": ids + new,
        "usage": {"prompt_tokens": len(ids), "completion_tokens": 25, "total_tokens": len(ids) + 25},
        "finish_reason": "length",
    }


def test_a_loop_of_the_callers_own_equals_transformers(toy, oracle, ids):
    """The calls that the original generate_stream makes."""
    model, tokenizer, processors = load_model(toy("gpt2"), 0.5, 1.2, 0.95, 1, "cpu")
    seen, past = list(tokenizer(PROMPT).input_ids), None
    for step in range(12):
        out = model(input_ids=torch.as_tensor([seen[-1:] if step else seen]), use_cache=True, past_key_values=past)
        scores, past = processors(torch.as_tensor([seen]), out.logits[:, -1, :])[0], out.past_key_values
        seen.append(torch.multinomial(torch.softmax(scores, dim=-1), 1).item())
    assert seen == ids + greedy(oracle, ids, 12, repetition_penalty=1.2)
    tidying = {"spaces_between_special_tokens": False, "clean_up_tokenization_spaces": True}
    assert tokenizer.decode(ids, skip_special_tokens=True, **tidying) == PROMPT
    assert (tokenizer.eos_token, tokenizer.encode(PROMPT)) == ("</s>", ids)
    assert processors(None, out.logits[:, -1, :]).isfinite().sum() == 1


@pytest.mark.parametrize("settings", [CLI, (1.5, 1.4, 0.4, 30), (2, 1, 0.3, 100), (1, 2, 0, 0), (1, 1, 1, 3)])
def test_debug_shows_the_distributions_of_transformers(toy, loaded, oracle, ids, settings):
    """The stream's own settings are neutral, so the processor's are the ones at work."""
    torch.manual_seed(0)
    *items, last = run((*loaded, prepare_logits_processor(*settings)), NEUTRAL, 10, debug=True)
    tokenizer, output = their_tokenizer(toy("gpt2")), torch.tensor([last["output_ids"]])
    assert len(items) == last["usage"]["completion_tokens"]
    logits = oracle(output).logits.detach()
    for at, item in enumerate(items, len(ids)):
        assert list(item) == ["text", "candidates", "selected", "finish_reason"]
        raw = logits[0, at - 1].softmax(-1)
        filtered = their_processors(*settings)(output[:, :at], logits[:, at - 1])[0].softmax(-1)
        shown = {key: dict(pair for entry in item[key] for pair in entry.items()) for key in ("candidates", "selected")}
        assert list(shown["candidates"]) == raw.topk(5).indices.tolist()
        assert len(shown["selected"]) == min(5, filtered.count_nonzero())
        assert next(iter(shown["selected"])) == output[0, at]
        for key, probabilities in ("candidates", raw), ("selected", filtered):
            for id, (text, probability) in shown[key].items():
                assert probabilities[id] > 0
                assert (text, probability) == (tokenizer.decode(id), pytest.approx(probabilities[id].item(), abs=7e-5))
                assert probability == round(probability, 4)


def test_draws_follow_the_filtered_distribution(loaded, oracle, ids):
    settings, draws = (0.7, 1.2, 0.9, 6), 600
    scores = oracle(torch.tensor([ids])).logits[:, -1].detach()
    expected = their_processors(*settings)(torch.tensor([ids]), scores)[0].softmax(-1)
    torch.manual_seed(0)
    counts = Counter(run(loaded, settings, 1)[-1]["output_ids"][-1] for _ in range(draws))
    assert sorted(counts) == expected.nonzero().flatten().tolist()
    assert max(abs(count / draws - expected[id]) for id, count in counts.items()) < 0.06  # three standard errors


@pytest.mark.parametrize(
    ("limit", "texts", "reason"),
    [
        (0, [], "length"),
        (1, ["a"], "length"),
        (4, ["a", "abc", "abcd"], "length"),
        (5, ["a", "abc", "abcde"], "length"),
        (6, ["a", "abc", "abcde", "abcde"], "stop"),
        (99, ["a", "abc", "abcde", "abcde"], "stop"),
    ],
)
def test_the_items_and_their_counts(parrot, limit, texts, reason):
    """EOS is the sixth token."""
    *items, last = run(load_model(parrot("abcde"), *CLI, "cpu"), CLI, limit)
    assert items == [{"text": text, "finish_reason": None} for text in texts]
    assert (last["text"], last["finish_reason"]) == ("abcde"[:limit], reason)
    usage, new = last["usage"], min(limit, 6)
    assert (usage["completion_tokens"], usage["total_tokens"]) == (new, usage["prompt_tokens"] + new)
    assert len(last["output_ids"]) == usage["total_tokens"]
    assert last["output_ids"].count(1) == 1
    assert (last["output_ids"][-1] == EOS) == (reason == "stop")


def test_a_penalty_set_only_in_the_processor_applies(loaded, oracle, ids):
    penalised = greedy(oracle, ids, 20, repetition_penalty=3.0)
    assert penalised != greedy(oracle, ids, 20)
    for processors in prepare_logits_processor(0.5, 3.0, 0.9, 5), their_processors(0.5, 3.0, 0.9, 5):
        assert run((*loaded[:2], processors), GREEDY, 20)[-1]["output_ids"] == ids + penalised


def test_any_processor_is_obeyed_and_none_means_the_arguments(loaded, oracle, ids):
    own = [transformers.SuppressTokensLogitsProcessor(greedy(oracle, ids, 1)), transformers.MinPLogitsWarper(1.0)]
    assert run((*loaded, own), CLI, 9)[-1]["output_ids"] == ids + greedy(
        oracle, ids, 9, suppress_tokens=greedy(oracle, ids, 1)
    )
    assert run((*loaded, None), (1, 3, 1, 1), 9)[-1]["output_ids"] == ids + greedy(
        oracle, ids, 9, repetition_penalty=3.0
    )


def test_one_survivor_is_one_draw(loaded):
    for settings in GREEDY, (1, 1, 1, 1):
        item = run(loaded, settings, 1, debug=True)[0]
        ((id, (text, _)),) = item["candidates"][0].items()
        assert item["selected"] == [{id: [text, 1.0]}]


def test_half_finished_characters_are_held_back_and_spaces_stay(parrot):
    loaded = load_model(parrot("a ,😊"), *GREEDY, "cpu")
    assert [item["text"] for item in run(loaded, GREEDY, 9, True)] == ["a", "a ", *["a ,"] * 4, *["a ,😊"] * 3]
    assert run(loaded, GREEDY, 5)[-1]["text"] == "a ,"


def test_the_text_is_the_reply_decoded_on_its_own(copy_of):
    tokenizer = their_tokenizer(folder := copy_of("llama"))
    write_parrot(folder, reply := [*tokenizer.encode("Hello world", add_special_tokens=False), EOS])
    text = run(load_model(folder, *GREEDY, "cpu"), GREEDY, 9, prompt="1")[-1]["text"]
    assert text == tokenizer.decode(reply, skip_special_tokens=True) == "Hello world"


def test_bad_arguments_are_refused_by_name(loaded, toy):
    with pytest.raises(ArgumentError, match="logits_processor must be"):
        run((*loaded, [0.7]), CLI, 1)
    with pytest.raises(ArgumentError, match="max_new_tokens"):
        run(loaded, CLI, -1)
    with pytest.raises(ArgumentError, match="context window is 320"):
        run(loaded, CLI, 1, prompt="é" * 400)
    with pytest.raises(ArgumentError, match="temperature"):
        prepare_logits_processor("hot", 1, 1, 0)
    with pytest.raises(ArgumentError, match="device"):
        load_model(toy("gpt2"), *CLI, "kitchen")
