"""PyTorch's files, and Meta's layout of them."""

import collections
import json
import os
import pickle
import shutil
import struct
import zipfile

import pytest
import torch
from support import formats, toys, vocabularies
from support.format_cases import assert_matches, case

import tokenloom
from tokenloom import CheckpointError
from tokenloom.checkpoint.containers import read_tensors
from tokenloom.models.reading import read_config
from tokenloom.models.rope_config import read_rotary


def rewrite_zip(path, edit=lambda name, data: data, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as archive:
        records = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in records.items():
            if (data := edit(name, data)) is not None:
                archive.writestr(name, data)


def test_zip64(tmp_path, monkeypatch):
    copy = case("pytorch-views").copy(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(zipfile, "ZIP64_LIMIT", 10)  # so that sizes and offsets move to the extra fields
        rewrite_zip(copy.folder / "pytorch_model.bin")
    assert b"PK\x06\x06" in (copy.folder / "pytorch_model.bin").read_bytes()[-200:]
    assert_matches(copy.load, copy.expected)


@pytest.mark.parametrize("zipped", [True, False])
def test_every_storage_type_and_view(tmp_path, zipped):
    types = ["float64", "float32", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool"]
    state = collections.OrderedDict({name: torch.arange(60).to(getattr(torch, name))[7::3] for name in types})
    block = torch.arange(120.0).reshape(4, 5, 6)
    state |= {"permuted": block.permute(2, 0, 1)[1:], "scalar": block[1, 2, 3], "empty": block[:0]}
    state |= {"parameter": torch.nn.Parameter(block[2]), "repeated": block[0, 0].expand(3, 6)}
    torch.save({"state_dict": state, "epoch": 3}, tmp_path / "x.pt", _use_new_zipfile_serialization=zipped)
    tensors = read_tensors(tmp_path / "x.pt")
    assert list(tensors) == list(state)
    for name, tensor in state.items():
        assert (f"torch.{tensors[name].dtype}", tensors[name].shape) == (str(tensor.dtype), tensor.shape)
        expected = tensor.detach().clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8)
        assert tensors[name].raw().tobytes() == expected.numpy().tobytes()


@pytest.mark.parametrize("options", [{}, {"pickle_protocol": 4}, {"_use_new_zipfile_serialization": False}])
def test_a_global_off_the_list_is_named_and_not_called(tmp_path, options):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save({"weight": torch.ones(1), "x": MakesAFolder()}, tmp_path / "x.pt", **options)
    with pytest.raises(CheckpointError, match=r"x\.pt names 'posix\.mkdir'"):
        read_tensors(tmp_path / "x.pt")
    assert not (tmp_path / "made").exists()


def test_a_whole_pickled_module_is_refused(tmp_path):
    torch.save(torch.nn.Linear(2, 2), tmp_path / "x.pt")
    with pytest.raises(CheckpointError, match=r"names 'torch\.nn\.modules\.linear\.Linear'.*state_dict"):
        read_tensors(tmp_path / "x.pt")


def in_record(end, change):
    return lambda name, data: change(data) if name.endswith(end) else data


HUGE = b"\x8a\x06" + (2**46).to_bytes(6, "little")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (in_record("data/0", lambda data: data[:-1]), "'x' reaches past the end of its storage"),
        (in_record("data/0", lambda data: None), "no record 'data/0'"),
        (in_record("data.pkl", lambda data: None), "no record 'data.pkl'"),
        (in_record("byteorder", lambda data: b"big"), "big-endian"),
        (in_record("data.pkl", lambda data: data.replace(b"K\x03K\x05\x86", HUGE * 2 + b"\x86")), "'x' reaches past"),
        (in_record("data.pkl", lambda data: data.replace(b"K\x05K\x01\x86", HUGE * 2 + b"\x86")), "'x' reaches past"),
        (in_record("data.pkl", lambda data: data.replace(b"QK\x00", b"QK\x01")), "'x' reaches past"),
        (in_record("data.pkl", lambda data: data.replace(b"QK\x00", b"QJ\xff\xff\xff\xff")), "described wrongly"),
        (in_record("data.pkl", lambda data: b"\x80\x04\x8d" + struct.pack("<Q", 2**60)), "cut off or damaged"),
        (in_record("data.pkl", lambda data: b"\x80\x02Nr\xff\xff\xff\xff."), "holds no dict"),
        (in_record("data.pkl", lambda data: b"\x80\x02N" + b"\x85" * 100_000 + b"."), "holds no dict"),
        (in_record("data.pkl", lambda data: b"(ios\nmkdir\n."), "opcode INST"),
        (in_record("data.pkl", lambda data: pickle.dumps([1], 2)), "holds no dict"),
    ],
)
def test_a_damaged_archive(tmp_path, edit, message):
    torch.save({"x": torch.ones(3, 5)}, tmp_path / "x.pt")
    rewrite_zip(tmp_path / "x.pt", edit)
    with pytest.raises(CheckpointError, match=rf"x\.pt.*{message}"):
        read_tensors(tmp_path / "x.pt")


