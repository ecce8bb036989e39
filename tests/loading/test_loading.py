"""Bad files and bad load options each get one message that names the cause."""

import dataclasses
import inspect
import json
import re
import struct

import numpy as np
import pytest
from safetensors.torch import load_file, save_model
from support import toys

import tokenloom
from tokenloom import ArgumentError, CheckpointError
from tokenloom.batch.identity import model_digests
from tokenloom.loading.options import LoadOptions
from tokenloom.system import host

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 269060552\n"


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("model.safetensors", lambda data: data[: len(data) // 2], "cut off"),
        ("model.safetensors", lambda data: data[:-1], "cut off"),
        ("model.safetensors", lambda data: data[:100], "cut off"),
        ("model.safetensors", lambda data: b"", "cut off"),
        ("model.safetensors", lambda data: LFS_POINTER, "Git LFS pointer"),
        ("model.safetensors", lambda data: b"<!DOCTYPE html><html>", "not a safetensors file"),
        ("model.safetensors", lambda data: struct.pack("<Q", 2**62) + data[8:], "not a safetensors file"),
        ("model.safetensors", lambda data: data.replace(b'"F32"', b'"I32"', 1), "is int32"),
        ("model.safetensors", lambda data: data.replace(b'"F32"', b'"F16"', 1), "does not match its shape"),
        ("model.safetensors", None, "neither"),
        ("config.json", None, "has no"),
        ("config.json", lambda data: data[:50], "not valid JSON"),
        ("config.json", lambda data: b"[]", "must hold a JSON object"),
        ("config.json", lambda data: b"[" * 200_000, "nested too deeply"),
        ("config.json", lambda data: b'{"a": "\xff"}', "not UTF-8"),
        ("generation_config.json", lambda data: b'{"top_p": 7}', "top_p must be"),
        ("generation_config.json", lambda data: b'{"eos_token_id": "x"}', "eos_token_id"),
        ("generation_config.json", lambda data: b'{"begin_suppress_tokens": [5]}', "does not apply it"),
        ("generation_config.json", lambda data: b'{"sequence_bias": [[[5, 6], -9.0]]}', "single tokens only"),
        ("tokenizer.json", None, "has no"),
        ("tokenizer.json", lambda data: data[:999], "cut off or damaged"),
        ("tokenizer.json", lambda data: LFS_POINTER, "Git LFS pointer"),
        ("tokenizer_config.json", lambda data: b"{", "not valid JSON"),
    ],
)
def test_a_damaged_file_is_named(copy_of, file, damage, message):
    path = copy_of("llama") / file
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(CheckpointError, match=message) as caught:
        tokenloom.load(path.parent)
    assert file in str(caught.value)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "loom"}, "'loom', which transformers .* does not have"),
        ({"model_type": None}, "model_type is missing"),
        ({"hidden_size": 64}, r"has the shape \[397, 72\], but the config calls for \[397, 64\]"),
        ({"hidden_size": "wide"}, "hidden_size is 'wide'"),
        ({"num_hidden_layers": 10**9}, "no tensor 'model.layers.2"),
        ({"num_hidden_layers": 1}, "9 tensors that the config does not call for"),
        ({"num_key_value_heads": 4}, "6 is not a multiple of 4"),
        ({"hidden_act": 3}, "hidden_act is 3"),
        ({"rms_norm_eps": -1}, "rms_norm_eps"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 0}}, "factor is 0"),
        ({"rope_scaling": {"type": "linear"}}, "factor is missing"),
        ({"partial_rotary_factor": 2}, "partial_rotary_factor is 2"),
        ({"quantization_config": {"quant_method": "aqlm"}}, "aqlm"),
    ],
)
def test_a_config_that_does_not_fit(copy_of, changes, message):
    folder = copy_of("llama")
    toys.edit_json(folder / "config.json", **changes)
    with pytest.raises(CheckpointError, match=message):
        tokenloom.load(folder)


