import json

import numpy as np
import pytest
import sentencepiece
import torch
from safetensors import safe_open
from support import formats, toys, vocabularies

import tokenloom
from tokenloom import ArgumentError
from tokenloom.compat.vanilla_llama import LLaMAInference

from .helpers import EOS, PROMPT, count_steps, greedy, write_parrot

TEXTS = [PROMPT, "A loom weaves thread into cloth; the shuttle"]


@pytest.fixture(scope="module")
def root(toy, tmp_path_factory):
    root = tmp_path_factory.mktemp("meta")
    formats.write_meta(toy("llama"), root / "7B", 0)
    formats.write_meta(toy("llama"), root / "13B", 2)
    return root


@pytest.fixture(scope="module")
def oracle(toy):
    return toys.oracle(toy("llama"))


@pytest.fixture(scope="module")
def pieces(root):
    return sentencepiece.SentencePieceProcessor(model_file=str(root / "tokenizer.model"))


@pytest.fixture(scope="module")
def llama(root):
    return LLaMAInference(str(root), "7B")


@pytest.fixture
def reciter(copy_of, tmp_path, pieces):
    """Goes on through "abcdefg" from wherever a text ends, or from the start, and then gives EOS."""
    write_parrot(folder := copy_of("llama"), [*(pieces.piece_to_id(letter) for letter in "abcdefg"), EOS])
    formats.write_meta(folder, tmp_path / "7B", 0)
    return LLaMAInference(tmp_path, "7B")


@pytest.mark.parametrize("size", ["7B", "13B"], ids=["merged", "shards"])
@pytest.mark.parametrize("penalty", [1, 1.7])
def test_greedy_text_equals_transformers(root, oracle, pieces, size, penalty):
    """Two texts, at the default batch size of 1."""
    results, stats = LLaMAInference(root, size).generate(
        TEXTS, temperature=0, max_length=24, repetition_penalty=penalty
    )
    prompts = [[1, *pieces.encode(text)] for text in TEXTS]
    assert results == [
        pieces.decode(ids + greedy(oracle, ids, 24, repetition_penalty=float(penalty))) for ids in prompts
    ]
    assert stats == {
        "num_input_tokens": [len(ids) for ids in prompts],
        "num_generated_tokens": [24, 24],
        "total_seconds": stats["total_seconds"],
        "tok/s": 24 / stats["total_seconds"],
    }


def test_the_defaults_sample_256_tokens_at_most(llama):
    torch.manual_seed(0)
    results, stats = llama.generate([PROMPT] * 4)
    assert len(set(results)) == 4
    assert all(text.startswith(PROMPT) for text in results)
    assert max(stats["num_generated_tokens"]) == 256
    torch.manual_seed(0)
    assert llama.generate([PROMPT] * 4, 0.8, 0.95, 256, 1, None, None)[0] == results


def test_eos_ends_the_computation_and_is_not_counted(reciter, monkeypatch):
    steps = count_steps(reciter.model.native, monkeypatch)
    results, stats = reciter.generate(["1"])
    assert (results, stats["num_generated_tokens"], len(steps)) == (["1abcdefg"], [7], 8)


def test_each_row_ends_at_its_own_stop_and_includes_it(reciter, pieces):
    stops = {"stop_ids": [pieces.piece_to_id("f")], "stop_words": ["bc"]}
    results, stats = reciter.generate(["1", "1c", "1f"], temperature=0, **stops)
    assert results == ["1abc", "1cdef", "1fg"]
    assert stats["num_generated_tokens"] == [3, 3, 1]


def test_padding_does_not_get_the_last_token_penalised(copy_of, tmp_path, pieces):
    last = toys.VOCAB_SIZE - 1
    write_parrot(folder := copy_of("llama"), [last, EOS])
    model = toys.oracle(folder)
    model.lm_head.weight.data[5] = 0.9 * model.lm_head.weight.data[last]  # a close second
    model.save_pretrained(folder)
    formats.write_meta(folder, tmp_path / "7B", 0)
    results, _ = LLaMAInference(tmp_path, "7B").generate(["1", "1 1 1"], temperature=0, repetition_penalty=2)
    assert results == [text + pieces.id_to_piece(last) for text in ("1", "1 1 1")]


def test_the_count_is_true_when_the_context_ends_a_row(root):
    llama = LLaMAInference(root, "7B", max_seq_len=40, max_batch_size=2)
    _, stats = llama.generate(TEXTS, temperature=0)
    assert [40 - count for count in stats["num_input_tokens"]] == stats["num_generated_tokens"]
    with pytest.raises(ArgumentError, match=r"\d+ tokens and max_seq_len is 40"):
        llama.generate([PROMPT * 20])


