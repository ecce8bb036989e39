"""GGUF files as Ollama's converter writes them: imitated, and with --full from a real one."""

import functools
import json
import math
import random
import re
import shutil

import gguf
import numpy as np
import pytest
import sentencepiece
import tokenizers
import torch
from safetensors.torch import load_file, save_file
from support import gguf_families, toys, vocabularies
from support.format_cases import logits_of
from support.ollama import real_ollama

import tokenloom
from tokenloom import CheckpointError
from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.gguf_file import GgufFile, GgufTensor
from tokenloom.checkpoint.ollama.blobs import _KEYS, _MENDERS, as_llama_cpps
from tokenloom.checkpoint.ollama.tokenizers import with_usual_tokenizer
from tokenloom.text.gguf import parts_from_gguf
from tokenloom.text.pretokenizers import PRETOKENIZERS

IDS = toys.random_ids(2 * toys.WINDOW)
FULL, SLIDING = "full_attention", "sliding_attention"
USER_DEFINED = ["<table>", "\u2581\u2581\u2581", "\n\n"]
MINISTRAL3_ROPE = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 16384}
MINISTRAL3_ROPE |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
TEXT = "Hello   world<table>\n\n\nthe 1234 weft's"


def gemma3(layers, **full):
    ropes = {
        SLIDING: {"rope_type": "default", "rope_theta": 1e4},
        FULL: {"rope_type": "default", "rope_theta": 1e6} | full,
    }
    sizes = {"num_hidden_layers": layers, "layer_types": None, "num_attention_heads": 8, "num_key_value_heads": 4}
    return sizes | {"rope_parameters": ropes, "query_pre_attn_scalar": 32, "final_logit_softcapping": None}


# A toy, and the changes that leave it only what Ollama's converter stores.
TOYS = {
    "llama": ("llama3", {"head_dim": 12}),
    "llama-wide-heads": ("llama", {"head_dim": 80}),
    "qwen2": ("qwen2", {"use_sliding_window": False, "sliding_window": None}),
    "phi3": ("phi3", {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}),
    "gemma2": ("gemma2", {"query_pre_attn_scalar": 32, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}),
    "gemma3-1b": ("gemma3", gemma3(7)),
    "gemma3-4b": ("gemma3", gemma3(34, rope_type="linear", factor=8.0) | {"intermediate_size": 8}),
    "gemma4": ("gemma4", {}),
    "gemma4-moe": ("gemma4-moe", {}),
    "gpt-oss": ("gpt-oss", {}),
    "ministral3": ("ministral3", {"sliding_window": None}),
    "ministral3-3b": (
        "ministral3",
        {"sliding_window": None, "max_position_embeddings": 262144, "rope_parameters": MINISTRAL3_ROPE},
    ),
    "qwen3-vl": (
        "qwen3",
        {"use_sliding_window": False, "rope_parameters": {"rope_type": "default", "rope_theta": 500.0}},
    ),
    "qwen3-vl-moe": ("qwen3-moe", {"use_sliding_window": False, "mlp_only_layers": []}),
    "qwen3.5": ("qwen3.5", {}),
    "qwen3.5-moe": ("qwen3.5-moe", {}),
    **{name: (name, {"conv_bias": False}) for name in ("lfm2", "lfm2-moe")},
    "nemotron-h": (
        "nemotron-h",
        {"layers_block_type": ["linear_attention", FULL, "moe"], "use_bias": False, "mlp_bias": False},
    ),
    "deepseek-v3": ("deepseek-v3", {"n_group": 1, "topk_group": 1}),
    "glm4-moe-lite": ("glm4-moe-lite", {"q_lora_rank": 32, "rope_interleave": True}),
    "qwen3-next": ("qwen3-next", {"mlp_only_layers": [], "norm_topk_prob": True}),
}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @functools.cache
    def write(name):
        toys.write_toy(TOYS[name][0], folder := tmp_path_factory.mktemp(name), **TOYS[name][1])
        return folder

    return write


def assert_matches(source, expected):
    with tokenloom.load(source, precision="exact", threads=1) as model:
        np.testing.assert_allclose(model.logits(IDS), expected, atol=1e-3)


