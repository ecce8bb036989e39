"""Prompts to token ids and back."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tokenloom import checks
from tokenloom.errors import ArgumentError
from tokenloom.text import messages
from tokenloom.text.damage import is_failure
from tokenloom.text.template import ChatTemplate
from tokenloom.text.vocabulary import Vocabulary


class TokenBytes(dict[int, bytes]):
    """Maps an id to its bytes in the middle of a text, worked out on first use. An id with no token has none."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary

    def __missing__(self, id: int) -> bytes:
        self[id] = data = self._vocabulary.token_bytes(id)
        return data


class Codec:
    """A tokenizer with its special tokens and chat template."""

    def __init__(
        self,
        inner: Vocabulary,
        special_tokens: Mapping[str, str],
        template: str | None,
        end_ids: Iterable[int] = (),
        tool_template: str | None = None,
    ) -> None:
        self._inner = inner
        self.special_tokens = dict(special_tokens)
        self.bytes = TokenBytes(inner)
        self.template = ChatTemplate(template, special_tokens) if template else None
        self._tool_template = ChatTemplate(tool_template, special_tokens) if tool_template else self.template
        named = {name: id for name, text in special_tokens.items() if (id := inner.token_to_id(text)) is not None}
        self.special_ids = inner.special_ids.union(named.values())
        self.end_ids = frozenset(end_ids).union(id for name, id in named.items() if name == "eos_token")
        self.size = inner.size

    def chat_template(self, with_tools: bool) -> ChatTemplate:
        if (template := self._tool_template if with_tools else self.template) is None:
            raise ArgumentError("This model has no chat template. Send a string, or load it with chat_template")
        return template

    def token_to_id(self, text: str) -> int | None:
        """The id of a token, given as the vocabulary spells it."""
        return self._inner.token_to_id(text)

    def id_to_token(self, id: int) -> str | None:
        return self._inner.id_to_token(id) if 0 <= id < self.size else None

    def decode(self, ids: list[int], skip_special_tokens: bool) -> str:
        if checks.boolean("skip_special_tokens", skip_special_tokens):
            ids = [id for id in ids if id not in self.special_ids]
        return self._inner.decode(ids)

    def encode(
        self,
        prompt: object,
        add_special_tokens: bool | None,
        template_args: Mapping[str, Any] | None,
        vocab_size: int,
        max_characters: int | None,
    ) -> list[int]:
        is_chat = messages.is_chat(prompt)
        if template_args and not is_chat:
            raise ArgumentError("template_args needs a list of messages as the prompt")
        if is_chat:
            assert isinstance(prompt, Sequence)
            variables = template_args or {}
            prompt = self.chat_template(bool(variables.get("tools"))).render(prompt, variables)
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
            return self._inner.encode(text, add_special_tokens)
        except BaseException as error:
            if not is_failure(error):
                raise
            raise ArgumentError(f"The tokenizer cannot encode this text: {error}") from None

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
