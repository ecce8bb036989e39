"""Tiny random models, saved by transformers, with tokenizers trained here."""

import copy
import json

import numpy as np
import tokenizers
import torch
import transformers
from tokenizers import decoders, normalizers, pre_tokenizers, processors, trainers

VOCAB_SIZE = 397
CORPUS = [
    "Hello world, the quick brown fox jumps over the lazy dog.",
    "A loom weaves thread into cloth; the shuttle passes between the warp and the weft, again and again.",
    "Numbers such as 1, 2, 3 and 42 are tokens too, and so are punctuation marks!",
    "The user asks a question and the assistant answers it with several further words.",
]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
_IDS = {"vocab_size": VOCAB_SIZE, "bos_token_id": 1, "eos_token_id": 2}
_LLAMA = _IDS | {
    "hidden_size": 72,
    "intermediate_size": 104,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 700,
}
_LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 64}
_BLOOM = _IDS | {"hidden_size": 96, "n_head": 6, "n_layer": 2}
_GPT2 = _IDS | {"n_embd": 80, "n_head": 4, "n_layer": 2, "n_positions": 320}

# name: (model_type, config, dtype)
TOYS = {
    "llama": ("llama", _LLAMA, "float32"),
    "llama3": (
        "llama",
        _LLAMA
        | {"head_dim": 80, "tie_word_embeddings": True}
        | {"rope_parameters": _LLAMA3 | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}},
        "bfloat16",
    ),
    "llama-linear-biases": (
        "llama",
        _LLAMA
        | {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu", "num_key_value_heads": 6}
        | {"rope_parameters": {"rope_type": "linear", "rope_theta": 300.0, "factor": 3.0}},
        "float16",
    ),
    "bloom": ("bloom", _BLOOM, "float16"),
    "bloom-late-residual": (
        "bloom",
        _BLOOM | {"n_head": 8, "apply_residual_connection_post_layernorm": True},
        "bfloat16",
    ),
    "gpt2": ("gpt2", _GPT2, "float32"),
    "gpt2-options": (
        "gpt2",
        _GPT2
        | {"n_inner": 50, "activation_function": "relu", "scale_attn_by_inverse_layer_idx": True}
        | {"scale_attn_weights": False, "tie_word_embeddings": False},
        "float16",
    ),
}

WINDOW = 20
_BASE = _LLAMA | {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "pad_token_id": 0}
_WIDE_HEADS = _BASE | {"head_dim": 32}
_SLIDING, _FULL, _LINEAR = "sliding_attention", "full_attention", "linear_attention"
_QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": WINDOW}
_YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 175}
_GEMMA = _WIDE_HEADS | {"sliding_window": WINDOW, "final_logit_softcapping": 4.0}
_GEMMA4 = _GEMMA | {
    "global_head_dim": 64,
    "vocab_size_per_layer_input": VOCAB_SIZE,
    "rope_parameters": {
        _SLIDING: {"rope_type": "default", "rope_theta": 100.0},
        _FULL: {"rope_type": "proportional", "rope_theta": 900.0, "partial_rotary_factor": 0.25},
    },
}
_LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 500.0,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.1, 1.2, 1.4, 1.7, 2.0],
    "long_factor": [1.2, 2.0, 3.0, 5.0, 8.0, 12.0],
}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_QWEN35 = _WIDE_HEADS | {
    "num_hidden_layers": 4,
    "layer_types": [_LINEAR, _FULL, _LINEAR, _FULL],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 500.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
_GRANITE = _BASE | {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.125,
    "residual_multiplier": 0.3,
    "logits_scaling": 2.0,
    "rms_norm_eps": 0.02,  # large enough to show whether it allows for the residual multiplier
}
_SIGMOID_EXPERTS = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "n_shared_experts": 2,
    "moe_intermediate_size": 32,
    "routed_scaling_factor": 1.5,
    "norm_topk_prob": True,
}
_LATENT = _BASE | _SIGMOID_EXPERTS | {"num_key_value_heads": 4, "first_k_dense_replace": 1, "kv_lora_rank": 64}
_LATENT |= {"qk_nope_head_dim": 32, "qk_rope_head_dim": 8, "v_head_dim": 24, "rms_norm_eps": 0.01}
_MINISTRAL3_ROPE = _YARN | {"original_max_position_embeddings": 16, "mscale": 1.0, "mscale_all_dim": 0.5}
_LFM = _BASE | {"num_hidden_layers": 3, "conv_bias": True, "norm_eps": 0.02}
_LFM3_ROPES = _GEMMA4["rope_parameters"] | {_FULL: _GEMMA4["rope_parameters"][_FULL] | {"partial_rotary_factor": 0.5}}
_GRANITE_HYBRID = _GRANITE | {
    "layer_types": [_LINEAR, _FULL],
    "position_embedding_type": "rope",
    "num_local_experts": 4,
    "intermediate_size": 32,
    "shared_intermediate_size": 64,
    **{f"mamba_{name}": size for name, size in {"n_heads": 8, "n_groups": 2, "d_state": 16, "chunk_size": 32}.items()},
    "mamba_proj_bias": True,
    "time_step_limit": [0.1, 1.0],
}
_NEMOTRON_H = {key: value for key, value in _WIDE_HEADS.items() if key != "num_hidden_layers"} | {
    "layers_block_type": [_LINEAR, "mlp", _FULL, "moe"],
    **_SIGMOID_EXPERTS,
    **{"n_shared_experts": 1, "moe_shared_expert_intermediate_size": 64, "moe_latent_size": 32},
    **{"mamba_num_heads": 8, "mamba_head_dim": 24, "n_groups": 2, "ssm_state_size": 16, "chunk_size": 32},
    **{"use_bias": True, "mlp_bias": True, "layer_norm_epsilon": 0.02},
}

