"""Quantising to GGUF: the mixes, the sources, and what goes wrong."""

import json
import shutil
import signal
import subprocess
import sys
import warnings

import gguf
import numpy as np
import pytest
from safetensors.torch import load_file, save_file
from support import adapters, formats, gguf_files, llama_cpp_programs, ollama, toys
from support.hub import stand_in
from support.llama_cpp_programs import needs_llama_cpp
from tokenizers import Tokenizer

import tokenloom
from benchmarks.accuracy import mean_kl
from tokenloom import ArgumentError, CheckpointError
from tokenloom.checkpoint.config import Config
from tokenloom.errors import TokenloomWarning
from tokenloom.quantizer.calibration import Windows
from tokenloom.quantizer.gguf.conversion import Conversion
from tokenloom.quantizer.gguf.metadata import of_output
from tokenloom.quantizer.gguf.mixes import MIXES
from tokenloom.quantizer.gguf.output import GgufOutput
from tokenloom.quantizer.original import read_float_model
from tokenloom.quantizer.settings import _mix

pytestmark = pytest.mark.filterwarnings("ignore:Rows of")
IDS = toys.random_ids(48)
NEAREST = {"method": "nearest", "threads": 1}
SMALL = {"samples": 4, "sample_length": 32, "threads": 1}
NARROW = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8, "num_key_value_heads": 2}


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    toys.write_toy("llama", folder := tmp_path_factory.mktemp("narrow"), **NARROW)
    return folder


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    toys.write_toy("llama", folder := tmp_path_factory.mktemp("wide"), **WIDE)
    state = load_file(path := folder / "model.safetensors")  # a toy's usual weights are chaotic at this width
    save_file({name: each / 4 if each.ndim == 2 else each for name, each in state.items()}, path, {"format": "pt"})
    return folder


def floats_of(folder, path):
    Conversion(read_float_model(folder, None, as_gguf=True)).write(path, lambda *_: None)
    return path


def types_in(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


def logits_of(path, ids=IDS):
    with tokenloom.load(path, precision="exact") as model:
        return model.logits(ids)


@needs_llama_cpp
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", WIDE | {"num_hidden_layers": 17}),
        ("llama3", WIDE | {"num_hidden_layers": 8, "head_dim": 32, "num_key_value_heads": 8, "intermediate_size": 96}),
        ("gpt2", {"n_embd": 256, "n_layer": 8, "n_inner": 256}),
        ("mixtral", WIDE | {"num_local_experts": 8, "sliding_window": None}),
    ],
    ids=["grouped", "tied", "fused", "experts"],
)
def test_each_mix_has_llama_cpps_types(tmp_path, name, changes):
    toys.write_toy(name, tmp_path, **changes)
    source = floats_of(tmp_path, tmp_path / "floats" / "toy.gguf")
    original, importance = read_float_model(source, None, as_gguf=True), llama_cpp_programs.importance(source)
    for mix in MIXES:
        theirs = llama_cpp_programs.planned_types(source, importance, mix)
        output = GgufOutput(original, mix)
        ours = output.entries(output.open_store(tmp_path, output.grids))
        assert {name: entry.type.name for name, entry in ours.items() if len(entry.shape) > 1} == theirs, mix


@pytest.mark.parametrize(("mix", "most"), [("Q2_K", 0.65), ("Q3_K_M", 0.38), ("IQ4_XS", 0.27), ("Q5_K_M", 0.12)])
def test_both_programs_run_a_calibrated_mix(wide, tmp_path, mix, most):
    result = tokenloom.quantize(wide, path := tmp_path / "toy.gguf", type=mix.lower(), **SMALL)
    assert (result.type, result.bytes, result.held_out_tokens) == (mix, path.stat().st_size, 64)
    assert gguf.LlamaFileType(gguf.GGUFReader(path).get_field("general.file_type").contents()).name == f"MOSTLY_{mix}"
    expected, found = toys.oracle_logits(wide, IDS), logits_of(path)
    assert np.linalg.norm(found - expected) < most * np.linalg.norm(expected)
    assert list(tmp_path.iterdir()) == [path]
    if shutil.which("llama-perplexity"):
        ids, theirs = llama_cpp_programs.log_likelihoods(path, "The shuttle passes between the warp. " * 20, 32)
        assert mean_kl(logits_of(path, ids)[16:-1], theirs) < 1e-3


