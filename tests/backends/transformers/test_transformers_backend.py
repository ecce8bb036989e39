"""Families with no native description, against transformers' own `generate` and uncached forward pass."""

import functools
import os
import shutil
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from support import steps, toys
from support.described_gpus import pretend_gpus
from support.gguf_files import write_gguf
from support.steps import engine_of
from transformers.models.opt.modeling_opt import OPTForCausalLM

import tokenloom
from tokenloom import ArgumentError, CheckpointError, OutOfMemoryError
from tokenloom.backends.transformers import caches
from tokenloom.models.support import NotNativeError

BASE = {"vocab_size": toys.VOCAB_SIZE, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "hidden_size": 32}
BASE |= {"num_hidden_layers": 2}
HEADS = {"num_attention_heads": 4, "max_position_embeddings": 700}
GROUPED = HEADS | {"num_key_value_heads": 2, "intermediate_size": 48}
LONGROPE = {"rope_type": "longrope", "rope_theta": 100.0, "original_max_position_embeddings": 32, "factor": 2.0}
LONGROPE |= {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
FAMILIES = {
    "opt": HEADS | {"ffn_dim": 48, "word_embed_proj_dim": 32},
    "falcon": HEADS,
    "starcoder2": GROUPED | {"sliding_window": 20},
    "mamba": {"state_size": 4},
    "rwkv": {"attention_hidden_size": 32, "intermediate_size": 48, "context_length": 700},
    "jamba": GROUPED | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2, "mamba_d_state": 4},
    "openai-gpt": HEADS,  # has no cache
}
OTHERS = {"olmo2": GROUPED | {"rope_parameters": LONGROPE}, "bert": HEADS | {"intermediate_size": 48}}
GREEDY = {"temperature": 0, "ignore_eos": True, "max_tokens": 10}
PROMPTS = [toys.random_ids(count, count) for count in (1, 7, 30)]
pytestmark = pytest.mark.filterwarnings("ignore:This model has no cache")
every_family = pytest.mark.parametrize("family", FAMILIES)


def save(model, folder):
    torch.manual_seed(0)
    for key, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, mean=float(parameter.ndim == 1 and key.endswith("weight")), std=0.3)
    model.save_pretrained(folder)
    toys.write_tokenizer(folder, sentencepiece_style=True)
    return folder


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    @functools.cache
    def make(family):
        config = transformers.AutoConfig.for_model(family, **BASE | (FAMILIES | OTHERS)[family])
        return save(transformers.AutoModelForCausalLM.from_config(config), tmp_path_factory.mktemp(family))

    return make


@pytest.fixture
def copy(folder, tmp_path):
    def make(family, **changes):
        path = Path(shutil.copytree(folder(family), tmp_path / family))
        toys.edit_json(path / "config.json", **changes)
        return path

    return make


def load(path, **options):
    return tokenloom.load(path, **{"backend": "transformers", "precision": "exact", "threads": 1} | options)


oracle = functools.cache(toys.oracle)


def greedy(path, prompt, count=10):
    ids = torch.tensor([prompt])
    options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None}
    return oracle(path).generate(ids, attention_mask=torch.ones_like(ids), **options)[0, len(prompt) :].tolist()


def logits(path, ids):
    with torch.no_grad():
        return oracle(path)(torch.tensor([ids]), use_cache=False).logits[0]


def assert_right(path, prompt, completion):
    """Every token is the likeliest, with its own probability. A random model's tokens alone can hide a bad state."""
    best = logits(path, prompt + completion.token_ids).log_softmax(1)[len(prompt) - 1 : -1].max(1)
    assert completion.token_ids == best.indices.tolist()
    np.testing.assert_allclose([token.logprob for token in completion.tokens], best.values, atol=5e-4)


