"""tokenizer.json, which the tokenizers library runs whole."""

import json
import os
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers

from tokenloom.checkpoint.files import read_text
from tokenloom.text import byte_level
from tokenloom.text.file_errors import blaming_file
from tokenloom.text.pretokenizers import PRETOKENIZERS
from tokenloom.text.sentence_pieces import BYTE_PIECE, SPACE
from tokenloom.text.tokenizer_config import TokenizerConfig
from tokenloom.text.vocabulary import AddedToken, AddedTokens

_LONG_TEXT = 50_000  # characters. Only a batch lets other threads run meanwhile, but it starts threads of its own
_NO_TOKEN = 2**32 - 1
_TEKKEN_FIRST_BYTE = 1000
_BERTS_SETTINGS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
_MISTRALS = ("mistral", "mistral3", "ministral", "ministral3", "pixtral", "voxtral")


def _stages(component: Any) -> set[str]:
    """Returns the type of a decoder, or of each one in a sequence."""
    state = json.loads(component.__getstate__()) if component else {}
    return {stage.get("type") for stage in state.get("decoders", [state])}


def _add_tokens(inner: tokenizers.Tokenizer, config: TokenizerConfig) -> None:
    """Adds the tokens that are only in the config, where a fine-tune sometimes has its new ones."""
    known = {token.content for token in inner.get_added_tokens_decoder().values()}
    special = {token.content for token in config.all_special()}
    new = []
    for token in (*(token for _, token in sorted(config.listed.items())), *config.all_special()):
        if token.content not in known:
            known.add(token.content)
            fields = {name: value for name, value in asdict(token).items() if value is not None}
            fields["special"] = token.special or token.content in special
            new.append(tokenizers.AddedToken(**fields))
    if new:
        inner.add_tokens(new)


def _apply_prefix_space(inner: tokenizers.Tokenizer, config: TokenizerConfig) -> None:
    """Lets a stated add_prefix_space overrule the file, as Transformers does for GPT-2's and Llama's classes."""
    if config.file.get("add_prefix_space") is None:
        return
    add = config.file.flag("add_prefix_space", default=True)
    if config.is_class("GPT2") and isinstance(inner.pre_tokenizer, pre_tokenizers.ByteLevel):
        inner.pre_tokenizer.add_prefix_space = add
    elif config.is_class("Llama") and "ByteFallback" in _stages(inner.decoder):
        if add and config.file.flag("legacy", default=True):
            return
        inner.normalizer = normalizers.Sequence([])
        inner.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, "first" if add else "never", split=False)
        strip = decoders.Strip(" ", left=int(add))
        inner.decoder = decoders.Sequence(
            [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), strip]
        )


def _apply_berts_settings(inner: tokenizers.Tokenizer, config: TokenizerConfig) -> None:
    """Lets the config overrule the file's normaliser, as Transformers does for BERT's classes."""
    if isinstance(inner.normalizer, normalizers.BertNormalizer) and config.is_class(("Bert", "DistilBert", "MPNet")):
        for name, field in _BERTS_SETTINGS.items():
            if config.file.get(name) is not None:
                setattr(inner.normalizer, field, config.file.flag(name, default=True))


def _repair_tekken(inner: tokenizers.Tokenizer, config: TokenizerConfig) -> None:
    """Gives a byte-level pre-tokenizer Tekken's pattern: some of Mistral's files were published with another's."""
    # Tekken's bytes come in order after a thousand control tokens.
    is_tekken = all(inner.id_to_token(_TEKKEN_FIRST_BYTE + byte) == chr(byte) for byte in range(ord("!"), ord("~") + 1))
    if not config.file.flag("fix_mistral_regex", default=is_tekken):
        return
    if not is_tekken and config.model_type() not in _MISTRALS:  # the flag was once advised for every family
        return
    whole: Any = inner.pre_tokenizer
    is_sequence = isinstance(whole, pre_tokenizers.Sequence)
    stages = list(whole) if is_sequence else [whole]
    if any(isinstance(stage, pre_tokenizers.ByteLevel) for stage in stages):
        split = pre_tokenizers.Split(tokenizers.Regex(PRETOKENIZERS["tekken"].patterns[0]), "isolated")
        kept = stages if isinstance(stages[0], pre_tokenizers.ByteLevel) else stages[1:]
        inner.pre_tokenizer = pre_tokenizers.Sequence([split, *kept])


