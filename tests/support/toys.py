"""Tiny random models, saved by transformers, with tokenizers trained here."""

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


def write_toy(name, folder):
    """Every parameter is large enough, norms and biases too, that leaving one out shows."""
    family, settings, dtype = TOYS[name]
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **settings))
    for key, parameter in model.named_parameters():
        is_gain = parameter.ndim == 1 and key.endswith("weight")
        torch.nn.init.normal_(parameter, mean=float(is_gain), std=0.15)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size="200KB" if name == "llama3" else "1GB")
    write_tokenizer(folder, sentencepiece_style=family == "llama")


def oracle(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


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
