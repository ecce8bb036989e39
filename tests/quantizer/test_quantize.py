"""All that surrounds the quantiser's arithmetic: options, calibration text, the folder, and failures."""

import errno
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import formats, gguf_files, outliers, toys

import tokenloom
from tokenloom import ArgumentError, CheckpointError, TokenloomError
from tokenloom.model import pipeline_of
from tokenloom.quantizer import own_text, sensitivity
from tokenloom.quantizer.calibration import read_windows
from tokenloom.quantizer.folder import shards
from tokenloom.quantizer.original import read_float_model
from tokenloom.system.files import UNFINISHED

IDS = toys.random_ids(24)
NEAREST = {"method": "nearest"}
SMALL = {"samples": 4, "sample_length": 32, "threads": 1}
WIDTHS = [{"bits": bits, "symmetric": symmetric} for bits in (2, 3, 4, 8) for symmetric in (True, False)]


@pytest.fixture(scope="module")
def even(tmp_path_factory):
    """A toy whose widths suit other programs."""
    folder, (family, config, _) = tmp_path_factory.mktemp("even"), toys.TOYS["llama"]
    config = config | {"hidden_size": 64, "intermediate_size": 192, "num_attention_heads": 2, "num_key_value_heads": 1}
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(toys.TOYS, "even", (family, config, "float16"))
        toys.write_toy("even", folder)
    return folder


@pytest.fixture
def out(tmp_path):
    return tmp_path / "made" / "out"


@pytest.fixture
def mixed(monkeypatch):
    """Options that give the products 2, 3, 4 and 8 bits by turns."""

    monkeypatch.setattr(sensitivity, "choose_grids", lambda *_, **__: [0, 1, 2, 3, 3, 2, 1, 0])
    return {"target_bits": 5} | SMALL


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def settings_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def fields(words, bits, count):
    streams = [int.from_bytes(row.tobytes(), "little") for row in words.numpy()]
    return torch.tensor([[stream >> i * bits & 2**bits - 1 for i in range(count)] for stream in streams])


def decode(folder):
    """Each quantised layer's [inputs, outputs] weights, from the format's description alone."""
    state, settings, layers = {}, settings_of(folder), {}
    for path in folder.glob("*.safetensors"):
        state |= load_file(path)
    for name in [name.removesuffix(".qweight") for name in state if name.endswith(".qweight")]:
        words, zeros, scales, group = (state.pop(f"{name}.{part}") for part in ("qweight", "qzeros", "scales", "g_idx"))
        assert (words.dtype, zeros.dtype, group.dtype, scales.dtype) == (*[torch.int32] * 3, torch.float16)
        assert group.tolist() == sorted(group.tolist())
        bits = bits_for(settings, name)
        zeros = fields(zeros, bits, scales.shape[1]) + (settings["checkpoint_format"] == "gptq")
        layers[name] = (fields(words.T, bits, len(group)).T - zeros[group]) * scales.float()[group]
    return layers, state


def bits_for(settings, name):
    rules = [rule for pattern, rule in settings.get("dynamic", {}).items() if re.match(pattern[2:], name)]
    return (rules or [settings])[0]["bits"]


def check_folder(source, folder, most_error):
    """It is near the original, and Tokenloom runs it as transformers runs its decoded weights."""
    oracle, (layers, rest) = toys.oracle(source), decode(folder)
    state = oracle.state_dict()
    assert all(torch.equal(tensor.float(), state[name]) for name, tensor in rest.items())
    assert set(state) - {"lm_head.weight"} <= {*rest, *(f"{name}.weight" for name in layers)}
    for name, weight in layers.items():
        module = oracle.get_submodule(name)
        weight = weight.T if isinstance(module, torch.nn.Linear) else weight
        assert 0 < (weight - module.weight).norm() / module.weight.norm() < most_error
        module.weight.data = weight
    with tokenloom.load(folder, precision="exact") as model, torch.no_grad():
        np.testing.assert_allclose(model.logits(IDS), oracle(torch.tensor([IDS])).logits[0], atol=5e-4)


