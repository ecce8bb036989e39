"""Small random models that embed or rerank, written by transformers and sentence-transformers."""

import functools
import io
import json

import sentencepiece
import tokenizers
import torch
import transformers
from tokenizers import processors

from support import toys

TEXTS = [
    "Hello world",
    "",
    "The weaver  said: caf\u00e9s, NA\u00cfVE \u4f60\u597d!",
    " ".join(toys.CORPUS)[:300],
    "a",
    " ".join(toys.CORPUS)[::-1][:130],
]
_BERT = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
_BERT |= {"max_position_embeddings": 400}
_MODERN = _BERT | {"num_hidden_layers": 4, "local_attention": 20, "pad_token_id": 0, "bos_token_id": 1}
_MODERN |= {"cls_token_id": 1, "eos_token_id": 2, "sep_token_id": 2}
_CAUSAL = _BERT | {"num_key_value_heads": 2, "head_dim": 32}
_GEMMA = _CAUSAL | {"use_bidirectional_attention": True, "sliding_window": 24, "query_pre_attn_scalar": 32}
_GEMMA |= {"num_hidden_layers": 6}
_PROMPTS = {"query": "Find: ", "document": "Text: "}
# The family, its config, its tokenizer, and its pooling. No pooling makes it a cross-encoder.
TOYS = {
    "bert": ("bert", _BERT, "word-pieces", "mean"),
    "bert-every-mode": (
        "bert",
        _BERT,
        "word-pieces",
        ("cls", "max", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"),
    ),
    "bert-reranker": ("bert", _BERT, "word-pieces", None),
    "distilbert": ("distilbert", {"dim": 64, "hidden_dim": 96, "n_layers": 2, "n_heads": 4}, "word-pieces", "cls"),
    "distilbert-reranker": (
        "distilbert",
        {"dim": 64, "hidden_dim": 96, "n_layers": 2, "n_heads": 4},
        "word-pieces",
        None,
    ),
    "roberta": ("roberta", _BERT | {"type_vocab_size": 1}, "bytes", "mean"),
    "xlm-roberta": ("xlm-roberta", _BERT | {"type_vocab_size": 1}, "unigram", "cls"),
    "xlm-roberta-reranker": ("xlm-roberta", _BERT | {"type_vocab_size": 1}, "unigram", None),
    "mpnet": ("mpnet", _BERT, "bytes", "mean"),
    "nomic": ("nomic_bert", _BERT | {"max_position_embeddings": 2048}, "word-pieces", "mean"),
    "modernbert": ("modernbert", _MODERN, "bytes-with-sep", "mean"),
    "modernbert-biases": (
        "modernbert",
        _MODERN | dict.fromkeys(("mlp_bias", "norm_bias", "attention_bias"), True),
        "bytes-with-sep",
        "cls",
    ),
    "modernbert-reranker": ("modernbert", _MODERN | {"classifier_pooling": "mean"}, "bytes-with-sep", None),
    "qwen3-embedding": ("qwen3", _CAUSAL, "bytes-with-end", "lasttoken"),
    "qwen3-mean": ("qwen3", _CAUSAL, "bytes-with-end", "mean"),
    "embeddinggemma": ("gemma3_text", _GEMMA, "bytes", "mean"),
}
EMBEDDERS = [name for name, (*_, pooling) in TOYS.items() if pooling]
RERANKERS = [name for name in TOYS if name not in EMBEDDERS]
_CORPUS = [*toys.CORPUS, *TEXTS, "yes no " * 50]


def _word_pieces():
    inner = tokenizers.BertWordPieceTokenizer()
    inner.train_from_iterator(_CORPUS, vocab_size=150, show_progress=False)
    fixed = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    tokens = fixed + sorted(inner.get_vocab().keys() - {*fixed})
    return transformers.BertTokenizer(vocab={token: id for id, token in enumerate(tokens)})


def _unigram(folder):
    model = io.BytesIO()
    train = functools.partial(sentencepiece.SentencePieceTrainer.train, hard_vocab_limit=False, minloglevel=2)
    train(sentence_iterator=iter(_CORPUS), model_writer=model, vocab_size=150, num_threads=1)
    (folder / "sentencepiece.bpe.model").write_bytes(model.getvalue())
    return transformers.XLMRobertaTokenizer.from_pretrained(folder)


def byte_tokenizer(specials, post_processor=None, **named):
    inner = tokenizers.ByteLevelBPETokenizer()
    inner.train_from_iterator(_CORPUS + ["yes", "no"] * 50, 330, show_progress=False, special_tokens=specials)
    whole = tokenizers.Tokenizer.from_str(inner.to_str())
    whole.post_processor = post_processor or whole.post_processor
    return transformers.PreTrainedTokenizerFast(tokenizer_object=whole, **named)


def _tokenizer(kind, folder):
    if kind in ("word-pieces", "unigram"):
        return _word_pieces() if kind == "word-pieces" else _unigram(folder)
    if kind == "bytes":
        named = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "cls_token": "<s>", "sep_token": "</s>"}
        return byte_tokenizer(
            ["<s>", "<pad>", "</s>"], processors.RobertaProcessing(("</s>", 2), ("<s>", 0), False, False), **named
        )
    if kind == "bytes-with-sep":
        around = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
        return byte_tokenizer(
            ["[PAD]", "[CLS]", "[SEP]"], around, pad_token="[PAD]", cls_token="[CLS]", sep_token="[SEP]"
        )
    end = processors.TemplateProcessing("$A <|endoftext|>", special_tokens=[("<|endoftext|>", 0)])
    return byte_tokenizer(["<|endoftext|>"], end, eos_token="<|endoftext|>", pad_token="<|endoftext|>")


