"""`fast` stays close to `exact` when some channels are far larger than the rest."""

import pytest
import torch
from support import gguf_files, outliers, toys
from support.described_gpus import pretend_gpus
from support.native import assert_same_bits

import tokenloom
from benchmarks.accuracy import mean_kl

BOUND = 0.005
IDS = toys.random_ids(100)
INPUTS = ("qkv", "o", "gate-up", "down", "head")


def logits(source, **options):
    with tokenloom.load(source, **{"threads": 1, "cache_bytes": 2**21} | options) as model:
        return model.logits(IDS)


def distance(source, **options):
    exact = logits(source, precision="exact", **options)
    assert min(exact.std(0).mean(), exact.std(1).mean()) > 0.05, "these logits would hide any error"
    return mean_kl(exact, logits(source, **options))


@pytest.fixture(scope="module")
def planted(toy, tmp_path_factory):
    """A model whose embedding is its head, with outliers at every product's input."""
    return outliers.write_planted(toy("qwen2"), tmp_path_factory.mktemp("planted"), INPUTS, 100)


@pytest.mark.parametrize("place", outliers.PLACES)
@pytest.mark.parametrize(("name", "factor"), [("gemma3", 30), ("phi3", 100), ("qwen2", 1000)])
def test_each_place(toy, tmp_path, name, place, factor):
    assert distance(outliers.write_planted(toy(name), tmp_path, [place], factor), bits=8) <= BOUND


def test_a_row_of_which_a_tenth_is_outliers(tmp_path):
    shape = {"hidden_size": 128, "intermediate_size": 64, "head_dim": 64, "num_attention_heads": 14}
    toys.write_toy("qwen2", tmp_path / "plain", **shape)
    assert distance(outliers.write_planted(tmp_path / "plain", tmp_path / "x", ["many-values"], 100), bits=8) <= BOUND


@pytest.mark.parametrize("factor", [100, 1000])
def test_massive_channels_of_the_residual_stream(tmp_path, factor):
    toys.write_toy("llama", tmp_path / "plain", mlp_bias=True)
    folder = outliers.write_planted(tmp_path / "plain", tmp_path / "planted", ["last-residual"], factor)
    assert distance(folder, bits=8) <= BOUND


@pytest.mark.backends("native", "torch")
@pytest.mark.parametrize("factor", [30, 1000])
def test_large_key_biases(toy, tmp_path, factor):
    assert distance(outliers.write_planted(toy("qwen2"), tmp_path, ["key-bias"], factor), bits=8) <= BOUND


@pytest.mark.parametrize("place", ["gate-up", "down", "down-of-a-few"])
def test_experts(toy, tmp_path, place):
    """Every expert is chosen, since any rounding at all can turn a close choice."""
    toys.write_toy("qwen3-moe", tmp_path / "plain", num_experts=3, num_experts_per_tok=3)
    assert distance(outliers.write_planted(tmp_path / "plain", tmp_path / "planted", [place], 100), bits=8) <= BOUND


@pytest.mark.parametrize(("bits", "group_size"), [(8, -1), (4, 32), (4, 128), (3, 32), (2, 64)])
def test_each_rounding(planted, bits, group_size):
    assert distance(planted, bits=bits, group_size=group_size) <= BOUND


def test_bfloat16_weights(toy, tmp_path):
    assert distance(outliers.write_planted(toy("qwen2"), tmp_path, outliers.PLACES, 100, torch.bfloat16)) <= BOUND


@pytest.mark.parametrize("kind", ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "MXFP4"])
def test_gguf_files(tmp_path, kind):
    toys.write_toy("llama", tmp_path / "plain", hidden_size=96, intermediate_size=128, head_dim=16)
    toys.write_tokenizer(tmp_path / "plain", sentencepiece_style=False)
    folder = outliers.write_planted(tmp_path / "plain", tmp_path / "planted", INPUTS, 30)
    assert distance(gguf_files.write_gguf(folder, tmp_path / "model.gguf", [kind])[0]) <= BOUND


@pytest.mark.backends("torch")
def test_the_head_on_the_torch_back_end(planted):
    assert distance(planted, bits=8) <= BOUND


def test_the_same_bits_from_a_file_and_a_split_model(planted, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENLOOM_CACHE", str(tmp_path))
    assert_same_bits(logits(planted, bits=4, device_map={0: "disk", 1: "cpu"}), logits(planted, bits=4))


def test_the_same_bits_on_every_instruction_set_and_token_by_token(runtime, planted, monkeypatch):
    monkeypatch.setenv("TOKENLOOM_ISA", "portable")
    expected = logits(planted, bits=4)[:20]
    monkeypatch.setattr("tokenloom.loading.loader.Runtime", lambda threads, isa: runtime)
    for step_tokens, count in (20, 20), (1, 3):
        monkeypatch.setattr("tokenloom.backends.cpu.backend.STEP_TOKENS", step_tokens)
        with tokenloom.load(planted, bits=4, cache_bytes=600_000) as model:
            assert_same_bits(model.logits(IDS[:count]), expected[:count])


@pytest.mark.backends("torch")
def test_large_key_biases_where_activations_have_16_bits(toy, tmp_path, monkeypatch):
    folder = outliers.write_planted(toy("qwen2"), tmp_path, ["key-bias"], 1000)
    exact = logits(folder, precision="exact", bits=8)
    pretend_gpus(monkeypatch, 2**33)
    assert mean_kl(exact, logits(folder, bits=8, device="cuda")) <= BOUND


@pytest.mark.backends("native", "torch")
@pytest.mark.parametrize("width", [48, 80])
def test_a_head_whose_width_is_no_multiple_of_its_group(tmp_path, width):
    toys.write_toy("llama", tmp_path / "plain", hidden_size=width, head_dim=16, num_attention_heads=4)
    assert distance(outliers.write_planted(tmp_path / "plain", tmp_path / "planted", ["head"], 100), bits=8) <= BOUND
