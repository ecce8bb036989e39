"""The model and tokenizer that the layers return, against transformers' own."""

import json
import random
import re
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from support import toys

from tokenloom import ArgumentError
from tokenloom.compat import AutoModelForCausalLM, AutoTokenizer
from tokenloom.compat._keywords import SUPPORTED
from tokenloom.compat.gptq_triton import get_llama

from .helpers import EOS, PROMPT, count_steps, greedy, their_tokenizer

IDS = toys.random_ids(6)


@pytest.fixture(scope="module")
def ours(toy):
    return get_llama(toy("llama"))


@pytest.fixture(scope="module")
def theirs(toy):
    return toys.oracle(toy("llama"))


@pytest.fixture(scope="module")
def reply(theirs):
    return greedy(theirs, IDS, 12)


@pytest.mark.parametrize("name", ["llama", "bloom", "gpt2"])
def test_attributes_are_those_of_transformers(toy, name):
    model, oracle = get_llama(toy(name)), toys.oracle(toy(name))
    assert model.eval() is model.to("cuda") is model.to(torch.device("cuda:0")) is model.cuda() is model.cpu() is model
    assert model.seqlen == 2048
    for field in ("model_type", "vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads"):
        assert getattr(model.config, field) == getattr(oracle.config, field)
    assert model.generation_config.eos_token_id == oracle.generation_config.eos_token_id
    with pytest.raises(ArgumentError, match="device"):
        model.to("kitchen")


@pytest.mark.parametrize(
    "kind",
    [list, tuple, np.array, lambda ids: np.array(ids, np.int32), torch.tensor, lambda ids: ids[0]],
    ids=["list", "tuple", "int64", "int32", "tensor", "flat"],
)
def test_ids_come_in_any_kind_of_array(ours, reply, kind):
    given = kind([IDS])
    for output in ours.generate(given, max_new_tokens=12), ours.generate(input_ids=given, max_new_tokens=12):
        assert isinstance(output, torch.Tensor if isinstance(given, torch.Tensor) else np.ndarray)
        assert [[id.item() for id in row] for row in output] == [IDS + reply]


def keyword_cases(reply):
    return [
        {},
        {"max_length": 11},
        {"max_length": 11, "max_new_tokens": 3},
        {"repetition_penalty": 0.3},
        {"eos_token_id": reply[3]},
        {"eos_token_id": [reply[7], reply[3]]},
        {"eos_token_id": reply[3], "min_new_tokens": 3},
        {"eos_token_id": reply[3], "min_new_tokens": 4},
        {"eos_token_id": reply[3], "min_length": len(IDS) + 3},
        {"eos_token_id": reply[3], "min_length": len(IDS) + 4},
        {"suppress_tokens": reply[:2]},
        {"bad_words_ids": [[reply[1]]]},
        {"bad_words_ids": [reply[2:5], [IDS[-1], reply[0]]]},
        {"bad_words_ids": [reply[2:5]]},
        {"sequence_bias": [[[70], 30.0]], "no_repeat_ngram_size": 2},
        {"sequence_bias": {(reply[0],): -30.0}},
        {"do_sample": True, "top_k": 1},
        {"do_sample": True, "top_p": 0.0, "top_k": 0},
        {"do_sample": True, "min_p": 1.0},
        {"do_sample": True, "temperature": 1e-4},
        {"do_sample": False, "temperature": 5.0},
        {"num_beams": 1, "use_cache": False, "typical_p": 1.0, "no_repeat_ngram_size": 0},
    ]


@pytest.mark.filterwarnings("ignore:Using the model-agnostic")
def test_keywords_mean_what_they_do_in_transformers(ours, theirs, reply):
    ids = torch.tensor([IDS])
    for keywords in keyword_cases(reply):
        assert ours.generate(ids, **keywords).tolist() == theirs.generate(ids, **keywords).tolist(), keywords


