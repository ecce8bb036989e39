"""Byte-level BPE, as in GPT-2: a text is split into words by patterns, and each word's bytes are merged."""

import reprlib
from collections.abc import Sequence
from pathlib import Path

import tokenizers
from tokenizers import normalizers, pre_tokenizers

from tokenloom.text.damage import damaged, refusing_damage
from tokenloom.text.splits import Split
from tokenloom.text.vocabulary import Segmenter

_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_HIDDEN = sorted(set(range(0x100)) - set(_VISIBLE))
# These vocabularies write visible Latin-1 bytes as themselves, and number the rest from U+0100.
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {chr(0x100 + i): byte for i, byte in enumerate(_HIDDEN)}
_CHARACTER_OF = {byte: character for character, byte in _BYTE_OF.items()}


def to_bytes(token: str) -> bytes:
    try:
        return bytes(_BYTE_OF[character] for character in token)
    except KeyError:
        return token.encode(errors="surrogateescape")


def to_token(data: bytes) -> str:
    return data.decode("latin-1").translate(_CHARACTER_OF)


def parse_merges(lines: Sequence[str], path: Path) -> list[tuple[str, str]]:
    return [
        (pair[0], pair[1])
        if len(pair := line.split(" ")) == 2
        else damaged(path, f"the merge {reprlib.repr(line)} is not two tokens")
        for line in lines
    ]


def segmenter(
    ids: dict[str, int],
    merges: list[tuple[str, str]],
    split: Split,
    path: Path,
    *,
    add_space: bool = False,
    nfc: bool = False,
) -> Segmenter:
    """`path` is the file that holds the merges."""
    for left, right in merges:
        if left + right not in ids:  # the library may panic on this one
            damaged(path, f"it merges to {reprlib.repr(left + right)}, which is not in the vocabulary")
    with refusing_damage(path):
        inner = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, ignore_merges=split.whole_words))
    stages = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in split.patterns]
    inner.pre_tokenizer = pre_tokenizers.Sequence([*stages, pre_tokenizers.ByteLevel(False, use_regex=False)])
    if nfc:
        inner.normalizer = normalizers.NFC()

    def encode(text: str, first: bool) -> list[int]:
        return list(inner.encode(" " + text if add_space and not text.startswith(" ") else text).ids)

    return Segmenter(encode, to_bytes, adds_space=False)  # as in transformers, this space is decoded
