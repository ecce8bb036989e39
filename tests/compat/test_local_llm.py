import itertools
import shutil

import numpy as np
import pytest
import torch
import transformers
from support import formats, toys
from support.steps import force_drafts

from tokenloom import ArgumentError
from tokenloom.compat import local_llm
from tokenloom.compat.local_llm import HFModel, LocalLM

from .helpers import PROMPT, count_steps, greedy, their_tokenizer

both_ways = pytest.mark.parametrize("streaming", [True, False])


@pytest.fixture
def llm(toy):
    return HFModel(str(toy("gpt2")))


def test_greedy_text_equals_transformers(llm, toy):
    tokenizer = their_tokenizer(toy("gpt2"))
    ids = tokenizer.encode(PROMPT)
    new = greedy(toys.oracle(toy("gpt2")), ids, 20)
    tensor = llm.tokenizer(PROMPT, return_tensors="pt").input_ids.to(llm.device)
    for inputs in PROMPT, ids, [ids], np.array([ids]), torch.tensor([ids]), tensor:
        assert llm.generate(inputs, streaming=False) == tokenizer.decode(ids + new, skip_special_tokens=True)
        assert "".join(llm.generate(inputs)) == tokenizer.decode(new, skip_special_tokens=True)


def test_a_real_model_equals_transformers(smol_folder):
    llm, tokenizer = (
        LocalLM.from_pretrained(smol_folder, api="hf"),
        transformers.AutoTokenizer.from_pretrained(smol_folder),
    )
    new = greedy(toys.oracle(smol_folder), tokenizer.encode("Once upon a time,"), 8, min_new_tokens=8)
    assert "".join(llm.generate("Once upon a time,", min_new_tokens=8, max_new_tokens=8)) == tokenizer.decode(new)


def test_config(llm, toy, capsys):
    """max_length is the context."""
    assert llm.config == {"name": "", "api": "", "type": "gpt2", "max_length": 320, "vocab_size": toys.VOCAB_SIZE}
    assert (llm.config.type, llm.model_path, llm.stats) == ("gpt2", str(toy("gpt2")), {})
    assert llm.model.eval().to(llm.device).config.model_type == "gpt2"
    capsys.readouterr()
    loaded = LocalLM.from_pretrained(str(toy("gpt2")), api="hf")
    assert capsys.readouterr().out == f"-- loading {toy('gpt2')} with HF\n"
    assert isinstance(loaded, HFModel)
    assert loaded.config == llm.config | {"name": toy("gpt2").name, "api": "hf", "load_time": loaded.config.load_time}
    with pytest.raises(ArgumentError, match="mlc"):
        LocalLM.from_pretrained(toy("gpt2"), api="mlc")
    with pytest.raises(ArgumentError, match="vision_model"):
        LocalLM.from_pretrained(toy("gpt2"), vision_model="clip")


@pytest.mark.parametrize("keywords", [{"load": False}, {"init_empty_weights": True}])
def test_the_weights_need_not_be_there(llm, copy_of, keywords):
    ((folder := copy_of("gpt2")) / "model.safetensors").unlink()
    empty = HFModel(folder, **keywords)
    assert empty.tokenizer.encode(PROMPT) == llm.tokenizer.encode(PROMPT)
    assert empty.config == ({"name": "", "api": ""} if "load" in keywords else llm.config)
    with pytest.raises(ArgumentError, match=next(iter(keywords))):
        empty.generate(PROMPT)


def test_gptq_is_told_from_the_files_and_not_the_path(toy, tmp_path):
    ids = toys.random_ids(5)
    oracle = formats.write_gptq(toy("llama"), tmp_path / "plain", 4, 32, "autogptq")
    formats.write_gptq(toy("llama"), tmp_path / "bare", 4, 32, "bare")
    shutil.copytree(toy("llama"), tmp_path / "gtpq")
    assert HFModel(tmp_path / "plain").model.generate([ids]).tolist() == [ids + greedy(oracle, ids, 20)]
    assert HFModel(tmp_path / "gtpq").model.native.info.bits == 32
    assert LocalLM.from_pretrained(toy("llama"), tmp_path / "bare" / formats.BARE_FILE).model.native.info.bits == 4