# Each has all its family's features switched on.
_QWEN4 = _QWEN35 | {"num_hidden_layers": 2, "layer_types": [_LINEAR, _FULL], "output_gate_type": "sigmoid"}
_QWEN4 |= {"hc_count": 3, "hc_lowrank": 32, "indexer_head_dim": 24, "indexer_budget": 24, "indexer_compress_ratio": 4}
# With fewer heads, runs tie at a score of zero, and transformers takes any of them.
_QWEN4 |= {"indexer_n_heads": 15, "indexer_kv_heads": 1}
_NGRAMS = {"ple_layer_ids": [1], "ple_embed_dim": 128, "heads_per_ngram": 2, "ngram_vocab_size_base": 100}
_NGRAMS |= {"split_ngram_parts": 4}
FAMILY_TOYS = {
    "qwen2": ("qwen2", _BASE | _QWEN_WINDOW | {"max_window_layers": 1, "tie_word_embeddings": True}, "bfloat16"),
    "qwen3": ("qwen3", _WIDE_HEADS | _QWEN_WINDOW | {"max_window_layers": 1, "rope_parameters": _YARN}, "float32"),
    "mistral": ("mistral", _WIDE_HEADS | {"sliding_window": WINDOW}, "float16"),
    "gemma2": ("gemma2", _GEMMA | {"query_pre_attn_scalar": 24, "attn_logit_softcapping": 3.0}, "float32"),
    "gemma3": (
        "gemma3_text",
        _GEMMA
        | {"query_pre_attn_scalar": 24, "num_hidden_layers": 3, "layer_types": [_SLIDING, _FULL, _SLIDING]}
        | {
            "rope_parameters": {
                _SLIDING: {"rope_type": "default", "rope_theta": 100.0},
                _FULL: {"rope_type": "linear", "rope_theta": 900.0, "factor": 4.0},
            }
        },
        "bfloat16",
    ),
    "gemma4": (
        "gemma4_text",
        _GEMMA4
        | {"num_hidden_layers": 5, "layer_types": [_SLIDING, _SLIDING, _FULL, _SLIDING, _FULL]}
        | {"hidden_size_per_layer_input": 32, "num_kv_shared_layers": 2, "use_double_wide_mlp": True},
        "float32",
    ),
    "gemma4-moe": (
        "gemma4_text",
        _GEMMA4
        | {"layer_types": [_SLIDING, _FULL], "hidden_size_per_layer_input": 0}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 32},
        "float32",
    ),
    "phi3": (
        "phi3",
        _BASE
        | {"sliding_window": WINDOW, "max_position_embeddings": 2800, "original_max_position_embeddings": 700}
        | {"rope_parameters": _LONGROPE},
        "float32",
    ),
    "smollm3": ("smollm3", _BASE | _QWEN_WINDOW | {"no_rope_layer_interval": 2}, "float32"),
    "gpt-neox": (
        "gpt_neox",
        {key: value for key, value in _BASE.items() if key != "num_key_value_heads"} | {"rotary_pct": 0.5},
        "float16",
    ),
    "mixtral": ("mixtral", _BASE | {"sliding_window": WINDOW, "num_local_experts": 4}, "float32"),
    "qwen3-moe": (
        "qwen3_moe",
        _WIDE_HEADS
        | _QWEN_WINDOW
        | _EXPERTS
        | {"num_hidden_layers": 3, "mlp_only_layers": [1], "norm_topk_prob": True},
        "float32",
    ),
    "gpt-oss": (
        "gpt_oss",
        _WIDE_HEADS
        | {"sliding_window": WINDOW, "num_local_experts": 6, "num_experts_per_tok": 2}
        | {"rope_parameters": _YARN | {"truncate": False, "beta_fast": 32.0, "beta_slow": 1.0}},
        "float32",
    ),
    "qwen3.5": ("qwen3_5_text", _QWEN35, "float32"),
    "qwen3.5-moe": ("qwen3_5_moe_text", _QWEN35 | _EXPERTS | {"shared_expert_intermediate_size": 64}, "float32"),
    "ministral3": (
        "ministral3",
        _WIDE_HEADS | {"sliding_window": WINDOW, "rope_parameters": _MINISTRAL3_ROPE | {"llama_4_scaling_beta": 0.2}},
        "float32",
    ),
    "granite": ("granite", _GRANITE | {"attention_bias": True, "mlp_bias": True}, "float32"),
    "granite-moe": ("granitemoeshared", _GRANITE | {"num_local_experts": 4, "shared_intermediate_size": 32}, "float32"),
    "qwen3-next": (
        "qwen3_next",
        _QWEN35
        | _EXPERTS
        | {"num_hidden_layers": 2, "layer_types": [_LINEAR, _FULL], "linear_key_head_dim": 16}
        | {"shared_expert_intermediate_size": 64, "mlp_only_layers": [1], "norm_topk_prob": False}
        | {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5}},
        "float32",
    ),
    "qwen4": ("qwen4_text", _QWEN4, "float32"),
    "qwen4-moe": ("qwen4_exp_text", _QWEN4 | _EXPERTS | _NGRAMS | {"shared_expert_intermediate_size": 64}, "float32"),
    "glm4-moe": ("glm4_moe", _WIDE_HEADS | _SIGMOID_EXPERTS | {"attention_bias": True, "use_qk_norm": True}, "float32"),
    "minimax-m2": (
        "minimax_m2",
        _WIDE_HEADS | {"num_local_experts": 4, "num_experts_per_tok": 2, "rotary_dim": 16},
        "float32",
    ),
    "lfm2": (
        "lfm2",
        _LFM | {"layer_types": ["conv", _FULL, "conv"], "intermediate_size": 140, "block_multiple_of": 32},
        "float32",
    ),
    "lfm2-moe": (
        "lfm2_moe",
        _LFM
        | _EXPERTS
        | {"num_hidden_layers": 2, "layer_types": [_FULL, "conv"], "num_dense_layers": 1, "routed_scaling_factor": 1.5},
        "float32",
    ),
    "lfm3": (
        "lfm3",
        _LFM
        | {"layer_types": [_SLIDING, "conv", _FULL], "head_dim": 32, "sliding_window": WINDOW}
        | {"attention_bias": True, "rope_parameters": _LFM3_ROPES},
        "float32",
    ),
    "granite-hybrid": ("granitemoehybrid", _GRANITE_HYBRID, "float32"),
    "nemotron-h": ("nemotron_h", _NEMOTRON_H, "float32"),
    "deepseek-v3": (
        "deepseek_v3",
        _LATENT
        | {"q_lora_rank": 32, "attention_bias": True}
        | {"rope_parameters": _YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}},
        "float32",
    ),
    "glm4-moe-lite": (
        "glm4_moe_lite",
        _LATENT | {"q_lora_rank": None, "rope_interleave": False, "n_group": 1, "topk_group": 1},
        "bfloat16",
    ),
}
ZERO_CENTRED = (
    "Gemma2RMSNorm",
    "Gemma3RMSNorm",
    "Qwen3_5RMSNorm",
    "Qwen3_5MoeRMSNorm",
    "Qwen3NextRMSNorm",
    "Qwen4TextRMSNorm",
    "Qwen4ExpTextRMSNorm",
    "Qwen4MoeTextRMSNorm",
)