def test_a_padded_batch_equals_transformers(ours, theirs, reply):
    ids, mask = torch.tensor([IDS, [0, 0, *IDS[2:]]]), torch.tensor([[1] * 6, [0, 0, 1, 1, 1, 1]])
    for keywords in {"pad_token_id": 0}, {}:
        keywords |= {"max_new_tokens": 8, "eos_token_id": [396, reply[2]]}
        expected = theirs.generate(ids, attention_mask=mask, **keywords).tolist()
        assert expected[0][-1] == keywords.get("pad_token_id", 396)
        for given in mask, mask.bool(), mask.float().numpy(), mask.tolist():
            assert ours.generate(ids, attention_mask=given, **keywords).tolist() == expected


def test_no_prompt_starts_from_bos(ours, theirs):
    assert ours.generate(max_new_tokens=4).tolist() == theirs.generate(max_new_tokens=4).tolist()


def test_stop_strings_keep_the_token_that_ends_them(parrot):
    folder = parrot("abcdef")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    output = get_llama(folder).generate(
        **tokenizer("Hello", return_tensors="pt"), stop_strings=["cd"], tokenizer=tokenizer
    )
    assert tokenizer.decode(output[0], skip_special_tokens=True) == "Helloabcd"


def test_the_generation_config_gives_defaults(copy_of, reply):
    folder, suppressed = copy_of("llama"), [reply[1], toys.VOCAB_SIZE]
    toys.edit_json(folder / "generation_config.json", max_new_tokens=9, suppress_tokens=suppressed, temperature=0.1)
    model, oracle = get_llama(folder), toys.oracle(folder)
    assert model.generate([IDS]).tolist() == oracle.generate(torch.tensor([IDS])).tolist()
    assert model.generate([IDS], suppress_tokens=[]).tolist() == [IDS + reply[:9]]
    model.generation_config.suppress_tokens, model.generation_config.eos_token_id = None, reply[4]
    assert model.generate([IDS]).tolist() == [IDS + reply[:5]]
    model.generation_config.num_beams = 4
    with pytest.warns(UserWarning, match="num_beams"):
        model.generate([IDS])


@pytest.mark.filterwarnings("ignore:Using the model-agnostic")
def test_the_generation_configs_rules_are_kept_or_refused(copy_of, reply):
    folder, rules = copy_of("llama"), {"no_repeat_ngram_size": 2, "bad_words_ids": [[70, 70]]}
    toys.edit_json(folder / "generation_config.json", sequence_bias=[[[70], 30.0]], presence_penalty=99.0, **rules)
    model, oracle = get_llama(folder), toys.oracle(folder)
    assert model.generate([IDS]).tolist() == oracle.generate(torch.tensor([IDS])).tolist()
    lifted = dict.fromkeys(rules)
    assert model.generate([IDS], max_new_tokens=5, **lifted).tolist() == [IDS + [70] * 5]
    model.generation_config.update(length_penalty=2.0, typical_p=0.5)  # neither bears on greedy text
    with warnings.catch_warnings(action="error"):
        assert model.generate([IDS], max_new_tokens=5, sequence_bias=None, **lifted).tolist() == [IDS + reply[:5]]
    model.generation_config.forced_eos_token_id = EOS
    with pytest.raises(ArgumentError, match="forced_eos_token_id"):
        model.generate([IDS])


def test_the_end_token_ends_a_reply_unless_another_is_named(parrot):
    model = get_llama(parrot("ab"))
    assert model.generate([[5]])[0, 3:].tolist() == [EOS]
    assert model.generate([[5]], eos_token_id=7, max_new_tokens=8).shape == (1, 9)
    assert EOS not in model.generate([[5]], suppress_tokens=[model.generation_config.eos_token_id])


