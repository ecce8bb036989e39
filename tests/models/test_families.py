"""Each family against transformers, in each layout that its checkpoints come in."""

import json
import subprocess
import sys
import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import byte_folders, formats, toys
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

import tokenloom
from tokenloom.checkpoint.config import Config
from tokenloom.loading import routing
from tokenloom.loading.routing import read_native
from tokenloom.loading.sources import resolve
from tokenloom.models.architecture import MoeBlock
from tokenloom.models.inventory import Inventory
from tokenloom.models.rope_config import read_rotary

IDS = toys.random_ids(3 * toys.WINDOW + 7)
CLOSE = 1e-3
every_family = pytest.mark.parametrize("name", toys.FAMILY_TOYS)
pytestmark = pytest.mark.filterwarnings("error:.*runs through transformers")


def logits(folder, ids=IDS, precision="exact", **options):
    with tokenloom.load(folder, precision=precision, backend="native", threads=1, **options) as model:
        return model.logits(ids)


def expected(model, ids=IDS):
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].numpy()


def distance(ours, theirs):
    return np.abs(ours - theirs).max()


def edit_tensors(folder, change):
    tensors = change(load_file(folder / "model.safetensors"))
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")


@every_family
def test_it_matches_transformers(toy, name):
    wanted = toys.oracle_logits(toy(name), IDS)
    assert distance(logits(toy(name)), wanted) < CLOSE
    errors = np.abs(logits(toy(name), precision="fast") - wanted).max(axis=1)
    assert np.quantile(errors, 0.9) < 0.08  # a close call between two experts may go the other way


@every_family
@pytest.mark.parametrize("packing", ["gptq", "awq"])
def test_quantised_checkpoints(toy, tmp_path, name, packing):
    if packing == "gptq":
        style = "autogptq" if name == "gpt-oss" else "gptqmodel"
        model = formats.write_gptq(toy(name), tmp_path, style=style, group_size=16, act_order=True)
    else:
        model = formats.write_awq(toy(name), tmp_path)
    assert distance(logits(tmp_path), expected(model)) < CLOSE


def test_gptqmodels_own_split_of_gpt_oss_is_refused(toy, tmp_path):
    formats.write_gptq(toy("gpt-oss"), tmp_path, style="gptqmodel", group_size=16)
    with pytest.raises(tokenloom.CheckpointError, match="written by GPTQModel"):
        tokenloom.load(tmp_path)


def test_a_processors_template_is_the_last_resort(copy_of):
    folder = copy_of("gpt2")
    (folder / "chat_template.json").write_text('{"chat_template": "{{ messages[0].content }}!"}')
    tokenizer = tokenloom.load_tokenizer(folder)
    assert tokenizer.encode([{"role": "user", "content": "Hi"}]) == tokenizer.encode("Hi!")


def test_a_tokenizer_that_is_only_tekken_is_refused_by_name(copy_of):
    folder = copy_of("mistral")
    (folder / "tokenizer.json").rename(folder / "tekken.json")
    with pytest.raises(tokenloom.CheckpointError, match=r"only as tekken\.json"):
        tokenloom.load(folder)


def test_gemma_4s_per_layer_table_is_held_in_8_bits_beside_quantised_layers(toy):
    model = read_native(resolve(toy("gemma4")))[1]
    fast, exact = (tokenloom.load(toy("gemma4"), bits=8, precision=precision) for precision in ("fast", "exact"))
    saved = exact.info.weight_bytes - fast.info.weight_bytes
    assert saved > 2.5 * (model.head.weight.size + model.layer_embedding.table.size)
    assert distance(fast.logits(IDS), exact.logits(IDS)) < 0.3


def test_mxfp4_is_exact(toy, tmp_path):
    model = formats.write_mxfp4(toy("gpt-oss"), tmp_path)
    assert distance(logits(tmp_path), expected(model)) < CLOSE
    assert read_native(resolve(tmp_path))[1].layers[0].mlp.experts.mlps[0].up.weight.bits == 4


def test_halves_that_split_a_word_of_awq(tmp_path):
    toys.write_toy("phi3", tmp_path / "float", intermediate_size=100)
    model = formats.write_awq(tmp_path / "float", tmp_path / "awq")
    assert distance(logits(tmp_path / "awq"), expected(model)) < CLOSE