def write_tokenizer(folder, sentencepiece_style):
    """Byte-level with no BOS, or Llama 2's kind: spaces as U+2581, byte fallback and a BOS."""
    specials = ["<unk>", "<s>", "</s>"]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=sentencepiece_style))
    if sentencepiece_style:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        tokenizer.pre_tokenizer = pre_tokenizers.Split("▁", "merged_with_next")
        stages = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        tokenizer.decoder = decoders.Sequence(stages)
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
        options = {"special_tokens": specials + [f"<0x{byte:02X}>" for byte in range(256)]}
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        options = {"special_tokens": specials, "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    corpus = CORPUS + ["Hello world"] * 20
    tokenizer.train_from_iterator(
        corpus, trainers.BpeTrainer(vocab_size=VOCAB_SIZE - 2, show_progress=False, **options)
    )
    stored = json.loads(tokenizer.to_str())
    stored["added_tokens"] = stored["added_tokens"][: len(specials)]
    (folder / "tokenizer.json").write_text(json.dumps(stored))
    config = {"bos_token": "<s>", "eos_token": "</s>", "clean_up_tokenization_spaces": True}
    (folder / "tokenizer_config.json").write_text(
        json.dumps(config | ({"chat_template": TEMPLATE} if sentencepiece_style else {}))
    )


def _spread(model, key, parameter):
    """The mean and deviation to draw it with."""
    owner, _, leaf = key.rpartition(".")
    if leaf in ("sinks", "A_log", "dt_bias"):
        return {"sinks": 2.0, "A_log": -1.5, "dt_bias": -0.5}[leaf], 1.0
    if leaf == "gate_up_proj_bias":
        return 0.0, 4.0  # often past gpt-oss's limit
    if leaf == "down_proj" and model.config.model_type == "gpt_oss":
        return 0.0, 0.02
    if owner.endswith(("conv1d", "conv.conv")):
        return 0.0, 0.5
    if owner.endswith(("q_norm", "k_norm")) and model.config.model_type == "gemma4_text":
        return 0.5, 0.1  # its scores are not scaled
    is_gain = parameter.ndim == 1 and leaf.endswith(("weight", "scale", "scalar"))
    return float(is_gain and type(model.get_submodule(owner)).__name__ not in ZERO_CENTRED), 0.15


def write_toy(name, folder, **changes):
    """Every parameter is large enough, norms and biases too, that leaving one out shows. `changes` are the config's."""
    family, settings, dtype = (TOYS | FAMILY_TOYS)[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(settings | changes))
    model = transformers.AutoModelForCausalLM.from_config(config)
    scalars = [(key, buffer) for key, buffer in model.named_buffers() if key.endswith(("layer_scalar", "_bias"))]
    for key, parameter in [*model.named_parameters(), *scalars]:
        torch.nn.init.normal_(parameter, *_spread(model, key, parameter))
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size="200KB" if name == "llama3" else "1GB")
    write_tokenizer(folder, sentencepiece_style=family.startswith(("llama", "gemma", "phi", "mistral", "mixtral")))


def oracle(folder):
    """Only eager attention has soft caps and sinks."""
    options = {"dtype": torch.float32, "attn_implementation": "eager"}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options).eval()


def oracle_logits(folder, ids):
    with torch.no_grad():
        return oracle(folder)(torch.tensor([list(ids)])).logits[0].numpy()


def random_ids(count, seed=0):
    return np.random.default_rng(seed).integers(3, VOCAB_SIZE, count).tolist()


def edit_json(path, **changes):
    """A change to None removes the key."""
    values = json.loads(path.read_text()) | changes
    text = json.dumps({key: value for key, value in values.items() if value is not None or key not in changes})
    path.unlink()  # it may be a link into the hub's cache
    path.write_text(text)