def randomise(model):
    """Every parameter is large enough that leaving one out shows."""
    for key, parameter in model.named_parameters():
        owner = type(model.get_submodule(key.rpartition(".")[0])).__name__
        is_gain = parameter.ndim == 1 and key.endswith(("weight", "scale")) and owner not in toys.ZERO_CENTRED
        spread = 1 if "relative_attention" in key else min(0.15, parameter[0].numel() ** -0.5 * 1.2)
        torch.nn.init.normal_(parameter, float(is_gain), spread)
    return model.eval()


def write(name, folder):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    family, settings, kind, pooling = TOYS[name]
    torch.manual_seed(0)
    tokenizer = _tokenizer(kind, folder)
    config = transformers.AutoConfig.for_model(family, vocab_size=len(tokenizer), num_labels=1, **settings)
    if not pooling:
        tokenizer.model_max_length = 398
    randomise(
        (transformers.AutoModel if pooling else transformers.AutoModelForSequenceClassification).from_config(config)
    ).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if not pooling:
        return
    stack = [modules.Transformer(str(folder), max_seq_length=398), modules.Pooling(64, pooling, "every" not in name)]
    if name == "embeddinggemma":
        stack += [modules.Dense(*sizes, bias=False, activation_function=None) for sizes in ((64, 80), (80, 48))]
    if name == "bert-every-mode":
        stack += [modules.Dense(320, 40), randomise(modules.LayerNorm(40))]
    else:
        stack.append(modules.Normalize())
    SentenceTransformer(modules=stack, prompts=_PROMPTS).save(str(folder), create_model_card=False)


def with_nomics_own_config(folder, only=True):
    """Rewrites a toy's config as the published ones are, which name Nomic's own code."""
    own = {"n_embd": 64, "n_inner": 96, "n_layer": 2, "n_head": 4, "n_positions": 8192, "max_trained_positions": 2048}
    own |= {"rotary_emb_base": 1000, "rotary_emb_fraction": 1.0, "rotary_emb_scale_base": None, "type_vocab_size": 2}
    own |= dict.fromkeys(("causal", "prenorm", "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"), False)
    own |= {"activation_function": "swiglu", "rotary_emb_interleaved": False, "layer_norm_epsilon": 1e-12}
    own["auto_map"] = {"AutoModel": "nomic-ai/nomic-bert-2048--modeling_hf_nomic_bert.NomicBertModel"}
    stored = json.loads((folder / "config.json").read_text())
    kept = {name: stored[name] for name in ("model_type", "architectures", "vocab_size")}
    (folder / "config.json").write_text(json.dumps((kept if only else stored) | own))


def write_qwen_reranker(folder):
    """As first published: a plain Qwen3, with no sign of its task but its name."""
    torch.manual_seed(0)
    tokenizer = byte_tokenizer(["<|endoftext|>", "<|im_start|>", "<|im_end|>"], eos_token="<|im_end|>")
    tokenizer.add_tokens(["<think>", "</think>"])
    settings = _CAUSAL | {"vocab_size": len(tokenizer), "max_position_embeddings": 600, "tie_word_embeddings": True}
    randomise(transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**settings))).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
