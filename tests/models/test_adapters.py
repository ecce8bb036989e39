"""LoRA adapters, made and run by PEFT."""

import itertools
import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers
from support import format_cases, formats, gguf_families, gguf_files, toys
from support.adapters import IDS, logits_of, write_adapter

import tokenloom
from tokenloom import ArgumentError, CheckpointError
from tokenloom.loading.routing import read_native
from tokenloom.loading.sources import resolve
from tokenloom.models.lora import targets as lora_targets
from tokenloom.models.lora.apply import adapt
from tokenloom.models.lora.files import read_lora

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def error(source, adapter, expected, **options):
    with tokenloom.load(source, adapter=adapter, **{"precision": "exact"} | options) as model:
        return np.abs(model.logits(IDS) - expected).max()


@pytest.fixture(scope="module")
def made(toy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    return folder, write_adapter(toys.oracle(toy("llama")), folder)


@pytest.fixture
def adapter(made, tmp_path):
    return shutil.copytree(made[0], tmp_path / "adapter")


PATTERNS = {"rank_pattern": {"v_proj": 5, r"^model.layers.1.*up_proj": 1}, "alpha_pattern": {"0.self_attn.q_proj": 9}}
INTRICATE = r"(?:.*?(?:language|text).*?(?:self_attn|mlp).*?(?:[qkvo]|up|gate|down)_proj.*?)|(?:\bnone\.[\d]{1,})"
CASES = [
    ("llama", {"target_modules": ["q_proj", "v_proj", "up_proj"], "use_rslora": True, **PATTERNS}),
    ("llama3", {"target_modules": ["k_proj", "gate_proj", "lm_head"], "dtype": torch.bfloat16, "safe": False}),
    ("gpt2", {"fan_in_fan_out": True, "dtype": torch.float16}),
    ("phi3", {}),
    ("gemma4", {}),
    ("qwen3.5", {}),
    ("qwen4", {}),
    ("qwen4-moe", {"target_modules": ["key_proj", "value_proj", "q_proj"]}),
    ("ministral3", {}),
    ("deepseek-v3", {"target_modules": ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]}),
    ("qwen3-moe", {"target_modules": ["q_proj", "gate"], "alpha_pattern": {"2.mlp.gate.weight": 20}}),
    ("mixtral", {"target_modules": [], "target_parameters": ["gate.weight"]}),
]


@pytest.mark.backends("native", "torch")
@pytest.mark.parametrize(("name", "settings"), CASES, ids=[name for name, _ in CASES])
def test_logits_are_those_of_peft(toy, tmp_path, name, settings):
    expected = write_adapter(toys.oracle(toy(name)), tmp_path, **settings)
    assert error(toy(name), tmp_path, expected) < 1e-3


@pytest.mark.backends("native", "torch")
def test_on_a_gptq_base(toy, tmp_path):
    (tmp_path / "base").mkdir()
    base = formats.write_gptq(toy("phi3"), tmp_path / "base", style="gptqmodel", group_size=16, act_order=True)
    expected = write_adapter(base, tmp_path / "adapter")
    assert error(tmp_path / "base", tmp_path / "adapter", expected) < 1e-3


def test_the_heads_matrices_of_latent_attention_are_refused(toy, tmp_path):
    write_adapter(toys.oracle(toy("deepseek-v3")), tmp_path, target_modules=["kv_b_proj"])
    with pytest.raises(CheckpointError, match="kv_b_proj', which latent attention never runs"):
        tokenloom.load(toy("deepseek-v3"), adapter=tmp_path)


def test_on_a_gguf_base(tmp_path):
    folder = format_cases.source("nine-heads")
    (path,) = gguf_files.write_gguf(folder, tmp_path / "model.gguf", ["F16"])
    expected = write_adapter(gguf_files.decoded(folder, [path])[0], tmp_path / "adapter")
    assert error(path, tmp_path / "adapter", expected) < 1e-3


def edit_tensors(folder, change):
    tensors = change(safetensors.torch.load((folder / WEIGHTS).read_bytes()))
    safetensors.torch.save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / WEIGHTS)


def loaded_by_peft(base, folder):
    return logits_of(peft.PeftModel.from_pretrained(toys.oracle(base), folder).eval())


def test_keys_and_values_of_a_layer_that_shares_a_cache_are_passed_over(toy, tmp_path):
    write_adapter(toys.oracle(toy("gemma4")), tmp_path, target_modules=["k_proj", "v_proj"])
    edit_tensors(tmp_path, lambda tensors: {k.replace("layers.0", "layers.3"): v for k, v in tensors.items()} | tensors)
    assert error(toy("gemma4"), tmp_path, loaded_by_peft(toy("gemma4"), tmp_path)) < 1e-3


