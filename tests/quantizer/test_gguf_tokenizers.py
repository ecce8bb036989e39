"""The tokenizer and the chat template in a written GGUF file, as Tokenloom and llama.cpp read them."""

import json
import shutil

import pytest
import transformers
from support import llama_cpp_programs, toys, vocabularies
from support.llama_cpp_programs import needs_llama_cpp
from tokenizers import Regex, Tokenizer, normalizers, pre_tokenizers

import tokenloom
from tokenloom import CheckpointError
from tokenloom.text.gguf_export import PROBE

TEXT = " ".join(toys.CORPUS) + "\n\nIt's 12345 o'CLOCK,   naïve café 世界 🙂\t(x+1)/2\r\n  the end "
LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)


def split_by(folder, *stages, normalizer=None):
    tokenizer = Tokenizer.from_file(path := str(folder / "tokenizer.json"))
    tokenizer.pre_tokenizer, tokenizer.normalizer = pre_tokenizers.Sequence(list(stages)), normalizer
    tokenizer.save(path)


def write_kind(kind, folder):
    """Writes a toy with this kind of tokenizer."""
    toys.write_toy("llama", folder, hidden_size=64, intermediate_size=96, num_attention_heads=4)
    toys.write_tokenizer(folder, sentencepiece_style=kind in ("spaces", "sentencepiece"))
    if kind == "sentencepiece":
        (folder / "tokenizer.json").unlink()
        vocabularies.write_sentencepiece(folder / "tokenizer.model", toys.VOCAB_SIZE)
    if kind == "digits":
        split_by(folder, pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False))
    if kind in ("llama3", "qwen2"):
        pattern = LLAMA3 if kind == "llama3" else LLAMA3.replace("{1,3}", "")
        split_by(folder, pre_tokenizers.Split(Regex(pattern), "isolated"), BYTES)
    if kind == "merges":
        Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(folder))
        (folder / "tokenizer.json").unlink()
        toys.edit_json(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer", unk_token="<unk>")
    return folder


def written(folder):
    tokenloom.quantize(folder, path := folder.parent / "toy-Q8_0.gguf", method="nearest", threads=1)
    return path


@pytest.mark.parametrize("kind", ["bytes", "digits", "llama3", "qwen2", "merges", "spaces", "sentencepiece"])
def test_both_programs_tokenise_as_the_folder_does(tmp_path, kind):
    path = written(folder := write_kind(kind, tmp_path / "toy"))
    for text in (TEXT, PROBE):
        expected = tokenloom.load_tokenizer(folder).encode(text)
        assert tokenloom.load_tokenizer(path).encode(text) == expected
        if shutil.which("llama-tokenize"):
            assert llama_cpp_programs.token_ids(path, text) == expected


@pytest.mark.parametrize(
    ("stages", "normalizer"),
    [
        ([pre_tokenizers.Split(Regex("..."), "isolated"), BYTES], None),
        ([pre_tokenizers.ByteLevel(False)], normalizers.Lowercase()),
    ],
    ids=["split", "normalizer"],
)
def test_a_tokenizer_that_llama_cpp_lacks_is_refused(tmp_path, stages, normalizer):
    split_by(folder := write_kind("bytes", tmp_path / "toy"), *stages, normalizer=normalizer)
    with pytest.raises(CheckpointError, match=r"llama\.cpp has no tokenizer that splits text as"):
        written(folder)
    assert list(tmp_path.iterdir()) == [folder]


@needs_llama_cpp
def test_llama_cpp_applies_the_template_and_the_sampling_defaults(tmp_path):
    folder, chat = write_kind("spaces", tmp_path / "toy"), [{"role": "user", "content": "Hello world"}]
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": True, "temperature": 0.25, "top_k": 7}))
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    with llama_cpp_programs.server(path := written(folder)) as ask:
        prompt = ask("apply-template", {"messages": chat})["prompt"]
        defaults = ask("props")["default_generation_settings"]["params"]
    assert "<s>" + prompt.removeprefix("<s>") == theirs.apply_chat_template(
        chat, tokenize=False, add_generation_prompt=True
    )
    assert (defaults["temperature"], defaults["top_k"]) == (0.25, 7)
    assert tokenloom.load_tokenizer(path).encode(chat) == tokenloom.load_tokenizer(folder).encode(chat)