def in_layers(change):
    return lambda model: replace(model, layers=tuple(map(change, model.layers)))


def without(part, **fields):
    """Sets these in each layer's `part` that has them."""

    def change(layer):
        found = getattr(layer, part)
        if not all(hasattr(found, field) for field in fields):
            return layer
        if hasattr(found, "source") and found.source:
            return layer
        return replace(layer, **{part: replace(found, **fields)})

    return in_layers(change)


def rotating(**fields):
    return in_layers(
        lambda layer: replace(layer, mixer=replace(layer.mixer, rotary=replace(layer.mixer.rotary, **fields)))
    )


def routing_with(change):
    def changed(layer):
        if not isinstance(layer.mlp, MoeBlock):
            return layer
        return replace(layer, mlp=replace(layer.mlp, experts=change(layer.mlp.experts)))

    return in_layers(changed)


def with_a_larger_budget(layer):
    indexer = getattr(layer.mixer, "indexer", None)
    return replace(layer, mixer=replace(layer.mixer, indexer=replace(indexer, budget=28))) if indexer else layer


def latent_with(**fields):
    return in_layers(
        lambda layer: replace(layer, mixer=replace(layer.mixer, latent=replace(layer.mixer.latent, **fields)))
    )


def sigmoid_with(**fields):
    return routing_with(lambda experts: replace(experts, sigmoid=replace(experts.sigmoid, **fields)))


WINDOWED = ("qwen2", "qwen3", "mistral", "gemma2", "gemma3", "gemma4-moe", "phi3", "smollm3", "mixtral", "gpt-oss")
OMISSIONS = {
    **{f"{name} window": without("mixer", window=toys.WINDOW + 1) for name in WINDOWED},
    "qwen3 query-norm": without("mixer", query_norm=None),
    "qwen3 key-norm": without("mixer", key_norm=None),
    "qwen3 yarn-blend": rotating(blended=None),
    "qwen3 yarn-gain": rotating(gain=1.0),
    "gemma2 score-cap": without("mixer", soft_cap=0.0),
    "gemma2 scale": without("mixer", scale=32**-0.5),
    "gemma2 logit-cap": lambda model: replace(model, soft_cap=0.0),
    "gemma3 second-base": rotating(base=900.0),
    "gemma4 per-layer-embedding": lambda model: replace(model, layer_embedding=None),
    "gemma4 layer-scale": in_layers(lambda layer: replace(layer, scale=1.0)),
    "gemma4-moe proportional": rotating(turning=None),
    "gemma4-moe value-norm": without("mixer", value_norm=None),
    "gemma4-moe router-norm": without("mlp", router_norm=None),
    "gemma4-moe expert-scales": routing_with(lambda experts: replace(experts, scales=None)),
    "phi3 short-factors": rotating(divisors=None),
    "phi3 longrope-gain": rotating(gain=1.0),
    "gpt-neox parallel": in_layers(lambda layer: replace(layer, parallel=False)),
    "qwen3-moe normalising": routing_with(lambda experts: replace(experts, normalised=False)),
    "gpt-oss sinks": without("mixer", sinks=None),
    "gpt-oss limit": routing_with(lambda e: replace(e, mlps=tuple(replace(mlp, limit=1e3) for mlp in e.mlps))),
    "lfm2 convolution-bias": without("mixer", convolution_bias=None),
    "lfm2-moe routing-bias": sigmoid_with(bias=None),
    "lfm3 window": without("mixer", window=toys.WINDOW + 1),
    "lfm3 head-gate": without("mixer", head_gate=None),
    "lfm3 norm-after": in_layers(lambda layer: replace(layer, after_mixer=None)),
    "granite-hybrid rope": without("mixer", rotary=None),
    "granite-hybrid least-step": without("mixer", least_step=0.0),
    "granite-hybrid most-step": without("mixer", most_step=1e30),
    "granite-hybrid convolution-bias": without("mixer", convolution_bias=None),
    "nemotron-h squaring": without("mlp", activation="relu"),
    "nemotron-h groups": sigmoid_with(chosen_groups=4),
    "qwen3.5 head-order": without("mixer", tiled=True),
    "qwen3.5-moe shared-gate": without("mlp", shared_gate=None),
    "ministral3 growth": without("mixer", growth=None),
    "ministral3 yarn-gain": rotating(gain=1.0),
    "granite embedding-multiplier": lambda model: replace(model, embedding_scale=1 / 0.3),
    "granite residual-epsilon": without("mlp_norm", epsilon=0.02),
    "granite score-multiplier": without("mixer", scale=0.25),
    "granite-moe shared": without("mlp", shared=None),
    "qwen3-next order": without("mixer", order=None),
    "qwen4 sigmoid-gates": without("mixer", sigmoid_gates=False),
    "qwen4 grouped-norm": without("mlp_norm", groups=1),
    "qwen4 budget": in_layers(with_a_larger_budget),
    "qwen4-moe ngrams": in_layers(lambda layer: replace(layer, ngram_input=None)),
    "glm4-moe routing-bias": sigmoid_with(bias=None),
    "glm4-moe groups": sigmoid_with(chosen_groups=4),
    "glm4-moe routing-scale": sigmoid_with(scale=1.0),
    "minimax-m2 joint-norms": without("mixer", joint_norms=None),
    "deepseek-v3 score-scale": without("mixer", scale=40**-0.5),
    "deepseek-v3 latent-norm": without("mixer", key_norm=None),
    "deepseek-v3 pairs": latent_with(paired=False),
    "glm4-moe-lite halves": latent_with(paired=True),
}