def test_shards(copy_of):
    folder = copy_of("llama3")
    shard = sorted(folder.glob("model-*"))[1]
    shard.unlink()
    with pytest.raises(CheckpointError, match=f"{shard.name} is missing"):
        tokenloom.load(folder)
    for name in ("../model.safetensors", str(folder.parent / "model.safetensors")):
        toys.edit_json(folder / "model.safetensors.index.json", weight_map={"x": name})
        with pytest.raises(CheckpointError, match="outside its folder"):
            tokenloom.load(folder)


def test_a_tokenizer_of_another_model(copy_of, smol_folder, gpt2_folder, tmp_path):
    folder = copy_of("llama")
    (folder / "tokenizer.json").write_bytes((smol_folder / "tokenizer.json").read_bytes())
    with pytest.raises(CheckpointError, match=r"has 49154 tokens, and the model only 397\. .* different models"):
        tokenloom.load(folder)

    for path in (*gpt2_folder.glob("*config.json"), gpt2_folder / "model.safetensors", smol_folder / "tokenizer.json"):
        (tmp_path / path.name).symlink_to(path)
    with pytest.raises(CheckpointError, match="has only 49152 tokens, and the model's eos_token_id is 50256"):
        tokenloom.load(tmp_path)


@pytest.mark.filterwarnings("error")
def test_tokens_that_the_model_lacks_matter_only_where_they_are_used(toy, copy_of):
    folder, extra = copy_of("llama"), [f"<extra{i}>" for i in range(100)]
    toys.edit_json(folder / "tokenizer_config.json", additional_special_tokens=extra)
    toys.edit_json(folder / "config.json", eos_token_id=50256)
    model, options = tokenloom.load(folder), {"max_tokens": 4, "temperature": 0}
    assert model.generate("Hello", **options).text == tokenloom.load(toy("llama")).generate("Hello", **options).text
    with pytest.raises(ArgumentError, match="may belong to another model"):
        model.generate(extra[-1])
    listed = {400 + i: {"content": token} for i, token in enumerate(extra)}
    toys.edit_json(folder / "tokenizer_config.json", eos_token=extra[-1], added_tokens_decoder=listed)
    with pytest.raises(CheckpointError, match="ends a text with '<extra99>'"):
        tokenloom.load(folder)


def test_a_tied_tensor_kept_under_the_heads_name(toy, copy_of):
    folder = copy_of("gpt2")
    save_model(toys.oracle(folder), folder / "tied.safetensors")
    assert "transformer.wte.weight" not in load_file(folder / "tied.safetensors")
    expected = tokenloom.load(toy("gpt2")).logits([5, 6])
    np.testing.assert_array_equal(tokenloom.load(folder / "tied.safetensors").logits([5, 6]), expected)


def test_a_named_file(toy, copy_of, tmp_path):
    folder, expected = copy_of("gpt2"), tokenloom.load(toy("gpt2")).logits([5, 6])
    file = (folder / "model.safetensors").rename(folder / "other.bin")
    with pytest.raises(
        CheckpointError, match=r"It has other\.bin: give that as weights_file, or name that file itself"
    ):
        tokenloom.load(folder)
    for model in (tokenloom.load(file), tokenloom.load(folder, weights_file="other.bin")):
        np.testing.assert_array_equal(model.logits([5, 6]), expected)
    with pytest.raises(ArgumentError, match="already names a file"):
        tokenloom.load(file, weights_file=file)
    with pytest.raises(CheckpointError, match=r"no config\.json to go with alone\.pt"):
        tokenloom.load(file.rename(tmp_path / "alone.pt"))
    with pytest.raises(CheckpointError, match=r"other\.bin is missing"):
        tokenloom.load(folder, weights_file=file)
    with pytest.raises(CheckpointError, match="only a part of a model"):
        tokenloom.load(next(toy("llama3").glob("model-00001*")))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(toy, copy_of, encoding):
    folder = copy_of("llama3")
    for path in folder.glob("*.json"):
        text = json.dumps(json.loads(path.read_text()), indent=1) + "\n\n"
        path.write_text(text, encoding, newline="\r\n")
    (folder / "chat_template.jinja").write_text(toys.TEMPLATE + "\n", encoding, newline="\r\n")
    messages, options = [{"role": "user", "content": "Hi"}], {"seed": 0, "max_tokens": 5, "logprobs": 0}
    assert (
        tokenloom.load(folder).generate(messages, **options).tokens
        == tokenloom.load(toy("llama3")).generate(messages, **options).tokens
    )


