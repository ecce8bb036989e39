"""The planner on described GPUs, and models that are split between back ends."""

import json
import shutil

import numpy as np
import pytest
import torch
from support import format_cases, toys
from support.described_gpus import pretend_gpus
from support.gpu import DEVICE, ON_GPU, assert_decodes_as_transformers
from support.steps import assert_idle

import tokenloom
from benchmarks import large
from tokenloom import ArgumentError, OutOfMemoryError
from tokenloom.backends import devices
from tokenloom.backends.cpu.backend import CpuStage
from tokenloom.backends.torch.stage import TorchStage
from tokenloom.loading import placement

IDS = toys.random_ids(40)
GB = 10**9


@pytest.fixture(autouse=True)
def weight_files(monkeypatch, tmp_path):
    monkeypatch.setenv("TOKENLOOM_CACHE", str(tmp_path / "cache"))


@pytest.mark.parametrize(
    ("room", "expected"),
    [
        ([], "cccccc"),
        ([50], "000000"),
        ([49], "c00000"),
        ([25], "ccc000"),
        ([25, 60], "111111"),
        ([25, 25], "111000"),
        ([25, 24], "c11000"),
        ([4, 15], "cccc11"),
        ([15, -3, 10], "ccc200"),
        ([45, 9], "c00000"),
    ],
)
def test_gpus_are_filled_with_whole_layers_from_the_head(room, expected):
    assert filled(room) == expected


def filled(room, together=()):
    def need(parts):
        return sum([5, 10, 10, 10, 10, 5][part] for part in parts)

    placed = placement.fill(range(6), together, need, {f"cuda:{index}": size for index, size in enumerate(room)})
    return "".join(device[-1] if device != "cpu" else "c" for device in placed)


@pytest.mark.parametrize(("room", "expected"), [([34], "ccccc0"), ([35], "cc0000"), ([25, 30], "cc1110")])
def test_layers_that_share_a_cache_go_to_one_gpu(room, expected):
    assert filled(room, [range(2, 5)]) == expected


def test_a_map_that_parts_a_shared_cache_is_refused(toy):
    with pytest.raises(ArgumentError, match=r"layer 1 on cpu and layer 3 on disk, but layers 1 to 4 share.*'1-4'"):
        tokenloom.load(toy("gemma4"), device_map={3: "disk", "": "cpu"})


