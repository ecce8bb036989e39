"""Text to token ids and back."""

import unicodedata
from collections.abc import Container, Mapping
from dataclasses import dataclass
from functools import cached_property, partial

from tokenloom.errors import ArgumentError
from tokenloom.inputs import checks
from tokenloom.text.control_tokens import marker_ids
from tokenloom.text.file_errors import is_failure
from tokenloom.text.long_text import encode_in_pieces
from tokenloom.text.vocabulary import AddedToken, Vocabulary

MAX_TOKEN_CHARACTERS = 256  # text longer than this for each token of a limit is refused without tokenising it


class TokenBytes(dict[int, bytes]):
    """Maps an id to its bytes in the middle of a text, worked out on first use. An id with no token has none."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary

    def __missing__(self, id: int) -> bytes:
        self[id] = data = self._vocabulary.token_bytes(id)
        return data


@dataclass(frozen=True)
class TokenizerParts:
    """What a tokenizer's files hold, whatever their format."""

    vocabulary: Vocabulary
    special_tokens: Mapping[str, str]  # by their names in a chat template
    end_ids: frozenset[int]
    templates: tuple[str | None, str | None]  # the default one, and the one for requests with tools


@dataclass(frozen=True)
class Opening:
    """What a model puts at the start of each chat."""

    system: str  # unless the chat has its own
    messages: tuple[tuple[str, str], ...]  # roles and texts


class Codec:
    """A tokenizer with its special tokens and chat templates. `template` replaces both of the files' templates."""

    def __init__(self, parts: TokenizerParts, template: str | None = None, opening: Opening | None = None) -> None:
        self.opening = opening
        self._inner = inner = parts.vocabulary
        self.special_tokens = dict(parts.special_tokens)
        self.bytes = TokenBytes(inner)
        self.template = template or parts.templates[0] or None
        self.tool_template = template or parts.templates[1] or self.template
        named = {name: inner.token_to_id(text) for name, text in parts.special_tokens.items()}
        self.named_ids = {name: id for name, id in named.items() if id is not None}  # by names such as "bos_token"
        self.special_ids = inner.special_ids.union(self.named_ids.values())
        self.end_ids = parts.end_ids.union(id for name, id in self.named_ids.items() if name == "eos_token")
        self.size = inner.size

    @cached_property
    def control_tokens(self) -> dict[int, str]:
        """The special tokens, and the other added tokens that a template uses as markers, by id."""
        added = self._inner.added
        ids = self.special_ids | marker_ids(added, filter(None, (self.template, self.tool_template)))
        return {id: token.content for id, token in added.tokens.items() if id in ids}

    @property
    def added(self) -> Mapping[int, AddedToken]:
        return self._inner.added.tokens

    @property
    def opening_ids(self) -> list[int]:
        """The ids that the tokenizer puts before a whole text, such as BOS."""
        return list(self._inner.around[0])

    @property
    def closing_ids(self) -> list[int]:
        """The ids that the tokenizer would put after a whole text, such as EOS. A prompt never gets them."""
        return list(self._inner.around[1])

    def token_to_id(self, text: str) -> int | None:
        """Returns the id of a token, given as the vocabulary spells it."""
        return self._inner.token_to_id(text)

    def id_to_token(self, id: int) -> str | None:
        return self._inner.id_to_token(id) if 0 <= id < self.size else None

    def decode(self, ids: list[int], skip_special_tokens: bool) -> str:
        if checks.boolean("skip_special_tokens", skip_special_tokens):
            ids = [id for id in ids if id not in self.special_ids]
        return self._inner.decode(ids)

    def encode(
        self,
        text: str,
        vocab_size: int,
        *,
        add_bos: bool,
        quoted: Container[int] | None = None,
        limit: int | None = None,
    ) -> list[int]:
        """Returns the ids of a prompt. One that starts with BOS gets no second one.

        No control token starts at the positions in `quoted`. Far past `limit` tokens, it is refused.
        """
        if limit is not None and len(text) > MAX_TOKEN_CHARACTERS * limit:
            raise ArgumentError(
                f"The prompt has {len(text)} characters, far more than the context window holds. Shorten it",
                code="context_length_exceeded",
            )
        ids = encode_in_pieces(partial(self._tokenize, text, quoted), text, limit)
        if add_bos and ids[: len(before := self._inner.around[0])] != before:
            ids = before + ids
        if ids and max(ids) >= vocab_size:
            raise ArgumentError(
                f"The tokenizer gave the id {max(ids)} ({self._inner.id_to_token(max(ids))!r}), but the model's "
                f"vocabulary has {vocab_size} tokens. The tokenizer may belong to another model"
            )
        return ids

    def encode_continuation(
        self, text: str, vocab_size: int, limit: int | None = None, parse_special: bool = True
    ) -> list[int]:
        """Encodes text that follows other text, so without the space that SentencePiece puts before a first word."""
        quoted = None if parse_special else range(len(text) + 1)
        encode = partial(self.encode, vocab_size=vocab_size, add_bos=False, quoted=quoted, limit=limit)
        ids = encode(text)
        if b"".join(self.bytes[id] for id in ids) != text.encode():
            anchor, joined = encode("\n"), encode("\n" + text)
            if joined[: len(anchor)] == anchor:
                return joined[len(anchor) :]
        return ids

    def _tokenize(self, whole: str, quoted: Container[int] | None, start: int, end: int) -> list[int]:
        text = whole[start:end]
        try:
            if quoted is None:
                return self._inner.encode(text)
            added, control = self._inner.added, self.control_tokens
            found = list(added.find(text))
            meant = [(at, id) for at, id in found if id not in control or start + at not in quoted]
            if len(meant) == len(found):
                ids = self._inner.encode(text)
                # A normaliser can make more of them, out of look-alike characters.
                if sum(id in control for id in ids) <= sum(id in control for _, id in meant):
                    return ids
            return added.encode(text, meant, self._without_control_tokens)
        except BaseException as error:
            if not is_failure(error):
                raise
            raise ArgumentError(f"The tokenizer cannot encode this text: {error}") from None

    def _without_control_tokens(self, text: str, first: bool) -> list[int]:
        """Encodes plain text. A control token that comes out as an ordinary piece is spelled a character at a time."""
        ids, control = self._inner.encode_plain(text, first), self.control_tokens
        if not (reached := control.keys() & ids):
            return ids
        text, skip = unicodedata.normalize("NFKC", text).lower(), len(self._inner.encode_plain("\n", True))
        spelled = {
            id: [part for character in control[id] for part in self._inner.encode_plain(f"\n{character}", True)[skip:]]
            for id in reached
            if unicodedata.normalize("NFKC", control[id]).lower() in text  # and not <unk> for an unknown character
        }
        return [part for id in ids for part in spelled.get(id, [id])]
