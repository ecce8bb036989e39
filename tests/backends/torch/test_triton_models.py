"""Whole models through the Triton kernels, and the replay of decoding steps."""

import numpy as np
import pytest
import torch
from support import toys
from support.described_gpus import redirect_torch
from support.gpu import DEVICE, ON_GPU, assert_decodes_as_transformers
from support.steps import fix_costs

import tokenloom
from tokenloom.backends.torch import graphs, stage
from tokenloom.loading.routing import read_native
from tokenloom.loading.sources import resolve
from tokenloom.models.inventory import Inventory

pytest.importorskip("triton")
from tokenloom.backends.torch.kernels import attention
from tokenloom.backends.torch.triton_ops import TritonOps

IDS = toys.random_ids(19)
GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture
def load(monkeypatch):
    monkeypatch.setenv("TOKENLOOM_TRITON", "1")
    if not ON_GPU:
        monkeypatch.setattr(attention, "PROGRAMS", 1)  # the interpreter runs them one by one
    return lambda folder, **options: tokenloom.load(folder, backend="torch", **{"device": DEVICE} | options)


@pytest.fixture
def replays(monkeypatch):
    """The sizes of the graphs replayed. Without a GPU, a graph is a closure that keeps what it saw when captured."""
    sizes, real = [], graphs.capture_on

    def pretend(compute):
        out = compute()
        return lambda: out.copy_(compute()), out.fill_(torch.nan)

    def capture_on(device):
        capture = real(device) or pretend

        def counting(compute):
            replay, out = capture(compute)
            return lambda: (sizes.append(len(out)), replay()), out

        return counting

    monkeypatch.setattr(graphs, "capture_on", capture_on)
    return sizes


@pytest.mark.parametrize(("name", "bits"), [("llama", 4), ("bloom", None), ("gpt2", None)])
def test_a_toy_generates_what_the_native_back_end_does(toy, load, name, bits):
    native = tokenloom.load(toy(name), precision="exact", bits=bits)
    model = load(toy(name), precision="exact", bits=bits)
    assert model.info.kernels == "triton"
    np.testing.assert_allclose(model.logits(IDS), native.logits(IDS), atol=1e-3)
    ours, theirs = (each.generate(IDS, max_tokens=3, **GREEDY) for each in (model, native))
    assert (ours.token_ids, ours.usage.cached_tokens) == (theirs.token_ids, 18)


@pytest.mark.parametrize(("name", "bits"), [("llama", 8), ("llama-linear-biases", None), ("llama3", None)])
def test_sixteen_bits_come_close(toy, load, name, bits):
    expected = tokenloom.load(toy(name), precision="exact", bits=bits).logits(IDS)
    assert np.sqrt(np.mean((load(toy(name), bits=bits).logits(IDS) - expected) ** 2)) < 0.04 * expected.std()


@pytest.mark.parametrize("where", [{}, {"device": "cpu", "device_map": {0: "disk", 1: DEVICE}}], ids=["whole", "split"])
def test_decoding_replays_graphs(toy, load, replays, where, monkeypatch, tmp_path):
    """Three sequences pad a graph of four, cross into new pages and end apart. Then drafts share a graph."""
    monkeypatch.setenv("TOKENLOOM_CACHE", str(tmp_path))
    model, native = load(toy("llama"), precision="exact", **where), tokenloom.load(toy("llama"), precision="exact")
    requests = [tokenloom.Request(toys.random_ids(15, seed), max_tokens=2 + seed) for seed in range(3)]
    ours, theirs = (each.generate_many(requests, speculate=False, **GREEDY) for each in (model, native))
    assert [reply.token_ids for reply in ours] == [reply.token_ids for reply in theirs]
    assert replays == [1, 4, 2, 1]
    options = {"max_tokens": 4, "logit_bias": {70: 100}, "logprobs": 0}
    ours, theirs = (fix_costs(each).generate([70] * 9, **options, **GREEDY).tokens for each in (model, native))
    assert replays[4:] == [4]
    assert [token.logprob for token in ours] == pytest.approx([token.logprob for token in theirs], abs=1e-3)


@pytest.mark.parametrize("name", toys.FAMILY_TOYS)
def test_a_family_matches_transformers_and_only_dense_ones_replay(toy, load, replays, name, request):
    if not (ON_GPU or request.config.getoption("full")):
        pytest.skip("needs --full")
    assert_decodes_as_transformers(load(toy(name), precision="exact"), toy(name), toys.random_ids(36), 36, 3)
    model = read_native(resolve(toy(name)))[1]
    held = Inventory(model, model.parts)
    assert bool(replays) != bool(held.mixtures or held.recurrents)


@pytest.mark.parametrize("name", ["llama3", "gemma4"])
def test_a_step_never_waits_for_the_device(toy, load, monkeypatch, name):
    """A graph could not hold it. Meta tensors have no values, so any attempt to read one raises."""
    launched = []
    for module in ("triton_ops", "kernels.attention", "kernels.multiply"):
        monkeypatch.setattr(
            f"tokenloom.backends.torch.{module}.start", lambda kernel, *_, **__: launched.append(kernel)
        )
    redirect_torch(monkeypatch, "meta")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(stage, "to_bytes", lambda logits: launched.append(logits.shape))
    load(toy(name), bits=4)
    assert launched[-1] == (1, toys.VOCAB_SIZE)
    assert len(launched) > 20


def test_plain_operations_take_over_when_triton_fails(toy, monkeypatch):
    def fail(*args):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(stage, "_wants_triton", lambda device: True)
    monkeypatch.setattr(TritonOps, "_normalise", fail)
    with pytest.warns(UserWarning, match="Triton failed.*C compiler"):
        model = tokenloom.load(toy("llama"), backend="torch", device=DEVICE, bits=8)
    expected = toys.oracle_logits(toy("llama"), IDS)
    assert model.info.kernels == "torch"
    assert np.sqrt(np.mean((model.logits(IDS) - expected) ** 2)) < 0.04 * expected.std()
