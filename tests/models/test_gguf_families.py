"""Each family from GGUF against transformers: from our own writer, and from llama.cpp's converter."""

import functools
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
import tokenizers
from support import gguf_families, gguf_files, llama_cpp_converter, toys, vocabularies
from support.format_cases import logits_of
from support.gguf_families import STORABLE

import tokenloom
from tokenloom import CheckpointError
from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.gguf_file import GgufFile
from tokenloom.checkpoint.gguf_metadata import Metadata
from tokenloom.checkpoint.layout import find_layout
from tokenloom.loading.routing import read_native
from tokenloom.loading.sources import resolve
from tokenloom.models import FAMILIES

LLAMA_CPP = os.environ.get("LLAMA_CPP")
needs_llama_cpp = pytest.mark.skipif(not LLAMA_CPP, reason="LLAMA_CPP does not name llama.cpp's source folder")

IDS = toys.random_ids(3 * toys.WINDOW)
IN_GGUF = [name for name, (model_type, _, _) in toys.FAMILY_TOYS.items() if FAMILIES[model_type].gguf]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @functools.cache
    def write(name):
        toys.write_toy(name, folder := tmp_path_factory.mktemp(name), **STORABLE.get(name, {}))
        return folder

    return write


def assert_matches(path, expected, ids=IDS, **options):
    with tokenloom.load(path, precision="exact", **options) as model:
        np.testing.assert_allclose(model.logits(ids), expected, atol=1e-3)


@pytest.mark.parametrize("name", IN_GGUF)
def test_every_family(folder_of, tmp_path, name):
    reference = gguf_families.write(folder_of(name), tmp_path / "toy.gguf")
    assert_matches(tmp_path / "toy.gguf", logits_of(reference, IDS))


@pytest.mark.parametrize(
    ("name", "kind", "fused"),
    [
        ("mixtral", "Q4_0", True),
        ("qwen2", "Q5_1", True),
        ("qwen3-moe", "IQ4_NL", False),
        ("gpt-oss", "MXFP4", False),
        ("gemma4", "Q8_0", True),
        ("gemma4-moe", "Q8_0", True),
        ("qwen3.5-moe", "Q4_1", True),
        ("qwen4-moe", "Q5_1", True),
        ("qwen4-moe", "IQ4_NL", False),
        ("qwen4-moe", "BF16", False),
        ("nemotron-h", "Q8_0", True),
        ("deepseek-v3", "Q5_0", False),
        ("deepseek-v3", "Q8_0", True),
    ],
)
def test_quantised_blocks_stacked_and_fused(folder_of, tmp_path, name, kind, fused):
    reference = gguf_families.write(folder_of(name), tmp_path / "toy.gguf", kind, fused=fused)
    assert_matches(tmp_path / "toy.gguf", logits_of(reference, IDS))


def test_a_larger_context_takes_phi3s_long_factors(folder_of, tmp_path):
    reference, ids = gguf_families.write(folder_of("phi3"), tmp_path / "toy.gguf"), toys.random_ids(701)
    assert_matches(tmp_path / "toy.gguf", logits_of(reference, ids), ids, context_length=800)


