"""tokenizer.json, which the tokenizers library runs whole."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

import tokenizers

from tokenloom.checkpoint.files import read_text
from tokenloom.text import byte_level
from tokenloom.text.damage import refusing_damage
from tokenloom.text.sentence_pieces import BYTE_PIECE
from tokenloom.text.vocabulary import AddedToken


class JsonVocabulary:
    def __init__(self, path: Path, listed: Mapping[int, AddedToken]) -> None:
        """A fine-tune sometimes has its new tokens `listed` in the config alone."""
        text = read_text(path)
        with refusing_damage(path):
            self._inner = inner = tokenizers.Tokenizer.from_str(text)
        inner.no_truncation()
        inner.no_padding()
        for _, token in sorted(listed.items()):
            if inner.token_to_id(token.content) is None:
                fields = {name: value for name, value in asdict(token).items() if value is not None}
                inner.add_tokens([tokenizers.AddedToken(**fields)])
        self._added = inner.get_added_tokens_decoder()
        decoder = json.loads(inner.decoder.__getstate__()) if inner.decoder else {}
        self._stages = {stage.get("type") for stage in decoder.get("decoders", [decoder])}
        self.size: int = max(inner.get_vocab_size(False), max(self._added, default=-1) + 1)
        self.special_ids = frozenset(id for id, token in self._added.items() if token.special)

    def token_to_id(self, text: str) -> int | None:
        id: int | None = self._inner.token_to_id(text)
        return id

    def id_to_token(self, id: int) -> str | None:
        token: str | None = self._inner.id_to_token(id)
        return token

    def token_bytes(self, id: int) -> bytes:
        token = self.id_to_token(id)
        if token is None:
            return b""
        if "ByteLevel" in self._stages:
            return token.encode() if id in self._added else byte_level.to_bytes(token)
        if "ByteFallback" in self._stages and (match := BYTE_PIECE.fullmatch(token)):
            return bytes.fromhex(match[1])
        # Decoders treat a text's first token specially, so this one is decoded after another.
        decoder = self._inner.decoder
        text: str = decoder.decode(["a", token]) if decoder else f"a {token}"
        return text[1:].encode()

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        encoding = self._inner.encode(text, add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        doubled = len(ids) > 1 and ids[0] == ids[1] and encoding.special_tokens_mask[:2] == [1, 0]
        return ids[1:] if doubled else ids

    def decode(self, ids: list[int]) -> str:
        return str(self._inner.decode(ids, skip_special_tokens=False))