@pytest.mark.parametrize("options", [*WIDTHS, {"bits": 4, "group_size": -1}, {"bits": 3, "group_size": 48}], ids=str)
def test_every_grid(toy, out, options):
    tokenloom.quantize(toy("llama"), out, **NEAREST, **options)
    check_folder(toy("llama"), out, {2: 0.37, 3: 0.2, 4: 0.11, 8: 0.006}[options["bits"]])


@pytest.mark.parametrize("options", [NEAREST, SMALL], ids=["nearest", "gptq"])
@pytest.mark.parametrize("name", toys.TOYS)
def test_every_family(toy, out, name, options):
    result = tokenloom.quantize(toy(name), out, bits=8, **options)
    check_folder(toy(name), out, 0.05)
    assert result.bytes == sum(map(len, contents(out).values())) < result.source_bytes
    assert os.listdir(out.parent) == ["out"]


def test_the_search_beats_plain_rounding(even, out):
    tokenloom.quantize(even, out, bits=3, **NEAREST)
    name = "model.layers.0.mlp.up_proj"
    weight = load_file(even / "model.safetensors")[f"{name}.weight"].float()
    scale = weight.gather(1, weight.abs().argmax(1, keepdim=True)) / -4
    plain = (weight / scale).round().clamp(-4, 3) * scale
    assert (decode(out)[0][name].T - weight).norm() < 0.97 * (plain - weight).norm()


@pytest.mark.filterwarnings("error")
def test_the_default_folder(even, out):
    result = tokenloom.quantize(even, out, **SMALL)
    wanted = {"quant_method": "gptq", "checkpoint_format": "gptq", "bits": 4, "group_size": 64}
    assert settings_of(out).items() >= (wanted | {"sym": True, "desc_act": False}).items()
    assert json.loads((out / "quantize_config.json").read_text()) == settings_of(out)
    copied = {name: data for name, data in contents(even).items() if name not in ("config.json", "model.safetensors")}
    assert contents(out).items() >= copied.items()
    assert (result.bits, result.group_size, result.calibration_tokens, result.resumed) == (4, 64, 128, 0)


def test_the_sources_weights_file_is_not_named_in_the_output(copy_of, out):
    source = copy_of("llama")
    toys.edit_json(source / "config.json", transformers_weights="model.safetensors")
    tokenloom.quantize(source, out, **NEAREST)
    assert "transformers_weights" not in json.loads((out / "config.json").read_text())


def test_the_callers_torch_settings_change_nothing(even, tmp_path, monkeypatch):
    monkeypatch.setattr("tokenloom.quantizer.gptq._LOUD", 1)  # so that some tokens count as massive
    (tmp_path / "text").write_text(" ".join(toys.CORPUS))
    options = SMALL | {"calibration": tmp_path / "text", "samples": 2}
    tokenloom.quantize(even, tmp_path / "plain", **options)
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.autocast("cpu"):
            tokenloom.quantize(even, tmp_path / "changed", **options)
            assert torch.is_autocast_enabled("cpu")
    finally:
        torch.set_default_dtype(torch.float32)
    assert contents(tmp_path / "changed") == contents(tmp_path / "plain")


def test_mixed_widths_also_match_fused_names(even, out, mixed):
    tokenloom.quantize(even, out, **mixed)
    check_folder(even, out, 1.5)
    fused = ["self_attn.qkv_proj", "self_attn.o_proj", "mlp.gate_up_proj", "mlp.down_proj"]
    found = [bits_for(settings_of(out), f"model.layers.{i}.{name}") for i in (0, 1) for name in fused]
    assert found == [2, 3, 4, 8, 8, 4, 3, 2]


def test_target_bits(even, out):
    assert 3 < tokenloom.quantize(even, out, target_bits=3.5, **SMALL).bits <= 3.5
    check_folder(even, out, 1.5)


