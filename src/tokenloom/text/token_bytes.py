"""The exact bytes that each token adds to a text."""

import json
import re

import tokenizers

_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_HIDDEN = sorted(set(range(0x100)) - set(_VISIBLE))
# Byte-level vocabularies write visible Latin-1 bytes as themselves, and number the rest from U+0100.
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {chr(0x100 + i): byte for i, byte in enumerate(_HIDDEN)}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class TokenBytes(dict[int, bytes]):
    """Maps an id to its bytes in the middle of a text, worked out on first use. An id with no token has none."""

    def __init__(self, tokenizer: tokenizers.Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._added = {id: token.content for id, token in tokenizer.get_added_tokens_decoder().items()}
        decoder = json.loads(tokenizer.decoder.__getstate__()) if tokenizer.decoder else {}
        self._stages = {stage.get("type") for stage in decoder.get("decoders", [decoder])}

    def __missing__(self, id: int) -> bytes:
        self[id] = data = self._work_out(id)
        return data

    def _work_out(self, id: int) -> bytes:
        token: str | None = self._tokenizer.id_to_token(id)
        if token is None:
            return b""
        if "ByteLevel" in self._stages:
            literal = id in self._added or not all(character in _BYTE_OF for character in token)
            return token.encode() if literal else bytes(_BYTE_OF[character] for character in token)
        if "ByteFallback" in self._stages and (match := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(match[1])
        # Decoders treat a text's first token specially, so this one is decoded after another.
        decoder = self._tokenizer.decoder
        text: str = decoder.decode(["a", token]) if decoder else f"a {token}"
        return text[1:].encode()
