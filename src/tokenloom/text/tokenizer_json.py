"""tokenizer.json, which the tokenizers library runs whole."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers

from tokenloom.checkpoint.files import read_text
from tokenloom.text import byte_level, tekken
from tokenloom.text.damage import refusing_damage
from tokenloom.text.sentence_pieces import BYTE_PIECE, SPACE
from tokenloom.text.settings import Settings

_LONG_TEXT = 50_000  # characters. Only a batch lets other threads run meanwhile, but it starts threads of its own


def _stages(component: Any) -> set[str]:
    """The types of a decoder, or of each one in a sequence."""
    state = json.loads(component.__getstate__()) if component else {}
    return {stage.get("type") for stage in state.get("decoders", [state])}


def _add_tokens(inner: tokenizers.Tokenizer, settings: Settings) -> None:
    """A fine-tune sometimes has its new tokens in the config alone."""
    known = {token.content for token in inner.get_added_tokens_decoder().values()}
    special = {token.content for token in settings.all_special()}
    new = []
    for token in (*(token for _, token in sorted(settings.listed.items())), *settings.all_special()):
        if token.content not in known:
            known.add(token.content)
            fields = {name: value for name, value in asdict(token).items() if value is not None}
            fields["special"] = token.special or token.content in special
            new.append(tokenizers.AddedToken(**fields))
    if new:
        inner.add_tokens(new)


def _apply_prefix_space(inner: tokenizers.Tokenizer, settings: Settings) -> None:
    """For these two classes, every version of transformers lets a stated add_prefix_space overrule the file."""
    if settings.config.get("add_prefix_space") is None:
        return
    add = settings.config.flag("add_prefix_space", default=True)
    if settings.is_class("GPT2") and isinstance(inner.pre_tokenizer, pre_tokenizers.ByteLevel):
        inner.pre_tokenizer.add_prefix_space = add
    elif settings.is_class("Llama") and "ByteFallback" in _stages(inner.decoder):
        if add and settings.config.flag("legacy", default=True):
            return
        inner.normalizer = normalizers.Sequence([])
        inner.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, "first" if add else "never", split=False)
        strip = decoders.Strip(" ", left=int(add))
        inner.decoder = decoders.Sequence(
            [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), strip]
        )


class JsonVocabulary:
    def __init__(self, path: Path, settings: Settings) -> None:
        self._path = path
        with refusing_damage(path):
            self._inner = inner = tokenizers.Tokenizer.from_str(read_text(path))
            inner.no_truncation()
            inner.no_padding()
            if isinstance(inner.model, tokenizers.models.BPE):
                inner.model.dropout = None
            _add_tokens(inner, settings)
            _apply_prefix_space(inner, settings)
            tekken.repair_split(inner, settings)
            self._added = inner.get_added_tokens_decoder()
            self._stages = _stages(inner.decoder)
        self.size: int = max(inner.get_vocab_size(False), max(self._added, default=-1) + 1)
        if inner.id_to_token(self.size - 1) is None or inner.id_to_token(self.size) is not None:  # the ids have gaps
            self.size = max(inner.get_vocab().values(), default=-1) + 1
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
        with refusing_damage(self._path):
            text: str = decoder.decode(["a", token]) if decoder else f"a {token}"
        return text[1:].encode()

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        if len(text) > _LONG_TEXT:
            (encoding,) = self._inner.encode_batch([text], add_special_tokens=add_special_tokens)
        else:
            encoding = self._inner.encode(text, add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        doubled = len(ids) > 1 and ids[0] == ids[1] and encoding.special_tokens_mask[:2] == [1, 0]
        return ids[1:] if doubled else ids

    def decode(self, ids: list[int]) -> str:
        with refusing_damage(self._path):
            return str(self._inner.decode(ids, skip_special_tokens=False))