@pytest.mark.parametrize("omission", OMISSIONS)
def test_the_toys_show_a_feature_that_is_left_out(toy, monkeypatch, omission):
    folder, describe = toy(omission.split()[0]), routing.models.describe
    whole = logits(folder)
    monkeypatch.setattr(routing.models, "describe", lambda *args: OMISSIONS[omission](describe(*args)))
    assert distance(logits(folder), whole) > 10 * CLOSE


def older(**fields):
    return {"rope_parameters": None, "layer_types": None, **fields}


FACTORS = {"short_factor": [1.0, 1.0, 1.5, 2.0, 2.0, 3.0], "long_factor": [2.0] * 6}
STRAY = {"rope_theta": None, "rope_type": "default"}
OTHER_CONFIGS = [
    ("qwen2", older(rope_theta=1e6, max_window_layers=0)),
    ("qwen2", older(use_sliding_window=False)),
    ("qwen3", older(rope_theta=300.0, rope_scaling={"type": "yarn", "factor": 2.0})),
    ("mistral", older(sliding_window=None)),
    ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}),
    (
        "gemma2",
        older(hidden_act="gelu", hidden_activation=None, final_logit_softcapping=None, tie_word_embeddings=None),
    ),
    ("gemma3", older(sliding_window_pattern=3, rope_local_base_freq=50.0, rope_theta=700.0)),
    ("gemma3", older(sliding_window_pattern=2, rope_scaling={"rope_type": "linear", "factor": 8.0})),
    (
        "gemma4",
        {"rope_parameters": None, "per_layer_config": None, "global_head_dim": 64, "num_global_key_value_heads": 1},
    ),
    ("gemma4-moe", older(per_layer_config=None, global_head_dim=64, num_global_key_value_heads=1)),
    ("phi3", older(partial_rotary_factor=0.75, rope_scaling={"type": "su", **FACTORS})),
    ("smollm3", older(no_rope_layers=None)),
    ("smollm3", older(no_rope_layers=[0, 1])),
    ("gpt-neox", older(rotary_pct=1.0, rotary_emb_base=200, use_parallel_residual=False)),
    ("gpt-neox", older()),
    ("mixtral", older(rms_norm_eps=None)),
    ("mixtral", {"layer_types": ["sliding_attention", "full_attention"]}),
    *(
        (name, {"rope_parameters": toys.FAMILY_TOYS[name][1]["rope_parameters"] | STRAY})
        for name in ("gemma3", "gemma4")
    ),
    ("qwen3-moe", older(num_local_experts=None, num_experts=6, norm_topk_prob=None)),
    ("gpt-oss", older(swiglu_limit=2.0, max_position_embeddings=None)),
    ("qwen3.5", older(full_attention_interval=2, partial_rotary_factor=None)),
    ("ministral3", older()),
    ("qwen4", older(full_attention_interval=2, output_gate_type=None, rope_theta=50.0, partial_rotary_factor=0.25)),
    ("qwen4", {"indexer_compress_ratio": 8, "indexer_budget": 8}),
    ("deepseek-v3", older(rope_scaling={"type": "yarn", "factor": 4.0, "mscale": 1.0, "mscale_all_dim": 0.6})),
    ("glm4-moe-lite", older(mlp_layer_types=None, rope_interleave=None, rope_theta=1e6, partial_rotary_factor=1.0)),
    ("glm4-moe", older(norm_topk_prob=False, n_group=None, topk_group=None, partial_rotary_factor=None)),
    ("minimax-m2", older(partial_rotary_factor=None, rotary_dim=8)),
]


