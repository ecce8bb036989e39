"""The tokenizer and the chat template in a written GGUF file, as Tokenloom and llama.cpp read them."""

import json
import shutil

import gguf
import pytest
import transformers
from support import llama_cpp_programs, picture_toys, toys, vocabularies
from support.gguf_families import STORABLE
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


def like_gemmas(name, folder):
    """No space goes before a text, and a run of two is an added token."""
    toys.write_toy(name, folder, **STORABLE.get(name, {}))
    stored = json.loads((path := folder / "tokenizer.json").read_text())
    stored["model"]["vocab"]["▁▁"] = toys.VOCAB_SIZE - 2
    stored["model"]["merges"].append(["▁", "▁"])
    stored["added_tokens"].append(stored["added_tokens"][0] | {"id": 395, "content": "▁▁", "special": False})
    stored["decoder"]["decoders"].pop()
    path.write_text(json.dumps(stored | {"pre_tokenizer": None, "normalizer": stored["normalizer"]["normalizers"][1]}))
    return folder


def value_of(path, key):
    return (field := gguf.GGUFReader(path).get_field(key)) and field.contents()


@needs_llama_cpp
def test_added_runs_of_spaces_are_printed_as_spaces(tmp_path):
    path, text = written(folder := like_gemmas("gemma2", tmp_path / "toy")), "1:\n    2"
    _, *ids = tokenloom.load_tokenizer(folder).encode(text)
    assert 395 in ids
    assert llama_cpp_programs.token_ids(path, text)[1:] == ids
    with llama_cpp_programs.server(path) as ask:
        assert ask("detokenize", {"tokens": ids})["content"] == tokenloom.load_tokenizer(path).decode(ids) == text


def test_gemma_4_gets_its_own_tokenizer_and_a_bos_though_its_folder_adds_none(tmp_path):
    toys.edit_json((folder := like_gemmas("gemma4", tmp_path / "toy")) / "tokenizer.json", post_processor=None)
    path = written(folder)
    assert [value_of(path, f"tokenizer.ggml.{key}") for key in ("model", "add_bos_token")] == ["gemma4", True]


@needs_llama_cpp
def test_phi_4_is_not_named_as_phi_3_whose_tokens_it_lacks(tmp_path):
    toys.write_toy("phi3", folder := tmp_path / "phi3-toy", **STORABLE.get("phi3", {}))
    toys.write_tokenizer(folder, sentencepiece_style=False)
    path = folder / "tokenizer.json"
    path.write_text(path.read_text().replace('"rstrip": false', '"rstrip": true'))
    assert llama_cpp_programs.token_ids(written(folder), "Hello") == tokenloom.load_tokenizer(folder).encode("Hello")


def test_a_space_before_only_the_first_text_is_kept(tmp_path):
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
    folder, chat = write_kind("spaces", tmp_path / "toy"), [{"role": "user", "content": "Hello"}]
    toys.edit_json(folder / "tokenizer.json", normalizer=None, pre_tokenizer=spaces)
    assert tokenloom.load_tokenizer(written(folder)).encode(chat) == tokenloom.load_tokenizer(folder).encode(chat)


def test_qwen3_vl_states_the_layers_that_its_mmproj_file_feeds(tmp_path):
    (folder := tmp_path / "toy").mkdir()
    picture_toys.write("qwen3-vl", folder)
    deep = json.loads((folder / "config.json").read_text())["vision_config"]["deepstack_visual_indexes"]
    assert value_of(written(folder), "qwen3vl.n_deepstack_layers") == len(deep) > 0
