"""The families with convolutions or Mamba-2 layers, in the forms that are published and that their toys lack."""

import contextlib
import math
import warnings
from dataclasses import replace
from random import Random

import numpy as np
import pytest
import torch
from support import gguf_families, toys
from support.adapters import IDS as ADAPTER_IDS
from support.adapters import write_adapter
from support.format_cases import logits_of
from test_families import CLOSE, IDS, distance, edit_tensors, logits
from test_gguf_families import STORABLE, dropping, setting

import tokenloom
from tokenloom import CheckpointError
from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.gguf import checkpoint_of
from tokenloom.checkpoint.gguf_file import GgufFile, read_gguf_file
from tokenloom.loading.routing import read_native
from tokenloom.loading.sources import resolve
from tokenloom.models import GGUF_FAMILIES, describe

_DENSE = {"num_local_experts": 0, "num_experts_per_tok": 0}
# Each is quick, or else needs --full.
VARIANTS = {
    "granite without experts": ("granite-hybrid", _DENSE | {"mamba_n_groups": 1, "mamba_conv_bias": False}, True),
    "nemotron without experts": (
        "nemotron-h",
        {"layers_block_type": ["full_attention", "mlp", "linear_attention"]},
        True,
    ),
    "granite without mamba": ("granite-hybrid", _DENSE | {"layer_types": ["full_attention"] * 2}, False),
    "nemotron at full width": ("nemotron-h", {"moe_latent_size": None, "norm_topk_prob": False}, False),
    "lfm2 without a routing bias": ("lfm2-moe", {"use_expert_bias": False}, False),
    "plain lfm3": ("lfm3", {"use_sandwich_norm": False, "use_attention_gate": False}, False),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_from_a_folder_and_from_gguf(tmp_path, variant, request):
    name, changes, is_quick = VARIANTS[variant]
    if not is_quick and not request.config.getoption("full"):
        pytest.skip("needs --full")
    toys.write_toy(name, tmp_path, **STORABLE.get(name, {}) | changes)
    expected = logits_of(gguf_families.write(tmp_path, tmp_path / "toy.gguf"), IDS)
    assert distance(logits(tmp_path), expected) < CLOSE
    assert distance(logits(tmp_path / "toy.gguf"), expected) < CLOSE


def test_a_granite_without_rope_needs_no_base(tmp_path):
    toys.write_toy("granite-hybrid", tmp_path, **STORABLE["granite-hybrid"])
    reference = gguf_families.write(tmp_path, tmp_path / "toy.gguf", edit=dropping("granitehybrid.rope.freq_base"))
    assert distance(logits(tmp_path / "toy.gguf"), logits_of(reference, IDS)) < CLOSE


def test_a_model_with_no_attention_keeps_only_states(tmp_path):
    toys.write_toy("granite-hybrid", tmp_path, layer_types=None, use_cache=False)  # transformers has no such cache
    with tokenloom.load(tmp_path, precision="exact", threads=1) as model:
        assert distance(model.logits(IDS), toys.oracle_logits(tmp_path, IDS)) < CLOSE
        first, again = (model.generate(IDS, max_tokens=5, temperature=0, logprobs=0) for _ in range(2))
    assert again.tokens == first.tokens
    assert again.usage.cached_tokens >= len(IDS) - 8


_OWN_CODE = {"AutoModelForCausalLM": "modeling_nemotron_h.NemotronHForCausalLM"}
PUBLISHED = {
    "lfm2": {"layer_types": None, "full_attn_idxs": [1], "block_ff_dim": 140, "intermediate_size": 7}
    | {"rope_parameters": None, "tie_word_embeddings": None, "tie_embedding": True, "use_pos_enc": True},
    "granite-hybrid": {"layer_types": ["mamba", "attention"], "mamba_d_head": "auto"},
    "nemotron-h": {"layers_block_type": None, "hybrid_override_pattern": "M-*E", "auto_map": _OWN_CODE}
    | {"head_dim": None, "attention_head_dim": 32, "time_step_min": 0.5, "time_step_limit": [0.0, math.inf]},
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_config_as_it_is_published(toy, copy_of, name):
    toys.edit_json((folder := copy_of(name)) / "config.json", **PUBLISHED[name])
    (folder / "modeling_nemotron_h.py").touch()
    assert np.array_equal(logits(folder), logits(toy(name)))


@pytest.mark.parametrize("name", ["lfm2-moe", "lfm3", "granite-hybrid", "nemotron-h"])
def test_the_names_that_transformers_has_in_memory(toy, copy_of, name):
    stored = toys.oracle(toy(name)).state_dict()
    unused = {"mtp.layers.0.enorm.weight": torch.ones(2)} if name == "nemotron-h" else {}
    edit_tensors(folder := copy_of(name), lambda _: stored | unused)
    assert np.array_equal(logits(folder), logits(toy(name)))


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("lfm3", ["in_proj", "out_proj", "g_proj", "q_proj", "w1"]),
        ("granite-hybrid", ["in_proj", "k_proj", "input_linear", "output_linear"]),
        ("nemotron-h", ["in_proj", "v_proj", "fc1_latent_proj", "fc2_latent_proj", "1.mixer.up_proj"]),
    ],
)
def test_an_adapter(toy, tmp_path, name, targets):
    with warnings.catch_warnings(action="ignore"):
        expected = write_adapter(toys.oracle(toy(name)), tmp_path, target_modules=targets)
    assert distance(logits(toy(name), ADAPTER_IDS, adapter=tmp_path), expected) < CLOSE