@pytest.mark.parametrize("name", ["gemma4", "qwen3.5-moe"])
def test_a_plan_fits_its_gpus(toy, name, monkeypatch):
    """Window pages, states and each stage's tables count, so no GPU is given more than it can then load."""
    for stage in (CpuStage, TorchStage):
        monkeypatch.setattr(stage, "load", lambda self, limits: setattr(self, "limits", limits))
    monkeypatch.setattr(TorchStage, "_working_bytes", lambda *_: 0)
    monkeypatch.setattr("tokenloom.backends.torch.stage._CUDA_BYTES", 0)
    pretend_gpus(monkeypatch, GB, GB)
    whole = tokenloom.load(toy(name), device=0, cache_bytes=500_000).info
    sizes = [(whole.weight_bytes + whole.cache_bytes) * tenths // 10 for tenths in range(1, 11)]
    plans = [tokenloom.load(toy(name), device="auto", cache_bytes=500_000, max_memory={0: n, 1: n}).info for n in sizes]
    assert plans[-1].device == "cuda:0"
    assert any({"cuda:0", "cuda:1"} <= set(plan.device_map.values()) for plan in plans)


@pytest.mark.parametrize(
    ("name", "device_map"),
    [
        ("gemma4", {0: "disk", "": DEVICE}),
        ("qwen3.5", {"1-2": "disk", "": DEVICE}),
        ("qwen4-moe", {0: "disk", "": DEVICE}),
    ],
)
def test_a_split_family_matches_transformers(toy, name, device_map):
    model = tokenloom.load(toy(name), precision="exact", backend="torch", device_map=device_map, threads=1)
    assert set(model.info.backend.split("+")) == {"native", "torch"}
    assert_decodes_as_transformers(model, toy(name), IDS)


@pytest.fixture(scope="module")
def seven_b(tmp_path_factory):
    """A sparse file: it is planned for and never read."""
    folder = tmp_path_factory.mktemp("7B") / "model"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(large, "_values", lambda *args: b"")
        path = large.write_random_gptq(folder, large.SEVEN_B)
    header = json.loads(path.read_bytes()[8:])
    size = path.stat().st_size
    with path.open("r+b") as file:
        for name, entry in header.items():
            if name.endswith("g_idx"):
                file.seek(size + entry["data_offsets"][0])
                file.write((np.arange(entry["shape"][0], dtype=np.int32) // 128).tobytes())
        file.truncate(size + entry["data_offsets"][1])
    toys.edit_json(folder / "config.json", quantization_config={"quant_method": "gptq", "checkpoint_format": "gptq_v2"})
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def planned(seven_b, monkeypatch):
    """The info of the 7B model on GPUs with so many GB free, beside 16 GB of memory."""

    def plan(*gpus, **options):
        pretend_gpus(monkeypatch, *(int(size * GB) for size in gpus))
        return tokenloom.load(seven_b, **{"device": "auto"} | options).info

    monkeypatch.setattr("tokenloom.system.host.available_memory", lambda: 16 * GB)
    for stage in (CpuStage, TorchStage):
        monkeypatch.setattr(stage, "load", lambda self, limits: setattr(self, "limits", limits))
    return plan


def test_a_7b_model_on_described_gpus(planned):
    whole = planned(80)
    assert (whole.device_map, whole.backend, whole.device) == ({"": "cuda:0"}, "torch", "cuda:0")
    assert 3.7 * GB < whole.weight_bytes < 3.8 * GB
    assert whole.cache_bytes == 4 * 2048 * 2 * 32 * 4096 * 2
    split = planned(2, 3)
    assert (split.backend, split.device) == ("native+torch", "cpu+cuda:1+cuda:0")
    assert list(split.device_map.values()) == ["cpu", "cpu", "cuda:1", "cuda:0", "cuda:0"]
    assert split.cache_bytes >= whole.cache_bytes // 4
    assert planned(80, 80, max_memory={"cuda:0": "2GB", 1: 3 * GB}).device_map == split.device_map
    with pytest.warns(UserWarning, match="read from a file"):
        assert planned(80, max_memory={0: "2GB", "cpu": "2GB"}).device_map["embedding"] == "disk"


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"device": "cuda"}, OutOfMemoryError, r"needs 4\.\d GB of cuda:0's memory, but only 3.0 GB.*device='auto'"),
        ({"device": "cuda:2"}, ArgumentError, r"the GPUs are cuda:0 \(3.0 GB free\), cuda:1 \(6.0 GB free\)"),
        ({"max_memory": {0: "4GB"}}, ArgumentError, "gives cuda:0 4.0 GB, but it has only 3.0 GB free"),
        ({"max_memory": {"cpu": "1MB"}}, OutOfMemoryError, "but only 1.0 MB is available. Raise max_memory"),
        ({"device": 1, "cache_bytes": 3 * GB}, OutOfMemoryError, r"3.0 GB, but only 1\.\d GB of cuda:1's memory"),
    ],
)
def test_what_cannot_fit_is_refused_with_its_sizes(planned, options, error, message):
    with pytest.raises(error, match=message):
        planned(3, 6, **options)


@pytest.mark.parametrize(
    "device_map",
    [
        {0: DEVICE, 1: "disk"},
        {0: "disk", 1: DEVICE},
        {"embedding": "disk", "head": "disk", "": DEVICE},
        {"0-1": "disk", "": DEVICE},
    ],
)
@pytest.mark.parametrize(("name", "bits"), [("llama3", 4), ("bloom-late-residual", None), ("gpt2", None)])
def test_a_split_model_matches_the_whole_one(toy, name, bits, device_map):
    options = {"precision": "exact", "bits": bits}
    whole = tokenloom.load(toy(name), **options)
    split = tokenloom.load(toy(name), backend="torch", device_map=device_map, **options)
    assert set(split.info.backend.split("+")) == {"native", "torch"}
    assert split.info.parameters == whole.info.parameters
    np.testing.assert_allclose(split.logits(IDS), whole.logits(IDS), atol=1e-3)
    prompts = [IDS[:21], [5], toys.random_ids(300, 1), toys.random_ids(300, 2)]  # a shared part of a page; chunks
    ours, theirs = (model.generate_many(prompts, max_tokens=5, seed=0) for model in (split, whole))
    assert [(c.token_ids, c.usage) for c in ours] == [(c.token_ids, c.usage) for c in theirs]
    assert_idle(split)
    again = tokenloom.load(toy(name), backend="torch", device_map=split.info.device_map, **options)
    assert again.info == split.info


