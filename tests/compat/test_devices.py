"""Where the layers put their models."""

import gc
import weakref

import numpy as np
import pytest
import torch
from support import formats, toys
from support.described_gpus import pretend_gpus
from support.steps import engine_of

from tokenloom import ArgumentError, CheckpointError
from tokenloom.compat import AutoTokenizer, _arrays, belle, fortytwodot, gptq_triton
from tokenloom.compat._causal_lm import CausalLM
from tokenloom.compat.gptq_triton import get_llama, load_quant
from tokenloom.compat.local_llm import HFModel
from tokenloom.compat.vanilla_llama import LLaMAInference

from .helpers import greedy

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
IDS = toys.random_ids(7)
ROOMY = 2**30


@pytest.fixture
def gpus(monkeypatch):
    pretend_gpus(monkeypatch, ROOMY, ROOMY)


@pytest.fixture(scope="module")
def folder(toy):
    return toy("llama")


@pytest.fixture(scope="module")
def reply(folder):
    return greedy(toys.oracle(folder), IDS, 6)


@pytest.fixture(scope="module")
def root(folder, tmp_path_factory):
    root = tmp_path_factory.mktemp("formats")
    formats.write_meta(folder, root / "7B", 0)
    formats.write_gptq(folder, root, 4, 32, "bare")
    return root


def answer(model):
    return model.generate([IDS], max_new_tokens=6)[0, len(IDS) :].tolist()


def where(model):
    """By the stand-in's word, and by the model's underneath."""
    assert model.native.info.device_map == {"": model.device}
    return model.device


def test_a_call_that_names_no_device_stays_on_the_cpu(gpus, folder, root):
    models = load_quant(folder), get_llama(folder), belle.get_bloom(folder), HFModel(folder).model
    assert {where(model) for model in (*models, LLaMAInference(root, "7B").model)} == {"cpu", belle.DEV}


@pytest.mark.parametrize(
    ("device", "expected"),
    [("cuda", "cuda:0"), (1, "cuda:1"), (torch.device("cuda", 1), "cuda:1"), ("auto", "cuda:0"), (None, "cpu")],
)
def test_a_named_device_gets_the_model(gpus, folder, reply, device, expected):
    for model in load_quant(folder, device=device), fortytwodot.load_model(folder, 1, 1, 1, 0, device)[0]:
        assert (where(model), answer(model)) == (expected, reply)


def test_a_model_moves_and_lets_go_of_its_old_place(gpus, folder, root, reply):
    llm, llama = HFModel(folder), LLaMAInference(root, "7B")
    gc.disable()
    try:
        for model in llm.model, llama.model:
            for move, args, expected in (model.cuda, (), "cuda:0"), (model.cuda, [1], "cuda:1"), (model.cpu, (), "cpu"):
                old = weakref.ref(engine_of(model.native).backend)
                assert (where(move(*args)), old()) == (expected, None)
                assert llm.device == llm.model.device
                assert answer(llm.model) == reply
                assert llama.model.forward([IDS], 0).argmax() == reply[0]
    finally:
        gc.enable()


def test_a_model_that_is_there_already_is_not_loaded_again(gpus, folder):
    model = load_quant(folder, device="auto")
    native = model.native
    assert model.to("auto").cuda().to(torch.device("cuda:0")).to(0).to(None).native is native


def test_a_move_keeps_what_was_loaded_and_begun(gpus, folder, root, monkeypatch):
    monkeypatch.chdir(root)
    quantised, llama = belle.load_quant(folder, formats.BARE_FILE), LLaMAInference(".", "7B", norm_eps=0.5)
    before, logits = answer(quantised), llama.model.forward([IDS], 0)
    pieces = quantised.native.stream(IDS, max_tokens=6, temperature=0)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("TOKENLOOM_COMPAT_PRECISION", "fast")
    assert (answer(quantised.cuda()), quantised.native.info.precision) == (before, "exact")
    assert [id for piece in pieces for id in piece.token_ids] == before
    np.testing.assert_allclose(llama.model.cuda().forward([IDS[3:]], 3), logits, atol=1e-4)


def test_a_failed_move_leaves_the_model_working(gpus, copy_of, reply):
    model = get_llama(copy := copy_of("llama"))
    (copy / "config.json").unlink()
    with pytest.raises(CheckpointError):
        model.cuda()
    assert (where(model), answer(model)) == ("cpu", reply)


@pytest.mark.parametrize(("count", "device"), [(0, "cuda:0"), (1, "cuda:1"), (1, "mps")])
def test_an_absent_device_gives_the_cpu_and_one_warning(monkeypatch, folder, reply, count, device):
    pretend_gpus(monkeypatch, *[ROOMY] * count)
    with pytest.warns(UserWarning, match=f"no {device} .* the CPU runs") as caught:
        model = load_quant(folder, device=device).to(device).to(torch.device(device))
    assert [warning.filename for warning in caught] == [__file__]
    assert (where(model), answer(model)) == ("cpu", reply)