@pytest.mark.parametrize(("name", "changes"), OTHER_CONFIGS)
def test_older_configs_and_defaults(copy_of, name, changes):
    folder = copy_of(name)
    toys.edit_json(folder / "config.json", **changes)
    assert distance(logits(folder), toys.oracle_logits(folder, IDS)) < CLOSE


def test_a_null_activation_is_the_familys_own(toy, copy_of):
    path = copy_of("gemma2") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"hidden_activation": None}))
    assert np.array_equal(logits(path.parent), logits(toy("gemma2")))


@pytest.mark.parametrize("name", ["mixtral", "qwen3.5-moe"])
def test_stacked_experts(toy, copy_of, name):
    folder = copy_of(name)
    edit_tensors(folder, lambda _: toys.oracle(toy(name)).state_dict())
    assert any(key.endswith("experts.gate_up_proj") for key in load_file(folder / "model.safetensors"))
    assert np.array_equal(logits(folder), logits(toy(name)))


@pytest.mark.parametrize(
    ("name", "extras"),
    [
        ("gemma4", ["model.layers.3.self_attn.k_proj.weight", "model.layers.4.self_attn.k_norm.weight"]),
        ("glm4-moe", [f"model.layers.2.{name}.weight" for name in ("enorm", "eh_proj", "self_attn.q_proj")]),
        ("gpt-neox", [f"gpt_neox.layers.0.attention.{end}" for end in ("bias", "masked_bias", "rotary_emb.inv_freq")]),
    ],
)
def test_tensors_that_are_published_and_never_used(toy, copy_of, name, extras):
    edit_tensors(folder := copy_of(name), lambda tensors: tensors | dict.fromkeys(extras, torch.ones(2)))
    assert np.array_equal(logits(folder), logits(toy(name)))


TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
MULTIMODAL = {
    "gemma3": ("gemma3", {"vision_config": TOWER | {"image_size": 28, "patch_size": 14}, "mm_tokens_per_image": 4}),
    "gemma4": ("gemma4", {"vision_config": TOWER | {"num_key_value_heads": 2, "position_embedding_size": 8}}),
    "mistral": ("mistral3", {"vision_config": TOWER | {"model_type": "pixtral"}, "tie_word_embeddings": False}),
    "lfm2": ("lfm2_vl", {"vision_config": TOWER | {"model_type": "siglip2_vision_model"}, "projector_hidden_size": 8}),
    "lfm3": ("lfm3_vl", {"vision_config": TOWER | {"num_key_value_heads": 2}, "projector_hidden_size": 8}),
    "qwen3.5": ("qwen3_5", {"vision_config": QWEN_TOWER}),
    "qwen3.5-moe": ("qwen3_5_moe", {"vision_config": QWEN_TOWER}),
}


@pytest.mark.parametrize("name", MULTIMODAL)
def test_the_text_part_of_a_multimodal_model(toy, copy_of, name):
    (family, settings), text, folder = MULTIMODAL[name], toys.oracle(toy(name)), copy_of(name)
    config = transformers.AutoConfig.for_model(
        family, text_config=text.config.to_dict(), **json.loads(json.dumps(settings))
    )
    whole = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.save_pretrained(folder)
    assert distance(logits(folder), expected(text)) < CLOSE


