"""Encodes the texts that a model embeds, and the pairs that it scores. Nothing in them becomes a special token."""

import re
from array import array
from collections.abc import Container, Iterable, Iterator
from functools import partial
from typing import NamedTuple, TypeVar

from tokenloom.checkpoint.pooling import PoolingSettings
from tokenloom.errors import ArgumentError
from tokenloom.inputs import checks
from tokenloom.results import ModelInfo
from tokenloom.text.codec import MAX_TOKEN_CHARACTERS, Codec
from tokenloom.text.long_text import PIECE

S = TypeVar("S", str, list[int])
QUERY, DOCUMENT = "{query}", "{document}"
_CUT_TOKENS = 32  # more than cutting a text changes
_DOCUMENT_KINDS = ("document", "passage", "corpus")


class PooledText(NamedTuple):
    ids: "array[int]"
    shared: int = 0  # tokens that the request's other texts start with too
    pooled_from: int | None = None
    second_segment: int | None = None


class _Ids(NamedTuple):
    ids: list[int]
    is_whole: bool


def _longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """Shortens a pair as Transformers does: the longer text first, and then both alike."""
    shorter = min(first, second, room // 2)
    return (min(first, room - shorter), shorter) if first > second else (shorter, min(second, room - shorter))


class PooledEncoder:
    """`judge` is the prompt of a model that scores by answering a question, with QUERY and then DOCUMENT in it."""

    def __init__(
        self, codec: Codec, settings: PoolingSettings, info: ModelInfo, segments: bool, judge: str | None
    ) -> None:
        self._codec, self._settings, self._vocab_size = codec, settings, info.vocab_size
        self._limit, self._cached = info.context_length, info.usable_context_length
        self._before, self._after = codec.opening_ids, codec.closing_ids
        # RoBERTa's tokenizer parts a pair with two of its end tokens, where BERT's gives the second text a segment.
        is_robertas = [*map(codec.id_to_token, self._after)] == ["</s>"]
        self._between, self._segments = self._after * (1 + is_robertas), segments and not is_robertas
        self._judge = judge and re.split(f"{re.escape(QUERY)}|{re.escape(DOCUMENT)}", judge)

    def prompt(self, kind: object) -> str:
        """A folder that has no prompts for queries and documents needs none."""
        if kind is None:
            return self._settings.default_prompt
        if (prompts := self._settings.prompts) is None:
            raise ArgumentError(
                "<opt:kind> names one of the model's prompts, and a GGUF file holds none. Put any prompt before each "
                "text, or load the model's folder"
            )
        document = next(filter(None, map(prompts.get, _DOCUMENT_KINDS)), "")
        prompts = {"query": "", **prompts, "document": document}
        return prompts[checks.one_of("kind", kind, prompts)]

    def _ids(self, text: str, quoted: Container[int] | None = None) -> _Ids:
        """Of a long text, only enough ids to pass the limit are found, and only in so many characters."""
        most, length = max(PIECE, MAX_TOKEN_CHARACTERS * self._limit), max(PIECE, 8 * self._limit)
        while True:
            part = self._cut(text, length)
            part = part.lower() if self._settings.lower_case else part
            ids = self._codec.encode(part, self._vocab_size, add_bos=False, quoted=quoted or range(len(part)))
            if length >= len(text):
                return _Ids(ids, True)
            if len(ids) > self._limit + _CUT_TOKENS or length == most:
                return _Ids(self._cut(ids, max(len(ids) - _CUT_TOKENS, min(len(ids), self._limit))), False)
            length = min(4 * length, most)

    def _cut(self, whole: S, length: int) -> S:
        return whole[max(len(whole) - length, 0) :] if self._settings.cuts_left and not self._judge else whole[:length]

    def _room(self, what: str, own: int, is_whole: bool, added: int, truncate: bool) -> int:
        """Returns how many tokens of its own a text or a pair may have, beside those `added`, or refuses it."""
        if (own + added > self._limit or not is_whole) and (not truncate or added >= self._limit):
            count = f"{own + added}" if is_whole else f"at least {own + added}"
            size = f"{count} tokens" if own + added > self._limit else f"over {MAX_TOKEN_CHARACTERS} characters a token"
            advice = "raise <opt:context_length>" if truncate else "set <opt:truncate>"
            raise ArgumentError(
                f"{what} {size}, and the model's limit is {self._limit}. Shorten it, or {advice}",
                code="context_length_exceeded",
            )
        return self._limit - added

    def _fitting(self, what: str, ids: list[int]) -> "array[int]":
        """A small cache never cuts a text, since its vector would then depend on the machine."""
        if len(ids) > self._cached:
            raise ArgumentError(
                f"{what} {len(ids)} tokens, and the cache holds {self._cached}. Raise <opt:cache_bytes>, or lower "
                "<opt:context_length>",
                code="context_length_exceeded",
            )
        return array("i", ids)

    def text(self, name: str, text: object, prompt: str, truncate: bool) -> PooledText:
        ids, is_whole = self._ids(prompt + checks.text(name, text))
        room = self._room(f"{name} has", len(ids), is_whole, len(self._before) + len(self._after), truncate)
        if not (whole := self._fitting(f"{name} has", [*self._before, *self._cut(ids, room), *self._after])):
            raise ArgumentError(f"{name} is empty, and this model adds no tokens of its own")
        shared = min(len(self._before) + len(self._ids(prompt)[0]), len(whole) - 1) if prompt else 0
        return PooledText(whole, shared, None if self._settings.pools_prompt else shared)

    def pairs(self, query: str, documents: Iterable[object], truncate: bool, most: int | None) -> Iterator[PooledText]:
        if self._judge:
            start, quoted = self._judge[0] + query + self._judge[1], range(len(self._judge[0]), 2**62)
            pair = partial(self._judged, start, quoted, self._ids(start, quoted))
        else:
            pair = partial(self._pair, self._ids(self._settings.default_prompt + query))
        for index, document in enumerate(documents):
            yield pair(
                f"Document {index} and the query have", checks.text(f"Document {index}", document), truncate, most
            )

    def _pair(self, query: _Ids, what: str, document: str, truncate: bool, most: int | None) -> PooledText:
        (first, whole_first), (second, whole_second) = query, self._ids(document)
        added = len(self._before) + len(self._between) + len(self._after)
        room = self._room(what, len(first) + len(second), whole_first and whole_second, added, truncate)
        kept = _longest_first(len(first), len(second[:most]), room)
        start = [*self._before, *self._cut(first, kept[0]), *self._between]
        ids = self._fitting(what, [*start, *self._cut(second, kept[1]), *self._after])
        return PooledText(ids, second_segment=len(start) if self._segments else None)

    def _judged(
        self, start: str, quoted: range, query: _Ids, what: str, document: str, truncate: bool, most: int | None
    ) -> PooledText:
        """Only the document is ever cut."""
        assert self._judge
        (ids, is_whole), shared = self._ids(start + document, quoted), len(query.ids)
        end = self._codec.encode(self._judge[2], self._vocab_size, add_bos=False)
        room = self._room(what, len(ids) - shared, is_whole, shared + len(end), truncate and query.is_whole)
        return PooledText(self._fitting(what, ids[: shared + min(room, most or room)] + end), shared)
