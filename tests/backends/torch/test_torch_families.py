"""Windows, experts, recurrent layers and the rest in plain PyTorch."""

from array import array

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import formats, toys
from support.gpu import DEVICE, assert_decodes_as_transformers

import tokenloom
from tokenloom.backends import Work
from tokenloom.backends.torch import ops, stage

IDS = toys.random_ids(150)


@pytest.fixture(autouse=True)
def stages(monkeypatch):
    """Those that were loaded."""
    loaded, load = [], stage.TorchStage.load
    monkeypatch.setenv("TOKENLOOM_TRITON", "0")
    monkeypatch.setattr(stage.TorchStage, "load", lambda self, limits: (loaded.append(self), load(self, limits)))
    return loaded


def load(folder, **options):
    return tokenloom.load(folder, backend="torch", device=DEVICE, threads=1, **options)


def assert_near(found, expected, share):
    """By the median token, since a close choice of experts may go the other way."""
    assert np.median(np.sqrt(np.mean((found - expected) ** 2, 1))) < share * expected.std()
    assert np.isfinite(found).all()


@pytest.mark.parametrize("name", toys.FAMILY_TOYS)
def test_families_match_transformers(toy, name, monkeypatch):
    text, expected = assert_decodes_as_transformers(load(toy(name), precision="exact"), toy(name), IDS)
    monkeypatch.setattr(stage, "_working_type", lambda *_, **__: torch.float16)
    assert_near(load(toy(name)).logits(text), expected, 0.03)


@pytest.mark.parametrize("name", ["gemma4", "deepseek-v3", "qwen4", "qwen3.5-moe", "lfm3", "nemotron-h"])
def test_batches_chunks_drafts_and_second_turns_match_the_native_back_end(toy, name, monkeypatch):
    monkeypatch.setattr(stage, "STEP_TOKENS", {"cpu": 100, "cuda": 100})
    monkeypatch.setattr(ops, "STATES", 2)
    models = load(toy(name), precision="exact"), tokenloom.load(toy(name), precision="exact", threads=1)
    options = {"max_tokens": 5, "temperature": 0, "ignore_eos": True, "logprobs": 0, "logit_bias": {70: 100}}
    for prompts in [IDS, IDS[3:40], IDS[7:9], [70] * 9], [[*IDS, 70, 70, 5, 6]]:
        ours, theirs = (model.generate_many(prompts, **options) for model in models)
        found, expected = ([token.logprob for reply in each for token in reply.tokens] for each in (ours, theirs))
        assert found == pytest.approx(expected, abs=1e-3)
    assert ours[0].usage.cached_tokens > 100


def test_a_state_is_kept_from_the_middle_of_a_step(toy, stages):
    expected = load(toy("qwen3.5"), precision="exact").logits(IDS[:80])

    def logits(start, count, **states):
        work = Work(array("i", IDS), array("i", range(5)), start, count, count, raw=True, **states)
        return np.frombuffer(stages[0].step([work])[0].logits, np.float32).reshape(count, -1)

    np.testing.assert_allclose(logits(0, 80, state_to=1, state_after=2), expected, atol=1e-3)
    for _ in range(2):
        np.testing.assert_allclose(logits(2, 78, state_from=1, state_to=0, state_after=78), expected[2:], atol=1e-3)


@pytest.mark.parametrize("name", ["gemma3", "gemma4-moe"])
def test_sixteen_bits_survive_outputs_and_a_residual_stream_past_their_range(copy_of, name, monkeypatch):
    folder = copy_of(name)
    state = load_file(folder / "model.safetensors")
    for key, tensor in state.items():
        tensor *= 2**15 if key.endswith(("o_proj.weight", "mlp.down_proj.weight", "attention_layernorm.weight")) else 1
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    monkeypatch.setattr(stage, "_working_type", lambda *_, **__: torch.float16)
    assert_near(load(folder).logits(IDS[:30]), toys.oracle_logits(folder, IDS[:30]), 0.03)


def test_only_the_chosen_experts_are_read_and_they_stay_packed(toy, tmp_path, stages, monkeypatch):
    oracle = formats.write_mxfp4(toy("gpt-oss"), tmp_path / "mxfp4")
    model, read, multiply = load(tmp_path / "mxfp4", precision="exact"), [], ops.TorchOps._multiply
    with torch.no_grad():
        np.testing.assert_allclose(model.logits(IDS[:30]), oracle(torch.tensor([IDS[:30]])).logits[0], atol=1e-3)

    def watching(self, x, product, *others):
        read.extend([product.weight] if isinstance(product.weight, ops.Packed) else [])
        return multiply(self, x, product, *others)

    monkeypatch.setattr(ops.TorchOps, "_multiply", watching)
    model.logits([5])
    chosen = sum(plane.nbytes for weight in read for plane in weight.planes.by_row if plane is not None)
    assert len(read) == 2 * 2 * 2  # layers, experts of six, and products
    assert stages[0].weight_bytes - stages[0].decode_bytes == 2 * chosen + 4 * toys.VOCAB_SIZE * 64