def calls(model, before=lambda: None):
    """Records the sequences, tokens and rows of logits in each forward call. `before` runs ahead of its head."""
    module, seen = engine_of(model).backend.features.runner.model, []
    module.get_output_embeddings().register_forward_pre_hook(lambda *_: before())
    module.register_forward_hook(
        lambda _, args, given, output: seen.append((*given["input_ids"].shape, output.logits.shape[1])),
        with_kwargs=True,
    )
    return seen


@every_family
def test_greedy_tokens_are_transformers_own_alone_and_in_a_batch(folder, family):
    expected = [greedy(folder(family), prompt) for prompt in PROMPTS]
    with pytest.warns(UserWarning, match=f"'{family}'.*through transformers") as notices:
        model = tokenloom.load(folder(family), threads=1)
    assert len(notices) == 1 + (family == "openai-gpt")
    together = model.generate_many(PROMPTS, **GREEDY, logprobs=0)
    assert [each.token_ids for each in together] == expected
    for prompt, each in zip(PROMPTS, together, strict=True):
        assert_right(folder(family), prompt, each)
    assert [model.generate(prompt, **GREEDY).token_ids for prompt in PROMPTS] == expected
    steps.assert_idle(model)
    assert not engine_of(model).states.held


@every_family
def test_long_prompts_scores_and_logits(folder, family):
    model, ids = load(folder(family)), toys.random_ids(540)
    assert_right(folder(family), ids, model.generate(ids, **GREEDY | {"max_tokens": 2}, logprobs=0))
    expected = logits(folder(family), ids)
    np.testing.assert_allclose(model.logits(ids), expected, atol=2e-3)
    scores = [token.logprob for token in model.score(ids[:30], ids[30:50])]
    np.testing.assert_allclose(scores, expected.log_softmax(1)[range(29, 49), ids[30:50]], atol=2e-3)


@pytest.mark.parametrize("family", ["falcon", "mamba"])
def test_streams_stops_and_cancelling(folder, family):
    model, expected = load(folder(family)), greedy(folder(family), PROMPTS[1])
    pieces = list(model.stream(PROMPTS[1], **GREEDY))
    assert steps.ids_of(pieces) == expected
    assert "".join(piece.text for piece in pieces) == pieces[-1].completion.text
    stopped = model.generate(PROMPTS[1], **GREEDY, stop_ids=[expected[4]])
    assert (stopped.token_ids, stopped.finish_reason) == (expected[: expected.index(expected[4]) + 1], "stop")
    with model.stream(PROMPTS[2], ignore_eos=True) as stream:
        next(stream)
        assert engine_of(model).states.held
    assert not engine_of(model).states.held
    steps.assert_idle(model)


def test_a_seed_draws_what_the_native_back_end_draws(toy):
    options = {"seed": 3, "temperature": 0.9, "top_k": 30, "max_tokens": 12, "ignore_eos": True}
    native, other = (load(toy("llama"), backend=name) for name in ("native", "transformers"))
    assert native.generate("Hello", **options).token_ids == other.generate("Hello", **options).token_ids
    for name in ("parameters", "vocab_size", "context_length", "bits", "cache_bits", "family", "device_map"):
        assert getattr(other.info, name) == getattr(native.info, name)
    assert (other.info.backend, other.info.weight_bytes) == ("transformers", 4 * native.info.parameters)


@pytest.mark.parametrize(("family", "most"), [("opt", 3), ("falcon", 3), ("starcoder2", 1), ("jamba", 1)])
def test_plain_caches_decode_together_and_prompts_give_one_row(folder, family, most):
    model = load(folder(family))
    seen = calls(model)
    model.generate_many(PROMPTS, **GREEDY, speculate=False)
    assert max(sequences for sequences, _, _ in seen) == most
    assert {rows for _, _, rows in seen} == {1}