def test_a_model_does_not_depend_on_its_files_once_loaded(copy_of):
    folder = copy_of("gpt2")
    model = tokenloom.load(folder)
    before = model.logits([5, 6])
    (folder / "model.safetensors").write_bytes(b"")
    np.testing.assert_array_equal(model.logits([5, 6]), before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bit": 4}, "Unknown option 'bit'. Did you mean 'bits'"),
        ({"bits": 5}, "bits must be 2, 3, 4 or 8"),
        ({"bits": "4"}, "bits must be"),
        ({"group_size": 64}, "group_size needs bits"),
        ({"bits": 4, "group_size": 24}, "multiple of 16"),
        ({"bits": 4, "group_size": 0}, "multiple of 16"),
        ({"cache_bits": 4}, "8, 16 or 32"),
        ({"precision": "half"}, "'fast' or 'exact'"),
        ({"threads": 0}, "threads"),
        ({"device": "tpu"}, "device must be 'cpu'"),
        ({"backend": "jax"}, "backend must be 'native'"),
        ({"context_length": 0}, "context_length"),
        ({"context_length": 321}, "321, but this model has learned only 320 positions"),
        ({"cache_bytes": 100}, "at least 17408"),
        ({"chat_template": "chatml"}, "Jinja"),
        ({"revision": "main"}, "for models on the hub"),
    ],
)
def test_bad_load_options(toy, options, message):
    with pytest.raises(ArgumentError, match=message):
        tokenloom.load(toy("gpt2"), **options)


def test_bad_sources(tmp_path):
    for source in (tmp_path / "nothing", "./nothing", "a/b/c", "x" * 5000):
        with pytest.raises(CheckpointError, match=f"{re.escape(str(source)[-7:])} does not exist"):
            tokenloom.load(source)
    for source in (None, "", 3, "a\0b"):
        with pytest.raises(ArgumentError, match="a path or a hub id"):
            tokenloom.load(source)


def test_a_longer_window_than_the_models_is_allowed_with_a_warning(toy):
    with pytest.warns(UserWarning, match="past this model's window of 700"):
        assert len(tokenloom.load(toy("llama"), context_length=900).score([5] * 900)) == 899


def test_a_model_too_big_for_memory(toy, monkeypatch):
    with pytest.raises(tokenloom.OutOfMemoryError, match=r"cache_bytes is 1000\.0 TB"):
        tokenloom.load(toy("llama"), cache_bytes=10**15)
    monkeypatch.setattr(host, "available_memory", lambda: 10**6)  # too little even with the weights in a file
    with pytest.raises(tokenloom.OutOfMemoryError, match=r"needs 67\.\d MB of memory, but only 1\.0 MB .* bits=4"):
        tokenloom.load(toy("llama"))


def test_load_shows_the_options_that_it_takes():
    shown = inspect.signature(tokenloom.load).parameters
    assert list(shown) == [field.name for field in dataclasses.fields(LoadOptions)]
    assert (shown["precision"].default, shown["precision"].kind) == ("fast", inspect.Parameter.KEYWORD_ONLY)


def test_a_model_is_identified_without_the_gpu_that_its_workers_have(toy):
    assert model_digests(toy("llama"), {"device": "cuda:99"}) == model_digests(toy("llama"), {})