def test_the_reported_loss_is_that_of_the_file_on_unseen_windows(narrow, tmp_path, monkeypatch):
    divide, seen = Windows.divide, []
    monkeypatch.setattr(Windows, "divide", lambda *given: seen.append(divide(*given)) or seen[-1])
    result = tokenloom.quantize(narrow, path := tmp_path / "toy-Q4_0.gguf", effort=1, **SMALL)
    rounding, held_out = (each.tolist() for each in seen[0])
    assert not [window for window in held_out if window in rounding]
    each = [mean_kl(toys.oracle_logits(narrow, ids)[16:], logits_of(path, ids)[16:]) for ids in held_out]
    assert result.mean_kl == pytest.approx(np.mean(each), rel=0.01)


def test_a_float_gguf_file_gives_the_same_as_its_folder(narrow, tmp_path):
    (text := tmp_path / "text.txt").write_text(" ".join(toys.CORPUS * 5))
    for name, source in {"a.gguf": narrow, "b.gguf": floats_of(narrow, tmp_path / "floats.gguf")}.items():
        tokenloom.quantize(source, tmp_path / name, type="IQ4_NL", calibration=text, own_samples=0, **SMALL)
    assert (tmp_path / "a.gguf").read_bytes() == (tmp_path / "b.gguf").read_bytes()


def test_q8_0_is_a_source_and_narrower_types_are_not(narrow, tmp_path):
    tokenloom.quantize(narrow, eight := tmp_path / "Q8_0.gguf", **NEAREST)
    from_floats = tokenloom.quantize(narrow, tmp_path / "a-Q4_0.gguf", **SMALL).path
    from_eight = tokenloom.quantize(eight, tmp_path / "b-Q4_0.gguf", **SMALL).path
    assert types_in(from_eight) == types_in(from_floats)
    expected = toys.oracle_logits(narrow, IDS)
    assert mean_kl(expected, logits_of(from_eight)) < 2 * mean_kl(expected, logits_of(from_floats)) < 0.4
    with pytest.raises(CheckpointError, match=r"already quantised.*floats or Q8_0"):
        tokenloom.quantize(from_eight, tmp_path / "c-Q8_0.gguf")
    with pytest.raises(CheckpointError, match=r"ends in \.gguf"):
        tokenloom.quantize(eight, tmp_path / "folder")


def test_a_narrow_type_on_the_hub_is_refused_before_its_download(narrow, tmp_path):
    tokenloom.quantize(narrow, tmp_path / "served" / "toy-Q4_0.gguf", **NEAREST)
    with stand_in(tmp_path / "served", tmp_path) as hub:
        hub.unwanted = {}
        result = hub.command("quantize", "owner/toy", "-o", "out-Q2_K.gguf")
    assert result.returncode == 2
    assert "add :BF16, :F16 or :Q8_0" in " ".join(result.stderr.split())
    assert (hub.downloads(), (tmp_path / "out-Q2_K.gguf").exists()) == (set(), False)


@pytest.mark.parametrize("shards", [1, 2])
def test_metas_layout_is_a_source(narrow, tmp_path, shards):
    formats.write_meta(narrow, source := tmp_path / "meta" / "7B", shards)
    tokenloom.quantize(source, path := tmp_path / "Q8_0.gguf", **SMALL)
    assert mean_kl(toys.oracle_logits(narrow, IDS), logits_of(path)) < 1e-3
    text = " ".join(toys.CORPUS)
    assert tokenloom.load_tokenizer(path).encode(text) == tokenloom.load_tokenizer(source).encode(text)


