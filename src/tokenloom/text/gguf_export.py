"""Describes a folder's tokenizer and chat template in GGUF's metadata."""

import json
import unicodedata
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import pre_tokenizers

from tokenloom.checkpoint import folder as names
from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.files import read_bytes, read_text
from tokenloom.errors import CheckpointError, TokenloomError
from tokenloom.text import byte_level, sentence_pieces, tiktoken_file
from tokenloom.text.codec import Codec
from tokenloom.text.gguf import END_TEXTS, NAMED, TEMPLATE, parts_from_gguf
from tokenloom.text.gguf_keys import KEY, listed
from tokenloom.text.pretokenizers import PRETOKENIZERS
from tokenloom.text.sentence_pieces import BYTE, BYTE_PIECE, CONTROL, NORMAL, SPACE, UNKNOWN, UNUSED, USER_DEFINED
from tokenloom.text.tokenizer_config import TokenizerConfig
from tokenloom.text.tokenizer_json import JsonVocabulary

# It has a case for each way in which the pre-tokenizers differ.
PROBE = (
    "Hello, world! It's I'LL he'Ve camelCase HTTPServer don't.  Two   spaces\n\nnew\tline \r\n  end \n"
    "1 22 333 4444 1234567 3.14 -5% a1b2 x=(y+z)/2; path/to/\nfile.txt... ?!\n\n#include <stdio.h>\n        return;\n"
    "Größe café naïve \u0928\u092e\u0938\u094d\u0924\u0947 \u041f\u0440\u0438\u0432\u0435\u0442 \u4f60\u597d\uff0c"
    "\u4e16\u754c\u3002abc\u3053\u3093\u306b\u3061\u306f \uc548\ub155 \u0645\u0631\u062d\u0628\u0627 \U0001f642\u2026  "
)
# llama.cpp hides control tokens from its own parsers of replies, which need these of Gemma 4's.
_SHOWN = ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", '<|"|>')
_NO_MERGE = -1e9  # the score of a piece that no merge makes


def _splitting_alike(inner: tokenizers.Tokenizer, whole_words: bool) -> list[str]:
    """Names the pre-tokenizers that cut the probe into the same words, those that take words alike first."""
    words, firsts = _words(inner.pre_tokenizer), {split: name for name, split in reversed(PRETOKENIZERS.items())}
    alike = [name for name, split in PRETOKENIZERS.items() if firsts[split] == name]
    alike = [name for name in alike if _words(byte_level.splitter(PRETOKENIZERS[name])) == words]
    return sorted(alike, key=lambda name: PRETOKENIZERS[name].whole_words != whole_words)


def _words(splitter: pre_tokenizers.PreTokenizer) -> list[str]:
    return [word for word, _ in splitter.pre_tokenize_str(PROBE)]


def _merges_of_ranks(tokens: list[str]) -> list[str]:
    """In a tiktoken file, any two tokens merge into a third at its rank."""
    ids = {token: id for id, token in enumerate(tokens)}
    cuts = ((token[:cut], token[cut:]) for token in tokens for cut in range(1, len(token)))
    return [f"{left} {right}" for left, right in cuts if left in ids and right in ids]


def _models(folder: Path, tokens: list[str], by_merges: bool) -> Iterator[dict[str, Any]]:
    """Yields ways to state how the tokenizer in a folder segments text, the likeliest first."""
    config, own = TokenizerConfig(folder), folder / names.TOKENIZER_MODEL
    if (folder / names.TOKENIZER).exists():
        inner = JsonVocabulary(folder / names.TOKENIZER, config).inner
        model = json.loads(inner.to_str())["model"]
        merges = [each if isinstance(each, str) else " ".join(each) for each in model.get("merges", ())]
        if not model.get("byte_fallback"):
            splits = _splitting_alike(inner, bool(model.get("ignore_merges"))) if inner.pre_tokenizer else []
            yield from ({"model": "gpt2", "pre": name, "merges": merges} for name in splits)
            return
        if by_merges:
            yield {"model": "gemma4", "merges": merges}
        if own.exists():
            yield {"model": "llama", "scores": sentence_pieces.read_scores(read_bytes(own), own, len(tokens))}
        ranks = {merge.replace(" ", ""): rank for rank, merge in reversed(list(enumerate(merges)))}
        yield {"model": "llama", "scores": [-float(ranks.get(token, -_NO_MERGE)) for token in tokens]}
    elif not own.exists() and (folder / names.MERGES).exists():
        lines = map(str.strip, read_text(folder / names.MERGES).splitlines())
        merges = [line for line in lines if line and not line.startswith("#version")]
        yield {"model": "gpt2", "pre": "qwen2" if config.is_class("Qwen2") else "gpt-2", "merges": merges}
    elif tiktoken_file.is_tiktoken(
        data := read_bytes(own := own if own.exists() else folder.resolve().parent / own.name)
    ):
        ranked = list(tiktoken_file.read_tiktoken(data, own)[0].values())
        yield {"model": "gpt2", "pre": "llama-bpe", "merges": _merges_of_ranks(ranked)}
    else:
        yield {"model": "llama", "scores": sentence_pieces.read_scores(data, own, len(tokens))}