def test_a_gpu_that_is_too_small_is_left_with_a_warning(monkeypatch, folder, reply):
    pretend_gpus(monkeypatch, 1000, ROOMY)
    with pytest.warns(UserWarning, match="runs on the CPU instead. This model needs .* of cuda:0's memory"):
        model = load_quant(folder, device="cuda")
    assert where(model) == "cpu"
    with pytest.warns(UserWarning, match="runs on cuda:1 instead"):
        model.cuda(1).cuda(0)
    assert (where(model), answer(model)) == ("cuda:1", reply)


@pytest.mark.parametrize(
    ("device_map", "expected"),
    [
        *((name, {"": "cuda:0"}) for name in ("auto", "balanced", "sequential", "cuda", {"": 0})),
        (None, {"": "cpu"}),
        ("disk", {"": "disk"}),
        (
            {"tok_embeddings": 1, "layers.0": 1, "layers.1": "cpu", "norm": "cpu", "output": "disk"},
            {"embedding": "cuda:1", "0": "cuda:1", "1": "cpu", "head": "disk"},
        ),
        (
            {"layers.1.attention.wq": torch.device("cuda:1"), "layers": 0, "": "cpu"},
            {"embedding": "cpu", "0": "cuda:0", "1": "cuda:1", "head": "cpu"},
        ),
    ],
    ids=str,
)
def test_accelerates_maps(gpus, folder, root, monkeypatch, tmp_path, device_map, expected):
    monkeypatch.setenv("TOKENLOOM_CACHE", str(tmp_path))
    model = LLaMAInference(root, "7B", device_map).model
    assert model.native.info.device_map == expected
    assert model.device == next((device for device in expected.values() if "cuda" in device), "cpu")
    np.testing.assert_allclose(model.forward([IDS], 0)[0], toys.oracle_logits(folder, IDS)[-1], atol=1e-4)


def test_a_map_for_more_gpus_than_there_are(monkeypatch, root):
    pretend_gpus(monkeypatch, ROOMY)
    with pytest.warns(UserWarning, match="no cuda:1 or cuda:2"):
        model = LLaMAInference(root, "7B", {"": 0, "layers.1": 1, "output": 2}).model
    assert model.native.info.device_map == {"embedding": "cuda:0", "0": "cuda:0", "1": "cpu", "head": "cpu"}


@pytest.mark.parametrize("device_map", ["kitchen", {"lm_head": 0}, {"": "kitchen"}, {"layers.0": 0}, {"layers.9": 0}])
def test_an_impossible_map_is_refused(gpus, root, device_map):
    with pytest.raises(ArgumentError, match="device_map"):
        LLaMAInference(root, "7B", device_map)


def test_the_commands_take_a_device(gpus, folder, root, monkeypatch, capsys):
    seen, stream = [], CausalLM.stream
    monkeypatch.setattr(CausalLM, "stream", lambda model, *a, **k: seen.append(where(model)) or stream(model, *a, **k))
    bare = ["--load", str(root / formats.BARE_FILE)]
    for module, flags, quantised in [
        (gptq_triton, ["--model", str(folder), "--max-length", "2"], ["--quant"]),
        (belle, [str(folder), "--text", "Hi", "--max_length", "40"], bare),
    ]:
        seen.clear()
        for extra in [], ["--device", "cuda:1"], ["--device", "cuda", *quantised]:
            module.main(flags + extra)
        assert seen == ["cpu", "cuda:1", "cuda:0"]
        with pytest.raises(SystemExit, match="2"):
            module.main([*flags, "--device", "kitchen"])
        assert "--device must be" in capsys.readouterr().err


def test_results_are_made_on_the_device_of_the_input():
    assert _arrays.like(torch.zeros(1, device="meta"), np.ones((1, 2), np.float32), "float32").device.type == "meta"


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
def test_tensors_come_back_from_a_real_gpu(folder, reply, device):
    model, ids = get_llama(folder).cuda(), torch.tensor([IDS], device=device)
    output = model.generate(ids, max_new_tokens=6)
    assert (where(model), output[0, len(IDS) :].tolist()) == ("cuda:0", reply)
    scores = fortytwodot.prepare_logits_processor(0.5, 1.2, 0.9, 5)(ids, model(ids).logits[:, -1])
    encoded = AutoTokenizer.from_pretrained(folder).encode("Hi", return_tensors="pt").to(device)
    assert output.device == scores.device == encoded.device == ids.device