@every_family
def test_cached_tokens_are_those_that_were_not_computed(folder, family):
    model = load(folder(family), speculate=False)
    seen = calls(model)
    turn = PROMPTS[2] + model.generate(PROMPTS[2], **GREEDY).token_ids + [5, 6, 7]
    for prompt, reused in (
        (turn, 0 if family == "openai-gpt" else 39),
        ([*turn[:20], 8, 9], 20 if family in ("opt", "falcon") else 0),
    ):
        seen.clear()
        reply = model.generate(prompt, **GREEDY | {"max_tokens": 1}, logprobs=0)
        assert reply.usage.cached_tokens == reused == len(prompt) - sum(tokens for _, tokens, _ in seen)
        assert_right(folder(family), prompt, reply)


@pytest.mark.parametrize(("family", "budget"), [("opt", 33_000), ("mamba", 9_000), ("jamba", 16_500)])
def test_a_small_cache_makes_requests_take_turns(folder, family, budget):
    model = load(folder(family), cache_bytes=budget, speculate=False)
    store, prompts = engine_of(model).states, [toys.random_ids(9, seed) for seed in range(5)]

    def check(batch=None):
        held = [state.cache for state in (*store.held.values(), *store.idle)]
        assert caches.size_of(held) <= model.info.cache_bytes <= budget

    seen = steps.spy(model, check)
    for prompt, each in zip(
        prompts, model.generate_many(prompts, **GREEDY | {"max_tokens": 30}, logprobs=0), strict=True
    ):
        assert_right(folder(family), prompt, each)
    check()
    assert 1 < max(map(len, seen)) < len(prompts)
    preempted = any(start + count > 9 and count > 1 for step in seen for start, count in step)
    assert preempted == (family != "mamba")  # whose state does not grow
    steps.assert_idle(model)


@pytest.mark.parametrize("family", ["opt", "starcoder2", "mamba", "rwkv", "jamba"])
@pytest.mark.parametrize("failure", [KeyboardInterrupt, MemoryError])
def test_a_step_that_breaks_off_spoils_nothing(folder, family, failure):
    model, failures = load(folder(family)), []

    def fail():
        if failures:
            raise failures.pop()

    calls(model, fail)
    streams = [model.stream(prompt, **GREEDY, logprobs=0) for prompt in PROMPTS[1:]]
    next(streams[0])
    next(streams[1])
    failures.append(failure)
    if failure is KeyboardInterrupt:
        with pytest.raises(KeyboardInterrupt):
            model.generate([5], **GREEDY)
    for prompt, stream in zip(PROMPTS[1:], streams, strict=True):
        assert_right(folder(family), prompt, list(stream)[-1].completion)
    assert not failures


@pytest.mark.parametrize("family", ["opt", "starcoder2", "mamba"])
def test_a_step_can_be_run_twice(folder, family):
    model = load(folder(family))
    steps.spy(model, engine_of(model).backend.step)
    for prompt, each in zip(PROMPTS, model.generate_many(PROMPTS, **GREEDY, logprobs=0), strict=True):
        assert_right(folder(family), prompt, each)


def test_drafts_only_where_they_can_be_taken_back(folder, toy):
    model = steps.fix_costs(load(folder("opt"), draft_model=toy("llama")))
    seen = steps.spy(model)
    assert_right(folder("opt"), PROMPTS[1], model.generate(PROMPTS[1], **GREEDY, logprobs=0))
    assert any(start and count > 1 for step in seen for start, count in step)

    model = steps.fix_costs(load(folder("mamba")))
    seen = steps.spy(model)
    model.generate([5] * 20, **GREEDY, logit_bias={5: 100})
    assert seen[1:] == [[(start, 1)] for start in range(20, 29)]
    with pytest.raises(ArgumentError, match="draft_model cannot be used"):
        load(folder("mamba"), draft_model=toy("llama"))