@pytest.mark.parametrize(
    ("name", "target", "dtype"),
    [
        ("qwen2", "lm_head", torch.float32),  # wider than the model's
        ("gpt2", "lm_head", torch.bfloat16),  # rounded, and tied
        ("llama", "q_proj", torch.float16),
        ("gemma4", "q_proj", torch.bfloat16),
    ],
)
def test_a_saved_head_or_embedding_must_be_the_models(toy, tmp_path, name, target, dtype):
    write_adapter(toys.oracle(toy(name)), tmp_path, dtype, tables=True, target_modules=[target])
    assert error(toy(name), tmp_path, loaded_by_peft(toy(name), tmp_path)) < 1e-3

    def retrained(tensors):
        next(tensor for key, tensor in tensors.items() if "lm_head" in key and "lora" not in key)[-1, -1] += 0.02
        return tensors

    edit_tensors(tmp_path, retrained)
    with pytest.raises(CheckpointError, match="its own weights for 'lm_head'"):
        tokenloom.load(toy(name), adapter=tmp_path)


def test_a_saved_head_cannot_be_compared_with_a_quantised_one(toy, tmp_path):
    gguf_families.write(toy("gemma2"), tmp_path / "model.gguf", "Q8_0")
    write_adapter(toys.oracle(toy("gemma2")), tmp_path / "adapter", tables=True, target_modules=["lm_head"])
    with pytest.raises(CheckpointError, match=r"quantised in this model.*save_embedding_layers=False"):
        tokenloom.load(tmp_path / "model.gguf", adapter=tmp_path / "adapter")


@pytest.mark.parametrize(
    "change",
    [
        {"target_modules": ["q_proj", "1.mlp.up_proj", "proj"]},
        {"target_modules": r".*\.[qv]_proj|mlp"},
        {"exclude_modules": ["v_proj"]},
        {"exclude_modules": r".*\.1\..*"},
        {"layers_to_transform": 0, "target_modules": ["q_proj", "model.layers.1.mlp.up_proj"]},
        {"layers_to_transform": [1], "layers_pattern": ["h", "layers"], "target_modules": ["q_proj"]},
    ],
    ids=lambda change: next(iter(change)),
)
def test_tensors_that_peft_would_leave_out_are_refused(toy, adapter, change):
    toys.edit_json(adapter / CONFIG, **change)
    lora = read_lora(adapter)
    applied = peft.PeftModel.from_pretrained(toys.oracle(toy("llama")), adapter).targeted_module_names
    assert lora.updates.keys() - lora.left_out.keys() == set(applied)
    assert next(iter(change)) in lora.left_out.values()
    with pytest.raises(CheckpointError, match=f"which its {lora.left_out[min(lora.left_out)]} leaves out"):
        tokenloom.load(toy("llama"), adapter=adapter)


@pytest.mark.parametrize(
    "pattern", [r"(.*)*(.*)*(.*)*(.*)*\1\2\3\4\d", "((.{999}){999}){999}", "(?x).{9 9 9 9 9 9 9 9 9}"]
)
@pytest.mark.parametrize("field", ["target_modules", "exclude_modules", "rank_pattern", "layers_pattern"])
def test_a_pattern_that_would_run_for_ever_is_refused(adapter, monkeypatch, field, pattern):
    monkeypatch.setattr(lora_targets, "_CPU_SECONDS", 0.05)
    value = {pattern: 3} if field == "rank_pattern" else pattern
    toys.edit_json(adapter / CONFIG, **{"target_modules": ["q_proj"], "layers_to_transform": 0, field: value})
    with pytest.raises(CheckpointError, match=rf"{field} is .* matched in 0.05 seconds"):
        read_lora(adapter)


def test_a_fields_patterns_share_one_time_limit(adapter, monkeypatch):
    """On this clock no pattern takes a second, and all of them together take far more than the limit."""
    monkeypatch.setattr(lora_targets, "time", SimpleNamespace(process_time=itertools.count(step=0.01).__next__))
    toys.edit_json(adapter / CONFIG, alpha_pattern={f"absent{i}": 2 for i in range(500)})
    with pytest.raises(CheckpointError, match=r"alpha_pattern is .* matched in 2 seconds"):
        read_lora(adapter)


def test_an_adapter_given_as_the_model(toy, adapter):
    toys.edit_json(adapter / CONFIG, base_model_name_or_path="owner/base")
    for _ in range(2):
        with pytest.raises(CheckpointError, match=r"is an adapter.*'owner/base'.*the adapter option"):
            tokenloom.load(adapter)
        shutil.copy(toy("llama") / "config.json", adapter)