def test_shards_and_a_source_saved_without_its_head(copy_of, out, monkeypatch):
    source = copy_of("gpt2")
    state = {
        name.removeprefix("transformer."): value for name, value in load_file(source / "model.safetensors").items()
    }
    (source / "model.safetensors").unlink()
    torch.save(
        state | {"h.0.attn.bias": torch.ones(1, 1, 4, 4), "lm_head.weight": state["wte.weight"]},
        source / "pytorch_model.bin",
    )
    monkeypatch.setattr(shards, "SHARD_BYTES", 100_000)
    tokenloom.quantize(source, out, bits=8, **NEAREST)
    assert len(list(out.glob("*.safetensors"))) > 2
    assert "lm_head.weight" not in decode(out)[1]
    check_folder(source, out, 0.01)


@pytest.mark.parametrize("options", [*WIDTHS, "mixed"], ids=str)
def test_gptqmodel_reads_the_same_weights(even, out, options, mixed, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)  # it would take minutes
    gptqmodel = pytest.importorskip("gptqmodel")
    tokenloom.quantize(even, out, **(mixed if options == "mixed" else options | SMALL))
    readers = [gptqmodel.GPTQModel.load(str(out), device="cpu", backend="torch", dtype=torch.float16).model]
    if options != "mixed":
        config = transformers.GPTQConfig(options["bits"], backend="torch")
        readers.append(transformers.AutoModelForCausalLM.from_pretrained(out, quantization_config=config))
    for reader in readers:
        for name, weight in decode(out)[0].items():
            assert torch.equal(reader.get_submodule(name).dequantize_weight().half(), weight.half())


def test_windows_are_spread_over_a_file(even, tmp_path):
    original, path = read_float_model(even, None), tmp_path / "text"
    text = " ".join(map(str, range(10_000, 40_000)))
    path.write_text(text)
    windows = read_windows(original, path, 6, 32, 0)
    firsts = [int(re.search(r"\d{5}", original.codec.decode(row.tolist(), True))[0]) for row in windows]
    assert [round(first / 5000) for first in firsts] == [2, 3, 4, 5, 6, 7]
    assert windows.shape == (6, 32)
    assert set(windows[:, 0]) == {1}
    assert not np.array_equal(windows, read_windows(original, path, 6, 32, 1))
    for encoding in ("utf-16", "utf-8-sig"):
        path.write_text(text, encoding)
        assert np.array_equal(windows, read_windows(original, path, 6, 32, 0))


def test_json_lines_and_a_short_file(even, tmp_path):
    original, path = read_float_model(even, None), tmp_path / "data"
    records = [{"text": "brown fox"}, {"prompt": "lazy dog"}, {"messages": [{"role": "user", "content": "loom"}]}]
    path.write_text("".join(json.dumps(record) + "\n" for record in records * 4))
    with pytest.warns(UserWarning, match="fills only 1 of the 9"):
        (window,) = read_windows(original, path, 9, 120, 0)
    assert re.search(r"brown fox</s><s> lazy dog</s><s> ?\[user\] loom", original.codec.decode(window.tolist(), False))