def _ids(inner: tokenizers.Tokenizer, text: str) -> list[int]:
    if len(text) > _LONG_TEXT:
        return list(inner.encode_batch([text], add_special_tokens=False)[0].ids)
    return list(inner.encode(text, add_special_tokens=False).ids)


class JsonVocabulary:
    def __init__(self, path: Path, config: TokenizerConfig) -> None:
        self._path = path
        with blaming_file(path):
            self.inner = inner = tokenizers.Tokenizer.from_str(read_text(path))
            inner.no_truncation()
            inner.no_padding()
            if isinstance(inner.model, tokenizers.models.BPE):
                inner.model.dropout = None
            _add_tokens(inner, config)
            _apply_prefix_space(inner, config)
            _apply_berts_settings(inner, config)
            _repair_tekken(inner, config)
            self._added = inner.get_added_tokens_decoder()
            self._stages = _stages(inner.decoder)
        self.size: int = max(inner.get_vocab_size(False), max(self._added, default=-1) + 1)
        if inner.id_to_token(self.size - 1) is None or inner.id_to_token(self.size) is not None:  # the ids have gaps
            self.size = max(inner.get_vocab().values(), default=-1) + 1
        self.special_ids = frozenset(id for id, token in self._added.items() if token.special)

    def token_to_id(self, text: str) -> int | None:
        return self.inner.token_to_id(text)

    def id_to_token(self, id: int) -> str | None:
        return self.inner.id_to_token(id)

    def token_bytes(self, id: int) -> bytes:
        token = self.id_to_token(id)
        if token is None:
            return b""
        if "ByteLevel" in self._stages:
            return token.encode() if id in self._added else byte_level.to_bytes(token)
        if "ByteFallback" in self._stages and (match := BYTE_PIECE.fullmatch(token)):
            return bytes.fromhex(match[1])
        # Decoders treat a text's first token specially, so this one is decoded after another.
        decoder = self.inner.decoder
        with blaming_file(self._path):
            text: str = decoder.decode(["a", token]) if decoder else f"a {token}"
        return text[1:].encode()

    @cached_property
    def added(self) -> AddedTokens:
        return AddedTokens(
            {id: AddedToken(t.content, t.special, t.lstrip, t.rstrip, t.single_word) for id, t in self._added.items()}
        )

    @cached_property
    def around(self) -> tuple[list[int], list[int]]:
        """The ids before and after a text, found by giving the post-processor a text of one made-up token."""
        with blaming_file(self._path):
            text = self.inner.encode("", add_special_tokens=False)
            text.pad(1, pad_id=_NO_TOKEN)
            ids = self.inner.post_process(text).ids
            return ids[: ids.index(_NO_TOKEN)], ids[ids.index(_NO_TOKEN) + 1 :]

    @cached_property
    def _plain(self) -> tuple[tokenizers.Tokenizer, str]:
        """The same model with none of its added tokens, and a made-up one that stands for whatever came before."""
        plain, earlier = tokenizers.Tokenizer(self.inner.model), f"<{os.urandom(16).hex()}>"
        plain.normalizer, plain.pre_tokenizer = self.inner.normalizer, self.inner.pre_tokenizer
        plain.add_special_tokens([earlier])
        return plain, earlier

    def encode(self, text: str) -> list[int]:
        return _ids(self.inner, text)

    def encode_plain(self, text: str, first: bool) -> list[int]:
        plain, earlier = self._plain
        return _ids(plain, text) if first else _ids(plain, earlier + text)[1:]

    def decode(self, ids: list[int]) -> str:
        with blaming_file(self._path):
            return str(self.inner.decode(ids, skip_special_tokens=False))
