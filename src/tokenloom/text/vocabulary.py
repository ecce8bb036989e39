"""What a codec asks of a tokenizer, and the one that is assembled from a list of tokens."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

MAX_TOKENS = 2**22
NOT_UNICODE = re.compile("[\ud800-\udfff]")
_WORD = re.compile(r"\w")


class Vocabulary(Protocol):
    size: int
    special_ids: frozenset[int]

    def token_to_id(self, text: str) -> int | None: ...

    def id_to_token(self, id: int) -> str | None: ...

    def token_bytes(self, id: int) -> bytes:
        """What the token adds in the middle of a text. An id with no token adds nothing."""

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """A text that starts with BOS gets no second one."""

    def decode(self, ids: list[int]) -> str: ...


@dataclass(frozen=True)
class AddedToken:
    """A token that is cut out of a text whole, before the rest is segmented."""

    content: str
    special: bool = False
    lstrip: bool = False  # takes the whitespace before it
    rstrip: bool = False
    single_word: bool = False
    normalized: bool | None = None  # matched after normalising, which only tokenizer.json does


@dataclass(frozen=True)
class Segmenter:
    encode: Callable[[str, bool], list[int]]  # text with no added tokens, and whether it opens the prompt
    spell: Callable[[str], bytes]
    adds_space: bool  # before the first word, which decoding takes off again


class ListedVocabulary:
    """Added tokens replace those of `tokens` with the same id. Silent ids are padding, and have no text."""

    def __init__(
        self,
        tokens: Mapping[int, str],
        added: Mapping[int, AddedToken],
        segmenter: Segmenter,
        *,
        before: Sequence[int] = (),
        after: Sequence[int] = (),
        silent: frozenset[int] = frozenset(),
    ) -> None:
        self._added = {id: token for id, token in added.items() if token.content}
        self._added_ids = {token.content: id for id, token in self._added.items()}
        self._tokens = {**tokens, **{id: token.content for id, token in self._added.items()}}
        # One pattern for all of them would take long to compile: some vocabularies add thousands.
        self._lengths: dict[str, list[int]] = {}
        for first, length in sorted({(text[0], len(text)) for text in self._added_ids}, reverse=True):
            self._lengths.setdefault(first, []).append(length)
        self._starts = re.compile(f"[{re.escape(''.join(self._lengths))}]" if self._lengths else "(?!)")
        self._segmenter = segmenter
        self._before, self._after, self._silent = list(before), list(after), silent
        self.size = max(self._tokens, default=-1) + 1
        self.special_ids = frozenset(id for id, token in self._added.items() if token.special)

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {token: id for id, token in self._tokens.items()}

    def _split(self, text: str) -> list[str]:
        """Plain text and added tokens by turns. The leftmost token wins, and then the longest."""
        parts, done = [], 0
        for match in self._starts.finditer(text):
            if (start := match.start()) < done:
                continue
            for length in self._lengths[match[0]]:
                if (id := self._added_ids.get(found := text[start : start + length])) is not None:
                    end = start + len(found)
                    if not (
                        self._added[id].single_word and _WORD.search(text[start - 1 : start] + text[end : end + 1])
                    ):
                        parts += [text[done:start], found]
                        done = end
                    break
        return [*parts, text[done:]]

    def token_to_id(self, text: str) -> int | None:
        return self._added_ids[text] if text in self._added_ids else self._ids.get(text)

    def id_to_token(self, id: int) -> str | None:
        return self._tokens.get(id)

    def token_bytes(self, id: int) -> bytes:
        if id in self._added:
            return self._tokens[id].encode()
        return b"" if id in self._silent or id not in self._tokens else self._segmenter.spell(self._tokens[id])

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        parts = self._split(text)
        for i in range(1, len(parts), 2):
            token = self._added[self._added_ids[parts[i]]]
            if token.lstrip:
                parts[i - 1] = parts[i - 1].rstrip()
            if token.rstrip:
                parts[i + 1] = parts[i + 1].lstrip()
        ids = []
        for i, part in enumerate(parts):
            if part:
                ids += [self._added_ids[part]] if i % 2 else self._segmenter.encode(part, i == 0)
        if not add_special_tokens:
            return ids
        return ([] if ids[:1] == self._before else self._before) + ids + self._after

    def decode(self, ids: list[int]) -> str:
        text = b"".join(map(self.token_bytes, ids)).decode(errors="replace")
        return text.removeprefix(" ") if self._segmenter.adds_space else text