def json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "records",
    [
        [{"text": f"{n} ", "unused": "x" * 500} for n in range(1000, 2000)],
        [{"text": " ".join(map(str, range(1000, 2000)))}, *[{"text": "a"}] * 20],
        [{"text": f"{n} " if n % 2 else ""} for n in range(1000, 2000)],
        [{"messages": [{"role": "user", "content": f"{n} ", "unused": "x" * 2000}]} for n in range(1000, 2000, 5)],
    ],
    ids=["unused fields", "one long record", "empty records", "unused fields of messages"],
)
def test_records_with_enough_text_fill_the_windows(even, tmp_path, records):
    original, path = read_float_model(even, None), tmp_path / "data.jsonl"
    path.write_text(json_lines(records))
    windows = read_windows(original, path, 4, 48, 0)
    firsts = [int(re.search(r"1\d{3}", original.codec.decode(row.tolist(), True))[0]) for row in windows]
    assert [first // 250 for first in firsts] == [4, 5, 6, 7]


TURNS = [{"role": "user", "content": "fox"}, {"role": "assistant", "content": "dog"}]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (json.dumps([{"text": "fox\ndog"}] * 9, indent=1), "fox\ndog"),
        (json_lines([{"content": "fox\ndog", "id": 1}] * 9), "fox\ndog"),
        (json_lines([{"prompt": "fox\n", "completion": "dog"}] * 9), "fox\ndog"),
        (json_lines([{"messages": TURNS}] * 9), "[user] fox\n[assistant] dog\n"),
        (json_lines([{"messages": TURNS[:1]}] * 9), "[user] fox\n[assistant]"),
        ('{"a": 1}\nfox\n' * 9, '{"a": 1}\nfox\n'),
        ("[1] fox\n" * 9, "[1] fox\n"),
    ],
    ids=["array", "content", "completion", "finished chat", "open chat", "text with an object", "text with a bracket"],
)
def test_what_is_read_from_a_file(even, tmp_path, text, expected):
    original, path = read_float_model(even, None), tmp_path / "data"
    path.write_text(text)
    (window,) = read_windows(original, path, 1, 50, 0)
    assert original.codec.decode(window.tolist(), True).replace(" ", "") in expected.replace(" ", "") * 9


def test_calibration_paths(even, out, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "cut.json").write_text('[{"text": "fox"},')
    with pytest.raises(ArgumentError, match="not a valid JSON array"):
        tokenloom.quantize(even, out, calibration="~/cut.json")
    (shutil.copytree(even, out) / "README.md").write_text("fox")
    with pytest.raises(ArgumentError, match="this run reads"):
        tokenloom.quantize(even, out, calibration="~/made/out/README.md", force=True)
    for text in ("fox " * 9000, "fox\ndog\n" * 20):
        with pytest.raises(ArgumentError, match=r"^.{0,100}path, not its text"):
            tokenloom.quantize(even, out, calibration=text, force=True)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "empty"),
        (b"Hello", "too short"),
        (b"caf\xe9 au lait", "not UTF-8"),
        (b'{"text": "a"}\n{"body": "b"}', "line 2"),
        (b'{"text": "a"}\n\n{"messages": [1]}', "line 3"),
        (b'{"body": "a"}\n{"body": "b"}', r"line 1: .* has \['body'\]"),
        (b'[{"text": "a"}, {"instruction": "b"}]', "item 2"),
        (b'{"prompt": "a", "completion": ["b"]}', "'completion' must be a string"),
    ],
)
def test_bad_calibration(even, out, tmp_path, data, message):
    (tmp_path / "text").write_bytes(data)
    with pytest.raises(ArgumentError, match=message):
        tokenloom.quantize(even, out, calibration=tmp_path / "text")
    assert not out.parent.exists()


@pytest.mark.parametrize(("own", "windows"), [(None, 5), (0, 4), (3, 7)])
def test_the_model_adds_its_own_text_to_a_files(even, out, tmp_path, own, windows):
    (text := tmp_path / "text").write_text(" ".join(toys.CORPUS * 5))
    result = tokenloom.quantize(even, out, calibration=text, own_samples=own, **SMALL)
    assert (result.calibration_tokens, result.held_out_tokens) == (32 * windows, 4 * 16)


def test_own_text_takes_no_more_windows_than_a_cache_of_mixed_widths_holds(toy, tmp_path):
    folder = outliers.write_planted(toy("qwen2"), tmp_path, ["key-bias"], 1000)
    with tokenloom.load(folder, bits=8, cache_bytes=2**21) as model:
        limits = pipeline_of(model).engine.backend.limits
        assert 1 < own_text._batch_size(model, 200) <= limits.longest_text // 200