def as_ollamas(keys=(), renamed=(), architecture=None):
    """Sets keys of the architecture, or removes those set to None, and replaces parts of keys' and tensors' names."""

    def new_name(name):
        return functools.reduce(lambda name, pair: name.replace(*pair), dict(renamed).items(), name)

    def edit(writer):
        writer.add_file_type(1)
        for name in ("v.blk.0.attn_q.weight", "v.patch_embd.weight", "mm.0.weight", "mtp.fc.weight"):
            writer.add_tensor(name, np.ones((2, 3, 4, 5), np.float32))
        stored = writer.kv_data[0]
        for key, value in {"vision.block_count": 1, "image_token_id": 5, **dict(keys)}.items():
            stored.pop(key := f"{writer.arch}.{key}", None)
            if value is not None:
                stored[key] = gguf.GGUFValue(value, gguf.GGUFValueType.get_type(value))
        stored["general.architecture"] = gguf.GGUFValue(architecture or writer.arch, gguf.GGUFValueType.STRING)
        writer.kv_data[0] = {new_name(key): value for key, value in stored.items()}
        writer.tensors[0] = {new_name(name): tensor for name, tensor in writer.tensors[0].items()}

    return edit


_LOST = dict.fromkeys(("attention.layer_norm_rms_epsilon", "rope.freq_base", "rope.freq_base_swa"))
_GPT_OSS = {"gpt-oss.": "gptoss.", "attn_output": "attn_out", "sinks.weight": "sinks", "post_attention_": "ffn_"}
IMITATIONS = {
    "gemma3-1b": as_ollamas(
        {"final_logit_softcapping": 30.0}, {"freq_base_swa": "local.freq_base", "rope.freq": "rope.global.freq"}
    ),
    "gemma3-4b": as_ollamas(_LOST | {"rope.scaling.type": None, "rope.scaling.factor": None}),
    "gpt-oss": as_ollamas({"rope.scaling.type": None, "expert_feed_forward_length": None}, _GPT_OSS, "gptoss"),
    "ministral3-3b": as_ollamas(
        dict.fromkeys(f"rope.scaling.{key}" for key in ("type", "factor", "yarn_log_multiplier")),
        {"attention.temperature_scale": "rope.scaling_beta"},
    ),
    "qwen3.5": as_ollamas(
        {"attention.head_count_kv": [0, 2, 0, 2], "full_attention_interval": None, "ssm.v_head_reordered": True}
        | {"rope.mrope_interleaved": True, "mrope_sections": [3, 3, 2]},
        {"ssm_dt.bias": "ssm_dt"},
    ),
}


@pytest.mark.parametrize("name", IMITATIONS)
def test_imitated_blobs(folder_of, tmp_path, name):
    reference = gguf_families.write(folder_of(name), tmp_path / "blob", edit=IMITATIONS[name])
    assert_matches(tmp_path / "blob", logits_of(reference, IDS))


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("gemma3-1b", as_ollamas(_LOST), "epsilon is missing"),  # its size is not a published one
        ("ministral3", IMITATIONS["ministral3-3b"], "factor is missing"),
        ("qwen3.5", as_ollamas({"ssm.v_head_reordered": False}), "v_head_reordered is False"),
        ("gpt-oss", as_ollamas((), _GPT_OSS | {"gate_exps": "gate_up_exps"}, "gptoss"), "first gpt-oss. Pull it again"),
    ],
)
def test_blobs_that_could_only_be_guessed_at(folder_of, tmp_path, name, edit, message):
    gguf_families.write(folder_of(name), tmp_path / "blob", edit=edit)
    with pytest.raises(CheckpointError, match=message):
        tokenloom.load(tmp_path / "blob")


def test_damaged_keys_and_shapes_raise_nothing_but_a_refusal(tmp_path):
    rng, refusals = random.Random(0), 0
    keys = [*_KEYS, "block_count", "context_length", "expert_count", "ssm.v_head_reordered", "rope.scaling.type"]
    keys += ["attention.head_dim", "attention.head_count_kv", "rope.scaling.original_context_length"]
    values = [0, 1, -1, 34, 0.5, math.nan, "", "x", True, [], [0], [0, 2], [[1], "x"], [0.0, -1.0]]
    names = ["ffn_gate_exps.weight", "ffn_gate.weight", "ffn_latent_in.weight", "ssm_ba.weight", "ssm_dt"]
    for architecture in [*_MENDERS] * 40:
        stored = {f"{architecture}.{key}": rng.choice(values) for key in rng.sample(keys, 8)}
        stored |= {f"tokenizer.ggml.{key}": rng.choice(values) for key in ("pre", "tokens", "scores", "token_type")}
        stored |= {"general.architecture": architecture, "general.file_type": 1, "tokenizer.ggml.model": "llama"}
        tensors = {f"blk.0.{name}": GgufTensor(name, None, 0, 0, (2,) * rng.randrange(4)) for name in names}
        try:
            with_usual_tokenizer(as_llama_cpps(GgufFile(Config(tmp_path, stored), tensors)).metadata)
        except CheckpointError:
            refusals += 1
    assert refusals > 10