def test_a_deltanet_in_ggufs_order_is_refused(toy, tmp_path):
    write_adapter(toys.oracle(toy("qwen3.5")), tmp_path, target_modules=["in_proj_z"])
    checkpoint, model = read_native(resolve(toy("qwen3.5")))
    first = replace(model.layers[0], mixer=replace(model.layers[0].mixer, tiled=True))
    with pytest.raises(CheckpointError, match="GGUF stores in another order"):
        adapt(replace(model, layers=(first, *model.layers[1:])), checkpoint.weights, read_lora(tmp_path))


def test_rounding_spares_the_adapter_and_bits_stay_the_same(toy, made):
    with (
        tokenloom.load(toy("llama"), bits=4) as plain,
        tokenloom.load(toy("llama"), bits=4, adapter=made[0], threads=1, draft_model=toy("llama")) as one,
        tokenloom.load(toy("llama"), bits=4, adapter=made[0], threads=2, speculate=False) as two,
    ):
        assert one.info.weight_bytes - plain.info.weight_bytes >= 4 * (one.info.parameters - plain.info.parameters) > 0
        assert np.array_equal(one.logits(IDS)[:3], two.logits(IDS[:3]))
        first, second, third = (m.generate(IDS, max_tokens=12, temperature=0).token_ids for m in (one, two, plain))
        assert first == second != third


