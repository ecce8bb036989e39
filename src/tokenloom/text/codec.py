"""Prompts to token ids and back."""

from collections.abc import Mapping, Sequence
from typing import Any

import tokenizers

from tokenloom import checks
from tokenloom.errors import ArgumentError
from tokenloom.text.template import ChatTemplate
from tokenloom.text.token_bytes import TokenBytes


class Codec:
    """A tokenizer with its special tokens and chat template."""

    def __init__(self, inner: tokenizers.Tokenizer, special_tokens: Mapping[str, str], template: str | None) -> None:
        inner.no_truncation()
        inner.no_padding()
        self._inner = inner
        self.special_tokens = dict(special_tokens)
        self.bytes = TokenBytes(inner)
        self.template = ChatTemplate(template, special_tokens) if template else None
        added = inner.get_added_tokens_decoder()
        named = {name: id for name, text in special_tokens.items() if (id := inner.token_to_id(text)) is not None}
        self.special_ids = frozenset({id for id, token in added.items() if token.special} | set(named.values()))
        self.end_ids = frozenset(id for name, id in named.items() if name == "eos_token")
        self.size: int = max(inner.get_vocab_size(False), max(added, default=-1) + 1)

    def token_to_id(self, text: str) -> int | None:
        """The id of a token, given as the vocabulary spells it."""
        id: int | None = self._inner.token_to_id(text)
        return id

    def id_to_token(self, id: int) -> str | None:
        token: str | None = self._inner.id_to_token(id) if 0 <= id < self.size else None
        return token

    def decode(self, ids: list[int], skip_special_tokens: bool) -> str:
        if checks.boolean("skip_special_tokens", skip_special_tokens):
            ids = [id for id in ids if id not in self.special_ids]
        return str(self._inner.decode(ids, skip_special_tokens=False))

    def encode(
        self,
        prompt: object,
        add_special_tokens: bool | None,
        template_args: Mapping[str, Any] | None,
        vocab_size: int,
        max_characters: int | None,
    ) -> list[int]:
        is_chat = isinstance(prompt, list | tuple) and any(isinstance(item, Mapping) for item in prompt[:1])
        if template_args and not is_chat:
            raise ArgumentError("template_args needs a list of messages as the prompt")
        if is_chat:
            if self.template is None:
                raise ArgumentError("This model has no chat template. Send a string, or load it with chat_template")
            assert isinstance(prompt, Sequence)
            prompt = self.template.render(prompt, template_args or {})
        elif not isinstance(prompt, str):
            if not isinstance(prompt, list | tuple | range) and not hasattr(prompt, "tolist"):
                checks.refuse("the prompt", prompt, "a string, a list of token ids or a list of messages")
            if add_special_tokens:
                raise ArgumentError("add_special_tokens needs a text prompt: token ids are used as they are")
            return checks.token_ids("the prompt", prompt, vocab_size)

        if max_characters is not None and len(prompt) > max_characters:
            raise ArgumentError(
                f"The prompt has {len(prompt)} characters, far more than the context window holds. Shorten it"
            )
        ids = self._tokenize(
            checks.text("the prompt", prompt), not is_chat if add_special_tokens is None else add_special_tokens
        )
        return self._within(ids, vocab_size)

    def _tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            encoding = self._inner.encode(text, add_special_tokens=add_special_tokens)
        except Exception as error:  # the library raises nothing more specific
            raise ArgumentError(f"The tokenizer cannot encode this text: {error}") from None
        ids: list[int] = encoding.ids
        doubled = len(ids) > 1 and ids[0] == ids[1] and encoding.special_tokens_mask[:2] == [1, 0]
        return ids[1:] if doubled else ids  # a text that starts with BOS gets no second one

    def _within(self, ids: list[int], vocab_size: int) -> list[int]:
        if ids and max(ids) >= vocab_size:
            raise ArgumentError(
                f"The tokenizer gave the id {max(ids)} ({self._inner.id_to_token(max(ids))!r}), but the model's "
                f"vocabulary has {vocab_size} tokens. The tokenizer may belong to another model"
            )
        return ids

    def encode_continuation(self, text: str, vocab_size: int) -> list[int]:
        """Ids for text that follows other text, so without the space that SentencePiece puts before a first word."""
        ids = self._tokenize(text, False)
        if b"".join(self.bytes[id] for id in ids) != text.encode():
            anchor, joined = self._tokenize("\n", False), self._tokenize("\n" + text, False)
            if joined[: len(anchor)] == anchor:
                ids = joined[len(anchor) :]
        return self._within(ids, vocab_size)