def test_sampling_has_the_implicit_top_k_of_50(ours, theirs):
    likeliest = set(theirs(torch.tensor([IDS])).logits[0, -1].topk(50).indices.tolist())
    torch.manual_seed(0)
    keywords = {"do_sample": True, "temperature": 100.0, "max_new_tokens": 1, "num_return_sequences": 600}
    assert set(ours.generate([IDS], **keywords)[:, -1].tolist()) == likeliest
    assert len(set(ours.generate([IDS], top_k=0, **keywords)[:, -1].tolist())) > 200


def test_sampling_follows_the_seed_of_torch(ours):
    def draw(seed):
        torch.manual_seed(seed)
        random.seed()
        return [ours.generate([IDS], do_sample=True).tolist() for _ in range(2)]

    first, second = draw(1)
    assert [first, second] == draw(1) != draw(2)
    assert first != second


@pytest.mark.parametrize(
    "keywords",
    [
        {"num_beams": 4},
        {"no_repeat_ngram_size": -2},
        {"sequence_bias": [[[4, 5], 1.0]]},
        {"typical_p": 0.5},
        {"output_logits": True},
        {"logits_processor": transformers.TopKLogitsWarper(1)},
        {"generation_config": transformers.GenerationConfig()},
        {"inputs_embeds": torch.zeros(1, 2, 72)},
        {"max_tokens": 3},
        {"max_new_tokens": -1},
        {"max_length": len(IDS)},
        {"min_length": "3"},
        {"do_sample": "yes"},
        {"temperature": -1, "do_sample": True},
        {"top_p": 2, "do_sample": True},
        {"top_k": 0.5, "do_sample": True},
        {"repetition_penalty": 0},
        {"num_return_sequences": 2},
        {"num_return_sequences": 10**9, "do_sample": True},
        {"bad_words_ids": [4, 5]},
        {"suppress_tokens": [10**6]},
        {"eos_token_id": "</s>"},
        {"pad_token_id": "<pad>"},
        {"stop_strings": 3},
        {"attention_mask": [[1]]},
        {"attention_mask": [[0] * len(IDS)]},
        {"input_ids": [IDS]},
    ],
    ids=lambda keywords: next(iter(keywords)),
)
def test_a_keyword_that_cannot_be_honoured_is_refused_by_name(ours, keywords):
    with pytest.raises(ArgumentError, match=next(iter(keywords))):
        ours.generate([IDS], **keywords)


def test_every_setting_of_transformers_is_honoured_or_refused(ours):
    for name in transformers.GenerationConfig().to_dict().keys() - SUPPORTED.keys():
        with pytest.raises(ArgumentError, match=name):
            ours.generate([IDS], **{name: 7})


@pytest.mark.parametrize(
    "ids", ["text", [], [[]], [[1, 2], [3]], [[[1]]], [[1.5]], [[397]], [[-1]], json.loads("[" * 900 + "]" * 900)]
)
def test_bad_ids_are_refused(ours, ids):
    with pytest.raises(ArgumentError, match="input_ids"):
        ours.generate(ids)


def test_a_streamer_gets_every_token_and_is_ended_after_an_error(parrot):
    folder = parrot("a é")
    model, tokenizer = get_llama(folder), AutoTokenizer.from_pretrained(folder)

    def streamer():
        return transformers.TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=10)

    model.generate(torch.tensor([[5]]), streamer=(texts := streamer()))
    assert "".join(texts) == "a é</s>"
    with pytest.raises(ArgumentError, match="streamer"):
        model.generate([[5], [6]], streamer=(texts := streamer()))
    assert "".join(texts) == ""


@pytest.mark.parametrize("kind", [torch.tensor, np.array, list])
def test_forward_passes_continue_from_their_past(ours, theirs, kind):
    rows = [toys.random_ids(40, seed) for seed in (1, 2)]
    expected = theirs(torch.tensor(rows)).logits.detach().numpy()
    past = None
    for start, end in (0, 21), (21, 22), (22, 40):
        output = ours(input_ids=kind([row[start:end] for row in rows]), use_cache=True, past_key_values=past)
        np.testing.assert_allclose(np.asarray(output.logits), expected[:, start:end], atol=1e-4)
        past = output.past_key_values
    with pytest.raises(ArgumentError, match="past_key_values"):
        ours([[1]], past_key_values=past)
    with pytest.raises(ArgumentError, match="labels"):
        ours([[1]], labels=[[1]])