def _kinds(codec: Codec, tokens: list[str], has_bytes: bool) -> list[int]:
    def kind(id: int, token: str) -> int:
        if codec.id_to_token(id) is None:
            return UNUSED
        if has_bytes and (id == codec.named_ids.get("unk_token") or BYTE_PIECE.fullmatch(token)):
            return BYTE if BYTE_PIECE.fullmatch(token) else UNKNOWN
        if id in codec.special_ids and token not in _SHOWN:
            return CONTROL
        # llama.cpp prints a user-defined token as it is spelled, and Gemma's runs of spaces are added tokens.
        return USER_DEFINED if id in codec.added and not (has_bytes and SPACE in token) else NORMAL

    return [kind(id, token) for id, token in enumerate(tokens)]


def chat_keys(codec: Codec, end_ids: Collection[int], size: int) -> dict[str, Any]:
    """Gives the templates and the special tokens' ids. An end that llama.cpp knows by its text needs no role."""
    named = {NAMED[name]: id for name in NAMED if (id := codec.named_ids.get(f"{name}_token", size)) < size}
    ends = sorted(id for id in {*end_ids, *codec.end_ids} if id < size)
    named = ({"eos": ends[0]} if ends else {}) | named
    others = [id for id in ends if id != named["eos"] and codec.id_to_token(id) not in END_TEXTS]
    named |= dict(zip(("eom", "eot"), others, strict=False))
    keys: dict[str, Any] = {f"{KEY}{name}_token_id": id for name, id in named.items()}
    keys |= {KEY + "eos_token_ids": ends} if len(ends) > 1 else {}
    if codec.tool_template != codec.template:
        keys |= {f"{TEMPLATE}.tool_use": codec.tool_template, f"{TEMPLATE}s": ["tool_use"]}
    return keys | ({TEMPLATE: codec.template} if codec.template else {})


def _space_keys(codec: Codec) -> dict[str, Any]:
    def is_spaced(before: str) -> bool:
        return any(b" " in codec.bytes[id] for id in codec.encode(f"{before}a", codec.size, add_bos=False))

    if not is_spaced(""):
        return {"add_space_prefix": False}
    is_only_first = (token := codec.special_tokens.get("bos_token")) and not is_spaced(token)
    return {"add_space_prefix": True} | ({"metaspace.prepend_scheme": "first"} if is_only_first else {})


def added_keys(metadata: Config, codec: Codec) -> dict[str, Any]:
    """Gives a file's tokens and their types, with those that an adapter's `codec` added or renamed."""
    tokens = listed(metadata, "tokens", {str}, "a list of strings")
    kinds = listed(metadata, "token_type", {int}, "a list of integers", [NORMAL] * len(tokens))
    for id, token in codec.added.items():
        if id < len(tokens) and (
            kinds[id] == UNUSED or tokens[id] not in (token.content, token.content.replace(SPACE, " "))
        ):
            tokens[id], kinds[id] = token.content, CONTROL if id in codec.special_ids else USER_DEFINED
    return {KEY + "tokens": tokens, KEY + "token_type": kinds}


def tokenizer_keys(codec: Codec, folder: Path, size: int, end_ids: Collection[int], by_merges: bool) -> dict[str, Any]:
    """Describes the tokenizer for a model of `size` tokens, and checks that what it wrote tokenises in the same way.

    With `by_merges`, a SentencePiece vocabulary is stated by its merges, as Gemma 4's is.
    """
    tokens = [codec.id_to_token(id) or f"[PAD{id}]" for id in range(size)]
    expected, chat = codec.encode(PROBE, codec.size, add_bos=False), chat_keys(codec, end_ids, size)
    chat |= {KEY + "bos_token_id": codec.opening_ids[0]} if codec.opening_ids else {}
    composed, apart = (
        codec.encode(unicodedata.normalize(form, "é"), codec.size, add_bos=False) for form in ("NFC", "NFD")
    )
    for model in _models(folder, tokens, by_merges):
        has_bytes = model["model"] != "gpt2"
        model |= {"tokens": tokens, "token_type": _kinds(codec, tokens, has_bytes)}
        model |= {"add_bos_token": bool(codec.opening_ids) or model["model"] == "gemma4", "add_eos_token": False}
        model |= {"normalizer.nfc": True} if composed == apart else {}
        model |= _space_keys(codec) if has_bytes else {}
        keys = {KEY + name: value for name, value in model.items()} | chat
        try:
            if Codec(parts_from_gguf(Config(folder, keys))).encode(PROBE, size, add_bos=False) == expected:
                return keys
        except TokenloomError:
            continue
    raise CheckpointError(
        f"llama.cpp has no tokenizer that splits text as the one in {folder} does, so its GGUF file would be wrong. "
        "Write a GPTQ folder instead"
    )