@pytest.mark.parametrize(("name", "layers"), [("gemma2", 46), ("gemma3", 62)])
def test_gemma_27b_has_another_query_scale(tmp_path, name, layers):
    changes = {"num_hidden_layers": layers, "layer_types": None, "query_pre_attn_scalar": 64 // 4}
    toys.write_toy(name, tmp_path, **changes)
    reference = gguf_families.write(tmp_path, tmp_path / "toy.gguf")
    assert_matches(tmp_path / "toy.gguf", logits_of(reference, IDS[:8]), IDS[:8])


def setting(key, value):
    return lambda writer: writer.kv_data[0].update({key: gguf.GGUFValue(value, gguf.GGUFValueType.get_type(value))})


def dropping(key):
    return lambda writer: writer.kv_data[0].pop(key)


def tensor(name, *shape):
    def edit(writer):
        writer.tensors[0].pop(name, None)
        writer.add_tensor(name, np.full(shape, 2, np.float32))

    return edit


# A field of a YaRN config, and a value. The first is DeepSeek-R1-0528-Qwen3-8B's, which transformers ignores.
YARN_FACTORS = [("attn_factor", 0.8782488562869419), ("attn_factor", 1.0), ("attention_factor", 1.25)]


def with_yarn_factor(source, folder, field, value):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    rope = json.loads((folder / "config.json").read_text())["rope_parameters"]
    toys.edit_json(folder / "config.json", rope_parameters=rope | {field: value})
    return folder


@pytest.mark.parametrize(("field", "value"), YARN_FACTORS)
def test_yarns_gain_is_the_folders(folder_of, tmp_path, field, value):
    folder, path = with_yarn_factor(folder_of("qwen3"), tmp_path, field, value), tmp_path / "toy.gguf"
    reference = gguf_families.write(folder, path, edit=setting("qwen3.rope.scaling.yarn_attn_factor", value))
    assert read_native(resolve(path))[1].layers[0].mixer.rotary.gain == pytest.approx(
        1.25 if value > 1 else 1.1386, abs=1e-4
    )
    assert_matches(path, logits_of(reference, IDS))


@pytest.mark.parametrize(("base", "window"), [(1e4, 4096), (1e6, None)])
def test_only_the_first_mistral_has_a_window(tmp_path, base, window):
    sizes = {"embedding_length": 4096, "feed_forward_length": 14336, "block_count": 32, "context_length": 32768}
    sizes |= {"attention.head_count": 32, "attention.layer_norm_rms_epsilon": 1e-5, "rope.freq_base": base}
    file = GgufFile(Config(tmp_path, {f"llama.{key}": value for key, value in sizes.items()}), {})
    assert FAMILIES["llama"].gguf_config(Metadata(file, "llama"))["sliding_window"] == window


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("qwen3", setting("qwen3.attention.causal", False), r"qwen3\.attention\.causal is False"),
        ("qwen3", setting("qwen3.rope.scaling.yarn_log_multiplier", 1.0), "yarn_log_multiplier is 1"),
        ("qwen3", setting("prism.hadamard.version", 1), r"prism\.hadamard\.version is 1"),
        ("qwen3", tensor("blk.0.attn_qkv.weight", 256, 64), "and so does another tensor"),
        ("qwen3", tensor("blk.0.attn_qkv.weight", 8, 64), "no joining of the matrices"),
        ("mixtral", setting("llama.expert_gating_func", 2), "expert_gating_func is 2"),
        ("mixtral", setting("llama.expert_weights_scale", 2.5), r"expert_weights_scale is 2\.5"),
        ("mixtral", tensor("blk.0.ffn_up_exps.shift", 4), r"such as 'blk\.0\.ffn_up_exps\.shift'"),
        ("mixtral", tensor("blk.0.ffn_up_exps.weight", 5000, 1, 1), "no stack of up to"),
        ("glm4-moe", setting("glm4moe.expert_gating_func", 1), "expert_gating_func is 1, but must be sigmoid"),
        ("glm4-moe", dropping("glm4moe.expert_group_used_count"), "expert_group_used_count is missing"),
        ("deepseek-v3", lambda writer: writer.tensors[0].pop("blk.1.exp_probs_b.bias"), "DeepSeek-V3 and not V2"),
        ("deepseek-v3", setting("deepseek2.attention.temperature_scale", 0.1), r"temperature_scale is 0\.1"),
        ("qwen4-moe", setting("qwen4exp.attention.compress_ratios", [0, 0]), "compress_ratios is"),
        ("qwen4-moe", setting("qwen4exp.ple.layers", [0, 1]), r"ple\.layers is"),
        ("qwen4-moe", setting("qwen4exp.ple.head_offsets", [0, 1]), "hash that does not fit"),
        ("qwen4-moe", dropping("qwen4exp.ple.eos_token_id"), "eos_token_id is missing"),
        ("qwen4-moe", lambda writer: writer.tensors[0].pop("per_layer_token_embd.weight"), "no tensor 'ngram_embed"),
        ("granite", dropping("granite.attention.scale"), r"attention\.scale is missing"),
        ("minimax-m2", dropping("minimax-m2.rope.dimension_count"), "dimension_count is missing"),
        ("gemma4", setting("gemma4.attention.head_count_kv", [2, 1, 2, 2, 2]), "the same in layers of the same kind"),
        ("gemma4", setting("gemma4.feed_forward_length", [96]), "one for each layer"),
        ("gemma3", lambda writer: writer.kv_data[0].pop("gemma3.rope.freq_base"), "freq_base is missing"),
        ("gemma4", setting("gemma4.block_count", 2**30), "block_count is"),
        ("gemma4", tensor("rope_freqs.weight", 32), "must be ones and then"),
        ("phi3", lambda writer: writer.tensors[0].pop("rope_factors_short.weight"), "no vector 'rope_factors_short"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(folder_of, tmp_path, name, edit, message):
    gguf_families.write(folder_of(name), tmp_path / "toy.gguf", edit=edit)
    with pytest.raises(CheckpointError, match=message):
        tokenloom.load(tmp_path / "toy.gguf")


@pytest.mark.backends("native", "torch")
def test_each_expert_takes_its_own_scale(folder_of, tmp_path):
    scales = np.float32([3, 0.5, -2, 1])

    def edit(writer):
        for name in ("up", "down"):
            writer.add_tensor(f"blk.0.ffn_{name}_exps.scale", scales)

    reference = gguf_families.write(folder_of("mixtral"), tmp_path / "toy.gguf", edit=edit)
    unscaled, experts = logits_of(reference, IDS), reference.model.layers[0].mlp.experts
    for stack in (experts.gate_up_proj.data.chunk(2, dim=1)[1], experts.down_proj.data):
        stack *= stack.new_tensor(scales)[:, None, None]
    expected = logits_of(reference, IDS)
    assert np.abs(unscaled - expected).max() > 0.01
    assert_matches(tmp_path / "toy.gguf", expected)


@pytest.mark.parametrize(("experts", "groups"), [(256, (8, 4)), (384, (1, 1))], ids=["DeepSeek-R1", "Kimi-K2"])
def test_the_groups_of_files_that_do_not_give_them(tmp_path, experts, groups):
    sizes = {"block_count": 61, "context_length": 163840, "embedding_length": 7168, "rope.dimension_count": 64}
    sizes |= {"expert_count": experts, "expert_used_count": 8, "expert_feed_forward_length": 2048}
    sizes["rope.freq_base"] = 1e4
    lengths = {"head_count": 128, "kv_lora_rank": 512, "key_length": 192, "value_length": 128}
    sizes |= {f"attention.{name}": value for name, value in (lengths | {"layer_norm_rms_epsilon": 1e-6}).items()}
    keys = Config(tmp_path, {f"deepseek2.{key}": value for key, value in sizes.items()})
    config = FAMILIES["deepseek_v3"].gguf_config(
        Metadata(GgufFile(keys, {"blk.3.exp_probs_b.bias": None}), "deepseek2")
    )
    assert (config["n_group"], config["topk_group"]) == groups
    assert (config["qk_nope_head_dim"], config["v_head_dim"]) == (128, 128)


def test_a_granite_4_without_mamba_layers_keeps_the_hybrids_keys(folder_of, tmp_path):
    keys = {"attention.head_count_kv": [2, 2], "rope.scaling.finetuned": True, "ssm.conv_kernel": 4}
    keys |= {"ssm.inner_size": 128, "expert_count": 0, "expert_shared_feed_forward_length": 96}
    edits = [setting(f"granite.{key}", value) for key, value in keys.items()]
    path = tmp_path / "toy.gguf"
    reference = gguf_families.write(folder_of("granite"), path, edit=lambda writer: [each(writer) for each in edits])
    assert_matches(path, logits_of(reference, IDS))


def test_gemma4s_tokenizer(tmp_path):
    toys.write_tokenizer(tmp_path, sentencepiece_style=True)
    stored = json.loads((tmp_path / "tokenizer.json").read_text())
    reference = tokenizers.Tokenizer.from_str(json.dumps(stored))
    reference.normalizer, reference.pre_tokenizer = tokenizers.normalizers.Replace(" ", "▁"), None
    writer = gguf.GGUFWriter(tmp_path / "v.gguf", "gemma4")
    writer.add_tokenizer_model("gemma4")
    writer.add_token_list([reference.id_to_token(id) for id in range(reference.get_vocab_size())])
    writer.add_token_merges([" ".join(pair) for pair in stored["model"]["merges"]])
    writer.add_bos_token_id(1)
    writer.add_add_bos_token(False)
    gguf_files.finish(writer)
    tokenizer = tokenloom.load_tokenizer(tmp_path / "v.gguf")
    for text in [*vocabularies.TEXT, "  the\n\n weft\t織機 🧵\n"]:
        assert tokenizer.encode(text) == reference.encode(text).ids
        assert tokenizer.decode(reference.encode(text).ids[1:]) == text


@needs_llama_cpp
@pytest.mark.parametrize("name", ["gemma-4", "qwen2", "qwen35", "phi-3"])
def test_llama_cpps_vocabularies(name):
    path, between = Path(LLAMA_CPP, "models", f"ggml-vocab-{name}.gguf"), "\n__ggml_vocab_test__\n"
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(between).split(between)
    stored = [list(map(int, line.split())) for line in path.with_suffix(".gguf.out").read_text().splitlines()]
    tokenizer = tokenloom.load_tokenizer(path)
    assert [tokenizer.encode(text, add_special_tokens=False) for text in texts] == stored


def _convertible(name, source, folder):
    """The command line for a copy that has what a published checkpoint has."""
    shutil.copytree(source, folder)
    toys.write_tokenizer(folder, sentencepiece_style=name.startswith(("gemma4", "mis", "mix")))
    toys.edit_json(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    if name in ("gemma2", "gemma3", "phi3"):
        (folder / "tokenizer.json").unlink()
        vocabularies.write_sentencepiece(folder / "tokenizer.model", toys.VOCAB_SIZE)
    if name == "granite-hybrid":  # it knows only the names from before Transformers 5
        toys.edit_json(folder / "config.json", layer_types=["mamba", "attention"])
    if name == "qwen4-moe":  # as published. Transformers renames the second kind, which the converter then misses
        toys.edit_json(folder / "config.json", model_type=None, layer_types=["linear_attention", "full_attention"])
    if name == "gpt-neox":  # the converter needs rotary_pct, which Transformers 5 removes from a config that it knows
        toys.edit_json(folder / "config.json", model_type=None, rotary_pct=toys.FAMILY_TOYS[name][1]["rotary_pct"])
    return [str(folder), "--outtype", "f32", *["--no-mtp"] * name.startswith(("qwen3.5", "qwen3-next", "qwen4"))]


@pytest.fixture(scope="module")
def converted(folder_of, tmp_path_factory):
    """The folder of the files, and what went wrong."""
    root, commands = tmp_path_factory.mktemp("converted"), []
    for name in IN_GGUF:
        command = _convertible(name, folder_of(name), root / name)
        commands.append([*command, "--outfile", f"{root}/{name}.gguf"])
        fusions = ["--fuse-qkv", *["--fuse-gate-up-exps"] * (name == "qwen3.5-moe")]
        commands.append([*command, "--outfile", f"{root}/{name}-fused.gguf", *fusions])
    for index, factor in enumerate(YARN_FACTORS):
        folder = with_yarn_factor(folder_of("qwen3"), root / f"yarn{index}", *factor)
        commands.append([*_convertible("qwen3", folder, root / f"copy{index}"), "--outfile", f"{folder}.gguf"])
    head = _convertible("qwen3", folder_of("qwen3"), root / "beside")
    commands += [
        [*head, "--outfile", f"{root}/beside/a.gguf", "--vocab-only"],
        [*head, "--outfile", f"{root}/beside/b.gguf"],
    ]
    command = [sys.executable, "-B", llama_cpp_converter.__file__, LLAMA_CPP, json.dumps(commands)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert not result.returncode, result.stderr
    return root, result.stdout


@needs_llama_cpp
@pytest.mark.parametrize("name", IN_GGUF)
def test_the_same_model_through_llama_cpps_converter(folder_of, converted, name):
    root, failures = converted
    expected = toys.oracle_logits(folder_of(name), IDS)
    for path in (root / f"{name}.gguf", root / f"{name}-fused.gguf"):
        assert path.exists(), failures
        assert_matches(path, expected)


@needs_llama_cpp
@pytest.mark.parametrize("index", range(len(YARN_FACTORS)))
def test_yarns_gain_through_llama_cpps_converter(converted, index):
    folder = converted[0] / f"yarn{index}"
    assert_matches(folder.with_suffix(".gguf"), toys.oracle_logits(folder, IDS))


@needs_llama_cpp
def test_a_vocabulary_from_llama_cpps_converter_is_no_model(converted):
    assert find_layout(converted[0] / "beside", ["a.gguf", "b.gguf"]).files == ["b.gguf"]
