"""FP8, compressed-tensors' byte formats, bitsandbytes and MLX: what `test_every_format` leaves, and what is refused."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import byte_folders, formats, mlx_folders, toys
from support.format_cases import IDS, assert_matches, case, logits_of, weights_of

import tokenloom
from tokenloom import CheckpointError
from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.containers import read_tensors
from tokenloom.checkpoint.packings import packing_for, read_settings, read_stack

LAYER = "model.layers.0.mlp.up_proj"
E4M3 = torch.float8_e4m3fn


def open_tensors(folder, settings, tensors):
    formats.save({name: tensor.contiguous() for name, tensor in tensors.items()}, path := folder / "x.safetensors")
    return packing_for(Config(path, settings)).open(path, read_tensors(path))


def test_a_short_last_block_does_not_move_the_others(tmp_path):
    """Two blocks divide 48 columns evenly, but they are 32 and 16 wide."""
    tensors = {"x.weight": torch.ones(6, 48).to(E4M3), "x.weight_scale_inv": torch.tensor([[1.0, 2], [3, 4]])}
    weights = open_tensors(tmp_path, {"quant_method": "fp8", "weight_block_size": [4, 32]}, tensors)
    assert weights_of(weights.matrix("x", 6, 48)).tolist() == [[1] * 32 + [2] * 16] * 4 + [[3] * 32 + [4] * 16] * 2
    with pytest.raises(CheckpointError, match=r"'x\.weight_scale_inv' has the shape \[2, 2\], which fits neither"):
        open_tensors(tmp_path, {"quant_method": "fp8"}, tensors).matrix("x", 6, 48)


def test_a_transposed_stack_has_its_scales_transposed_too(tmp_path):
    codes, scales = torch.randn(2, 32, 96).to(E4M3), torch.rand(2, 2, 3)
    settings = {"quant_method": "fp8", "weight_block_size": [16, 32]}
    weights = open_tensors(tmp_path, settings, {"x": codes, "x_scale_inv": scales})
    found = [weights_of(matrix) for matrix in read_stack(weights, "x", 2, 96, 32, transposed=True)]
    np.testing.assert_allclose(found, (codes.float() * torch.kron(scales, torch.ones(1, 16, 32))).mT, rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "write", "arguments"),
    [
        ("qwen3.5-moe", mlx_folders.write_mlx, ()),
        ("qwen3-moe", byte_folders.write_fp8, ()),
        ("qwen3-moe", byte_folders.write_fp8_stacks, ()),
        ("gemma4-moe", byte_folders.write_fp8_stacks, ([48, 16],)),
        ("granite-hybrid", byte_folders.write_compressed_granite, ()),
    ],
)
def test_experts(toy, tmp_path, name, write, arguments):
    expected = logits_of(write(toy(name), tmp_path, *arguments))
    np.testing.assert_allclose(tokenloom.load(tmp_path, precision="exact").logits(IDS), expected, atol=1e-3)


@pytest.mark.parametrize("name", ["mlx", "bitsandbytes-4", "compressed-floats"])
def test_weights_in_memory_are_the_size_of_the_file(name):
    stored = (case(name).folder / "model.safetensors").stat().st_size
    assert case(name).load(precision="exact").info.weight_bytes < 1.1 * stored


def test_mlx_shards_are_found_though_the_index_is_that_of_their_source(tmp_path):
    copy = case("mlx").copy(tmp_path)
    tensors = list(load_file(path := copy.folder / "model.safetensors").items())
    for i in (1, 2):
        formats.save(dict(tensors[i - 1 :: 2]), copy.folder / f"model-0000{i}-of-00002.safetensors")
    path.unlink()
    index = {"weight_map": {"model.norm.weight": "model-00005-of-00005.safetensors"}}
    (copy.folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert_matches(copy.load, copy.expected)


def test_a_model_with_only_its_cache_quantised(copy_of):
    settings = {"quant_method": "compressed-tensors", "format": "dense", "kv_cache_scheme": {"num_bits": 8}}
    toys.edit_json((folder := copy_of("llama")) / "config.json", quantization_config=settings)
    tensors = load_file(folder / "model.safetensors") | {"model.layers.0.self_attn.k_scale": torch.ones(1)}
    (folder / "model.safetensors").unlink()
    formats.save(tensors, folder / "model.safetensors")
    assert tokenloom.load(folder).info.bits == 32


def mlx(family="llama", **changes):
    return {"model_type": family, "quantization": {"bits": 4, "group_size": 64} | changes}


def method(name, **settings):
    return {"quantization_config": {"quant_method": name, **settings}}


def compressed(format="float-quantized", weights=None, **settings):
    groups = {"a": {"weights": {"type": "float", "num_bits": 8} | (weights or {})}}
    return method("compressed-tensors", format=format, config_groups=groups, **settings)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (mlx(bits=1), "bits is 1"),
        (mlx(mode="hadamard"), "mode is 'hadamard'"),
        (mlx(lm_head={"bits": 7}), "bits is 7"),
        (mlx("bloom"), "model_type is 'bloom', but must be one that Tokenloom reads in MLX's layout"),
        (mlx() | {"model_file": "own.py"}, "model_file is 'own.py'"),
        (mlx() | {"rope_traditional": True}, "rope_traditional is True"),
        (mlx(bits=1) | method("fp8"), "bits is 1"),
        (method("bitsandbytes", bnb_4bit_quant_type="af4"), "bnb_4bit_quant_type is 'af4'"),
        ({"quantization_config": {"load_in_4bit": True, "bnb_4bit_quant_type": "af4"}}, "'af4'"),
        (method("fp8", fmt="e5m2"), "fmt is 'e5m2'"),
        ({"text_config": method("fp8", expert_dtype="fp4")}, "expert_dtype is 'fp4'"),
        (method("fp8", weight_block_size=[128, 0]), "weight_block_size .* two positive integers"),
        (method("fp8", weight_block_size=[128, 24]), "weight_block_size .* a multiple of 16"),
        *((compressed(format), f"format is '{format}'") for format in ("dense", "lut-b", "mxfp6-pack-quantized")),
        (compressed(transform_config={"config_groups": {"R1": {"type": "hadamard"}}}), "transform_config"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "'sparse-24-bitmask'"),
        (compressed(moe_sparsity_config={"method": "prune"}), "moe_sparsity_config"),
        (compressed(weights={"symmetric": False}), "symmetric is False"),
        (compressed(weights={"type": "codebook"}), "type is 'codebook'"),
        (compressed(weights={"num_bits": 4, "group_size": 64}), "group_size is 64"),
    ],
)
def test_settings_that_the_config_alone_refuses(tmp_path, config, message):
    with pytest.raises(CheckpointError, match=message):
        packing_for(read_settings(Config(tmp_path / "config.json", config), tmp_path))


def restated(**changes):
    return lambda t: torch.tensor(list(json.dumps(json.loads(bytes(t.tolist())) | changes).encode()), dtype=torch.uint8)


_Q, _NF4 = "model.layers.0.self_attn.q_proj", "weight.quant_state.bitsandbytes__nf4"


@pytest.mark.parametrize(
    ("name", "tensor", "change", "message"),
    [
        ("mlx", f"{_Q}.biases", None, "has no tensor"),
        ("mlx", f"{_Q}.scales", None, r"q_proj\.weight' has the shape"),
        ("mlx", f"{_Q}.biases", lambda t: t.half(), "is float16"),
        ("mlx", f"{_Q}.weight", lambda t: t[:, 1:], "7 words, which do not fit 128 inputs"),
        ("mlx", f"{_Q}.signs", lambda t: torch.ones(128), "does not call for"),
        ("mlx", f"{LAYER}.global_scale", lambda t: t * torch.nan, "multiply it by nan"),
        ("bitsandbytes-4", f"{_Q}.{_NF4}", None, "has no tensor"),
        ("bitsandbytes-4", f"{_Q}.{_NF4}", lambda t: t[:-1], "JSON"),
        ("bitsandbytes-4", f"{_Q}.{_NF4}", restated(shape=[64, 256]), r"shape is \[64, 256\]"),
        ("bitsandbytes-4", f"{_Q}.{_NF4}", restated(blocksize=128), "absmax' has the shape"),
        ("bitsandbytes-4", f"{_Q}.{_NF4}", restated(blocksize=8), "in blocks of 8"),
        ("bitsandbytes-4", f"{_Q}.{_NF4}", restated(nested_offset=None), "nested_offset is missing"),
        ("bitsandbytes-4", f"{_Q}.weight", lambda t: t[1:], "has 8191 bytes"),
        ("bitsandbytes-4", f"{_Q}.weight.nested_absmax", None, "absmax' is uint8"),
        ("bitsandbytes-4", f"{_Q}.weight.quant_map", lambda t: 12 * t, "outside -1 to 1"),
        ("bitsandbytes-8", "transformer.h.0.mlp.c_fc.weight_format", lambda t: t + 2, "tiled order"),
        ("bitsandbytes-8", "transformer.h.0.attn.c_proj.SCB", None, "is int8"),
        ("fp8-blocks", f"{LAYER}.weight_scale_inv", None, "is float8_e4m3"),
        ("fp8-blocks", f"{LAYER}.weight_scale_inv", lambda t: t[None], "fits neither"),
        ("fp8-blocks", f"{LAYER}.weight", lambda t: t.view(torch.float8_e5m2), "is float8_e5m2"),
        ("compressed-w8a8", f"{LAYER}.weight_zero_point", lambda t: t[1:], "has the shape"),
        ("compressed-floats", f"{_Q}.weight_zero_point", lambda t: torch.ones(1).to(E4M3), "is not zero"),
        ("compressed-floats", f"{LAYER}.weight_scale", lambda t: (t.float() * torch.nan).to(E4M3), "holds NaN"),
        ("compressed-floats", f"{LAYER}.weight_global_scale", None, "has no tensor"),
        ("compressed-floats", f"{LAYER}.weight_global_scale", lambda t: 0 * t, "multiply it by inf"),
        ("compressed-floats", f"{LAYER}.weight_global_scale", lambda t: t.repeat(2), "must be one number"),
    ],
)
def test_tensors_that_are_refused(tmp_path, name, tensor, change, message):
    copy = case(name).copy(tmp_path)
    tensors = load_file(case(name).folder / "model.safetensors")
    old = tensors.pop(tensor, None)
    formats.save(tensors | ({tensor: change(old).contiguous()} if change else {}), copy.folder / "model.safetensors")
    with pytest.raises(CheckpointError, match=message):
        copy.load()


def test_the_quantiser_and_transformers_refuse_mlx_by_its_own_settings(tmp_path):
    copy = case("mlx").copy(tmp_path)
    toys.edit_json(copy.folder / "config.json", quantization_config=None)
    with pytest.raises(CheckpointError, match=r"is quantised \(mlx\)"):
        copy.load(backend="transformers")
    with pytest.raises(CheckpointError, match="already quantised"):
        tokenloom.quantize(copy.folder, tmp_path / "out", method="nearest")
