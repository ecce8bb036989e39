"""Each family through the quantiser: fused and stacked matrices, experts, shared caches and multimodal folders."""

import re

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import formats, toys
from test_quantize import bits_for, decode, settings_of

import tokenloom
from benchmarks.accuracy import mean_kl
from tokenloom.quantizer import rounding, run, sensitivity

IDS = toys.random_ids(64, seed=1)
QUICK = ("gemma4", "phi3", "gpt-oss", "qwen3.5-moe")
FLOAT = r"embed|lm_head|norm|router|\.gate\.|attn\.gate_proj|shared_expert_gate|"
FLOAT += r"in_proj_(a|b|ba)\.|kv_b_proj|inject|index_qk|connection_mixer|per_layer_model_projection"


@pytest.fixture(autouse=True)
def calibration(monkeypatch):
    """Random tokens, like those that the results are judged on. Polishing is slow, and tested elsewhere."""
    monkeypatch.setattr(rounding, "_SWEEPS", 0)
    monkeypatch.setattr(run.Quantizer, "_own_windows", lambda *_: np.reshape(toys.random_ids(32 * 64), (32, 64)))


def exact_logits(folder, ids=IDS):
    """In runs as long as the calibration's windows."""
    with tokenloom.load(folder, precision="exact", threads=1) as model:
        return np.vstack([model.logits(ids[at : at + 64]) for at in range(0, len(ids), 64)])


def checked_logits(source, folder):
    """Transformers gives the same on the folder's decoded weights, and all that should be quantised is."""
    oracle, (layers, rest) = toys.oracle(source), decode(folder)
    state = dict(oracle.state_dict())
    targets = {name.removesuffix(".weight"): tensor for name, tensor in state.items()}
    targets |= formats._unstack_experts(oracle, state)
    for stored, part in ("w1", "gate_proj"), ("w3", "up_proj"), ("w2", "down_proj"):
        targets |= {name.replace(part, stored): tensor for name, tensor in targets.items()}
    for name, weight in layers.items():
        name = name.replace("backbone", "model")
        targets[name if name in targets else name.replace("block_sparse_moe", "mlp")].copy_(weight.T)
    assert [name for name, tensor in rest.items() if tensor.ndim == 2 and not re.search(FLOAT, name)] == []
    assert [name for name in layers if re.search(FLOAT, f"{name}.")] == []
    found = exact_logits(folder)
    with torch.no_grad():
        np.testing.assert_allclose(found, oracle(torch.tensor([IDS])).logits[0], atol=1e-3)
    return found


@pytest.mark.parametrize("name", toys.FAMILY_TOYS)
def test_gptq_comes_closer_than_nearest(toy, tmp_path, name, request):
    if name not in QUICK and not request.config.getoption("full"):
        pytest.skip("needs --full")
    many = toys.random_ids(640, seed=2)  # fewer would leave it to chance
    expected, divergence = exact_logits(toy(name), many), {}
    for method in ("nearest", "gptq"):
        tokenloom.quantize(toy(name), tmp_path / method, method=method, threads=1)
        checked_logits(toy(name), tmp_path / method)
        divergence[method] = mean_kl(expected, exact_logits(tmp_path / method, many))
    assert divergence["gptq"] < divergence["nearest"]


@pytest.mark.parametrize("name", QUICK)
def test_target_bits_with_effort(toy, tmp_path, name, request):
    if not request.config.getoption("full"):
        pytest.skip("needs --full")
    assert 3 < tokenloom.quantize(toy(name), tmp_path / "out", target_bits=3.5, effort=1, threads=1).bits <= 3.5
    checked_logits(toy(name), tmp_path / "out")


def test_fused_halves_that_end_within_a_word(tmp_path):
    toys.write_toy("phi3", tmp_path / "source", intermediate_size=37)
    tokenloom.quantize(tmp_path / "source", tmp_path / "out", method="nearest", bits=3, symmetric=False)
    found = decode(tmp_path / "out")[0]["model.layers.0.mlp.gate_up_proj"].T
    weight = load_file(tmp_path / "source" / "model.safetensors")["model.layers.0.mlp.gate_up_proj.weight"]
    assert ((found - weight).norm(dim=1) < 0.3 * weight.norm(dim=1)).all()
    checked_logits(tmp_path / "source", tmp_path / "out")


def test_a_layers_experts_share_their_bits(toy, tmp_path, monkeypatch):
    """Even those that no token takes."""
    monkeypatch.setattr(run.Quantizer, "_own_windows", lambda *_: np.array([[5, 6]]))
    monkeypatch.setattr(
        sensitivity, "allocate_bits", lambda costs, sizes, _: [8 if n == max(sizes) else 4 for n in sizes]
    )
    monkeypatch.setattr("tokenloom.quantizer.folder.output._commonest", lambda grids: next(iter(grids.values())))
    tokenloom.quantize(toy("gemma4-moe"), tmp_path / "out", target_bits=7, threads=1)
    checked_logits(toy("gemma4-moe"), tmp_path / "out")
    names = "experts", "experts.5.down_proj", "mlp.down_proj"
    assert [bits_for(settings_of(tmp_path / "out"), f"model.layers.1.{name}") for name in names] == [8, 8, 4]


def test_a_multimodal_model_keeps_its_other_tensors(copy_of, toy, tmp_path):
    source, tower = copy_of("qwen3.5"), {"model.visual.blocks.0.attn.qkv.weight": torch.rand(96, 32)}
    state = load_file(source / "model.safetensors")
    state = {
        re.sub(r"^model\.(language_model\.)?", "model.language_model.", name): each for name, each in state.items()
    }
    save_file(state | tower, source / "model.safetensors")
    text = toys.oracle(toy("qwen3.5")).config.to_dict()
    toys.edit_json(source / "config.json", model_type="qwen3_5", text_config=text)
    for name, folder in ("whole", source), ("text", toy("qwen3.5")):
        tokenloom.quantize(folder, tmp_path / name, method="nearest")
    kept = load_file(tmp_path / "whole" / "model.safetensors")
    assert all(torch.equal(kept[name], tensor) for name, tensor in tower.items())
    assert "linear_attn.in_proj_z" in settings_of(tmp_path / "whole")["modules_in_block_to_quantize"][0]
    assert "model.language_model.layers.0.linear_attn.in_proj_z.qweight" in kept
    assert np.array_equal(exact_logits(tmp_path / "whole"), exact_logits(tmp_path / "text"))
