"""Each family written as GGUF, and then run by Tokenloom and by llama.cpp, against transformers."""

import numpy as np
import pytest
from support import llama_cpp_programs, toys
from support.gguf_families import STORABLE
from support.llama_cpp_programs import needs_llama_cpp

import tokenloom
from benchmarks.accuracy import mean_kl
from tokenloom import CheckpointError
from tokenloom.quantizer.gguf.conversion import Conversion
from tokenloom.quantizer.original import read_float_model

IDS = toys.random_ids(3 * toys.WINDOW)
NAMES = [*(name for name in toys.FAMILY_TOYS if not name.startswith("qwen4")), "llama", "llama3", "gpt2", "bloom"]
WIDE = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
# No published model has what these leave out, and llama.cpp does not run it.
RUNNABLE = {
    **dict.fromkeys(["llama", "llama3"], WIDE),
    "gpt2": {"n_embd": 64, "n_head": 4},
    "deepseek-v3": {"attention_bias": False, "rms_norm_eps": 1e-6},
    "glm4-moe-lite": {"rms_norm_eps": 1e-6},
    "qwen3-next": {"linear_key_head_dim": 32},
    "nemotron-h": {
        "layers_block_type": ["linear_attention", "moe", "full_attention"],
        "use_bias": False,
        "mlp_bias": False,
    },
    "granite-hybrid": {"mamba_proj_bias": False},
    "smollm3": {"num_hidden_layers": 4, "no_rope_layer_interval": 4},
    "phi3": {"sliding_window": None},
    "gpt-oss": {"rope_parameters": toys.FAMILY_TOYS["qwen3"][1]["rope_parameters"]},
}
TEXT = "The quick brown fox jumps over the lazy dog, 12 times. Hello world! " * 20


def converted(folder):
    conversion = Conversion(read_float_model(folder, None, as_gguf=True))
    conversion.write(path := folder / "floats" / "toy.gguf", lambda *_: None)
    conversion.read(path)
    return path


@pytest.mark.parametrize("name", NAMES)
def test_unquantised_it_is_the_same_model(tmp_path, name):
    toys.write_toy(name, tmp_path, **STORABLE.get(name, {}))
    with tokenloom.load(converted(tmp_path), precision="exact") as model:
        np.testing.assert_allclose(model.logits(IDS), toys.oracle_logits(tmp_path, IDS), atol=1e-3)


@needs_llama_cpp
@pytest.mark.parametrize("name", [name for name in NAMES if name != "lfm3"])  # which is newer than those programs
def test_llama_cpp_runs_it(tmp_path, name):
    toys.write_toy(name, folder := tmp_path / "toy", **STORABLE.get(name, {}) | RUNNABLE.get(name, {}))
    tokenloom.quantize(folder, path := tmp_path / "toy-Q8_0.gguf", samples=2, sample_length=32, threads=1)
    ids, floats = llama_cpp_programs.log_likelihoods(converted(folder), TEXT, 64)
    expected = toys.oracle_logits(folder, ids)[32:-1]
    assert ids == tokenloom.load_tokenizer(folder).encode(TEXT)[:64]
    assert mean_kl(expected, floats) < 1e-3
    ours = tokenloom.load(path, precision="exact").logits(ids)[32:-1]
    for found in (ours, llama_cpp_programs.log_likelihoods(path, TEXT, 64)[1]):
        assert np.median([mean_kl(*rows) for rows in zip(expected[:, None], found[:, None], strict=True)]) < 0.02


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("qwen2", "cannot hold this model.*sliding_window"),
        ("gemma2", r"cannot hold this model.*layers\.0\.mixer\.scale"),
        ("qwen3-next", "cannot hold this model"),
        ("llama-linear-biases", r"cannot hold this model.*mlp\.activation"),
        ("bloom-late-residual", "cannot hold this model.*residual_after_norm"),
        ("qwen4", "llama.cpp does not run"),
        ("qwen4-moe", "convert_hf_to_gguf"),
        ("llama", "multiple of 32 weights, and this model's have 72"),
    ],
)
def test_what_gguf_cannot_hold_is_refused(toy, tmp_path, name, message):
    with pytest.raises(CheckpointError, match=message):
        tokenloom.quantize(toy(name), tmp_path / "out.gguf", method="nearest")
    assert not list(tmp_path.iterdir())
