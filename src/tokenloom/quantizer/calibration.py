"""Calibration windows from a user's file."""

import os
import warnings
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from tokenloom.errors import ArgumentError, TokenloomError
from tokenloom.inputs.text_files import read_user_text
from tokenloom.loading.sources import Source
from tokenloom.options import Prompt
from tokenloom.pipeline.prompts import PromptEncoder
from tokenloom.quantizer.original import Original
from tokenloom.quantizer.records import Record, read_records
from tokenloom.tokenizer import Tokenizer

Windows: TypeAlias = npt.NDArray[np.int64]  # [samples, length]

_CHARACTERS_PER_TOKEN = 16  # more than any ordinary text has


def _tokenizer(original: Original) -> Tokenizer:
    return Tokenizer(PromptEncoder(original.codec, original.model.vocab_size))


def encode(original: Original, prompt: Prompt, special_tokens: bool | None = None) -> list[int]:
    return _tokenizer(original).encode(prompt, add_special_tokens=special_tokens)


def _excerpts(text: str, count: int, characters: int) -> str:
    """Parts from all over a text, so that a long one need not be tokenised whole."""
    if len(text) <= count * characters:
        return text
    return "\n".join(text[index * len(text) // count :][:characters] for index in range(count))


def _record_excerpts(records: list[Record], edges: list[int], count: int, characters: int) -> Iterator[Record]:
    """Like `_excerpts`, with the records laid end to end at `edges`. A conversation is never cut."""
    parts: dict[int, list[slice]] = {}
    for start in (index * edges[-1] // count for index in range(count)):
        for at in range(bisect_right(edges, start) - 1, bisect_left(edges, start + characters)):
            parts.setdefault(at, []).append(slice(max(0, start - edges[at]), start + characters - edges[at]))
    for at, spans in parts.items():
        place, content = records[at]
        yield Record(place, "\n".join(content[span] for span in spans) if isinstance(content, str) else content)


def _chat_ids(original: Original, messages: list[Any]) -> list[int]:
    if not all(isinstance(message, dict) for message in messages):
        raise ArgumentError("each message must be an object with a role and content")
    ending = {"add_generation_prompt": messages[-1].get("role") != "assistant"}
    return _tokenizer(original).encode(messages, template_args=ending)


def _joined_ids(original: Original, records: Iterable[Record], subject: str) -> list[int]:
    ids, end = [], sorted(id for id in original.codec.end_ids if id < original.model.vocab_size)[:1]
    for place, content in records:
        try:
            ids += encode(original, content) + end if isinstance(content, str) else _chat_ids(original, content)
        except TokenloomError as error:
            raise error.within(f"{subject}, {place}") from None
    return ids


def _record_ids(original: Original, records: list[Record], subject: str, samples: int, length: int) -> list[int]:
    """A conversation's size is only a guess, so the excerpts grow until they fill the windows or take in everything."""
    records = [record for record in records if record.content]
    edges = [0, *accumulate(len(str(record.content)) for record in records)]
    characters = length * _CHARACTERS_PER_TOKEN
    while samples * characters < edges[-1]:
        ids = _joined_ids(original, _record_excerpts(records, edges, samples, characters), subject)
        if len(ids) >= samples * length:
            return ids
        characters *= 4
    return _joined_ids(original, records, subject)


def _opening_ids(original: Original) -> list[int]:
    """What the tokenizer puts before every text."""
    plain, whole = encode(original, "a", False), encode(original, "a")
    return whole[: whole.index(plain[0])] if plain and plain[0] in whole else []


def read_windows(
    original: Original, path: Source, samples: int, length: int, seed: int, encoding: str | None = None
) -> Windows:
    """One from each of `samples` equal stretches of the file. None overlap, and each starts as a text would."""
    text = read_user_text(path, "calibration file", encoding)
    subject = f"The calibration file {os.fspath(path)}"
    if (records := read_records(text, os.fsdecode(path), subject)) is not None:
        ids = _record_ids(original, records, subject, samples, length)
    else:
        ids = encode(original, _excerpts(text, samples, length * _CHARACTERS_PER_TOKEN), False)
    count = min(samples, len(ids) // length)
    if not count:
        raise ArgumentError(
            f"{subject} is too short: it has {len(ids)} tokens, and one window takes {length}. "
            "Give more text, or lower <opt:sample_length>"
        )
    if count < samples:
        warnings.warn(
            f"{subject} fills only {count} of the {samples} windows of {length} tokens. More text would be better",
            stacklevel=4,
        )
    opening, stretch = _opening_ids(original), len(ids) // count
    starts = np.arange(count) * len(ids) // count + np.random.default_rng(seed).integers(0, stretch - length + 1, count)
    windows = [ids[start : start + length] for start in starts]
    return np.array([w if w[: len(opening)] == opening else (opening + w)[:length] for w in windows], np.int64)