@pytest.mark.parametrize(("source", "output"), [("folder", "Q8_0.gguf"), ("gguf", "Q8_0.gguf"), ("folder", "folder")])
@pytest.mark.parametrize("modules", ["all-linear", ["q_proj", "lm_head"]], ids=["all", "head"])
def test_an_adapter_is_merged_first(narrow, tmp_path, source, output, modules):
    expected = adapters.write_adapter(toys.oracle(narrow), adapter := tmp_path / "lora", target_modules=modules)
    source = narrow if source == "folder" else floats_of(narrow, tmp_path / "floats.gguf")
    options = SMALL | ({"bits": 8} if output == "folder" else {})
    tokenloom.quantize(source, tmp_path / output, adapter=adapter, **options)
    unadapted = mean_kl(expected, toys.oracle_logits(narrow, adapters.IDS))
    assert mean_kl(expected, logits_of(tmp_path / output, adapters.IDS)) < min(1e-3, unadapted / 20)


def test_a_target_chooses_among_the_types(wide, tmp_path):
    result = tokenloom.quantize(wide, path := tmp_path / "toy.gguf", target_bits=3.9, **SMALL)
    layers = [each for each in gguf.GGUFReader(path).tensors if each.name[:4] == "blk." and len(each.shape) > 1]
    assert result.bits == pytest.approx(8 * sum(each.n_bytes for each in layers) / sum(e.n_elements for e in layers))
    assert 3.7 < result.bits <= 3.9
    assert len({each.tensor_type for each in layers}) > 1


def test_a_target_that_no_type_reaches_is_refused(narrow, tmp_path):
    with pytest.raises(ArgumentError, match=r"smallest types that fit this model's rows take 4\.5"):
        tokenloom.quantize(narrow, tmp_path / "toy.gguf", target_bits=3, **SMALL)
    assert not list(tmp_path.iterdir())


def test_a_width_that_a_type_cannot_hold_falls_back_aloud(narrow, wide, tmp_path):
    with pytest.warns(TokenloomWarning, match="Rows of 64 or 96 weights.*get Q5_0 for Q4_K"):
        tokenloom.quantize(narrow, path := tmp_path / "narrow.gguf", **NEAREST)
    assert set(types_in(path).values()) == {"F32", "Q5_0", "Q8_0"}
    with warnings.catch_warnings(action="error"):
        assert tokenloom.quantize(wide, tmp_path / "wide.gguf", **NEAREST).type == "Q4_K_M"


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("toy-Q4_0.gguf", {"type": "Q8_0"}, "says Q4_0, and type is Q8_0"),
        ("toy.f16.gguf", {}, "says F16"),
        ("toy-q8.gguf", {}, "says Q8. Name the file after one of"),
        ("toy-fp16.gguf", {}, "says FP16"),
        ("toy-q5km.gguf", {"type": "Q5_K_S"}, "says Q5_K_M"),
        ("toy-Q6_K-or-q8-0.gguf", {}, "says Q6_K and Q8_0"),
        ("toy-IQ2_XS.gguf", {}, "says IQ2_XS"),
        ("toy-q4_k_m.gguf", {"target_bits": 4}, "the name toy-q4_k_m.gguf says Q4_K_M"),
        ("toy.gguf", {"type": "Q4_K_M", "target_bits": 4}, "Give only one"),
        ("toy.gguf", {"type": "Q4"}, "type must be"),
        ("toy.gguf", {"bits": 4}, "bits is for GPTQ folders"),
        ("toy.GGUF", {"group_size": 32}, "group_size is for GPTQ folders"),
        ("toy.gguf", {"symmetric": False}, "symmetric is for GPTQ folders"),
        ("toy", {"type": "Q4_0"}, "End its name in .gguf"),
        ("toy-00001-of-00002.gguf", {}, "one part of a split model"),
        ("toy.gguf", {"method": "nearest", "effort": 1}, "effort is for"),
    ],
)
def test_the_name_and_the_options_must_agree(narrow, tmp_path, name, options, message):
    with pytest.raises(ArgumentError, match=message):
        tokenloom.quantize(narrow, tmp_path / name, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "given", "mix"),
    [("m-q5-k-m", None, "Q5_K_M"), ("m.Q6K", None, "Q6_K"), ("m-q4", "IQ4_XS", "IQ4_XS"), ("qwen3-4b", None, None)],
)
def test_a_name_states_its_type_in_any_spelling(name, given, mix):
    assert _mix(given, f"{name}.gguf") == mix


