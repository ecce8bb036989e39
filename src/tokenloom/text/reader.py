"""Reads a folder's tokenizer files."""

import os
import reprlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TypeAlias

from tokenloom.checkpoint import folder as names
from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.files import read_bytes, read_text
from tokenloom.errors import CheckpointError
from tokenloom.text import byte_level, tiktoken_file
from tokenloom.text.codec import TokenizerParts
from tokenloom.text.file_errors import refuse_damaged
from tokenloom.text.pretokenizers import PRETOKENIZERS
from tokenloom.text.sentence_pieces import read_sentencepiece
from tokenloom.text.tokenizer_config import TokenizerConfig, read_ids
from tokenloom.text.tokenizer_json import JsonVocabulary
from tokenloom.text.vocabulary import Vocabulary

_GPT2_END = "<|endoftext|>"

_Found: TypeAlias = tuple[Vocabulary, Mapping[str, str], Collection[str]]  # with its named tokens and its end tokens


def _from_sentencepiece(data: bytes, path: Path, config: TokenizerConfig) -> _Found:
    add_space, legacy = (config.file.flag(name, default=True) for name in ("add_prefix_space", "legacy"))
    tokens, specials, named, segmenter = read_sentencepiece(data, path, add_space=add_space, legacy=legacy)
    named = config.special_tokens(named)
    return config.assemble(tokens, specials, segmenter, named, add_bos=True), named, ()


def _from_tiktoken(data: bytes, path: Path, config: TokenizerConfig) -> _Found:
    tokens, segmenter = tiktoken_file.read_tiktoken(data, path)
    named = config.special_tokens({"bos_token": tiktoken_file.BOS, "eos_token": tiktoken_file.EOS})
    specials = tiktoken_file.special_tokens(len(tokens))
    return config.assemble(tokens, specials, segmenter, named, add_bos=True), named, tiktoken_file.END_TOKENS


def _from_model_file(path: Path, config: TokenizerConfig) -> _Found:
    data = read_bytes(path)
    return (_from_tiktoken if tiktoken_file.is_tiktoken(data) else _from_sentencepiece)(data, path, config)


def _from_merges(folder: Path, config: TokenizerConfig) -> _Found:
    if (code := config.file.get("auto_map")) and not config.is_class(("GPT2", "Qwen2")):
        raise CheckpointError(
            f"{config.file.path}: how this tokenizer splits words is in its own code ({reprlib.repr(code)}), which "
            f"Tokenloom never runs. Use a copy with {names.TOKENIZER}, or remove auto_map if it splits as GPT-2 does"
        )
    ids = read_ids(Config.read(folder / names.VOCAB))
    tokens = {id: token for token, id in ids.items()}
    if not ids or len(tokens) < len(ids):
        refuse_damaged(folder / names.VOCAB, "two tokens share an id" if ids else "it has no tokens")
    lines = map(str.strip, read_text(folder / names.MERGES).splitlines())
    merges = [line for line in lines if line and not line.startswith("#version")]
    is_qwen = config.is_class("Qwen2")
    segmenter = byte_level.segmenter(
        ids,
        byte_level.rank_merges(merges, ids, folder / names.MERGES),
        PRETOKENIZERS["qwen2" if is_qwen else "gpt-2"],
        add_space=config.file.flag("add_prefix_space", default=False),
        nfc=is_qwen,
    )
    specials = {ids[_GPT2_END]: _GPT2_END} if _GPT2_END in ids else {}
    named = config.special_tokens(dict.fromkeys(("bos_token", "eos_token", "unk_token"), _GPT2_END) if specials else {})
    vocabulary = config.assemble(tokens, specials, segmenter, named, add_bos=False)
    _check_merges_are_whole(ids, merges, vocabulary.special_ids.union(config.listed), folder / names.MERGES)
    return vocabulary, named, ()


def _check_merges_are_whole(ids: Mapping[str, int], merges: list[str], added: Collection[int], path: Path) -> None:
    """Refuses merges that were cut between lines: they still parse, but leave tokens that no merge makes."""
    made = {merge.replace(" ", "") for merge in merges}
    unmade = [
        token
        for token, id in ids.items()
        if token not in made
        and id not in added
        and any(token[:cut] in ids and token[cut:] in ids for cut in range(1, min(len(token), 256)))
    ]
    if len(unmade) > len(ids) // 100:
        refuse_damaged(path, f"no merge makes {len(unmade)} tokens of {names.VOCAB}, such as {reprlib.repr(unmade[0])}")


def _from_word_pieces(path: Path, config: TokenizerConfig) -> _Found:
    from tokenloom.text.encoder_vocabularies import word_pieces

    tokens = dict(enumerate(read_text(path).replace("\r\n", "\n").removesuffix("\n").split("\n")))
    ids, flag = {token: id for id, token in tokens.items()}, config.file.flag
    named = config.special_tokens(
        {f"{name}_token": f"[{name.upper()}]" for name in ("unk", "sep", "pad", "cls", "mask")}
    )
    if not all(named.get(f"{name}_token") in ids for name in ("unk", "sep", "cls")):
        refuse_damaged(path, "it lacks one of the tokens for an unknown word, a text's start and its end")
    accents = None if config.file.get("strip_accents") is None else flag("strip_accents", default=False)
    lower_case, split_han = (flag(name, default=True) for name in ("do_lower_case", "tokenize_chinese_chars"))
    segmenter = word_pieces(ids, named["unk_token"], lower_case, accents, split_han)
    specials = {ids[token]: token for token in named.values() if token in ids}
    vocabulary = config.assemble(tokens, specials, segmenter, named, add_bos=False)
    vocabulary.around = [ids[named["cls_token"]]], [ids[named["sep_token"]]]
    return vocabulary, named, ()


def _find(folder: Path, config: TokenizerConfig) -> _Found:
    if (folder / names.TOKENIZER).exists():
        vocabulary = JsonVocabulary(folder / names.TOKENIZER, config)
        return vocabulary, config.special_tokens(config.tokens_from_model_config(vocabulary)), ()
    if (folder / names.TOKENIZER_MODEL).exists():
        return _from_model_file(folder / names.TOKENIZER_MODEL, config)
    if (folder / names.VOCAB).exists():
        return _from_merges(folder, config)
    if (folder / names.WORD_PIECES).exists():
        return _from_word_pieces(folder / names.WORD_PIECES, config)
    names.check_not_only_tekken(folder, [path.name for path in folder.glob(names.TEKKEN)])
    if not (folder / names.PARAMS).exists():
        raise CheckpointError(
            f"{folder} has no {names.TOKENIZER}, {names.TOKENIZER_MODEL} or {names.VOCAB}. Copy them from the model "
            "that this one was made from"
        )
    above = Path(os.path.abspath(folder)).parent / names.TOKENIZER_MODEL
    if not above.exists():
        raise CheckpointError(
            f"{folder} has no {names.TOKENIZER_MODEL}, and nor has the folder above it. It comes with the weights"
        )
    return _from_model_file(above, config)


def read_parts(folder: Path) -> TokenizerParts:
    config = TokenizerConfig(folder)
    vocabulary, named, ends = _find(folder, config)
    tokens = (*ends, *config.end_tokens, named.get("eos_token", ""))
    end_ids = frozenset(id for token in tokens if token and (id := vocabulary.token_to_id(token)) is not None)
    return TokenizerParts(vocabulary, named, end_ids, config.templates())
