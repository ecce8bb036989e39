"""Transformers' `TextIteratorStreamer`."""

import queue
from typing import Any, Self

from tokenloom.compat._arrays import plain
from tokenloom.errors import ArgumentError


class TextIteratorStreamer:
    """One thread's `generate` puts tokens in, and another reads their text: a piece, perhaps empty, for each."""

    def __init__(
        self, tokenizer: Any, skip_prompt: bool = False, timeout: float | None = None, **decode_kwargs: Any
    ) -> None:
        self.tokenizer, self.skip_prompt, self.timeout = tokenizer, skip_prompt, timeout
        self.decode_kwargs = decode_kwargs
        self._texts: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._ids: list[int] = []
        self._given = 0  # of those, whose text is out. They stay as context, since a text's first space may be dropped
        self._expects_prompt = True

    def put(self, value: Any) -> None:
        ids = plain(value)
        if ids and isinstance(ids[0], list):
            if len(ids) > 1:
                raise ArgumentError(f"There are {len(ids)} sequences, but a streamer takes one")
            ids = ids[0]
        is_skipped, self._expects_prompt = self.skip_prompt and self._expects_prompt, False
        if not is_skipped:
            self._ids += ids
            self._texts.put(self._new_text(is_last=False))

    def end(self) -> None:
        self._texts.put(self._new_text(is_last=True))
        self._texts.put(None)
        self._ids, self._given, self._expects_prompt = [], 0, True

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        if (text := self._texts.get(timeout=self.timeout)) is None:
            raise StopIteration
        return text

    def _new_text(self, is_last: bool) -> str:
        given, whole = (
            self.tokenizer.decode(ids, **self.decode_kwargs) for ids in (self._ids[: self._given], self._ids)
        )
        if len(whole) <= len(given) or (whole.endswith("\ufffd") and not is_last):
            return ""
        del self._ids[: self._given]
        self._given = len(self._ids)
        return str(whole[len(given) :])
