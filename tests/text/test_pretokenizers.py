"""How words are split: by each name that GGUF has for it, and where a file states the wrong way, or none."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
import tiktoken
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
MIXED = TEXT + "I'LL pay 1234567 for HTMLParser's e\u0301, 世界abc、「かな」한글ㄅ！…ไทย  \r\n\n\t#x1_y ($9.50)"  # noqa: RUF001
needs_llama_cpp = pytest.mark.skipif(not LLAMA_CPP, reason="LLAMA_CPP does not name llama.cpp's source folder")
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


def words(patterns, text):
    stages = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in patterns]
    return [word for word, _ in pre_tokenizers.Sequence(stages).pre_tokenize_str(text)]


@needs_llama_cpp
def test_each_name_has_llama_cpps_patterns_and_flags():
    source = re.sub(r"(?m)^\s*//.*", "", Path(LLAMA_CPP, "src/llama-vocab.cpp").read_text(encoding="utf-8"))
    kind, string = r"LLAMA_VOCAB_PRE_TYPE_\w+", r'"(?:[^"\\]|\\.)*"'
    cases = re.findall(rf"((?:case {kind}:\s*)+)regex_exprs = \{{((?:\s*{string},?)+)", source)
    patterns = {
        each: [*map(json.loads, re.findall(string, listed))]
        for kinds, listed in cases
        for each in re.findall(kind, kinds)
    }
    for name in PRETOKENIZERS.keys() - {"default", "kimi-k2"}:
        ours, branch = PRETOKENIZERS[name], source.partition(f'tokenizer_pre == "{name}"')[2].partition("}")[0]
        assert words(ours.patterns, MIXED) == words(patterns[re.search(kind, branch)[0]], MIXED), name
        assert (ours.whole_words, ours.add_bos) == ("ignore_merges = true" in branch, "add_bos = true" in branch), name


def test_kimis_split_is_that_of_its_own_tokenizer():
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
    cased = [rf"[^\r\n\p{{L}}\p{{N}}]?{upper}{a}{lower}{b}(?i:'s|'t|'re|'ve|'m|'ll|'d)?" for a, b in ("*+", "+*")]
    published = [r"[\p{Han}]+", *cased, r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+|\s+(?!\S)|\s+"]
    data = MIXED.encode()  # with every part of the text as a token, each word is one
    ranks = {part: rank for rank, part in enumerate({data[i:j] for j in range(len(data) + 1) for i in range(j)})}
    theirs = tiktoken.Encoding("kimi", pat_str="|".join(published), mergeable_ranks=ranks, special_tokens={})
    assert words(PRETOKENIZERS["kimi-k2"].patterns, MIXED) == [theirs.decode([id]) for id in theirs.encode(MIXED)]


@needs_llama_cpp
@pytest.mark.parametrize(
    "name",
    ["llama-bpe", "qwen2", "qwen35", "gpt-2", "mpt", "starcoder", "refact", "falcon", "deepseek-coder", "deepseek-llm"],
)
def test_llama_cpps_vocabularies_without_the_name_of_their_split(name):
    path, between = Path(LLAMA_CPP, "models", f"ggml-vocab-{name}.gguf"), "\n__ggml_vocab_test__\n"
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(between).split(between)
    stored = [list(map(int, line.split())) for line in path.with_suffix(".gguf.out").read_text().splitlines()]
    unnamed = {} if name == "qwen35" else {"tokenizer.ggml.pre": None}  # that file has Qwen2's vocabulary
    parts = parts_from_gguf(Config(path, {**read_gguf_file(path).metadata.values, **unnamed}))
    assert [parts.vocabulary.encode(text) for text in texts] == stored


def test_a_split_that_is_in_a_tokenizers_own_code_is_refused(toy, tmp_path):
    tokenizers.Tokenizer.from_file(str(toy("gpt2") / "tokenizer.json")).model.save(str(tmp_path))
    settings = {"tokenizer_class": "LoomTokenizer", "auto_map": {"AutoTokenizer": ["own.LoomTokenizer", None]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.raises(CheckpointError, match="splits words is in its own code"):
        tokenloom.load_tokenizer(tmp_path)
    shutil.copy(toy("gpt2") / "tokenizer.json", tmp_path)
    assert tokenloom.load_tokenizer(tmp_path).encode(TEXT) == tokenloom.load_tokenizer(toy("gpt2")).encode(TEXT)