@pytest.mark.parametrize("broken", ["chunks", "cache"])
def test_a_model_that_silently_misuses_its_cache(folder, monkeypatch, broken):
    forward = OPTForCausalLM.forward

    @functools.wraps(forward)
    def forgetful(self, input_ids, **given):
        if broken == "cache" or input_ids.shape[1] > 1:
            given = {name: value for name, value in given.items() if not isinstance(value, transformers.Cache)}
        return forward(self, input_ids, **given)

    monkeypatch.setattr(OPTForCausalLM, "forward", forgetful)
    model, ids = load(folder("opt")), toys.random_ids(530)
    reply = model.generate(ids, **GREEDY | {"max_tokens": 3}, logprobs=0)
    monkeypatch.undo()
    assert_right(folder("opt"), ids, reply)


@pytest.mark.parametrize("message", ["DefaultCPUAllocator: can't allocate memory", "CUBLAS_STATUS_ALLOC_FAILED"])
def test_running_out_of_memory_in_the_probe_is_not_blamed_on_the_model(folder, monkeypatch, message):
    forward = OPTForCausalLM.forward

    @functools.wraps(forward)
    def short_of_memory(self, **inputs):
        if inputs["use_cache"]:
            raise RuntimeError(message)
        return forward(self, **inputs)

    monkeypatch.setattr(OPTForCausalLM, "forward", short_of_memory)
    with pytest.raises(OutOfMemoryError, match="while loading"):
        load(folder("opt"))


def test_longrope_is_fixed_by_the_context_length(folder):
    ids, path = toys.random_ids(40), folder("olmo2")
    short = load(path)
    assert short.info.context_length == 32
    np.testing.assert_allclose(short.logits(ids[:20]), logits(path, ids[:20]), atol=1e-3)
    np.testing.assert_allclose(load(path, context_length=64).logits(ids[:20]), logits(path, ids)[:20], atol=1e-3)


def test_the_text_part_of_a_multimodal_model(tmp_path):
    vision = {"hidden_size": 32, "attention_heads": 4, "num_hidden_layers": 1, "num_global_layers": 1}
    vision |= {"intermediate_size": 32, "image_size": 28, "intermediate_layers_indices": [0], "vision_output_dim": 64}
    text = BASE | GROUPED | {"cross_attention_layers": [1], "num_hidden_layers": 3}
    config = transformers.AutoConfig.for_model("mllama", text_config=text, vision_config=vision)
    whole = transformers.AutoModelForImageTextToText.from_config(config).eval()
    model = load(save(whole, tmp_path))
    with torch.no_grad():
        np.testing.assert_allclose(model.logits(PROMPTS[2]), whole(torch.tensor(PROMPTS[2:])).logits[0], atol=1e-3)


