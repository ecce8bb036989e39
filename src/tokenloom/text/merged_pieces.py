"""SentencePiece's pieces joined by a list of merges, as GGUF holds Gemma 4's."""

import re
from collections.abc import Mapping

from tokenloom.text.byte_level import Rank, merge
from tokenloom.text.sentence_pieces import SPACE, spell
from tokenloom.text.vocabulary import Segmenter

_RUNS = re.compile(r"[^\n]+|\n+")


def segmenter(ids: Mapping[str, int], rank: Rank) -> Segmenter:
    """Nothing but line ends splits a text, and what has no piece is spelled in bytes."""

    def encode(text: str, first: bool) -> list[int]:
        names: list[str] = []
        for run in _RUNS.findall(text.replace(" ", SPACE)):
            for piece in [run] if run[0] == "\n" and run in ids else merge(list(run), rank):
                names += [piece] if piece in ids else [f"<0x{byte:02X}>" for byte in piece.encode()]
        if not all(name in ids for name in names):
            raise ValueError("its vocabulary has no token for one of the characters")
        return [ids[name] for name in names]

    return Segmenter(encode, spell, adds_space=False)