def test_weights_in_files_follow_the_adapter(toy, made, adapter, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENLOOM_CACHE", str(tmp_path / "cache"))
    on_disk, base = {"device_map": {"": "disk"}}, toys.oracle(toy("llama"))
    assert error(toy("llama"), adapter, made[1], **on_disk) < 1e-3
    assert list((tmp_path / "cache").iterdir())
    toys.edit_json(adapter / CONFIG, lora_alpha=0)
    assert error(toy("llama"), adapter, logits_of(base), **on_disk) < 1e-3
    assert error(toy("llama"), tmp_path / "other", write_adapter(base, tmp_path / "other", seed=1), **on_disk) < 1e-3


def test_from_the_hubs_cache_with_a_multimodal_models_names(toy, made, tmp_path, monkeypatch):
    root = tmp_path / "models--someone--adapter"
    folder = shutil.copytree(made[0], root / "snapshots" / ("a" * 40))
    (root / "refs").mkdir()
    (root / "refs/main").write_text("a" * 40)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    stored = safetensors.torch.load_file(made[0] / WEIGHTS)
    renamed = {key.replace(".layers.", ".language_model.layers."): value for key, value in stored.items()}
    renamed |= {f"base_model.model.model.visual.fc.lora_{part}.weight": torch.ones(3, 3) for part in "AB"}
    safetensors.torch.save_file(renamed, folder / WEIGHTS)
    toys.edit_json(folder / CONFIG, target_modules=INTRICATE)
    assert error(toy("llama"), "someone/adapter", made[1]) < 1e-3


CHAT = [{"role": "user", "content": "Hello"}]
OWN_TEMPLATE = "Q: {{ messages[0].content }}{{ eos_token }}"


def write_json(path, **values):
    path.write_text(json.dumps(values))


@pytest.mark.parametrize("file", ["chat_template.jinja", "tokenizer_config.json"])
@pytest.mark.parametrize("in_gguf", [False, True])
def test_an_adapters_own_template(tmp_path, file, in_gguf):
    folder, adapter = format_cases.source("nine-heads"), tmp_path / "adapter"
    write_adapter(toys.oracle(folder), adapter)
    base = gguf_files.write_gguf(folder, tmp_path / "base.gguf")[0] if in_gguf else folder
    (adapter / file).write_text(OWN_TEMPLATE if file.endswith("jinja") else json.dumps({"chat_template": OWN_TEMPLATE}))
    for template, text in ((None, "Q: Hello</s>"), ("A: {{ messages[0].content }}", "A: Hello")):
        model = tokenloom.load(base, adapter=adapter, chat_template=template)
        assert model.encode(CHAT) == model.encode(text, add_special_tokens=False)


def test_a_tokenizer_that_transformers_saved_with_an_adapter(toy, adapter):
    """Its end token is one that it has renamed, as is done with a model's reserved tokens."""
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (adapter / name).write_text((toy("llama") / name).read_text().replace("<unk>", "<|end|>"))
    reference = transformers.PreTrainedTokenizerFast.from_pretrained(adapter, eos_token="<|end|>")
    reference.chat_template = OWN_TEMPLATE
    reference.save_pretrained(adapter)
    model = tokenloom.load(toy("llama"), adapter=adapter)
    assert model.encode(CHAT) == reference.apply_chat_template(CHAT)["input_ids"]
    assert model.encode(CHAT)[-1] == 0
    for end in (0, 2):
        assert model.generate(CHAT, logit_bias={end: 100}, max_tokens=3).finish_reason == "stop"


@pytest.mark.parametrize("file", ["generation_config.json", "tokenizer_config.json", "special_tokens_map.json"])
def test_an_adapters_own_end_token(toy, adapter, file):
    def reply(token):
        return tokenloom.load(toy("llama"), adapter=adapter).generate(CHAT, logit_bias={token: 100}, max_tokens=3)

    assert reply(1).finish_reason == "length"
    write_json(adapter / file, **{"eos_token_id": 1} if file.startswith("generation") else {"eos_token": "<s>"})
    assert (reply(1).finish_reason, reply(2).finish_reason) == ("stop", "stop")
    assert tokenloom.load(toy("llama"), adapter=adapter).encode(CHAT) == tokenloom.load(toy("llama")).encode(CHAT)


def test_an_adapters_generation_settings_are_laid_over_the_models(copy_of, adapter):
    toys.edit_json((base := copy_of("llama")) / "generation_config.json", do_sample=False, max_new_tokens=9)
    expected = tokenloom.load(base, adapter=adapter).generate(CHAT, temperature=0, max_tokens=4).text
    write_json(adapter / "generation_config.json", max_new_tokens=4)
    assert tokenloom.load(base, adapter=adapter).generate(CHAT).text == expected


def test_tokenizer_files_that_do_not_fit_the_model(toy, adapter):
    def refuses(message):
        with pytest.raises(CheckpointError, match=message):
            tokenloom.load(toy("llama"), adapter=adapter)

    write_json(adapter / "tokenizer_config.json", eos_token="<|end|>")
    refuses("which is not one of this model's tokens")
    write_json(adapter / "tokenizer_config.json", added_tokens_decoder={0: {"content": "<|end|>"}})
    refuses("the id 0, unlike this model")
    toys.write_tokenizer(adapter, sentencepiece_style=False)
    refuses("has the tokenizer of another model")


def test_an_adapter_for_another_model(toy, made):
    with pytest.raises(CheckpointError, match=r"0.self_attn.q_proj is \[72, 72\] in the adapter and \[128, 64\] in"):
        tokenloom.load(toy("qwen3"), adapter=made[0])
    with pytest.raises(CheckpointError, match="in the adapter and not in the model"):
        tokenloom.load(toy("gpt2"), adapter=made[0])


@pytest.mark.parametrize(
    "change",
    [
        {"peft_type": "IA3"},
        {"use_dora": True},
        {"bias": "all"},
        {"lora_bias": True},
        {"modules_to_save": ["lm_head"]},
        {"init_lora_weights": "pissa"},
        {"target_parameters": ["mlp.experts.down_proj"]},
        {"task_type": "SEQ_CLS"},
        {"a_later_variant": 1},
        {"lora_alpha": "many"},
        {"alpha_pattern": {"[": 2}},
        {"exclude_modules": "["},
        {"target_modules": [3]},
        {"layers_to_transform": "first"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_fields_are_refused_by_name(toy, adapter, change):
    toys.edit_json(adapter / CONFIG, **change)
    with pytest.raises(CheckpointError, match=f": {next(iter(change))} is"):
        tokenloom.load(toy("llama"), adapter=adapter)


def pair(module, outputs=3, inputs=3):
    return {f"{module}.lora_A.weight": (3, inputs), f"{module}.lora_B.weight": (outputs, 3)}


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"model.embed_tokens.lora_embedding_A": (3, 397)}, "lora_embedding_A"),
        ({"lm_head.lora_A.weight": (3, 72)}, "lacks the lora_A or the lora_B"),
        (pair("lm_head") | {"lm_head.lora_A.weight": (4, 72)}, "the rank 3"),
        (pair("lm_head", 397, 72) | {"lm_head.base_layer.weight": (397, 72)}, "its own weights"),
        (pair("model.layers.0.mlp.experts.0.up_proj"), "adapts experts"),
        (pair("model.visual.fc"), "no part of the text model"),
    ],
)
def test_tensors_are_refused(toy, adapter, shapes, message):
    tensors = {f"base_model.model.{name}": torch.ones(shape) for name, shape in shapes.items()}
    safetensors.torch.save_file(tensors, adapter / WEIGHTS)
    with pytest.raises(CheckpointError, match=message):
        tokenloom.load(toy("llama"), adapter=adapter)


def test_bad_options(toy, made, tmp_path):
    with pytest.raises(ArgumentError, match="takes no adapter"):
        tokenloom.load(toy("llama"), adapter=made[0], backend="transformers")
    for given, message in ((3, "adapter"), (tmp_path / "no", "does not exist"), (toy("llama"), "is no PEFT adapter")):
        with pytest.raises(tokenloom.TokenloomError, match=message):
            tokenloom.load(toy("llama"), adapter=given)