@pytest.mark.parametrize("name", ["lfm3", "nemotron-h"])
def test_info_counts_every_parameter(toy, name):
    with tokenloom.load(toy(name), threads=1) as model:
        oracle = toys.oracle(toy(name))
        biases = [buffer for key, buffer in oracle.named_buffers() if key.endswith("_bias")]
        assert model.info.parameters == sum(each.numel() for each in [*oracle.parameters(), *biases])


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("lfm2", {"conv_L_cache": 1}, "conv_L_cache is 1, which is not implemented"),
        ("lfm2", {"layer_types": ["conv", "sliding_attention", "conv"]}, "layer_types has 'sliding_attention'"),
        ("lfm2", {"conv_bias": False}, r"in_proj\.bias' is not zero"),
        ("lfm2", {"tie_embedding": False}, r"no tensor 'lm_head\.weight'"),
        ("lfm3", {"rope_parameters": {"rope_theta": 5.0}}, "rope_parameters .* an object with sliding_attention"),
        ("granite-hybrid", {"hidden_act": "gelu"}, "hidden_act is 'gelu', which is not implemented"),
        ("granite-hybrid", {"mamba_n_groups": 3}, "equal groups"),
        ("granite-hybrid", {"time_step_limit": [2, 1]}, "time_step_limit is .* the least time step"),
        ("granite-hybrid", {"time_step_limit": 1}, "time_step_limit is 1, but must be a list of 2"),
        ("nemotron-h", {"sliding_window": 8}, "sliding_window is 8, which is not implemented"),
        ("nemotron-h", {"layers_block_type": None}, "layers_block_type is missing"),
        ("nemotron-h", {"layers_block_type": None, "hybrid_override_pattern": "M?"}, r"has '\?'"),
        ("nemotron-h", {"num_experts_per_tok": 9}, "at most the number of experts, 8"),
    ],
)
def test_a_config_is_refused_by_name(copy_of, name, changes, message):
    toys.edit_json((folder := copy_of(name)) / "config.json", **changes)
    with pytest.raises(CheckpointError, match=message):
        read_native(resolve(folder))


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("lfm2", dropping("lfm2.rope.freq_base"), "freq_base is missing"),
        ("lfm2", setting("lfm2.attention.sliding_window", 30), "sliding_window is 30"),
        ("lfm2", setting("lfm2.attention.head_count_kv", [1, 2, 0]), "the same in every layer in which it is not 0"),
        ("lfm3", lambda writer: writer.tensors[0].pop("rope_freqs.weight"), "no tensor 'rope_freqs"),
        ("lfm3", setting("lfm3.attention.sliding_window_pattern", 2), "a flag for each layer"),
        ("granite-hybrid", setting("granitehybrid.ssm.dt_b_c_rms", True), "dt_b_c_rms is True"),
        ("granite-hybrid", setting("granitehybrid.ssm.inner_size", 130), "a multiple of the 8 heads"),
    ],
)
def test_gguf_metadata_is_refused_by_name(copy_of, tmp_path, name, edit, message):
    gguf_families.write(copy_of(name), tmp_path / "toy.gguf", edit=edit)
    with pytest.raises(CheckpointError, match=message):
        read_native(resolve(tmp_path / "toy.gguf"))


ODD_VALUES = [None, 0, -1, 3, 2**31 - 1, 0.5, math.nan, True, "x", [], [1], [[], None, {}], {"x": 1}]


DAMAGED = ["lfm2", "lfm2-moe", "lfm3", "granite-hybrid", "nemotron-h", "deepseek-v3"]
DAMAGED_IN_FULL = ["ministral3", "granite-moe", "glm4-moe", "minimax-m2", "glm4-moe-lite"]


@pytest.mark.parametrize("name", DAMAGED + DAMAGED_IN_FULL)
def test_damaged_fields_and_shapes_raise_nothing_but_a_refusal(copy_of, name, request):
    if name in DAMAGED_IN_FULL and not request.config.getoption("full"):
        pytest.skip("needs --full")

    def describe_folder(field, value):
        describe(Config(folder, whole.config.values | {field: value}), whole.weights.anew())

    def describe_gguf(keys, tensors):
        found = checkpoint_of(
            GgufFile(Config(folder, file.metadata.values | keys), file.tensors | tensors), GGUF_FAMILIES
        )
        describe(found.config, found.weights)

    whole = read_native(resolve(folder := copy_of(name)))[0]
    gguf_families.write(folder, folder / "toy.gguf")
    file = read_gguf_file(folder / "toy.gguf")
    keys = [key for key in file.metadata.values if not key.startswith(("general.", "tokenizer."))]
    cases = [(describe_folder, field, value) for field in whole.config.values for value in ODD_VALUES]
    cases += [(describe_gguf, {key: value}, {}) for key in keys for value in ODD_VALUES]
    for stored, tensor in file.tensors.items():
        shapes = (size := math.prod(tensor.shape),), (1, size), (size, 1, 1), tensor.shape[::-1]
        cases += [(describe_gguf, {}, {stored: replace(tensor, shape=shape)}) for shape in shapes]
    for attempt, *changes in cases if request.config.getoption("full") else Random(0).sample(cases, 60):
        with contextlib.suppress(CheckpointError):
            attempt(*changes)
