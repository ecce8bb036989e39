"""The interface between a codec and a tokenizer, and the vocabulary that is assembled from a list of tokens."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

MAX_TOKENS = 2**22
NOT_UNICODE = re.compile("[\ud800-\udfff]")
_WORD = re.compile(r"\w")


@dataclass(frozen=True)
class AddedToken:
    """A token that is cut out of a text whole, before the rest is segmented."""

    content: str
    special: bool = False
    lstrip: bool = False  # takes the whitespace before it
    rstrip: bool = False
    single_word: bool = False
    normalized: bool | None = None  # matched after normalising, which only tokenizer.json does


class AddedTokens:
    """Finds a tokenizer's added tokens in a text."""

    def __init__(self, tokens: Mapping[int, AddedToken]) -> None:
        self.tokens = {id: token for id, token in tokens.items() if token.content}
        self.ids = {token.content: id for id, token in self.tokens.items()}
        # One pattern for all of them would take long to compile: some vocabularies add thousands.
        self._lengths: dict[str, list[int]] = {}
        for first, length in sorted({(text[0], len(text)) for text in self.ids}, reverse=True):
            self._lengths.setdefault(first, []).append(length)
        self._starts = re.compile(f"[{re.escape(''.join(self._lengths))}]" if self._lengths else "(?!)")

    def find(self, text: str) -> Iterator[tuple[int, int]]:
        """Yields the start and id of each added token in a text. The leftmost wins, and then the longest."""
        done = 0
        for match in self._starts.finditer(text):
            if (start := match.start()) < done:
                continue
            for length in self._lengths[match[0]]:
                if (id := self.ids.get(found := text[start : start + length])) is not None:
                    end = start + len(found)
                    if not (
                        self.tokens[id].single_word and _WORD.search(text[start - 1 : start] + text[end : end + 1])
                    ):
                        yield start, id
                        done = end
                    break

    def encode(self, text: str, found: Iterable[tuple[int, int]], plain: Callable[[str, bool], list[int]]) -> list[int]:
        """Returns the ids of the `found` tokens, with those that `plain` gives for the text between them."""
        ids: list[int] = []
        done, strips = 0, False
        for start, id in (*found, (len(text), -1)):
            token = self.tokens.get(id)
            between = text[done:start].lstrip() if strips else text[done:start]
            if between := between.rstrip() if token and token.lstrip else between:
                ids += plain(between, done == 0)
            if token:
                ids.append(id)
                done, strips = start + len(token.content), token.rstrip
        return ids


class Vocabulary(Protocol):
    size: int
    special_ids: frozenset[int]

    @property
    def added(self) -> AddedTokens: ...

    @property
    def around(self) -> tuple[list[int], list[int]]:
        """The ids that the tokenizer puts before and after a text, such as BOS and EOS."""

    def token_to_id(self, text: str) -> int | None: ...

    def id_to_token(self, id: int) -> str | None: ...

    def token_bytes(self, id: int) -> bytes:
        """Returns what a token adds in the middle of a text. An id with no token adds nothing."""

    def encode(self, text: str) -> list[int]:
        """Returns a text's own ids, with no BOS or EOS around them."""

    def encode_plain(self, text: str, first: bool) -> list[int]:
        """Like `encode`, without looking for added tokens. `first` says that the text opens the prompt."""

    def decode(self, ids: list[int]) -> str: ...


@dataclass(frozen=True)
class Segmenter:
    encode: Callable[[str, bool], list[int]]  # text with no added tokens, and whether it opens the prompt
    spell: Callable[[str], bytes]
    adds_space: bool  # before the first word, which decoding takes off again


class ListedVocabulary:
    """A vocabulary made of `tokens`, and of `added` ones that may replace them. `silent` ids are padding: no text."""

    def __init__(
        self,
        tokens: Mapping[int, str],
        added: Mapping[int, AddedToken],
        segmenter: Segmenter,
        around: tuple[list[int], list[int]],
        silent: frozenset[int] = frozenset(),
    ) -> None:
        self.added = AddedTokens(added)
        self.around = around
        self._tokens = {**tokens, **{id: token.content for id, token in self.added.tokens.items()}}
        self._segmenter, self._silent = segmenter, silent
        self.size = max(self._tokens, default=-1) + 1
        self.special_ids = frozenset(id for id, token in self.added.tokens.items() if token.special)

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {token: id for id, token in self._tokens.items()}

    def token_to_id(self, text: str) -> int | None:
        return self.added.ids[text] if text in self.added.ids else self._ids.get(text)

    def id_to_token(self, id: int) -> str | None:
        return self._tokens.get(id)

    def token_bytes(self, id: int) -> bytes:
        if id in self.added.tokens:
            return self._tokens[id].encode()
        return b"" if id in self._silent or id not in self._tokens else self._segmenter.spell(self._tokens[id])

    def encode(self, text: str) -> list[int]:
        return self.added.encode(text, self.added.find(text), self.encode_plain)

    def encode_plain(self, text: str, first: bool) -> list[int]:
        return self._segmenter.encode(text, first)

    def decode(self, ids: list[int]) -> str:
        text = b"".join(map(self.token_bytes, ids)).decode(errors="replace")
        return text.removeprefix(" ") if self._segmenter.adds_space else text