@pytest.mark.parametrize(("family", "tied"), [("mistral3", True), ("mistral3", False), ("llava", False)])
def test_a_multimodal_model_whose_text_part_alone_is_causal(tmp_path, family, tied):
    vision = {"model_type": "pixtral", "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    rope = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 8}
    text = {"model_type": "ministral3", "head_dim": 8, "rope_parameters": rope | {"llama_4_scaling_beta": 0.5}}
    text["hidden_act"] = "mish"  # which is not native
    parts = {"text_config": BASE | GROUPED | text, "vision_config": vision | {"num_attention_heads": 2}}
    config = transformers.AutoConfig.for_model(family, tie_word_embeddings=tied, **parts)
    whole = transformers.AutoModelForImageTextToText.from_config(config).eval()
    toys.edit_json(save(whole, tmp_path) / "config.json", tie_word_embeddings=None)  # as published configs have it
    with pytest.warns(UserWarning, match="through transformers"):
        model = load(tmp_path, backend=None)
    with torch.no_grad():
        np.testing.assert_allclose(model.logits(PROMPTS[2]), whole(torch.tensor(PROMPTS[2:])).logits[0], atol=1e-3)


def test_a_bare_pickle_in_16_bits_that_is_then_overwritten(folder, copy, tmp_path):
    path, file = copy("opt"), tmp_path / "weights.pt"
    (path / "model.safetensors").unlink()
    rounded = toys.oracle(folder("opt")).half()
    torch.save(rounded.state_dict(), file)
    wide = load(path, weights_file=file)
    narrow = load(path, weights_file=file, precision="fast", max_memory={"cpu": 15 * wide.info.parameters})
    file.write_bytes(bytes(file.stat().st_size))
    assert (wide.info.bits, narrow.info.bits, narrow.info.cache_bits) == (32, 16, 16)
    with torch.no_grad():
        expected = rounded.float()(torch.tensor(PROMPTS[2:])).logits[0]
    np.testing.assert_allclose(wide.logits(PROMPTS[2]), expected, atol=1e-3)
    np.testing.assert_allclose(narrow.logits(PROMPTS[2]), expected, atol=0.1)


def test_loading_is_silent_and_leaves_no_settings_behind(folder, capfd):
    def settings():
        logging, random = transformers.logging, torch.get_rng_state().tolist()
        return (
            logging.get_verbosity(),
            logging.is_progress_bar_enabled(),
            dict(os.environ),
            random,
            torch.get_num_threads(),
        )

    path = folder("jamba")
    before, _ = settings(), capfd.readouterr()
    with warnings.catch_warnings(action="error"):
        load(path).generate("Hello", max_tokens=2)
    assert (settings(), tuple(capfd.readouterr())) == (before, ("", ""))


def test_code_and_kernels_that_a_known_family_names_are_not_used(folder, copy):
    code = {"AutoConfig": "modeling_falcon.FalconConfig", "AutoModelForCausalLM": "modeling_falcon.FalconForCausalLM"}
    kernels = dict.fromkeys(["attn_implementation", "_attn_implementation_internal"], "owner/kernel")
    path = copy("falcon", auto_map=code, transformers_weights="other.safetensors", **kernels)
    (path / "modeling_falcon.py").write_text("raise SystemExit")
    assert load(path).generate(PROMPTS[1], **GREEDY).token_ids == greedy(folder("falcon"), PROMPTS[1])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "loom", "auto_map": {"AutoConfig": "own.Config"}}, "'loom' model needs its own code"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Better"}}, r"needs its own code \(own.Better\)"),
        ({"auto_map": {"AutoModelForCausalLM": "modeling_mine.OPTForCausalLM"}}, "needs its own code"),
        ({"auto_map": {"AutoModelForCausalLM": "modeling_falcon.FalconForCausalLM"}}, "needs its own code"),
        ({"model_type": "loom"}, "'loom', which transformers .* does not have"),
        ({"model_type": "t5"}, "'t5', which transformers .* does not have as a causal"),
        ({"model_type": "llava", "text_config": {"model_type": "cohere"}}, "text_config's model_type is 'cohere'"),
        ({"model_type": None}, "model_type is missing"),
        ({"is_encoder_decoder": True}, "an encoder with a decoder"),
        ({"quantization_config": {"quant_method": "fp8"}}, r"is quantised \(fp8\)"),
        ({"num_hidden_layers": 3}, "has no tensor 'model.decoder.layers.2"),
        ({"num_hidden_layers": 1}, "16 tensors that the config does not call for"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000"),
        ({"ffn_dim": 40}, r"has the shape \[48\], but the config calls for \[40\]"),
        ({"ffn_dim": 10**9}, "weights, but the config calls for"),
        ({"hidden_size": "wide"}, "could not .*hidden_size"),
        ({"num_attention_heads": 5}, "could not .*divisible"),
    ],
)
def test_a_checkpoint_that_is_refused(copy, changes, message):
    with pytest.raises(CheckpointError, match=message):
        load(copy("opt", **changes))


def test_damaged_weights(copy):
    file = copy("opt") / "model.safetensors"
    tensors = safetensors.torch.load(file.read_bytes())
    tensors["model.decoder.final_layer_norm.bias"][0] = torch.nan
    file.write_bytes(data := safetensors.torch.save(tensors))
    with pytest.raises(tokenloom.GenerationError, match="NaN"):
        load(file.parent).generate("Hello")
    file.write_bytes(data[:-100])
    with pytest.raises(CheckpointError, match="cut off"):
        load(file.parent)