def test_the_tokenizer_is_sentencepiece(llama, pieces):
    tokenizer, text = llama.tokenizer, "a </s> é"
    assert (tokenizer.n_words, tokenizer.bos_id, tokenizer.eos_id, tokenizer.pad_id) == (len(pieces), 1, 2, -1)
    assert tokenizer.encode(text, bos=True, eos=True) == [1, *pieces.encode(text), 2]
    assert tokenizer.decode(torch.tensor(tokenizer.encode(text, bos=True, eos=False))) == text


def test_llama_3_has_a_tiktoken_file(toy, tmp_path):
    model = toys.oracle(toy("llama"))
    model.resize_token_embeddings(560, mean_resizing=False)
    model.save_pretrained(tmp_path / "wide")
    formats.write_meta(tmp_path / "wide", tmp_path / "8B", 2, llama3=True)
    vocabularies.write_tiktoken(tmp_path / "8B/tokenizer.model", 560)
    llama = LLaMAInference(tmp_path, "8B")
    ids = llama.tokenizer.encode(PROMPT, bos=True, eos=False)
    assert (ids[0], llama.tokenizer.eos_id) == (304, 305)
    expected = llama.tokenizer.decode(ids + greedy(model, ids, 8, eos_token_id=305))
    assert llama.generate([PROMPT], temperature=0, max_length=8)[0] == [expected]
    assert expected.startswith(PROMPT)


def test_the_generator_can_drive_the_model_by_position(llama, oracle):
    tokens = torch.tensor([toys.random_ids(20, seed) for seed in (0, 1)])
    expected = oracle(tokens).logits.detach()
    assert (llama.model.params.max_seq_len, llama.model.params.max_batch_size) == (2048, 1)
    assert (llama.generator.model, llama.generator.tokenizer) == (llama.model, llama.tokenizer)
    for start, end in (0, 18), (18, 19), (19, 20), (3, 5):
        np.testing.assert_allclose(llama.model.forward(tokens[:, start:end], start), expected[:, end - 1], atol=1e-4)
    with pytest.raises(ArgumentError, match="start_pos"):
        llama.model.forward(tokens[:, :1], 6)


@pytest.mark.parametrize("size", ["7B", "13B"])
def test_keywords_override_the_parameters(root, copy_of, size):
    toys.edit_json((folder := copy_of("llama")) / "config.json", rms_norm_eps=0.5)
    ids = toys.random_ids(9)
    logits = LLaMAInference(root, size, device_map={"": 0}, norm_eps=0.5).model.forward([ids], 0)
    np.testing.assert_allclose(logits[0], toys.oracle_logits(folder, ids)[-1], atol=1e-4)
    with pytest.raises(ArgumentError, match="n_layers"):
        LLaMAInference(root, size, n_layers=3)
    with pytest.raises(ArgumentError, match="max_seq_length"):
        LLaMAInference(root, size, max_seq_length=3)


@pytest.mark.parametrize("name", ["7B/state_dict.pth", "7B/params.json", "tokenizer.model"])
def test_a_missing_file_is_an_assertion_error(toy, tmp_path, name):
    formats.write_meta(toy("llama"), tmp_path / "7B", 0)
    (tmp_path / name).unlink()
    with pytest.raises(AssertionError, match=name.removeprefix("7B/")) as caught:
        LLaMAInference(tmp_path, "7B")
    assert isinstance(caught.value, tokenloom.CheckpointError)


def test_bad_arguments_are_refused_by_name(llama):
    for keywords in {"top_k": 3}, {"max_length": -1}, {"temperature": "hot"}, {"stop_ids": [999]}:
        with pytest.raises(ArgumentError, match=next(iter(keywords))):
            llama.generate([PROMPT], **keywords)
    with pytest.raises(ArgumentError, match="texts must be a list"):
        llama.generate(PROMPT)
    assert llama.generate([])[0] == []
    assert llama.generate([PROMPT, ""], max_length=0)[0] == [PROMPT, ""]


@pytest.mark.parametrize("name", ["meta-merged", "meta-sharded", "meta-llama3-sharded"])
def test_reference_checkpoints(shared, name):
    case = next(c for c in json.loads((shared / "checkpoints/cases.json").read_text()) if c["name"] == name)
    with safe_open(shared / "checkpoints" / case["expected"], "np") as file:
        text, ids, logits = file.metadata()["text"], file.get_tensor("input_ids").tolist(), file.get_tensor("logits")
    folder = shared / "checkpoints" / case["model"]
    llama = LLaMAInference(folder.parent, folder.name)
    assert llama.tokenizer.encode(text, bos=True, eos=False) == ids
    results, _ = llama.generate([text], temperature=0, max_length=1)
    assert results == [llama.tokenizer.decode([*ids, logits[-1].argmax()])]
