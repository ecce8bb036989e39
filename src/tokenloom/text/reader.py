"""Reads a folder's tokenizer files."""

import os
import reprlib
from pathlib import Path

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.files import MAX_TEXT_BYTES, read_start, read_text
from tokenloom.errors import CheckpointError
from tokenloom.text import byte_level, tiktoken_file
from tokenloom.text.codec import Codec
from tokenloom.text.damage import damaged
from tokenloom.text.sentence_pieces import SentencePieceFile
from tokenloom.text.settings import ADDED_TOKENS, CHAT_TEMPLATE, CONFIG, SPECIAL_TOKENS, Settings, read_ids
from tokenloom.text.splits import SPLITS
from tokenloom.text.tokenizer_json import JsonVocabulary
from tokenloom.units import format_bytes

_JSON, _MODEL, _VOCAB, _MERGES = "tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt"
TOKENIZER_FILES = (_JSON, _MODEL, _VOCAB, _MERGES, CONFIG, SPECIAL_TOKENS, ADDED_TOKENS, CHAT_TEMPLATE)

_META_PARAMS = "params.json"
_GPT2_END = "<|endoftext|>"


def _from_sentencepiece(data: bytes, path: Path, settings: Settings, template: str | None) -> Codec:
    file = SentencePieceFile(data, path)
    segmenter = file.segmenter(
        add_space=settings.config.flag("add_prefix_space", default=True),
        legacy=settings.config.flag("legacy", default=True),
    )
    named = settings.special_tokens(file.special_tokens)
    specials = {id: file.tokens[id] for id in file.special_ids}
    return Codec(settings.assemble(file.tokens, specials, segmenter, named, add_bos=True), named, template)


def _from_tiktoken(data: bytes, path: Path, settings: Settings, template: str | None) -> Codec:
    tokens, segmenter = tiktoken_file.read_tiktoken(data, path)
    named = settings.special_tokens({"bos_token": tiktoken_file.BOS, "eos_token": tiktoken_file.EOS})
    specials = tiktoken_file.special_tokens(len(tokens))
    end_ids = [id for id, text in specials.items() if text in tiktoken_file.END_TOKENS]
    return Codec(settings.assemble(tokens, specials, segmenter, named, add_bos=True), named, template, end_ids)


def _from_model_file(path: Path, settings: Settings, template: str | None) -> Codec:
    _, size = read_start(path, 64)
    if size > MAX_TEXT_BYTES:
        raise CheckpointError(f"{path} is {format_bytes(size)}, over the limit of {format_bytes(MAX_TEXT_BYTES)}")
    data, _ = read_start(path, size)
    return (_from_tiktoken if tiktoken_file.is_tiktoken(data) else _from_sentencepiece)(data, path, settings, template)


def _from_merges(folder: Path, settings: Settings, template: str | None) -> Codec:
    ids = dict(read_ids(Config.read(folder / _VOCAB)))
    tokens = {id: token for token, id in ids.items()}
    if not ids or len(tokens) < len(ids):
        damaged(folder / _VOCAB, "two tokens share an id" if ids else "it has no tokens")
    lines = [line for line in read_text(folder / _MERGES).splitlines() if line and not line.startswith("#version")]
    merges = byte_level.parse_merges(lines, folder / _MERGES)
    is_qwen = str(settings.config.get("tokenizer_class")).startswith("Qwen2")
    add_space = settings.config.flag("add_prefix_space", default=False)
    segmenter = byte_level.segmenter(
        ids, merges, SPLITS["qwen2" if is_qwen else "gpt-2"], folder / _MERGES, add_space=add_space, nfc=is_qwen
    )
    defaults = dict.fromkeys(("bos_token", "eos_token", "unk_token"), _GPT2_END) if _GPT2_END in ids else {}
    named = settings.special_tokens(defaults)
    vocabulary = settings.assemble(tokens, {}, segmenter, named, add_bos=False)
    _check_merges_are_whole(ids, merges, vocabulary.special_ids | settings.listed.keys(), folder / _MERGES)
    return Codec(vocabulary, named, template)


def _check_merges_are_whole(
    ids: dict[str, int], merges: list[tuple[str, str]], added: frozenset[int], path: Path
) -> None:
    """A file that is cut between lines still parses, but leaves tokens that two others would have merged into."""
    made = {left + right for left, right in merges}
    unmade = [
        token
        for token, id in ids.items()
        if token not in made
        and id not in added
        and any(token[:cut] in ids and token[cut:] in ids for cut in range(1, min(len(token), 256)))
    ]
    if len(unmade) > len(ids) // 100:
        damaged(path, f"no merge makes {len(unmade)} tokens of {_VOCAB}, such as {reprlib.repr(unmade[0])}")


def read_codec(folder: Path, template: str | None = None) -> Codec:
    settings = Settings(folder)
    template = template or settings.template()
    if (folder / _JSON).exists():
        return Codec(JsonVocabulary(folder / _JSON, settings.listed), settings.special_tokens({}), template)
    if (folder / _MODEL).exists():
        return _from_model_file(folder / _MODEL, settings, template)
    if (folder / _VOCAB).exists():
        return _from_merges(folder, settings, template)
    if not (folder / _META_PARAMS).exists():
        raise CheckpointError(
            f"{folder} has no {_JSON}, {_MODEL} or {_VOCAB}. Copy them from the model that this one was made from"
        )
    above = Path(os.path.abspath(folder)).parent / _MODEL
    if not above.exists():
        raise CheckpointError(f"{folder} has no {_MODEL}, and nor has the folder above it. It comes with the weights")
    return _from_model_file(above, settings, template)