def test_own_text_is_seeded_and_the_same_in_little_memory(even, tmp_path, monkeypatch):
    def write(seed):
        return own_text.write_windows(read_float_model(even, None), (8, 200), seed, 1, tmp_path, lambda *_: None)

    windows = write(0)
    assert windows.shape == (8, 200)
    assert len({tuple(row[:20]) for row in windows}) == 8
    assert not np.array_equal(windows, write(1))
    assert not os.listdir(tmp_path)
    monkeypatch.setattr(own_text, "_BYTES_PER_WEIGHT", 1e15)
    monkeypatch.setattr(own_text, "_batch_size", lambda *_: 3)
    assert np.array_equal(windows, write(0))
    assert os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 5}, "2, 3, 4 or 8"),
        ({"own_samples": 2}, "adds to calibration"),
        ({"bits": 4.0}, "2, 3, 4 or 8"),
        ({"group_size": 24}, "multiple of 16"),
        ({"group_size": 0}, "multiple of 16"),
        ({"bits": 4, "target_bits": 3.5}, "only one"),
        ({"target_bits": 1.5}, "from 2 to 8"),
        ({"target_bits": float("nan")}, "from 2 to 8"),
        ({"samples": 0}, "samples"),
        ({"sample_length": 701}, "window, 700"),
        ({"method": "awq"}, "method"),
        ({"device": "tpu"}, "device"),
        ({"calibration": 3}, "a path"),
        ({"revision": "main"}, "revision"),
        ({"sample": 1}, "Did you mean 'samples'"),
        (NEAREST | {"device": "cuda"}, "device"),
        *((NEAREST | {name: 3}, f"{name} is for") for name in ("samples", "seed", "target_bits", "calibration")),
    ],
    ids=str,
)
def test_bad_options(even, out, options, message):
    with pytest.raises(ArgumentError, match=message):
        tokenloom.quantize(even, out, **options)
    assert not out.parent.exists()


def test_sources_that_are_refused(copy_of, out, tmp_path):
    def refused(source, message):
        with pytest.raises(CheckpointError, match=message):
            tokenloom.quantize(source, out, **NEAREST)
        assert not list(out.parent.glob("*"))

    source = copy_of("llama")
    tokenloom.quantize(source, tmp_path / "done", **NEAREST)
    refused(tmp_path / "done", "already quantised")
    toys.edit_json(tmp_path / "done/config.json", quantization_config=None)
    (tmp_path / "done/quantize_config.json").unlink()
    refused(tmp_path / "done", "already quantised")
    gguf_files.write_gguf(copy_of("gpt2"), tmp_path / "model.gguf")
    refused(tmp_path / "model.gguf", "GGUF")
    formats.write_meta(source, tmp_path / "meta")
    refused(tmp_path / "meta", "Meta's layout")
    state = {name: value.clone() for name, value in load_file(source / "model.safetensors").items()}
    for value, message in ((float("nan"), "up_proj.weight' holds NaN"), (1e30, "up_proj has weights too large")):
        state["model.layers.1.mlp.up_proj.weight"][5, 5] = value
        save_file(state, source / "model.safetensors")
        refused(source, message)
    toys.edit_json(source / "config.json", model_type="unheard_of")
    refused(source, "Only native families")


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("method", ["nearest", "gptq"])
def test_dead_channels_and_text_of_one_token(even, out, tmp_path, method, symmetric):
    source = Path(shutil.copytree(even, tmp_path / "source"))
    state = load_file(even / "model.safetensors")
    state["model.layers.0.input_layernorm.weight"][:9] = 0
    state["model.layers.0.mlp.up_proj.weight"][:70] = 0
    state["model.layers.1.mlp.up_proj.weight"][3].abs_()
    save_file(state, source / "model.safetensors")
    (tmp_path / "text").write_text("~" * 500)
    options = NEAREST if method == "nearest" else SMALL | {"calibration": tmp_path / "text"}
    tokenloom.quantize(source, out, bits=8, symmetric=symmetric, **options)
    check_folder(source, out, 0.05)