def test_an_ollama_source_keeps_its_keys_and_says_what_it_loses(tmp_path, monkeypatch):
    toys.write_toy("llama", folder := tmp_path / "toy", **NARROW)
    toys.write_tokenizer(folder, sentencepiece_style=False)

    def edit(writer):
        writer.add_uint64("general.parameter_count", 8_030_261_248)

    gguf_files.write_gguf(folder, blob := tmp_path / "blob.gguf", edit=edit)
    ollama.write_model(tmp_path / "store", model=blob, template="U: {{ .Prompt }} A:")
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "store"))
    with pytest.warns(TokenloomWarning, match="The Modelfile of ollama:toy"):
        tokenloom.quantize("ollama:toy", path := tmp_path / "Q8_0.gguf", **NEAREST)
    assert gguf.GGUFReader(path).get_field("general.parameter_count").contents() == 8_030_261_248


def test_what_the_reader_mends_in_ollamas_tokenizer_is_written(narrow):
    stored = {"general.architecture": "gemma4", "tokenizer.ggml.model": "llama", "tokenizer.ggml.pre": "gemma4"}
    kept = of_output(read_float_model(narrow, None), Config(narrow, stored))
    assert (kept["tokenizer.ggml.model"], kept["tokenizer.ggml.add_space_prefix"]) == ("gemma4", False)


def test_an_adapters_own_tokens_reach_the_file(narrow, tmp_path):
    adapters.write_adapter(toys.oracle(narrow), adapter := tmp_path / "lora")
    tokenizer = Tokenizer.from_file(str(narrow / "tokenizer.json"))
    tokenizer.add_special_tokens(["<|turn|>", "<|done|>"])
    tokenizer.save(str(adapter / "tokenizer.json"))
    config = {"eos_token": "<|done|>", "chat_template": "<|turn|>{{ messages[0].content }}<|done|>"}
    (adapter / "tokenizer_config.json").write_text(json.dumps(config))
    found = []
    for source in (narrow, floats_of(narrow, tmp_path / "floats.gguf")):
        tokenloom.quantize(source, path := tmp_path / "Q8_0.gguf", adapter=adapter, force=True, **NEAREST)
        found.append(tokenloom.load_tokenizer(path).encode([{"role": "user", "content": "Hello"}]))
    assert found[0] == found[1]
    assert {395, 396} < set(found[0])


def test_only_force_replaces_a_file_and_only_a_gguf_file(narrow, tmp_path):
    old = floats_of(narrow, path := tmp_path / "toy.gguf").read_bytes()
    with pytest.raises(ArgumentError, match="already exists"):
        tokenloom.quantize(narrow, path, type="Q8_0", **NEAREST)
    with pytest.raises(ArgumentError, match="which this run reads"):
        tokenloom.quantize(path, path, type="Q8_0", force=True, **NEAREST)
    assert path.read_bytes() == old
    tokenloom.quantize(narrow, path, type="Q8_0", force=True, **NEAREST)
    assert "Q8_0" in types_in(path).values()
    path.write_text("my notes")
    with pytest.raises(ArgumentError, match="not a GGUF file"):
        tokenloom.quantize(narrow, path, force=True, **NEAREST)


KILLED = """
import json, os, signal, sys, tokenloom
def die(task, done, total):
    if task == sys.argv[4] and 2 * done >= total:
        os.kill(os.getpid(), signal.SIGKILL)
tokenloom.quantize(*sys.argv[1:3], **json.loads(sys.argv[3]), progress=die)
"""


@pytest.mark.parametrize("task", ["Weighing outputs", "Quantising", "Writing"])
def test_resumes_after_a_kill(narrow, tmp_path, task):
    options, path = SMALL | {"type": "Q4_0", "effort": 1}, tmp_path / "toy.gguf"
    killed = subprocess.run([sys.executable, "-c", KILLED, narrow, path, json.dumps(options), task], check=False)
    assert killed.returncode == -signal.SIGKILL
    assert not path.exists()
    assert tokenloom.quantize(narrow, path, **options).resumed >= 14 * (task != "Weighing outputs")
    tokenloom.quantize(narrow, straight := tmp_path / "straight.gguf", **options)
    assert path.read_bytes() == straight.read_bytes()
    assert sorted(tmp_path.iterdir()) == [straight, path]