def test_an_encoder_is_refused(folder, tmp_path):
    xlm = transformers.AutoConfig.for_model("xlm", vocab_size=toys.VOCAB_SIZE, emb_dim=32, n_layers=1, n_heads=4)
    for path in (folder("bert"), save(transformers.AutoModelForCausalLM.from_config(xlm), tmp_path)):
        with pytest.raises(CheckpointError, match="lets a token see those after it"):
            load(path)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"bits": 4}, ArgumentError, "bits is 4, but the transformers back end does not quantise"),
        ({"group_size": 32}, ArgumentError, "group_size is 32"),
        ({"cache_bits": 8}, ArgumentError, "cache_bits is 8.*here in 32 bits"),
        ({"cache_bytes": 100}, ArgumentError, "needs at least 8192"),
        ({"cache_bytes": 10**15}, OutOfMemoryError, "cache_bytes is .* only"),
        ({"context_length": 701}, ArgumentError, "only 700 positions"),
        ({"device_map": {"": "disk"}}, ArgumentError, "cannot split"),
        ({"device_map": {"0": "disk", "": "cpu"}}, ArgumentError, "cannot split"),
        ({"max_memory": {"cpu": 1000}}, OutOfMemoryError, "This model needs .* Raise max_memory"),
        ({"backend": "native"}, CheckpointError, "'opt'.*backend unset"),
        ({"backend": "torch"}, CheckpointError, "'opt'.*backend unset"),
    ],
)
def test_an_option_that_is_refused(folder, options, error, message):
    with pytest.raises(error, match=message):
        load(folder("opt"), **options)


def test_options_that_are_honoured(folder):
    model = load(folder("opt"), device_map={"": "cpu"}, cache_bits=32, context_length=20, threads=3)
    threads = []
    calls(model, lambda: threads.append(torch.get_num_threads()))
    assert len(model.generate([5], ignore_eos=True).token_ids) == 19
    assert set(threads) == {3}


def test_gguf_is_refused(toy, tmp_path):
    write_gguf(toy("gpt2"), tmp_path / "toy.gguf")
    with pytest.raises(ArgumentError, match="does not read GGUF"):
        load(tmp_path / "toy.gguf")


def test_a_native_family_can_hand_a_model_over(toy, monkeypatch):
    def model(family):
        raise NotNativeError("It has a new field")

    monkeypatch.setattr("tokenloom.models.families.llama.Llama.model", model)
    with pytest.warns(UserWarning, match="It has a new field. It runs through transformers"):
        assert tokenloom.load(toy("llama"), threads=1).info.backend == "transformers"


def test_without_transformers_the_error_names_the_extra(folder, monkeypatch):
    path = folder("mamba")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(CheckpointError, match=r"'mamba'.*\[torch\]"):
        tokenloom.load(path)
    with pytest.raises(ArgumentError, match=r"\[torch\]"):
        load(path)


def test_auto_takes_the_first_gpu_that_holds_the_whole_model(copy, monkeypatch):
    path = copy("falcon")
    toys.oracle(path).bfloat16().save_pretrained(path)
    pretend_gpus(monkeypatch, 1000, 10**9)
    model = load(path, device="auto", precision="fast")
    assert (model.info.device, model.info.device_map, model.info.bits) == ("cuda:1", {"": "cuda:1"}, 16)
    seen = calls(model)
    model.generate_many(PROMPTS, **GREEDY)
    assert (3, 1, 1) in seen  # rounding was not taken for a fault
    assert load(path, device="cuda:1").info.bits == 32
    with pytest.raises(OutOfMemoryError, match="of cuda:0's memory"):
        load(path, device="cuda")
    with pytest.warns(UserWarning, match="no one GPU has room"):
        assert load(path, device="auto", max_memory={0: 1000}).info.device == "cpu"