def test_what_force_replaces(even, out, tmp_path, monkeypatch):
    out.mkdir(parents=True)
    tokenloom.quantize(even, out, **NEAREST)
    old = contents(out)
    with pytest.raises(ArgumentError, match="already exists"):
        tokenloom.quantize(even, out, **NEAREST)

    def still_there(*_):
        assert contents(out) == old

    tokenloom.quantize(even, out, bits=8, force=True, progress=still_there, **NEAREST)
    assert settings_of(out)["bits"] == 8
    assert os.listdir(out.parent) == ["out"]

    source = Path(shutil.copytree(even, tmp_path / "source"))
    (tmp_path / "link").symlink_to(source)
    monkeypatch.chdir(out)
    for target, message in [
        (source, "this run reads"),
        (tmp_path / "link", "this run reads"),
        (".", "current folder"),
        (source / "config.json", "never replaced"),
        (source / "config.json/in", "Cannot write"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            tokenloom.quantize(source, target, force=True, **NEAREST)
    (source / "notes").mkdir()
    with pytest.raises(ArgumentError, match="never replaced"):
        tokenloom.quantize(even, source, force=True, **NEAREST)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"thesis.tex": ""}, "holds thesis.tex"),
        ({"data.bin": ""}, "holds data.bin"),
        ({"additional_chat_templates/train.py": ""}, "holds additional_chat_templates/train.py"),
        ({"config.json": '{"rate": 1}'}, "model_type"),
        ({"config.json": "{"}, "model_type"),
        ({"model.safetensors": None}, "no weights"),
    ],
)
def test_force_spares_what_is_not_just_a_model(even, out, changes, reason):
    (shutil.copytree(even, out) / "additional_chat_templates").mkdir()
    for name, text in changes.items():
        (out / name).unlink() if text is None else (out / name).write_text(text)
    before = sorted(out.rglob("*"))
    with pytest.raises(ArgumentError, match=f"{reason}.*never replaced"):
        tokenloom.quantize(even, out, force=True, **NEAREST)
    assert sorted(out.rglob("*")) == before


def test_two_runs_cannot_share_an_output(even, out):
    def intrude(*_):
        with pytest.raises(ArgumentError, match="Another run"):
            tokenloom.quantize(even, out, **NEAREST)

    tokenloom.quantize(even, out, progress=intrude, **NEAREST)
    check_folder(even, out, 0.11)


KILLED = """
import json, os, signal, sys, tokenloom
from tokenloom.quantizer.folder import store
write = store.write_file
def write_then_die(path, chunks):
    write(path, chunks)
    if path.name == "matrix-8":
        os.kill(os.getpid(), signal.SIGKILL)
store.write_file = write_then_die
tokenloom.quantize(*sys.argv[1:3], **json.loads(sys.argv[3]))
"""


@pytest.mark.parametrize(
    "options", [NEAREST, SMALL | {"target_bits": 3.5, "symmetric": False}], ids=["nearest", "gptq"]
)
def test_resumes_after_a_kill(even, out, tmp_path, options):
    killed = subprocess.run([sys.executable, "-c", KILLED, even, out, json.dumps(options)], check=False)
    assert killed.returncode == -signal.SIGKILL
    assert not out.exists()
    torn = Path(f"{out}.tokenloom-partial/kept/.0{UNFINISHED}")  # as a kill in the middle of a file leaves
    torn.touch()
    steps = {}

    def note(task, done, total):
        assert not torn.exists()
        steps.setdefault(task, []).append((done, total))

    assert tokenloom.quantize(even, out, progress=note, **options).resumed == 9
    steps.pop("Measuring the loss", None)
    del steps["Writing"]  # a task's rate is reckoned from its first step, which must come after the finished work
    rounding, gptq = (
        [(done, 14) for done in range(9, 15)],
        {"Resuming": [(0, 1), (1, 1)], "Quantising": [(1, 2), (2, 2)]},
    )
    assert steps == ({"Rounding": rounding} if options == NEAREST else gptq)
    tokenloom.quantize(even, tmp_path / "straight", **options)
    assert contents(out) == contents(tmp_path / "straight")


