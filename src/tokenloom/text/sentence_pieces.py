"""SentencePiece vocabularies: tokenizer.model, and GGUF's pieces with scores or with merges.

The sentencepiece library runs scored pieces. A list of merges could not: pieces may tie, and then the leftmost wins.
"""

import re
import struct
import unicodedata
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from tokenloom.text.byte_level import Rank, merge
from tokenloom.text.file_errors import blaming_file, refuse_damaged
from tokenloom.text.vocabulary import Segmenter

BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)  # kinds of piece, which GGUF numbers alike

_LINE_RUNS = re.compile(r"[^\n]+|\n+")
SPACE = "\u2581"
# A model is a protocol buffer. Each of its fields is a tag, a length and that many bytes.
_PIECE, _TRAINER, _NORMALIZER = b"\x0a", b"\x12", b"\x1a"
_BPE_WITH_BYTE_FALLBACK = b"\x18\x02\x98\x02\x01"
_NO_PREFIX, _NO_TIDYING = b"\x18\x00", b"\x20\x00"
_MAX_PIECE_BYTES = 4096  # the library refuses far longer ones


def spell(piece: str) -> bytes:
    match = BYTE_PIECE.fullmatch(piece)
    return bytes.fromhex(match[1]) if match else piece.replace(SPACE, " ").encode(errors="surrogateescape")


def _processor(model: bytes, path: Path) -> Any:
    import sentencepiece

    with blaming_file(path):
        return sentencepiece.SentencePieceProcessor(model_proto=model)


def _field(tag: bytes, body: bytes) -> bytes:
    size = len(body)
    return tag + (bytes([size]) if size < 128 else bytes([size & 127 | 128, size >> 7])) + body


def _is_whole(model: bytes) -> bool:
    """Whether a model has its settings, which come last. The library takes a file cut before them for a smaller one."""
    at = 0
    while model[at : at + 1] in (_PIECE, _TRAINER):
        size = 0
        for shift, byte in enumerate(model[at + 1 : at + 6]):
            size |= (byte & 127) << 7 * shift
            at += 1
            if byte < 128:
                break
        at += 1 + size
    return model[at : at + 1] == _NORMALIZER


def read_sentencepiece(
    model: bytes, path: Path, *, add_space: bool, legacy: bool
) -> tuple[dict[int, str], dict[int, str], dict[str, str], Segmenter]:
    """Returns a model's tokens, its special ones by id, its named ones, and its segmenter.

    A `legacy` segmenter adds its space after every added token, not only at the start.
    """
    if not _is_whole(model):
        refuse_damaged(path, "it is neither a whole SentencePiece model nor a tiktoken file")
    own = _processor(model, path)
    with blaming_file(path):
        ids = list(range(own.get_piece_size()))
        tokens: dict[int, str] = dict(enumerate(own.id_to_piece(ids)))
        special_ids = [own.unk_id(), *(id for id, control in enumerate(own.is_control(ids)) if control)]
        has_prefix = own.normalize("a").startswith(SPACE)
    roles = {"bos_token": own.bos_id(), "eos_token": own.eos_id(), "unk_token": own.unk_id()}
    named = {name: tokens[id] for name, id in roles.items() if id >= 0}
    # The same model, adding no space before a text. A repeated protobuf field is merged into the first.
    unprefixed = cache(lambda: _processor(model + _field(_NORMALIZER, _NO_PREFIX), path))

    def encode(text: str, first: bool) -> list[int]:
        return list((own if add_space and (first or legacy) else unprefixed()).encode(text))

    return tokens, {id: tokens[id] for id in special_ids}, named, Segmenter(encode, spell, add_space and has_prefix)


def read_scores(model: bytes, path: Path, count: int) -> list[float]:
    """Returns the scores of so many pieces, which may be more than the model has."""
    own = _processor(model, path)
    return [own.get_score(id) if id < own.get_piece_size() else 0.0 for id in range(count)]


def scored_segmenter(
    ids: Mapping[str, int], scores: list[float], unknown_id: int | None, path: Path, *, space: str, nfc: bool
) -> Segmenter:
    """Returns a segmenter that merges the best-scoring neighbours first, and spells what is left in bytes.

    `space` says when it puts a space before a text: "always", "never", or only at the prompt's start, "first".
    """

    def piece(text: bytes, score: float, kind: int) -> bytes:
        return _field(_PIECE, _field(b"\x0a", text) + struct.pack("<BfBB", 0x15, score, 0x18, kind))

    # The library insists on one unknown piece and every byte, so its model has ids of its own. No piece that it can
    # match holds a plain space.
    byte_names = [f"<0x{byte:02X}>" for byte in range(256)]
    fields = [piece(b"<no piece>", 0, UNKNOWN), *(piece(name.encode(), 0, BYTE) for name in byte_names)]
    real_ids = [unknown_id, *(ids.get(name, unknown_id) for name in byte_names)]
    for text, id in ids.items():
        data = text.encode(errors="surrogateescape")
        if (
            0 < len(data) <= _MAX_PIECE_BYTES
            and " " not in text
            and "\0" not in text
            and not BYTE_PIECE.fullmatch(text)
        ):
            fields.append(piece(data, scores[id], NORMAL))
            real_ids.append(id)
    fields += [_field(_TRAINER, _BPE_WITH_BYTE_FALLBACK), _field(_NORMALIZER, _NO_PREFIX + _NO_TIDYING)]
    processor = _processor(b"".join(fields), path)

    def encode(text: str, first: bool) -> list[int]:
        if space == "always" or (space == "first" and first and not text.startswith((" ", SPACE))):
            text = " " + text
        found = [real_ids[id] for id in processor.encode(unicodedata.normalize("NFC", text) if nfc else text)]
        if None in found:
            raise ValueError("its vocabulary has no token for one of the characters")
        return found

    return Segmenter(encode, spell, adds_space=space != "never")


def merged_segmenter(ids: Mapping[str, int], rank: Rank) -> Segmenter:
    """Returns Gemma 4's segmenter: BPE by a list of merges, split only at line ends, with bytes for the rest."""

    def encode(text: str, first: bool) -> list[int]:
        names: list[str] = []
        for run in _LINE_RUNS.findall(text.replace(" ", SPACE)):
            for piece in [run] if run[0] == "\n" and run in ids else merge(list(run), rank):
                names += [piece] if piece in ids else [f"<0x{byte:02X}>" for byte in piece.encode()]
        if not all(name in ids for name in names):
            raise ValueError("its vocabulary has no token for one of the characters")
        return [ids[name] for name in names]

    return Segmenter(encode, spell, adds_space=False)