def test_native_stages_give_the_same_bits():
    case = format_cases.case("act-order-4")
    split = case.load(device_map={"0": "cpu", "1": "disk"})
    assert split.info.device_map == {"embedding": "cpu", "0": "cpu", "1": "disk", "head": "disk"}
    np.testing.assert_array_equal(split.logits(IDS), case.load().logits(IDS))


def test_auto_runs_what_it_planned(toy, monkeypatch):
    expected, seen = tokenloom.load(toy("llama"), precision="exact").logits(IDS), set()
    pretend_gpus(monkeypatch, GB, GB)
    monkeypatch.setattr(TorchStage, "_working_bytes", lambda *args: 0)
    for size in range(100_000, 1_000_000, 200_000):
        model = tokenloom.load(toy("llama"), precision="exact", device="auto", max_memory={0: size, 1: size})
        np.testing.assert_allclose(model.logits(IDS), expected, atol=1e-3)
        seen.add(model.info.device)
    assert {"cpu", "cuda:1+cuda:0", "cuda:0"} <= seen


def test_without_a_gpu_auto_is_the_native_back_end(toy, monkeypatch):
    pretend_gpus(monkeypatch)
    monkeypatch.setattr(shutil, "which", lambda name: None)
    info = tokenloom.load(toy("llama"), device="auto").info
    assert (info.backend, info.device, info.device_map) == ("native", "cpu", {"": "cpu"})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "mps"}, "device must be 'cpu', 'auto', 'cuda' or 'cuda:N'"),
        ({"device": "disk"}, "device must be"),
        ({"device": True}, "device must be"),
        ({"device": torch.device("cuda:1")}, "names cuda:1, but the GPUs are cuda:0"),
        ({"device": "cuda", "backend": "native"}, "only on the CPU"),
        ({"device": "auto", "device_map": {"": "cpu"}}, "Give only one"),
        ({"device_map": "auto"}, "must be a mapping"),
        ({"device_map": {"": "tpu"}}, r"device_map\[''\] must be"),
        ({"device_map": {}}, "leaves out 2 of this model's 2 layers"),
        ({"device_map": {0: "cpu"}}, "leaves out 1 of this model's 2 layers, from layer 1"),
        ({"device_map": {"0-2": "cpu"}}, "this model's are 0 to 1"),
        ({"device_map": {"1-0": "cpu"}}, "this model's are 0 to 1"),
        ({"device_map": {"0-1": "cpu", 1: 0}}, "layer 1 on both cpu and cuda:0"),
        ({"device_map": {"lm_head": "cpu"}}, "'embedding', 'head', a layer"),
        ({"max_memory": "2GB"}, "must be a mapping"),
        ({"max_memory": {"cpu": "lots"}}, "a size such as"),
        ({"max_memory": {"cpu": -1}}, "at least 0"),
        ({"max_memory": {0: GB}}, "cuda:0, which is not in use"),
        ({"max_memory": {0: GB, "cuda": GB}, "device": "auto"}, "cuda:0 twice"),
        ({"max_memory": {3: GB}, "device": "auto"}, "max_memory names cuda:3"),
    ],
)
def test_bad_placements(toy, monkeypatch, options, message):
    pretend_gpus(monkeypatch, 2 * GB)
    with pytest.raises(ArgumentError, match=message):
        tokenloom.load(toy("llama"), **options)


@pytest.mark.skipif(ON_GPU, reason="there is a GPU")
def test_an_absent_gpu_says_why(toy, monkeypatch):
    with pytest.raises(ArgumentError, match=r"names cuda:0, but PyTorch.*device='cpu'"):
        tokenloom.load(toy("llama"), device="cuda")
    monkeypatch.setattr(devices, "has_torch", lambda: False)
    for options in ({"device": "cuda"}, {"backend": "torch"}):
        with pytest.raises(ArgumentError, match=r"\[torch\]"):
            tokenloom.load(toy("llama"), **options)
