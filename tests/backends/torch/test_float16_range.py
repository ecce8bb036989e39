"""Models that work in float16, with values past its largest, 65,504."""

import numpy as np
import peft
import pytest
import torch
from support import toys
from support.gpu import DEVICE

import tokenloom
from tokenloom.backends.torch import stage

IDS = toys.random_ids(12)
HUGE = 2.0**16  # the weights stay in range, and their sums do not


@pytest.fixture(autouse=True)
def float16(monkeypatch):
    monkeypatch.setattr(stage, "_working_type", lambda *_, **__: torch.float16)


def enlarged(source, folder, factors):
    """Scales the parameters whose names hold each key."""
    model = toys.oracle(source).requires_grad_(False)
    for key, factor in factors.items():
        found = [parameter for name, parameter in model.named_parameters() if key in name]
        assert found
        for parameter in found:
            parameter *= factor
    model.save_pretrained(folder)
    toys.write_tokenizer(folder, sentencepiece_style=False)
    return folder


def assert_right(folder, **options):
    """For a prompt and for one token, which take different kernels. By the median token: experts may be close."""
    expected = tokenloom.load(folder, precision="exact", threads=1, **options).logits(IDS)
    model = tokenloom.load(folder, backend="torch", device=DEVICE, threads=1, **options)
    found = np.vstack([model.logits(IDS[:1]), model.logits(IDS)[1:]])
    errors = np.sqrt(np.mean((found - expected) ** 2, 1)) / expected.std()
    assert np.isfinite(found).all()
    assert max(errors[0], np.median(errors)) < 0.02


CASES = {
    "the product": ("gemma4", {"mlp.gate_proj": 2**9, "mlp.up_proj": 2**9}),
    "its factors": ("gemma3", {"gate_proj": HUGE, "up_proj": HUGE}),
    "no gate": ("gpt2", {"c_fc": HUGE}),
    "experts": ("gemma4-moe", {"gate_up_proj": 2**9}),
    "a shared expert": ("qwen3.5-moe", {"shared_expert.up_proj": HUGE}),
    "a recurrent layer's gates": ("qwen3.5", {"in_proj_z": HUGE}),
    "queries and keys before their norms": ("qwen3", {"q_proj": HUGE, "k_proj": HUGE}),
    "a norm": ("llama", {"post_attention_layernorm": HUGE}),
}


@pytest.mark.parametrize("bits", [None, 8])
@pytest.mark.parametrize("case", CASES)
def test_plain_operations(toy, tmp_path, monkeypatch, case, bits):
    monkeypatch.setenv("TOKENLOOM_TRITON", "0")
    name, factors = CASES[case]
    assert_right(enlarged(toy(name), tmp_path, factors), bits=bits)


@pytest.mark.filterwarnings("ignore:overflow encountered in exp")
@pytest.mark.parametrize("bits", [None, 8])
def test_triton_kernels(toy, tmp_path, monkeypatch, bits):
    pytest.importorskip("triton")
    monkeypatch.setenv("TOKENLOOM_TRITON", "1")
    monkeypatch.setattr("tokenloom.backends.torch.kernels.attention.PROGRAMS", 1)
    factors = {"q_proj": HUGE, "k_proj": HUGE, "gate_proj": 2**9, "up_proj": 2**9}
    assert_right(enlarged(toy("qwen3"), tmp_path, factors), bits=bits)


def test_an_adapter(toy, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENLOOM_TRITON", "0")
    folder = enlarged(toy("llama"), tmp_path / "model", {"up_proj": HUGE})
    config = peft.LoraConfig(r=3, target_modules="all-linear", init_lora_weights=False)
    torch.manual_seed(0)
    peft.get_peft_model(toys.oracle(folder), config).save_pretrained(tmp_path / "adapter")
    assert_right(folder, adapter=tmp_path / "adapter")
