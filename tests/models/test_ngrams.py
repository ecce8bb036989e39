"""Qwen4's table of n-gram embeddings, against transformers."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import formats, gguf_blocks, gguf_families, gguf_files, toys

import tokenloom
from tokenloom import CheckpointError
from tokenloom.quantizer import own_text
from tokenloom.quantizer.original import read_float_model
from tokenloom.system import host, mapping

END = 2
IDS = [END, *toys.random_ids(9), END, 5, END, END, *toys.random_ids(20, seed=1)]
OWN = "model.layers.0.ple.ple_embedding."


def error(folder, expected):
    with tokenloom.load(folder, precision="exact") as model:
        return np.abs(model.logits(IDS) - expected).max()


def edited(folder, edit):
    edit(state := load_file(folder / "model.safetensors"))
    formats.save({name: tensor.clone() for name, tensor in state.items()}, folder / "model.safetensors")
    return folder


def shards(state):
    return [f"{OWN}ngram_embedding.shard_{i}.weight" for i in range(sum(".shard_" in name for name in state))]


@pytest.mark.backends("native", "torch")
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"ngram_size": 5, "ple_conv_kernel_size": 2, "eos_token_id": [END, 5], "split_ngram_parts": 16},
        {"layer_types": ["full_attention", "linear_attention"], "ple_layer_ids": [2]},
        {"ple_layer_ids": []},
    ],
)
def test_ngrams_start_anew_after_an_end(tmp_path, changes):
    toys.write_toy("qwen4-moe", tmp_path, **changes)
    assert error(tmp_path, toys.oracle_logits(tmp_path, IDS)) < 1e-3


def test_the_family_under_its_later_name(tmp_path, monkeypatch):
    monkeypatch.setitem(toys.FAMILY_TOYS, "later", ("qwen4_moe_text", toys.FAMILY_TOYS["qwen4-moe"][1], "bfloat16"))
    toys.write_toy("later", tmp_path)
    assert error(tmp_path, toys.oracle_logits(tmp_path, IDS)) < 1e-3


def test_a_table_in_one_piece(toy, copy_of):
    def join(state):
        state[f"{OWN}ngram_embedding.weight"] = torch.cat([state.pop(name) for name in shards(state)])

    assert error(edited(copy_of("qwen4-moe"), join), toys.oracle_logits(toy("qwen4-moe"), IDS)) < 1e-3


def test_a_product_that_overflows_wraps_as_in_transformers(copy_of):
    folder = edited(copy_of("qwen4-moe"), lambda state: state[f"{OWN}layer_multipliers"].mul_(-77))
    assert error(folder, toys.oracle_logits(folder, IDS)) < 1e-3


@pytest.mark.backends("native", "torch")
def test_shards_in_fp8_share_a_scale(copy_of):
    def rounded(state, kept):
        state |= {name: kept((state[name] * 512).to(torch.float8_e4m3fn)) for name in shards(state)}

    def as_fp8(state):
        rounded(state, lambda codes: codes)
        state[f"{OWN}ngram_embedding.weight_scale"] = torch.tensor([1 / 512], dtype=torch.bfloat16)

    folder = edited(copy_of("qwen4-moe"), lambda state: rounded(state, lambda codes: codes.float() / 512))
    expected = toys.oracle_logits(folder, IDS)
    toys.edit_json(folder / "config.json", quantization_config={"quant_method": "fp8"})
    assert error(edited(folder, as_fp8), expected) < 1e-3


def test_the_table_takes_no_memory_but_counts_as_parameters(toy, tmp_path):
    toys.write_toy("qwen4-moe", tmp_path, ngram_vocab_size_base=5000)
    with tokenloom.load(toy("qwen4-moe")) as small, tokenloom.load(tmp_path) as large:
        assert large.info.weight_bytes == small.info.weight_bytes
        assert large.info.parameters == toys.oracle(tmp_path).num_parameters()


def test_the_quantiser_needs_no_memory_for_the_table(tmp_path, monkeypatch):
    toys.write_toy("qwen4-moe", tmp_path, ngram_vocab_size_base=5000)
    monkeypatch.setattr(host, "available_memory", toys.oracle(tmp_path).num_parameters)
    monkeypatch.setattr(own_text, "load", lambda _, **options: options)
    assert "device_map" not in own_text._load(read_float_model(tmp_path, None), 1, tmp_path)


@pytest.mark.parametrize("kind", ["floats", "fp8", "gguf"])
def test_a_step_asks_the_disk_for_its_rows_alone(copy_of, tmp_path, monkeypatch, kind):
    def as_fp8(state):
        state |= {name: (state[name] * 512).to(torch.float8_e4m3fn) for name in shards(state)}
        state[f"{OWN}ngram_embedding.weight_scale"] = torch.tensor([1 / 512])

    def prefetch(file, start, size):
        asked.append(file[start : start + size])
        real(file, start, size)

    source = folder = edited(copy_of("qwen4-moe"), as_fp8) if kind == "fp8" else copy_of("qwen4-moe")
    if kind == "gguf":
        gguf_families.write(folder, source := tmp_path / "toy.gguf")
    state, asked, real = load_file(folder / "model.safetensors"), [], mapping.prefetch
    rows = {row.tobytes() for name in shards(state) for row in state[name].view(torch.uint8).numpy()}
    monkeypatch.setattr(mapping, "prefetch", prefetch)
    with tokenloom.load(source) as model:
        model.logits(IDS)
    assert len(asked) == 4 * len(IDS)
    assert {*asked} <= rows


@pytest.mark.parametrize("kind", ["F8_E4M3", "F16", "MXFP4"])
def test_a_gguf_table_with_a_scale(copy_of, tmp_path, kind):
    def edit(writer):
        table = writer.tensors[0].pop("per_layer_token_embd.weight").tensor
        gguf_blocks.add_tensor(writer, "per_layer_token_embd.weight", data := gguf_files.encode(table, kind, rng), kind)
        values = gguf_blocks.decode(data, kind).reshape(table.shape)
        writer.add_tensor("per_layer_token_embd.scale", scale := np.float32([table.std() / values.std()]))
        tables.append(torch.tensor(values * scale))

    rng, tables = np.random.default_rng(0), []
    reference = gguf_families.write(copy_of("qwen4-moe"), tmp_path / "toy.gguf", edit=edit)
    with torch.no_grad():
        reference.get_parameter(f"{OWN}ngram_embedding.weight").copy_(*tables)
        assert error(tmp_path / "toy.gguf", reference(torch.tensor([IDS])).logits[0].numpy()) < 1e-3


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda state: state.pop(shards(state)[-1]), "hash that does not fit"),
        (lambda state: state.pop(shards(state)[1]), "hash that does not fit"),
        (lambda state: state.pop(f"{OWN}layer_multipliers"), "has no tensor .*layer_multipliers"),
        (lambda state: state[f"{OWN}ngram_heads_vocab_sizes"].zero_(), "hash that does not fit"),
        (lambda state: state[f"{OWN}ngram_heads_offsets"].sub_(1), "hash that does not fit"),
        (lambda state: state.update({(name := shards(state)[1]): state[name].half()}), "is float16"),
    ],
)
def test_a_damaged_table_is_refused(copy_of, edit, message):
    with pytest.raises(CheckpointError, match=message):
        tokenloom.load(edited(copy_of("qwen4-moe"), edit))


@pytest.mark.parametrize(
    "change", [{"eos_token_id": None}, {"ple_layer_ids": [3]}, {"ple_layer_ids": [1, 2]}, {"ngram_size": 9}]
)
def test_a_config_that_cannot_be_followed_is_refused_by_name(copy_of, change):
    toys.edit_json((folder := copy_of("qwen4-moe")) / "config.json", **change)
    with pytest.raises(CheckpointError, match=next(iter(change))):
        tokenloom.load(folder, backend="native")
