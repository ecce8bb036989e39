"""The torch back end's weights, sampler and failures."""

import contextlib
import gc
import math
import os
import weakref
from array import array
from unittest import mock

import numpy as np
import pytest
import torch
from support import native, toys
from support.gpu import DEVICE, ON_GPU, as_float64, random_packed
from support.steps import assert_idle

import tokenloom
from tokenloom.backends import Sampling, Work
from tokenloom.backends.cpu import sampling as native_sampling
from tokenloom.backends.torch import functions, graphs, guard, ops, sampling, stage, tiles
from tokenloom.backends.torch.packed import Packed

IDS = toys.random_ids(40)


def load(folder, **options):
    return tokenloom.load(folder, backend="torch", device=DEVICE, **options)


@pytest.mark.parametrize("name", native.FORMATS)
@pytest.mark.parametrize("shape", [(1, 16), (37, 777)])
def test_every_packed_format_reaches_the_device_unchanged(name, shape):
    shape = shape[0], native.fitting(name, shape[1])
    weight, expected = random_packed(np.random.default_rng(0), native.FORMATS[name], *shape)
    found = weight.decode().T if isinstance(weight, Packed) else weight
    np.testing.assert_allclose(as_float64(found), expected, rtol=1e-6, atol=1e-5)
    if isinstance(weight, Packed):
        held = sum(plane.nbytes for plane in weight.planes.by_row if plane is not None)
        assert held == tiles.packed_bytes(native.empty_matrix(native.FORMATS[name], *shape))
        assert all(plane.is_contiguous() for plane in weight.planes if plane is not None)


@pytest.mark.parametrize("name", toys.TOYS)
def test_toys_match_transformers(toy, name):
    ids = toys.random_ids(300)
    expected = toys.oracle_logits(toy(name), ids)
    np.testing.assert_allclose(load(toy(name), precision="exact").logits(ids), expected, atol=1e-3)
    assert np.sqrt(np.mean((load(toy(name)).logits(ids) - expected) ** 2)) < 0.06 * expected.std()


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_rounding_gives_the_native_weights_and_they_stay_packed(toy, bits, monkeypatch):
    monkeypatch.setattr("tokenloom.checkpoint.matrix._CHUNK_WEIGHTS", 1)
    monkeypatch.setattr(ops, "DECODED_WEIGHTS", {"cpu": 1, "cuda": 1})
    ours, theirs = (each(toy("llama"), bits=bits, precision="exact") for each in (load, tokenloom.load))
    np.testing.assert_allclose(ours.logits(IDS), theirs.logits(IDS), atol=1e-3)
    assert ours.info.weight_bytes < 1.02 * theirs.info.weight_bytes


@pytest.mark.parametrize("name", ["llama", "bloom"])
def test_plain_attention_holds_few_scores_at_a_time(toy, name, monkeypatch):
    scores, attend = [], functions.attend

    def counting(queries, keys, *others):
        scores.append(queries.shape[1] * queries.shape[2] * keys.shape[1])
        return attend(queries, keys, *others)

    monkeypatch.setenv("TOKENLOOM_TRITON", "0")
    monkeypatch.setattr(stage, "STEP_TOKENS", {"cpu": 25, "cuda": 25})
    monkeypatch.setattr(ops, "SCORES", 1000)
    monkeypatch.setattr(functions, "attend", counting)
    found = load(toy(name), precision="exact").logits(IDS)
    np.testing.assert_allclose(found, toys.oracle_logits(toy(name), IDS), atol=1e-3)
    assert max(scores) <= 1000


def test_a_step_that_wants_no_logits_does_not_widen_the_head():
    head = torch.ones(1, 1, dtype=torch.float16, device=DEVICE).expand(2**20, 2**30)
    found = ops.matmul(head[:0, : 2**20], head, torch.float32)
    assert (found.shape, found.dtype) == ((0, 2**30), torch.float32)


