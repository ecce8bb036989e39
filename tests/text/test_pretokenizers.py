"""Tokenizers whose files state the wrong way to split words, or none."""

import json
import os
import shutil
from pathlib import Path

import pytest
import tokenizers
import transformers
from support import toys
from tokenizers import pre_tokenizers

import tokenloom
from tokenloom import CheckpointError
from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.gguf_file import read_gguf_file
from tokenloom.text import byte_level
from tokenloom.text.gguf import parts_from_gguf
from tokenloom.text.pretokenizers import PRETOKENIZERS

LLAMA_CPP = os.environ.get("LLAMA_CPP")
TEXT = "'The' weft's eBay costs 12345 in x  1!/\n"
_ALPHABET = sorted(pre_tokenizers.ByteLevel.alphabet())


def write_mistral(folder, *, tekken_order=False, model_type="mistral", size=0, **settings):
    """With Llama 3's pattern, as Mistral Small 3.1 was published, and merges that only that pattern allows."""
    control = [f"<control{i}>" for i in range(1000 if tekken_order else 3)]
    merges = [("'", "T"), ("1", "2"), ("e", "B"), ("h", "e")]
    tokens = [*control, *sorted(_ALPHABET, key=byte_level.to_bytes), *map("".join, merges)]
    tokens += [f"<padding{i}>" for i in range(len(tokens), size)]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({token: id for id, token in enumerate(tokens)}, merges))
    split = pre_tokenizers.Split(tokenizers.Regex(PRETOKENIZERS["llama-bpe"].patterns[0]), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type, "transformers_version": "4.50.0"}))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "TokenizersBackend", **settings}))
    return tokenizer.encode(TEXT).ids


@pytest.mark.parametrize(
    ("files", "repaired"),
    [
        ({"fix_mistral_regex": True}, True),
        ({"tekken_order": True}, True),
        ({"tekken_order": True, "fix_mistral_regex": False}, False),
        ({"fix_mistral_regex": True, "model_type": "qwen3"}, False),
        ({}, False),
    ],
)
def test_mistrals_split_is_the_one_that_transformers_repairs_it_to(tmp_path, files, repaired):
    as_written = write_mistral(tmp_path, size=100_001, **files)  # transformers passes over a smaller vocabulary
    asked = {"fix_mistral_regex": True} if repaired else {}
    expected = transformers.TokenizersBackend.from_pretrained(tmp_path, **asked).encode(TEXT)
    assert (expected != as_written) == repaired
    assert tokenloom.load_tokenizer(tmp_path).encode(TEXT) == expected


def test_the_repair_leaves_mistrals_sentencepiece_vocabulary_alone(toy, copy_of):
    toys.edit_json((folder := copy_of("mistral")) / "tokenizer_config.json", fix_mistral_regex=True)
    assert tokenloom.load_tokenizer(folder).encode(TEXT) == tokenloom.load_tokenizer(toy("mistral")).encode(TEXT)


@pytest.mark.parametrize("pre", [None, "default"])
def test_a_published_vocabulary_tells_its_split(smol_folder, gpt2_folder, pre):
    for folder in (smol_folder, gpt2_folder):
        model = json.loads((folder / "tokenizer.json").read_text())["model"]
        values = {"model": "gpt2", "pre": pre, "tokens": sorted(model["vocab"], key=model["vocab"].get)}
        values["merges"] = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]
        parts = parts_from_gguf(Config(folder, {f"tokenizer.ggml.{key}": value for key, value in values.items()}))
        expected = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids
        assert parts.vocabulary.encode(TEXT) == expected


@pytest.mark.skipif(not LLAMA_CPP, reason="LLAMA_CPP does not name llama.cpp's source folder")
@pytest.mark.parametrize(
    "name", ["llama-bpe", "qwen2", "gpt-2", "mpt", "starcoder", "refact", "falcon", "deepseek-coder", "deepseek-llm"]
)
def test_llama_cpps_vocabularies_without_the_name_of_their_split(name):
    path, between = Path(LLAMA_CPP, "models", f"ggml-vocab-{name}.gguf"), "\n__ggml_vocab_test__\n"
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(between).split(between)
    stored = [list(map(int, line.split())) for line in path.with_suffix(".gguf.out").read_text().splitlines()]
    parts = parts_from_gguf(Config(path, {**read_gguf_file(path).metadata.values, "tokenizer.ggml.pre": None}))
    assert [parts.vocabulary.encode(text) for text in texts] == stored


def test_a_split_that_is_in_a_tokenizers_own_code_is_refused(toy, tmp_path):
    tokenizers.Tokenizer.from_file(str(toy("gpt2") / "tokenizer.json")).model.save(str(tmp_path))
    settings = {"tokenizer_class": "LoomTokenizer", "auto_map": {"AutoTokenizer": ["own.LoomTokenizer", None]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.raises(CheckpointError, match="splits words is in its own code"):
        tokenloom.load_tokenizer(tmp_path)
    shutil.copy(toy("gpt2") / "tokenizer.json", tmp_path)
    assert tokenloom.load_tokenizer(tmp_path).encode(TEXT) == tokenloom.load_tokenizer(toy("gpt2")).encode(TEXT)