@pytest.mark.parametrize("change", ["options", "weights"])
def test_other_work_is_neither_resumed_nor_dropped_unasked(copy_of, out, change):
    def interrupt(task, done, total):
        if done == 5:
            raise KeyboardInterrupt

    source = copy_of("llama")
    with pytest.raises(KeyboardInterrupt):
        tokenloom.quantize(source, out, progress=interrupt, **NEAREST)
    if change == "weights":
        path = source / "model.safetensors"
        save_file({name: -value for name, value in load_file(path).items()}, path)
    kept, options = Path(f"{out}.tokenloom-partial/kept"), NEAREST | {"symmetric": change != "options"}
    work = contents(kept)
    with pytest.raises(ArgumentError, match=r"work of a stopped run.*set force"):
        tokenloom.quantize(source, out, **options)
    assert contents(kept) == work
    assert len(work) == 6
    assert tokenloom.quantize(source, out, force=True, **options).resumed == 0
    check_folder(source, out, 0.11)


def test_a_class_of_its_own_is_refused_unless_it_is_to_be_ignored(toy, copy_of, out, tmp_path):
    source = copy_of("llama")
    toys.edit_json(source / "config.json", auto_map={"AutoModelForCausalLM": "modeling_loop.LoopForCausalLM"})
    with pytest.raises(CheckpointError, match="ignore_own_code"):
        tokenloom.quantize(source, out, **SMALL)
    tokenloom.quantize(source, out, ignore_own_code=True, **SMALL)
    tokenloom.quantize(toy("llama"), tmp_path / "stock", **SMALL)
    assert (out / "model.safetensors").read_bytes() == (tmp_path / "stock/model.safetensors").read_bytes()
    assert tokenloom.load(out).info.bits == 4


def test_an_old_model_survives_a_kill_between_the_renames(even, out):
    shutil.copytree(even, f"{out}.tokenloom-partial/replaced")
    with pytest.raises(ArgumentError, match="already exists"):
        tokenloom.quantize(even, out, **NEAREST)
    assert contents(out) == contents(even)


def test_a_full_disk(even, out, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    usage = shutil.disk_usage(even)._replace(free=1000)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda path: usage)
        with pytest.raises(ArgumentError, match=r"needs .* of disk, .* 1.0 kB free"):
            tokenloom.quantize(even, out, **NEAREST)
    assert not os.listdir(out.parent)
    with monkeypatch.context() as patch, pytest.raises(TokenloomError, match=r"no room .* resume"):
        tokenloom.quantize(
            even, out, progress=lambda task, *_: task == "Writing" and patch.setattr(os, "fsync", fail), **NEAREST
        )
    assert not out.exists()
    assert tokenloom.quantize(even, out, **NEAREST).resumed == 14


def test_the_command_without_pytorch(even, out):
    def run(*flags):
        code = "import runpy, sys; sys.modules['torch'] = None; runpy.run_module('tokenloom', run_name='__main__')"
        command = [sys.executable, "-c", code, "quantize", even, "-o", out, *flags]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    refused = run()
    assert (refused.returncode, "GPTQ needs PyTorch" in refused.stderr) == (2, True)
    done = run("--method", "nearest", "--bits", "3", "--asymmetric", "--group-size", "32", "--json")
    assert json.loads(done.stdout).items() >= {"bits": 3, "symmetric": False, "group_size": 32}.items()
    assert "4 bits in groups of 64, symmetric" in run("--method", "nearest", "--force").stdout
