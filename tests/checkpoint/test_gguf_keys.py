"""Every key of a GGUF file is read, refused by name, or known to change nothing."""

import os
import re
from pathlib import Path

import pytest
import tokenizers

from tokenloom import CheckpointError
from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.gguf_file import GgufFile
from tokenloom.checkpoint.gguf_metadata import Metadata
from tokenloom.models import GGUF_FAMILIES
from tokenloom.text.gguf import parts_from_gguf

LLAMA_CPP = os.environ.get("LLAMA_CPP")
SIZES = {"embedding_length": 64, "block_count": 2, "context_length": 512, "attention.head_count": 4}
SIZES |= {"attention.layer_norm_rms_epsilon": 1e-5, "rope.freq_base": 500.0}
EXPERTS = {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": 8}
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0}
GPT_OSS = EXPERTS | YARN | {"attention.sliding_window": 8}


def config_of(architecture, keys):
    values = {f"{architecture}.{key}": value for key, value in (SIZES | keys).items() if value is not None}
    metadata = Metadata(GgufFile(Config(Path("toy.gguf"), values), dict.fromkeys("ab")), architecture)
    config = GGUF_FAMILIES[architecture].gguf_config(metadata)
    metadata.finish()
    return config


@pytest.mark.parametrize(
    ("architecture", "keys"),
    [
        ("llama", {"num_loops": 2}),
        ("llama", {"novel": 0.5}),
        ("llama", {"hidden_activation": "gelu"}),
        ("llama", {"attention.rope_pattern": [False, False]}),
        ("llama", {"swiglu_clamp_exp": [0.0, 7.0]}),
        ("llama", EXPERTS | {"expert_weights_norm": False}),
        ("qwen3", YARN | {"rope.scaling.yarn_ext_factor": 0.0}),
        ("qwen2", {"rope.freq_base": None}),
        ("gpt-oss", GPT_OSS | {"rope.freq_base_swa": 1e4}),
        ("gpt-oss", {**EXPERTS, **YARN, "attention.sliding_window": None}),
        ("gpt-oss", {**EXPERTS, "attention.sliding_window": 8, "rope.scaling.type": None}),
    ],
)
def test_a_key_that_changes_the_mathematics_or_is_lost(architecture, keys):
    with pytest.raises(CheckpointError, match=re.escape(f"{architecture}.{[*keys][-1]} is")):
        config_of(architecture, keys)


def test_keys_that_change_nothing():
    images = {"vision.rope.freq_base": 100.0, "image_token_id": 5, "n_deepstack_layers": 3, "rope.mrope_section": [1]}
    off = {"num_loops": 1, "novel": 0, "swiglu_clamp_exp": [0.0, 0.0], "attention.rope_pattern": [True, True]}
    others = {"tensor_data_layout": "Meta AI original pth", "vocab_size": 9, "expert_weights_norm": False}
    others |= {"split.tensors.count": 20, "quantize.imatrix.file": "a.dat", "source_quantization": "hf_fp8"}
    assert config_of("llama", images | off | others) == config_of("llama", {})
    assert config_of("qwen2", {"use_parallel_residual": True}) == config_of("qwen2", {})
    assert config_of("gpt-oss", GPT_OSS | {"rope.freq_base_swa": 500.0}) == config_of("gpt-oss", GPT_OSS)


@pytest.mark.skipif(not LLAMA_CPP, reason="LLAMA_CPP does not name llama.cpp's source folder")
def test_of_all_llama_cpps_keys_only_these_are_passed_over():
    def is_passed_over(key):
        try:
            return config_of("llama", EXPERTS | {key: 3}) == config_of("llama", EXPERTS)
        except CheckpointError:
            return False

    keys = re.findall(r'LLM_KV_\w+,\s*"%s\.([\w.]+)"', Path(LLAMA_CPP, "src/llama-arch.cpp").read_text())
    assert set(filter(is_passed_over, keys)) == {
        *("vocab_size", "embedding_length_out", "tensor_data_layout", "leading_dense_block_count", "shortconv.l_cache"),
        *("expert_feed_forward_length", "expert_shared_feed_forward_length", "moe_latent_size"),
        *("attention.layer_norm_epsilon", "full_attention_interval", "rope.freq_base_swa"),
        *(
            f"rope.scaling.{key}"
            for key in ("finetuned", "original_context_length", "yarn_beta_fast", "yarn_beta_slow")
        ),
        *("pooling_type", "classifier.activation", "classifier.output_labels", "classifier.pooling_type"),
        *("decoder_start_token_id", "engram.pad_token_id", "ple.eos_token_id", "ple.image_token_id"),
        *("n_deepstack_layers", "deepstack_mapping", "rope.freq_base_spatial"),
        *(f"dense_{number}_feat_{end}" for number in (2, 3) for end in ("in", "out")),
        *("rope.dimension_sections", "rope.section_order"),
    }


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("normalizer.lowercase", True),
        ("remove_extra_whitespaces", True),
        ("precompiled_charsmap", [1]),
        ("metaspace.prepend_scheme", "last"),
    ],
)
def test_a_tokenizers_step_that_is_not_implemented(key, value):
    values = {"tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": ["a"], f"tokenizer.ggml.{key}": value}
    with pytest.raises(CheckpointError, match=f"{key} is"):
        parts_from_gguf(Config(Path("toy.gguf"), values))


@pytest.mark.parametrize(
    ("scheme", "add_space_prefix", "meant"),
    [("first", None, "first"), ("first", True, "first"), ("first", False, "never"), ("never", None, "never")],
)
def test_sentencepiece_follows_the_steps_of_its_tokenizer_json(scheme, add_space_prefix, meant):
    """llama.cpp's converter copies them, and Mistral 7B's scheme is "first"."""
    tokens = ["<unk>", "<s>", "</s>", "\u2581", "a", "\u00e9"]
    theirs = tokenizers.Tokenizer(tokenizers.models.BPE({token: id for id, token in enumerate(tokens)}, []))
    theirs.add_special_tokens(tokens[:3])
    theirs.normalizer = tokenizers.normalizers.NFC()
    theirs.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme=meant, split=False)
    values = {"model": "llama", "tokens": tokens, "token_type": [2, 3, 3, 1, 1, 1], "normalizer.nfc": True}
    values |= {"metaspace.prepend_scheme": scheme, "add_space_prefix": add_space_prefix}
    ours = parts_from_gguf(Config(Path("toy.gguf"), {f"tokenizer.ggml.{key}": each for key, each in values.items()}))
    for text in ("a a", " a", "<s>a</s> a", "a</s>e\u0301"):
        assert ours.vocabulary.encode(text) == theirs.encode(text).ids, text