@pytest.mark.parametrize("name", ["llama", "bloom"])
def test_the_tokenizer_equals_transformers(toy, name):
    tokenizer, oracle = AutoTokenizer.from_pretrained(toy(name), use_fast=False), their_tokenizer(toy(name))
    text = f"{PROMPT} é 😊</s>"
    assert (len(tokenizer), tokenizer.eos_token, tokenizer.eos_token_id) == (len(oracle), "</s>", oracle.eos_token_id)
    for specials in True, False:
        ids = oracle.encode(text, add_special_tokens=specials)
        assert tokenizer.encode(text, add_special_tokens=specials) == ids
        assert tokenizer(text, add_special_tokens=specials).to("cuda").input_ids == ids
        for kind, array in ("pt", torch.Tensor), ("np", np.ndarray):
            encoded = tokenizer.encode(text, add_special_tokens=specials, return_tensors=kind).to("cuda:0")
            assert isinstance(encoded, array)
            assert encoded.tolist() == [ids]
            assert tokenizer.decode(encoded[0]) == oracle.decode(ids)
            assert tokenizer.batch_decode(encoded, skip_special_tokens=True) == [f"{PROMPT} é 😊"]
    assert tokenizer.decode(ids[1]) == tokenizer.decode(torch.tensor(ids[1])) == oracle.decode(ids[1])


def test_tensors_go_to_any_device_that_the_scripts_name(toy):
    ids = AutoTokenizer.from_pretrained(toy("llama")).encode(PROMPT, return_tensors="pt")
    for device in "cuda", "cpu", "mps", "auto", 0, torch.device("cuda:0"):
        assert ids[:, :2].to(device).tolist() == ids[:, :2].cuda().tolist() == [ids.tolist()[0][:2]]
    assert ids.to(torch.int32).dtype == torch.int32


def test_the_tokenizer_refuses_by_name(toy):
    tokenizer = AutoTokenizer.from_pretrained(toy("llama"))
    with pytest.raises(ArgumentError, match="return_offsets_mapping"):
        tokenizer("a", return_offsets_mapping=True)
    with pytest.raises(ArgumentError, match="return_tensors"):
        tokenizer.encode("a", return_tensors="tf")
    with pytest.raises(ArgumentError, match="subfolder"):
        AutoTokenizer.from_pretrained(toy("llama"), subfolder="a")


def test_a_forward_pass_that_fails_raises(copy_of, monkeypatch):
    model = get_llama(copy_of("llama"))
    count_steps(model.native, monkeypatch, fail_at=1)
    with pytest.raises(Exception, match="the step failed"):
        model([IDS, IDS[::-1]])


def test_the_precision_is_fast_unless_the_environment_or_the_type_says_exact(toy, monkeypatch):
    def precision(**keywords):
        return AutoModelForCausalLM.from_pretrained(toy("llama"), **keywords).native.info.precision

    assert precision(torch_dtype=torch.float16) == "exact"
    monkeypatch.delenv("TOKENLOOM_COMPAT_PRECISION")
    assert get_llama(toy("llama")).native.info.precision == "fast"
    assert [precision(), precision(dtype="bfloat16"), precision(torch_dtype=torch.float32)] == ["fast", "fast", "exact"]
    monkeypatch.setenv("TOKENLOOM_COMPAT_PRECISION", "quick")
    with pytest.raises(ArgumentError, match="TOKENLOOM_COMPAT_PRECISION"):
        get_llama(toy("llama"))


def test_the_docs_name_every_keyword_that_is_honoured():
    page = (Path(__file__).parents[2] / "docs/compat.md").read_text()
    assert [name for name in SUPPORTED if not re.search(rf"`{name}\b", page)] == []