def tokenizer_parts(path, architecture, **values):
    general = {"general.architecture": architecture, "general.file_type": 1}
    return parts_from_gguf(Config(path, general | {f"tokenizer.ggml.{key}": value for key, value in values.items()}))


def test_gemmas_user_defined_pieces_and_its_end_tokens(tmp_path):
    vocabularies.write_sentencepiece(tmp_path / "m", 400, user_defined_symbols=USER_DEFINED, add_dummy_prefix=False)
    model, ids = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "m")), range(400)
    kinds = [2 if model.is_unknown(id) else 3 if model.is_control(id) else 6 if model.is_byte(id) else 1 for id in ids]
    values = {"tokens": model.id_to_piece(list(ids)), "scores": model.get_score(list(ids)), "token_type": kinds}
    parts = tokenizer_parts(tmp_path, "gemma3", model="llama", eos_token_ids=[2, 7, 9999], **values)
    assert (parts.vocabulary.encode(TEXT), parts.vocabulary.decode(model.encode(TEXT))) == (model.encode(TEXT), TEXT)
    assert parts.end_ids == {2, 7}


def test_a_file_of_llama_cpps_is_not_mended_though_it_has_no_name(tmp_path):
    """Its converter writes no name for a model in the folder "."."""
    stored = {"general.architecture": "llama", "general.file_type": 1, "llama.block_count": 2}
    with pytest.raises(CheckpointError, match="Ollama loses it"):
        as_llama_cpps(GgufFile(Config(tmp_path, stored), {}))
    stored["general.type"] = "model"
    assert as_llama_cpps(GgufFile(Config(tmp_path, stored), {})).metadata.values == stored


def test_the_default_pre_tokenizer_is_the_architectures_or_is_refused(tmp_path):
    values = {"model": "gpt2", "pre": "default", "tokens": ["1", "11", "111"], "merges": ["1 1", "11 1"]}
    found = [tokenizer_parts(tmp_path, name, **values).vocabulary.encode("1111") for name in ("gptoss", "mistral3")]
    assert found == [[2, 0], [0, 0, 0, 0]]
    with pytest.raises(CheckpointError, match="does not name its pre-tokenizer"):
        tokenizer_parts(tmp_path, "llama", **values)


# The class of each multimodal checkpoint, where its text part's tensors lie, and one tensor of its part for images.
_NEWER = "model.language_model.", "model.visual.merger.norm.weight"
MULTIMODAL = {
    "gemma3-4b": ("Gemma3", "language_model.model.", "multi_modal_projector.mm_soft_emb_norm.weight"),
    "ministral3": ("Mistral3", "language_model.model.", "vision_tower.ln_pre.weight"),
    **dict.fromkeys(("gemma4", "gemma4-moe"), ("Gemma4", _NEWER[0], "model.vision_tower.std_bias")),
    "qwen3-vl": ("Qwen3VL", *_NEWER),
    "qwen3-vl-moe": ("Qwen3VLMoe", *_NEWER),
    "qwen3.5": ("Qwen3_5", *_NEWER),
    "qwen3.5-moe": ("Qwen3_5Moe", *_NEWER),
}


def _published_config(name, config):
    """Adds the fields that published configs have, and that Transformers 5 leaves out."""
    ropes = config.get("rope_parameters") or {}
    rope = ropes.get(FULL, ropes)
    config |= {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    config |= {"rope_scaling": rope} if name in ("llama", "gpt-oss") else {}
    config.setdefault("num_experts", config.get("num_local_experts"))
    if name == "deepseek-v3":
        config |= {"rope_scaling": rope | {"type": "yarn"}, "scoring_func": "sigmoid"}
    if name == "nemotron-h":
        config |= {"num_hidden_layers": 3, "hybrid_override_pattern": "M*E"}
    if name == "gpt-oss":
        config |= {"experts_per_token": 2, "initial_context_length": rope["original_max_position_embeddings"]}
    if name.startswith("gemma4"):
        config |= {key: toys.FAMILY_TOYS[name][1].get(key) for key in ("global_head_dim", "num_global_key_value_heads")}
    if name not in MULTIMODAL:
        return config
    return {"architectures": [f"{MULTIMODAL[name][0]}ForConditionalGeneration"], "text_config": config}


def _in_mxfp4(tensors):
    """Draws gpt-oss's experts anew, and returns their blocks and scales."""
    table, packed = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]), {}
    for name in [name for name in tensors if re.search(r"experts\.\w+_proj$", name)]:
        experts, inputs, outputs = tensors[name].shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
        tensors[name] = (torch.cat([table, -table])[codes] / 64).flatten(2).transpose(1, 2).contiguous()
        packed[f"{name}_blocks"] = (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8)
        packed[f"{name}_scales"] = torch.full(codes.shape[:-1], 127 - 6, dtype=torch.uint8)
    return packed


