"""Every format against transformers on the same weights, and with the same bits however it is run."""

import json
import subprocess
import sys

import pytest
from safetensors import safe_open
from support import format_cases
from support.format_cases import CASES, IDS, assert_matches, case
from support.native import assert_same_bits

import tokenloom
from tokenloom import _native

NATIVE_ISAS = [name for name, runs in _native.instruction_sets().items() if runs]


@pytest.mark.backends("native", "torch")
@pytest.mark.parametrize("name", CASES)
def test_logits_match_transformers(name):
    assert_matches(case(name).load, case(name).expected)


@pytest.mark.parametrize(
    ("name", "precision"),
    [(name, "fast") for name in CASES]
    + [(name, "exact") for name in ("v2-head", "bare-3", "float-zeros", "compressed-4-zeros", "gguf-split", "gguf-k")],
)
def test_same_bits(name, precision, monkeypatch, tmp_path):
    prompts, options = [IDS[:n] for n in (21, 1, 5, 40)], {"max_tokens": 3, "logprobs": 2, "ignore_eos": True}
    monkeypatch.setenv("TOKENLOOM_ISA", "portable")
    model = case(name).load(precision=precision, threads=1)
    alone = [model.generate(prompt, seed=i, **options).tokens for i, prompt in enumerate(prompts)]
    expected = model.logits(IDS)

    monkeypatch.setenv("TOKENLOOM_CACHE", str(tmp_path))
    for index, isa in enumerate(reversed(NATIVE_ISAS)):
        monkeypatch.setenv("TOKENLOOM_ISA", isa)
        monkeypatch.setenv("TOKENLOOM_WEIGHTS", "memory" if index % 2 else "file")
        with case(name).load(precision=precision, threads=1 if index else 3) as model:
            assert model.info.kernels == isa
            assert [c.tokens for c in model.generate_many(prompts, seed=0, **options)] == alone
            assert_same_bits(model.logits(IDS), expected)


@pytest.mark.parametrize(
    "name",
    [
        *("v2-head", "float-zeros", "awq-early", "compressed-4-zeros", "meta-sharded", "pytorch-views", "gguf-k"),
        *("mlx", "bitsandbytes-4", "bitsandbytes-8", "fp8-blocks", "compressed-w8a8", "compressed-floats"),
    ],
)
def test_reading_a_few_rows_at_a_time_changes_nothing(name, monkeypatch):
    expected = case(name).load(threads=1).logits(IDS)
    monkeypatch.setattr("tokenloom.checkpoint.matrix._CHUNK_WEIGHTS", 1)
    assert_same_bits(case(name).load(threads=1).logits(IDS), expected)


@pytest.mark.parametrize(
    ("name", "bits", "group_size"),
    [
        ("autogptq-3", 3, 128),  # most layers have one group
        ("bare-2", 2, 64),
        ("triton-pt", 4, -1),
        ("groups-of-24", 3, 24),
        ("awq", 4, 64),
        ("compressed-8-channel", 8, -1),
        ("compressed-floats", 4, 16),
        ("fp8-blocks", 8, 32),
        ("bitsandbytes-8", 8, -1),
        ("meta-llama3", 16, None),
    ],
)
def test_info_has_the_files_own_format(name, bits, group_size):
    info = case(name).load().info
    assert (info.bits, info.group_size) == (bits, group_size)


def test_rounding_options_must_agree_with_a_quantised_file():
    assert case("awq").load(bits=4, group_size=64).info.bits == 4
    for options in ({"bits": 8}, {"group_size": 32}):
        with pytest.raises(tokenloom.ArgumentError, match="already quantised with"):
            case("awq").load(**options)


@pytest.mark.parametrize(("name", "model"), [("gguf-nine-heads", "nine-heads"), ("pytorch", "bloom")])
def test_float_formats_round_as_safetensors_do(name, model):
    expected = tokenloom.load(format_cases.source(model), bits=4).logits(IDS)
    assert_same_bits(case(name).load(bits=4).logits(IDS), expected)


def test_loading_imports_no_more_than_it_needs():
    script = """
import sys, tokenloom
for folder in sys.argv[1:]:
    tokenloom.load(folder).generate("Hello", max_tokens=2)
    print(*sorted({"numpy", "torch", "gguf", "huggingface_hub", "safetensors"} & set(sys.modules)), end=";")
"""
    names = ["gguf-split", "gguf-k", "gguf-bloom", "pytorch", "awq-early", "meta-sharded"]
    command = [sys.executable, "-c", script, *(case(name).folder for name in names)]
    assert subprocess.check_output(command, text=True) == ";;;;numpy;numpy;"


@pytest.mark.backends("native", "torch")
@pytest.mark.parametrize("index", range(23))
def test_outside_checkpoints(shared, index):
    root = shared / "checkpoints"
    entry = json.loads((root / "cases.json").read_text())[index]
    folder, weights = root / entry["model"], root / entry["weights"] if "weights" in entry else None
    with safe_open(root / entry["expected"], "np") as stored:
        text, ids, expected = stored.metadata()["text"], stored.get_tensor("input_ids"), stored.get_tensor("logits")

    def load(**options):
        return tokenloom.load(folder, weights_file=weights, **options)

    assert_matches(load, expected, ids.tolist())
    assert load().encode(text) == tokenloom.load_tokenizer(folder).encode(text) == ids.tolist()