@both_ways
def test_do_sample_can_be_passed_and_defaults_to_false(copy_of, streaming):
    toys.edit_json((folder := copy_of("gpt2")) / "generation_config.json", do_sample=True)
    llm = HFModel(folder)
    torch.manual_seed(0)
    texts = ["".join(llm.generate(PROMPT, streaming, **k)) for k in ({}, {"do_sample": False}, {"do_sample": True})]
    assert texts[0] == texts[1] != texts[2]


def test_skip_special_tokens_can_be_passed(parrot):
    llm = HFModel(parrot("a ,b"))
    assert llm.generate("Hello", streaming=False) == "Helloa ,b"
    assert llm.generate("Hello", streaming=False, skip_special_tokens=False) == "<s> Helloa ,b</s>"
    assert list(llm.generate("Hello")) == ["a", " ", ",", "b"]
    assert "".join(llm.generate("Hello", skip_special_tokens=False)) == "a ,b</s>"


@both_ways
@pytest.mark.parametrize(
    "keywords", [{"num_beams": 2}, {"max_new_token": 2}, {"num_return_sequences": 2, "do_sample": True}]
)
def test_a_bad_keyword_raises_at_the_call(llm, streaming, keywords):
    with pytest.raises(ArgumentError, match=next(iter(keywords))):
        llm.generate(PROMPT, streaming, **keywords)


@both_ways
def test_one_row_is_taken_with_or_without_a_mask(llm, streaming):
    masked = llm.generate([[0, 5, 6]], streaming, attention_mask=[[0, 1, 1]])
    assert "".join(masked) == "".join(llm.generate([[5, 6]], streaming))
    with pytest.raises(ArgumentError, match=r"\[1, n\]"):
        llm.generate([[5], [6]], streaming)


def test_an_error_while_streaming_reaches_the_reader(parrot, monkeypatch):
    llm = HFModel(parrot("abcdef"))
    count_steps(llm.model.native, monkeypatch, fail_at=3)
    pieces = llm.generate("Hello")
    assert [next(pieces), next(pieces)] == ["a", "b"]
    with pytest.raises(Exception, match="the step failed"):
        next(pieces)


def test_the_statistics_count_new_tokens_and_leave_out_the_first(parrot, monkeypatch):
    """By a clock on which a step takes one second, and the reader a hundred."""
    llm, reading = HFModel(parrot("a😊b")), []
    force_drafts(llm.model.native, lambda job: [])  # or the second reply would be drafted from the first
    steps = count_steps(llm.model.native, monkeypatch)
    clock = type("Clock", (), {"perf_counter": staticmethod(lambda: len(steps) + 100.0 * len(reading))})
    monkeypatch.setattr(local_llm, "time", clock)
    prompt = len(llm.tokenizer.encode("Hello"))

    pieces = llm.generate("Hello")
    assert llm.stats.prefill_latency == 1
    for text in pieces:
        reading.append((text, llm.stats.decode_tokens))
    assert reading == [("a", 1), ("😊", 5), ("b", 6)]
    expected = {"encode_tokens": prompt, "decode_tokens": 7, "decode_rate": 1}
    assert llm.stats == expected | {"decode_time": 6, "prefill_latency": 1}
    llm.generate("Hello", streaming=False)
    assert llm.stats == expected | {"decode_time": 7}


@pytest.mark.parametrize("read", [0, 3])
def test_an_abandoned_stream_stops(llm, monkeypatch, read):
    steps = count_steps(llm.model.native, monkeypatch)
    assert len(list(itertools.islice(llm.generate(PROMPT, min_new_tokens=300, max_new_tokens=300), read))) == read
    steps.clear()
    llm.generate("Hello", streaming=False, min_new_tokens=4, max_new_tokens=4)
    assert [len(works) for (works,) in steps] == [1] * 4


@both_ways
def test_no_new_tokens(llm, streaming):
    assert "".join(llm.generate(PROMPT, streaming, max_new_tokens=0)) == ("" if streaming else PROMPT)
    assert llm.stats.decode_tokens == 0
