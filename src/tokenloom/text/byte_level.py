"""Byte-level BPE, as in GPT-2: a text is split into words by patterns, and each word's bytes are merged.

The merging is done here because handing a vocabulary to the tokenizers library doubles the time to load it, and
because that library cannot rank merges as tiktoken does.
"""

import functools
import reprlib
from collections.abc import Callable, Mapping, Sequence
from heapq import heapify, heappop, heappush
from itertools import pairwise
from pathlib import Path
from typing import TypeAlias

import tokenizers
from tokenizers import normalizers, pre_tokenizers

from tokenloom.text.file_errors import refuse_damaged
from tokenloom.text.pretokenizers import PreTokenizer
from tokenloom.text.vocabulary import Segmenter

Rank: TypeAlias = Callable[[str, str], int | None]  # of two neighbours, if they merge

_CACHED_WORDS, _LONGEST_CACHED = 2**15, 64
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


def rank_merges(lines: Sequence[str], ids: Mapping[str, int], path: Path) -> Rank:
    """Checks and ranks a list of merges, each of which is two tokens with a space between them."""
    for line in lines:
        left, _, right = line.partition(" ")
        if not right or left + right not in ids:
            refuse_damaged(path, f"the merge {reprlib.repr(line)} is not the two halves of a token")
    ranks = dict(zip(lines, range(len(lines)), strict=True))
    return lambda left, right: ranks.get(f"{left} {right}")


def merge(parts: list[str], rank: Rank) -> list[str]:
    """Runs BPE: the lowest rank merges first, and of equals the leftmost. The right part of a merge is emptied."""
    queue = [(found, i, *pair) for i, pair in enumerate(pairwise(parts)) if (found := rank(*pair)) is not None]
    heapify(queue)
    end = len(parts)
    before, after = list(range(-1, end)), list(range(1, end + 1))
    while queue:
        _, i, left, right = heappop(queue)
        j = after[i]
        if parts[i] != left or j == end or parts[j] != right:
            continue
        parts[i], parts[j] = left + right, ""
        after[i], before[after[j]] = after[j], i
        for a, b in ((before[i], i), (i, after[i])):
            if a >= 0 and b < end and (found := rank(parts[a], parts[b])) is not None:
                heappush(queue, (found, a, parts[a], parts[b]))
    return [part for part in parts if part]


def splitter(split: PreTokenizer) -> pre_tokenizers.PreTokenizer:
    stages = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in split.patterns]
    return pre_tokenizers.Sequence([*stages, pre_tokenizers.ByteLevel(False, use_regex=False)])


def segmenter(
    ids: Mapping[str, int], rank: Rank, split: PreTokenizer, *, add_space: bool = False, nfc: bool = False
) -> Segmenter:
    cutter = splitter(split)

    def encode_word(word: str) -> list[int]:
        if split.whole_words and word in ids:
            return [ids[word]]
        # SmolLM2 has no token for some control bytes, and its own tokenizer skips them.
        return [ids[part] for part in merge([byte for byte in word if byte in ids], rank)]

    cached = functools.lru_cache(_CACHED_WORDS)(encode_word)

    def encode(text: str, first: bool) -> list[int]:
        if nfc:
            text = normalizers.NFC().normalize_str(text)
        words = cutter.pre_tokenize_str(" " + text if add_space and not text.startswith(" ") else text)
        return [id for word, _ in words for id in (cached if len(word) <= _LONGEST_CACHED else encode_word)(word)]

    return Segmenter(encode, to_bytes, adds_space=False)  # as in transformers, this space is decoded
