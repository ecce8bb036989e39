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
from tokenloom.text.codec import Codec
from tokenloom.text.damage import damaged
from tokenloom.text.parts import TokenizerParts
from tokenloom.text.sentence_pieces import SentencePieceFile
from tokenloom.text.settings import Settings, read_ids
from tokenloom.text.splits import SPLITS
from tokenloom.text.tokenizer_json import JsonVocabulary
from tokenloom.text.vocabulary import Vocabulary

_GPT2_END = "<|endoftext|>"

_Found: TypeAlias = tuple[Vocabulary, Mapping[str, str], Collection[str]]  # with its named tokens and its end tokens


def _from_json(path: Path, settings: Settings) -> _Found:
    vocabulary = JsonVocabulary(path, settings)
    return vocabulary, settings.special_tokens(settings.tokens_of_the_model(vocabulary)), ()


def _from_sentencepiece(data: bytes, path: Path, settings: Settings) -> _Found:
    file = SentencePieceFile(data, path)
    segmenter = file.segmenter(
        add_space=settings.config.flag("add_prefix_space", default=True),
        legacy=settings.config.flag("legacy", default=True),
    )
    named = settings.special_tokens(file.special_tokens)
    specials = {id: file.tokens[id] for id in file.special_ids}
    return settings.assemble(file.tokens, specials, segmenter, named, add_bos=True), named, ()


def _from_tiktoken(data: bytes, path: Path, settings: Settings) -> _Found:
    tokens, segmenter = tiktoken_file.read_tiktoken(data, path)
    named = settings.special_tokens({"bos_token": tiktoken_file.BOS, "eos_token": tiktoken_file.EOS})
    specials = tiktoken_file.special_tokens(len(tokens))
    return settings.assemble(tokens, specials, segmenter, named, add_bos=True), named, tiktoken_file.END_TOKENS


def _from_model_file(path: Path, settings: Settings) -> _Found:
    data = read_bytes(path)
    return (_from_tiktoken if tiktoken_file.is_tiktoken(data) else _from_sentencepiece)(data, path, settings)


def _from_merges(folder: Path, settings: Settings) -> _Found:
    if (code := settings.config.get("auto_map")) and not settings.is_class(("GPT2", "Qwen2")):
        raise CheckpointError(
            f"{settings.config.path}: how this tokenizer splits words is in its own code ({reprlib.repr(code)}), which "
            f"Tokenloom never runs. Use a copy with {names.TOKENIZER}, or remove auto_map if it splits as GPT-2 does"
        )
    ids = read_ids(Config.read(folder / names.VOCAB))
    tokens = {id: token for token, id in ids.items()}
    if not ids or len(tokens) < len(ids):
        damaged(folder / names.VOCAB, "two tokens share an id" if ids else "it has no tokens")
    lines = map(str.strip, read_text(folder / names.MERGES).splitlines())
    merges = [line for line in lines if line and not line.startswith("#version")]
    is_qwen = settings.is_class("Qwen2")
    segmenter = byte_level.segmenter(
        ids,
        byte_level.rank_merges(merges, ids, folder / names.MERGES),
        SPLITS["qwen2" if is_qwen else "gpt-2"],
        add_space=settings.config.flag("add_prefix_space", default=False),
        nfc=is_qwen,
    )
    specials = {ids[_GPT2_END]: _GPT2_END} if _GPT2_END in ids else {}
    named = settings.special_tokens(
        dict.fromkeys(("bos_token", "eos_token", "unk_token"), _GPT2_END) if specials else {}
    )
    vocabulary = settings.assemble(tokens, specials, segmenter, named, add_bos=False)
    _check_merges_are_whole(ids, merges, vocabulary.special_ids.union(settings.listed), folder / names.MERGES)
    return vocabulary, named, ()


def _check_merges_are_whole(ids: Mapping[str, int], merges: list[str], added: Collection[int], path: Path) -> None:
    """A file that is cut between lines still parses, but leaves tokens that two others would have merged into."""
    made = {merge.replace(" ", "") for merge in merges}
    unmade = [
        token
        for token, id in ids.items()
        if token not in made
        and id not in added
        and any(token[:cut] in ids and token[cut:] in ids for cut in range(1, min(len(token), 256)))
    ]
    if len(unmade) > len(ids) // 100:
        damaged(path, f"no merge makes {len(unmade)} tokens of {names.VOCAB}, such as {reprlib.repr(unmade[0])}")


def _find(folder: Path, settings: Settings) -> _Found:
    if (folder / names.TOKENIZER).exists():
        return _from_json(folder / names.TOKENIZER, settings)
    if (folder / names.TOKENIZER_MODEL).exists():
        return _from_model_file(folder / names.TOKENIZER_MODEL, settings)
    if (folder / names.VOCAB).exists():
        return _from_merges(folder, settings)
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
    return _from_model_file(above, settings)


def read_parts(folder: Path) -> TokenizerParts:
    settings = Settings(folder)
    vocabulary, named, ends = _find(folder, settings)
    tokens = (*ends, *settings.end_tokens, named.get("eos_token", ""))
    end_ids = frozenset(id for token in tokens if token and (id := vocabulary.token_to_id(token)) is not None)
    return TokenizerParts(vocabulary, named, end_ids, settings.templates())


def read_codec(folder: Path, template: str | None = None) -> Codec:
    return read_parts(folder).codec(template)