@pytest.mark.parametrize(("capability", "dtype"), [((7, 5), torch.float16), ((8, 0), torch.bfloat16)])
def test_old_gpus_do_not_multiply_in_bfloat16(capability, dtype, monkeypatch):
    setup = mock.Mock(exact=False, quantised=False, **{"model.typical_matrix.encoding.number": "bfloat16"})
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert stage._working_type(setup, torch.device("cuda:0"), narrow=True) == dtype


def test_cudnns_attention_is_off_only_during_a_call(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    enabled = torch.backends.cuda.cudnn_sdp_enabled
    assert (guard.TorchGuard("cuda:0", 1).run(enabled, str, ""), enabled()) == (False, True)


def test_a_failed_capture_is_kept_and_leaves_the_process_as_it_was(monkeypatch):
    made, collecting = [], []

    def compute():
        collecting.append(gc.isenabled())
        if len(collecting) == 2:
            raise torch.OutOfMemoryError

    def new_graph():
        made.append(weakref.ref(graph := mock.Mock()))
        return graph

    cuda = mock.MagicMock(CUDAGraph=new_graph, graph=lambda *_, **__: contextlib.nullcontext())
    with monkeypatch.context() as patch:
        patch.setattr(torch, "cuda", cuda)
        capture = graphs.capture_on(torch.device("cuda:0"))
        with pytest.raises(torch.OutOfMemoryError):
            capture(compute)
        capture(compute)
    gc.collect()
    assert (collecting, gc.isenabled()) == ([True, False] * 2, True)
    assert made[0]() is not None
    assert cuda.current_stream().wait_stream.call_count == 2


def native_answers(logits, work):
    options = work.sampling and native_sampling.sampling_args(work.sampling, logits.shape[1])
    slots = native_sampling.answer_slots(work.wanted, options, work.top)
    sequence = native.sequence(work.count, work.start, work.wanted, work.tokens, **slots)
    native.run(native.PORTABLE, "sample", {"in": native.rows(logits, wanted_only=True)}, sequence)
    return native_sampling.read_answers(work.wanted, slots)


def random_work(rng, size):
    def pick(*values):
        return values[rng.integers(len(values))]

    options = Sampling(
        seed=pick(0, -1, 2**64 - 1, int(rng.integers(2**62))),
        prompt_tokens=pick(5, 5, 300),
        temperature=pick(0.0, 1e-4, 0.7, 1.0, 3.0),
        top_k=pick(0, 0, 1, 7, 10**30),
        top_p=pick(1.0, 1.0, 0.0, 1e-9, 0.5, 0.9),
        min_p=pick(0.0, 0.0, 0.1, 1.0),
        repetition_penalty=pick(1.0, 1.5, 0.5),
        presence_penalty=pick(0.0, 0.7),
        frequency_penalty=pick(0.0, -0.3),
        bias=pick({}, {}, {3: 4.0, 5: -math.inf}, dict.fromkeys(range(2, size), -math.inf)),
    )
    start = pick(11, 11, 600)  # the longer has a tally
    tokens = array("i", rng.integers(0, start - 2, start + 4).clip(max=size - 1).tolist())
    drawn = pick(options, options, options, None)
    return Work(tokens, array("i", [0]), start, 3, pick(0, 1, 3), drawn, pick(None, 0, 4) if drawn else pick(0, 4))


@pytest.mark.parametrize("seed", range(4))
def test_the_sampler_agrees_with_the_native_one(seed, monkeypatch):
    """Half the cases have many ties."""
    rng, size = np.random.default_rng(seed), 301
    monkeypatch.setattr(sampling, "CHUNK_LOGITS", 5 * size)
    batch = [random_work(rng, size) for _ in range(100)]
    rows = [(2 * rng.standard_normal((work.wanted, size))).round(seed % 2 * 6).astype(np.float32) for work in batch]
    outcomes = sampling.answer(torch.tensor(np.vstack(rows), device=DEVICE), batch)
    for work, logits, outcome in zip(batch, rows, outcomes, strict=True):
        expected = native_answers(logits, work).choices if work.wanted else []
        for ours, theirs in zip(outcome.choices, expected, strict=True):
            assert ours.id == theirs.id, work
            assert ours.logprob == pytest.approx(theirs.logprob, abs=1e-4)
            for name in ("top", "sampled_from"):
                assert [id for id, _ in getattr(ours, name)] == [id for id, _ in getattr(theirs, name)], work
                assert dict(getattr(ours, name)) == pytest.approx(dict(getattr(theirs, name)), abs=2e-2, rel=1e-4)


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_bad_row_fails_its_own_request_only(temperature):
    def work(wanted=1, **options):
        return Work(array("i", [0, 0]), array("i", [0]), 0, wanted, wanted, Sampling(0, 0, temperature, **options), 2)

    logits = torch.tensor([[0, 99], [math.nan, 0], [math.inf, 0], [0, 0], [99, -math.inf]], device=DEVICE)
    outcomes = sampling.answer(logits, [work(2), work(), work(bias={0: -math.inf, 1: -math.inf}), work()])
    assert [[choice.id for choice in outcome.choices] for outcome in outcomes] == [[1], [], [], [0]]
    assert [str(outcome.error)[:14] for outcome in outcomes] == ["The model prod"] * 2 + ["logit_bias, mi", "None"]
    assert outcomes[3].choices[0].top == [(0, 0)]


def test_after_running_out_of_memory_a_smaller_request_is_served(toy, monkeypatch):
    model, embed = load(toy("llama"), precision="exact", speculate=False), ops.TorchOps.embed
    expected = model.generate([5, 6], max_tokens=9, seed=1).token_ids

    def greedy_for_memory(self, *args):
        if len(self._batch.ids) > 100:
            torch.empty(2**60, dtype=torch.uint8, device=DEVICE)
        return embed(self, *args)

    monkeypatch.setattr(ops.TorchOps, "embed", greedy_for_memory)
    failed, beside = model.generate_many([toys.random_ids(300), [5, 6]], max_tokens=9, seed=0, return_errors=True)
    assert isinstance(failed, tokenloom.OutOfMemoryError)
    assert f"{DEVICE} ran out of memory on a step of 300 tokens, 300 deep, beside" in str(failed)
    assert "MB of cache" in str(failed)
    assert ("It has" in str(failed)) == ON_GPU
    assert beside.token_ids == model.generate([5, 6], max_tokens=9, seed=1).token_ids == expected
    assert_idle(model)


def test_running_out_of_memory_while_loading(toy, monkeypatch):
    monkeypatch.setattr(tiles, "read_floats", lambda *args: torch.empty(2**60, dtype=torch.uint8, device=DEVICE))
    with pytest.raises(tokenloom.OutOfMemoryError, match=r"taking [\d.]+ kB of weights and .* of cache.*fewer bits"):
        load(toy("llama"))


def test_threads_are_honoured_and_pytorchs_own_are_left_alone(toy, monkeypatch):
    before, seen, embed = torch.get_num_threads(), [], ops.TorchOps.embed
    model = load(toy("llama"), threads=before + 1)
    monkeypatch.setattr(ops.TorchOps, "embed", lambda *args: seen.append(torch.get_num_threads()) or embed(*args))
    model.generate(IDS, max_tokens=1)
    assert (seen, torch.get_num_threads(), torch.is_inference_mode_enabled()) == ([before + 1], before, False)


def test_a_forked_child_gets_an_error_at_once(toy):
    model = load(toy("llama"))
    model.generate(IDS, max_tokens=1)
    if not (child := os.fork()):
        status = 1
        try:
            model.generate(IDS, max_tokens=1)
        except tokenloom.GenerationError as error:
            status = 0 if "after a fork" in str(error) else 2
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


def test_what_it_cannot_honour_is_refused(toy, monkeypatch):
    with pytest.raises(tokenloom.ArgumentError, match="cache_bits=8 is only for the native"):
        load(toy("llama"), cache_bits=8)
    monkeypatch.setenv("TOKENLOOM_TRITON", "1")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(tokenloom.ArgumentError, match="TRITON_INTERPRET=1"):
        tokenloom.load(toy("llama"), backend="torch")