def test_unified_gemma4(tmp_path, monkeypatch):
    settings = toys.FAMILY_TOYS["gemma4"][1]
    settings = {key: value for key, value in settings.items() if not key.endswith("per_layer_input")}
    monkeypatch.setitem(toys.FAMILY_TOYS, "unified", ("gemma4_unified_text", settings, "float32"))
    toys.write_toy("unified", tmp_path)
    assert distance(logits(tmp_path), toys.oracle_logits(tmp_path, IDS)) < CLOSE


def test_context_length_selects_longropes_factors(copy_of):
    folder = copy_of("phi3")
    toys.edit_json(folder / "config.json", original_max_position_embeddings=32)
    with tokenloom.load(folder, precision="exact") as model:
        assert model.info.context_length == 32
        assert distance(model.logits(IDS[:32]), toys.oracle_logits(folder, IDS[:32])) < CLOSE
    wanted = toys.oracle_logits(folder, IDS)
    assert distance(logits(folder, context_length=len(IDS)), wanted) < CLOSE
    assert distance(logits(folder, IDS[:9], context_length=33), wanted[:9]) < CLOSE
    with pytest.warns(UserWarning, match="window of 2800"):
        logits(folder, context_length=2801)


@pytest.mark.parametrize("backend", ["native", "transformers"])
def test_yarn_stretches_the_window_that_the_config_states(copy_of, backend):
    toys.edit_json((folder := copy_of("qwen3")) / "config.json", max_position_embeddings=175)
    with warnings.catch_warnings(action="error"):
        tokenloom.load(folder, backend=backend, context_length=700, threads=1).close()
    with pytest.warns(UserWarning, match="window of 700"):
        tokenloom.load(folder, backend=backend, context_length=701, threads=1).close()


YARN = {"rope_type": "yarn", "rope_theta": 1.5e5, "factor": 32.0, "original_max_position_embeddings": 4096}


@pytest.mark.parametrize(
    "rope",
    [
        YARN,
        YARN | {"truncate": False, "beta_fast": 16.0, "beta_slow": 2.0},
        YARN | {"mscale": 1.0, "mscale_all_dim": 0.7, "partial_rotary_factor": 0.5},
        YARN | {"attention_factor": 1.25},
        {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25, "factor": 2.0},
    ],
)
def test_frequencies_at_real_sizes(tmp_path, rope):
    config = transformers.LlamaConfig(head_dim=128, max_position_embeddings=131072, rope_parameters=dict(rope))
    frequencies, magnitude = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    rotary = read_rotary(Config(tmp_path, {"rope_parameters": rope}), 128, 131072, partial=True)
    ours = rotary.frequencies(lambda base, exponents: [base**each for each in exponents])
    np.testing.assert_allclose(ours, frequencies, rtol=5e-6)
    assert rotary.gain == pytest.approx(magnitude)


