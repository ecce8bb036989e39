"""Encodes the texts that a model embeds, and the pairs that it scores. Nothing in them becomes a special token."""

import re
from array import array
from collections.abc import Container
from typing import NamedTuple

from tokenloom.checkpoint.pooling import PoolingSettings
from tokenloom.errors import ArgumentError
from tokenloom.inputs import checks
from tokenloom.text.codec import Codec
from tokenloom.text.long_text import PIECE

QUERY, DOCUMENT = "{query}", "{document}"
_CUT_TOKENS = 32  # more than cutting a text changes
_DOCUMENT_KINDS = ("document", "passage", "corpus")


class PooledText(NamedTuple):
    ids: "array[int]"
    shared: int = 0  # tokens that the request's other texts start with too
    pooled_from: int | None = None
    second_segment: int | None = None


def _longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """Shortens a pair as Transformers does: the longer text first, and then both alike."""
    shorter = min(first, second, room // 2)
    return (min(first, room - shorter), shorter) if first > second else (shorter, min(second, room - shorter))


class PooledEncoder:
    """`judge` is the prompt of a model that scores by answering a question, with QUERY and then DOCUMENT in it."""

    def __init__(
        self, codec: Codec, settings: PoolingSettings, vocab_size: int, limit: int, segments: bool, judge: str | None
    ) -> None:
        self._codec, self._settings, self._vocab_size, self._limit = codec, settings, vocab_size, limit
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

    def _ids(self, text: str, quoted: Container[int] | None = None) -> tuple[list[int], bool]:
        """Returns a text's ids and whether they are all: of a long one, only enough to pass the limit are found."""
        text, length = text.lower() if self._settings.lower_case else text, max(PIECE, 8 * self._limit)
        while True:
            ids = self._codec.encode(text[:length], self._vocab_size, add_bos=False, quoted=quoted or range(length))
            if length >= len(text):
                return ids, True
            if len(ids) > self._limit + _CUT_TOKENS:
                return ids[:-_CUT_TOKENS], False
            length *= 4

    def _room(self, what: str, own: int, is_whole: bool, added: int, truncate: bool) -> int:
        """Returns how many tokens of its own a text or a pair may have, beside those `added`, or refuses it."""
        if own + added > self._limit and (not truncate or added >= self._limit):
            count = f"{own + added}" if is_whole else f"at least {own + added}"
            advice = "raise <opt:context_length>" if truncate else "set <opt:truncate>"
            raise ArgumentError(
                f"{what} {count} tokens, and the model's limit is {self._limit}. Shorten it, or {advice}",
                code="context_length_exceeded",
            )
        return self._limit - added

    def text(self, name: str, text: object, prompt: str, truncate: bool) -> PooledText:
        ids, is_whole = self._ids(prompt + checks.text(name, text))
        room = self._room(f"{name} has", len(ids), is_whole, len(self._before) + len(self._after), truncate)
        if not (whole := array("i", [*self._before, *ids[:room], *self._after])):
            raise ArgumentError(f"{name} is empty, and this model adds no tokens of its own")
        shared = min(len(self._before) + len(self._ids(prompt)[0]), len(whole) - 1) if prompt else 0
        return PooledText(whole, shared, None if self._settings.pools_prompt else shared)

    def pair(self, name: str, query: str, document: object, truncate: bool, most: int | None) -> PooledText:
        what, document = f"{name} and the query have", checks.text(name, document)
        if self._judge:
            return self._judged(what, query, document, truncate, most)
        (first, whole_first), (second, whole_second) = (
            self._ids(self._settings.default_prompt + query),
            self._ids(document),
        )
        added = len(self._before) + len(self._between) + len(self._after)
        room = self._room(what, len(first) + len(second), whole_first and whole_second, added, truncate)
        kept = _longest_first(len(first), len(second[:most]), room)
        start = [*self._before, *first[: kept[0]], *self._between]
        ids = array("i", [*start, *second[: kept[1]], *self._after])
        return PooledText(ids, second_segment=len(start) if self._segments else None)

    def _judged(self, what: str, query: str, document: str, truncate: bool, most: int | None) -> PooledText:
        """Only the document is ever cut."""
        assert self._judge
        before, between, after = self._judge
        start, quoted = before + query + between, range(len(before), 2**62)
        (shared, _), (ids, is_whole) = self._ids(start, quoted), self._ids(start + document, quoted)
        end = self._codec.encode(after, self._vocab_size, add_bos=False)
        room = self._room(what, len(ids) - len(shared), is_whole, len(shared) + len(end), truncate)
        return PooledText(array("i", ids[: len(shared) + min(room, most or room)] + end), len(shared))