def test_a_compressed_archive(tmp_path):
    torch.save({"x": torch.ones(3, 5)}, tmp_path / "x.pt")
    rewrite_zip(tmp_path / "x.pt", compression=zipfile.ZIP_DEFLATED)
    with pytest.raises(CheckpointError, match="has been compressed"):
        read_tensors(tmp_path / "x.pt")


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("pytorch-sharded", "pytorch_model-00002-of-00003.bin"),
        ("pytorch-legacy", "pytorch_model.bin"),
        ("meta-sharded", "consolidated.01.pth"),
        ("bare-4", formats.BARE_FILE),
    ],
)
def test_a_cut_off_file(tmp_path, name, file):
    copy = case(name).copy(tmp_path)
    for size in ((copy.folder / file).stat().st_size // 2, 100, 2):
        os.truncate(copy.folder / file, size)
        with pytest.raises(CheckpointError, match=f"{file} is cut off"):
            copy.load()


def test_a_shard_that_leaves_the_folder(tmp_path):
    copy = case("pytorch-sharded").copy(tmp_path)
    toys.edit_json(copy.folder / "pytorch_model.bin.index.json", weight_map={"x": "a/../../pytorch_model.bin"})
    with pytest.raises(CheckpointError, match="outside its folder"):
        copy.load()


def test_metas_shards_must_all_be_there_and_belong_together(tmp_path):
    copy = case("meta-sharded").copy(tmp_path)
    (copy.folder / "converted.gguf").write_bytes(b"")
    assert_matches(copy.load, copy.expected)
    (copy.folder / "consolidated.02.pth").rename(copy.folder / "consolidated.03.pth")
    with pytest.raises(CheckpointError, match=r"consolidated\.02\.pth is missing"):
        copy.load()
    (copy.folder / "consolidated.03.pth").unlink()
    with pytest.raises(CheckpointError, match=r"has the shape \[397, 96\], but the config calls for \[397, 144\]"):
        copy.load()
    shutil.copy(case("meta-llama3").folder / "consolidated.01.pth", copy.folder)
    with pytest.raises(CheckpointError, match=r"consolidated\.01\.pth lacks .* mixed up"):
        copy.load()


SCALED = {"use_scaled_rope": True, "rope_theta": 500000.0, "n_kv_heads": 8}


@pytest.mark.parametrize(
    ("params", "inner", "window", "factor"),
    [
        ({"dim": 4096, "norm_eps": 1e-6}, 11008, 2048, 1),  # LLaMA 7B
        ({"dim": 8192}, 22016, 2048, 1),  # LLaMA 65B
        ({"dim": 8192, "n_kv_heads": 8, "ffn_dim_multiplier": 1.3, "multiple_of": 4096}, 28672, 4096, 1),  # Llama 2
        ({"dim": 4096, "rope_theta": 5e5, "ffn_dim_multiplier": 1.3, "multiple_of": 1024}, 14336, 8192, 1),  # 3
        (SCALED | {"dim": 4096, "ffn_dim_multiplier": 1.3, "multiple_of": 1024}, 14336, 131072, 8),  # 3.1 8B
        (SCALED | {"dim": 2048, "ffn_dim_multiplier": 1.5}, 8192, 131072, 32),  # 3.2 1B
        (SCALED | {"dim": 3072, "ffn_dim_multiplier": 1.0}, 8192, 131072, 32),  # 3.2 3B
    ],
)
def test_what_metas_parameters_leave_out(tmp_path, params, inner, window, factor):
    usual = {"n_heads": 32, "n_layers": 1, "norm_eps": 1e-5, "multiple_of": 256, "vocab_size": -1}
    (tmp_path / "params.json").write_text(json.dumps(usual | params))
    torch.save({}, tmp_path / "consolidated.00.pth")
    config = read_config(tmp_path)
    assert (config.get("intermediate_size"), config.get("max_position_embeddings")) == (inner, window)
    rotary = read_rotary(config, 64, window)
    assert (rotary.factor, rotary.ramp) == (factor, (8192, 1, 4) if factor > 1 else None)


def test_a_tiktoken_file_that_is_cut_between_lines(tmp_path):
    toys.write_toy("llama", tmp_path / "toy", vocab_size=600, intermediate_size=192)
    formats.write_meta(tmp_path / "toy", folder := tmp_path / "meta", 1, llama3=True)
    vocabularies.write_tiktoken(path := folder / "tokenizer.model", 600)
    assert tokenloom.load(folder).encode("") == [600 - 256]
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:-1]))
    with pytest.raises(CheckpointError, match="tokenizer may be cut off"):
        tokenloom.load(folder)