def _stack_experts(tensors):
    """As Qwen3-VL's checkpoints have them: inputs first, with the gate and the up projection joined."""
    for root in {key.partition("experts.")[0] + "experts" for key in tensors if "experts." in key}:
        count = sum(key.startswith(root) for key in tensors) // 3
        gate, up, down = (
            torch.stack([tensors.pop(f"{root}.{index}.{part}_proj.weight").T for index in range(count)])
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{root}.gate_up_proj": torch.cat([gate, up], 2), f"{root}.down_proj": down}


def _write_tokenizer(name, folder):
    """Returns the ids of TEXT."""
    if name.startswith(("gemma2", "gemma3")):
        options = {"user_defined_symbols": USER_DEFINED, "add_dummy_prefix": False}
        vocabularies.write_sentencepiece(folder / "tokenizer.model", toys.VOCAB_SIZE, **options)
        return sentencepiece.SentencePieceProcessor(model_file=str(folder / "tokenizer.model")).encode(TEXT)
    toys.write_tokenizer(folder, sentencepiece_style=name.startswith("gemma4"))
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    if name.startswith("gemma4"):
        tokenizer.normalizer, tokenizer.pre_tokenizer = tokenizers.normalizers.Replace(" ", "\u2581"), None
    else:
        stages = tokenizers.pre_tokenizers
        split = stages.Split(tokenizers.Regex(PRETOKENIZERS["qwen2"].patterns[0]), "isolated")
        tokenizer.pre_tokenizer = stages.Sequence([split, stages.ByteLevel(add_prefix_space=False, use_regex=False)])
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer.encode(TEXT, add_special_tokens=False).ids


def publish(name, source, folder):
    """Copies a toy as its maker would publish it, with weights that float16 holds. Returns its logits."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*"))
    tensors = {key: each for path in source.glob("*.safetensors") for key, each in load_file(path).items()}
    tensors = {key: each.bfloat16().float() for key, each in tensors.items()}
    packed = _in_mxfp4(tensors) if name == "gpt-oss" else {}
    save_file(tensors, folder / "model.safetensors")
    expected = toys.oracle_logits(folder, IDS)
    tensors = {key: each for key, each in tensors.items() if f"{key}_blocks" not in packed} | packed
    if name == "qwen3-vl-moe":
        _stack_experts(tensors)
    if name in MULTIMODAL:
        _, root, vision = MULTIMODAL[name]
        tensors = {re.sub(r"^model\.(language_model\.)?", root, key): each for key, each in tensors.items()}
        tensors[vision] = torch.ones(8)
        (folder / "preprocessor_config.json").write_text("{}")
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors")
    config = _published_config(name, json.loads((folder / "config.json").read_text()))
    (folder / "config.json").write_text(json.dumps(config))
    return expected


@pytest.fixture(scope="module")
def ollama(request, tmp_path_factory):
    with real_ollama(request.config, tmp_path_factory.mktemp("ollama")) as running:
        yield running


@pytest.mark.parametrize("name", TOYS)
def test_the_same_model_through_ollamas_converter(ollama, folder_of, tmp_path, monkeypatch, name):
    expected, ids = publish(name, folder_of(name), tmp_path / "toy"), _write_tokenizer(name, tmp_path / "toy")
    ollama.create(name, tmp_path / "toy")
    monkeypatch.setenv("OLLAMA_MODELS", str(ollama.store))
    assert_matches(f"ollama:{name}", expected)
    assert tokenloom.load_tokenizer(f"ollama:{name}").encode(TEXT, add_special_tokens=False) == ids


def test_a_rope_base_that_ollamas_converter_lost_is_not_guessed(ollama, folder_of, monkeypatch):
    ollama.create("lost", folder_of("llama"))
    monkeypatch.setenv("OLLAMA_MODELS", str(ollama.store))
    with pytest.raises(CheckpointError, match=r"llama\.rope\.freq_base is missing"):
        tokenloom.load("ollama:lost")