@pytest.mark.parametrize(
    ("name", "changes", "field"),
    [
        ("qwen2", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "type"),
        ("qwen2", {"layer_types": ["chunked_attention"] * 2}, "layer_types"),
        *((name, {"is_causal": False}, "is_causal") for name in ("qwen3", "gpt2", "bloom")),
        ("qwen3", {"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
        ("mistral", {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ("mistral", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("mistral", {"model_type": "mistral3", "text_config": {"model_type": "mistral4"}}, "text_config"),
        ("qwen4", {"indexer_compress_ratio": 3}, "indexer_compress_ratio"),
        ("glm4-moe", {"scoring_func": "softmax"}, "scoring_func"),
        ("minimax-m2", {"qk_norm_type": "per_head"}, "qk_norm_type"),
        ("gemma2", {"hidden_activation": "mish"}, "hidden_activation"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"per_layer_config": {"0": {"sliding_window": 5}}}, "sliding_window"),
        ("gemma4", {"vocab_size_per_layer_input": 100}, "vocab_size_per_layer_input"),
        ("gpt-oss", {"swiglu_alpha": 1.0}, "swiglu_alpha"),
        ("qwen3.5", {"hidden_act": "gelu"}, "hidden_act"),
    ],
)
def test_what_is_not_implemented_is_named(copy_of, name, changes, field):
    toys.edit_json((folder := copy_of(name)) / "config.json", **changes)
    with pytest.raises(tokenloom.CheckpointError, match=f"{field}.*through transformers"):
        logits(folder)


def test_it_then_runs_through_transformers(copy_of):
    toys.edit_json((folder := copy_of("qwen2")) / "config.json", hidden_act="mish")
    with pytest.warns(UserWarning, match="hidden_act is 'mish'"), tokenloom.load(folder, precision="exact") as model:
        assert distance(model.logits(IDS), toys.oracle_logits(folder, IDS)) < CLOSE


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("qwen2", {"layer_types": ["full_attention"]}, "layer_types .* a list of 2"),
        ("mistral", {"sliding_window": -1}, "sliding_window is -1"),
        ("gemma4", {"num_kv_shared_layers": 3}, "num_kv_shared_layers is 3"),
        ("gemma4", {"num_kv_shared_layers": 9}, "num_kv_shared_layers is 9"),
        ("gemma3", {"rope_parameters": {"rope_theta": 5.0}}, "rope_parameters .* full_attention"),
        ("phi3", {"rope_scaling": {"type": "longrope", **FACTORS}}, "short_factor .* a list of 8 numbers"),
        ("gpt-neox", older(rotary_pct=0.2), "even once multiplied"),
        ("mixtral", {"num_experts_per_tok": 5}, "at most the number of experts, 4"),
        ("gpt-oss", {"num_local_experts": 2**31 - 1}, "router.weight' has the shape"),
        ("qwen3.5", {"linear_num_key_heads": 3}, "share the key heads evenly"),
        ("glm4-moe", {"n_group": 3}, "n_group is 3"),
        ("glm4-moe", {"topk_group": 1}, "enough groups to hold 3 experts"),
        ("granite", {"residual_multiplier": 0}, "residual_multiplier is 0"),
    ],
)
def test_bad_configs(copy_of, name, changes, message):
    toys.edit_json((folder := copy_of(name)) / "config.json", **changes)
    with pytest.raises(tokenloom.CheckpointError, match=message):
        logits(folder)


def test_routers_and_gates_are_never_rounded(toy):
    checkpoint, model = read_native(resolve(toy("qwen3.5-moe")))
    names = {checkpoint.weights.layers[each] for each in Inventory(model, model.parts).matrices if each.unrounded}
    assert {name.rpartition(".")[2] for name in names} == {"gate", "shared_expert_gate", "in_proj_a", "in_proj_b"}


@pytest.mark.backends("native", "torch")
def test_latent_attention_with_quantised_heads(toy, tmp_path):
    model = formats.write_gptq(toy("deepseek-v3"), tmp_path, style="gptqmodel", group_size=16, act_order=True)
    with tokenloom.load(tmp_path, precision="exact") as exact, tokenloom.load(tmp_path) as fast:
        assert distance(exact.logits(IDS), expected(model)) < CLOSE
        assert np.median(np.abs(fast.logits(IDS) - expected(model)).max(axis=1)) < 0.15


@pytest.mark.parametrize("name", ["deepseek-v3", "minimax-m2"])
def test_the_families_that_are_published_in_fp8_blocks(toy, tmp_path, name):
    model = byte_folders.write_fp8(toy(name), tmp_path, block=(16, 32))
    assert distance(logits(tmp_path), expected(model)) < CLOSE


@pytest.mark.parametrize(("bits", "token_bytes"), [(32, 4 * (64 + 8)), (16, 2 * (64 + 16) + 8), (8, 64 + 16 + 8)])
def test_a_latent_key_is_cached_once_for_all_heads(toy, bits, token_bytes):
    with tokenloom.load(toy("deepseek-v3"), cache_bits=bits, cache_bytes=2 * 320 * token_bytes) as model:
        assert model.info.usable_context_length == 320


def test_only_the_family_in_use_is_imported(toy):
    script = (
        "import sys, tokenloom; tokenloom.load(sys.argv[1]).generate([5, 6], max_tokens=1); "
        "print(*(name for name in sys.modules if name == 'numpy' or '.models.families.' in name))"
    )
    run = subprocess.run([sys.executable, "-c", script, toy("gpt-oss")], capture_output=True, text=True, check=True)
    assert run.stdout.split() == ["tokenloom.models.families.gpt_oss"]
