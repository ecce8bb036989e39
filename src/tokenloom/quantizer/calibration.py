"""Calibration windows from a user's file: plain text, or JSON records of texts and conversations."""

import os
import reprlib
import warnings
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from tokenloom.errors import ArgumentError, errors_within
from tokenloom.inputs.strict_json import json_or_none
from tokenloom.inputs.text_files import read_user_text
from tokenloom.loading.sources import Source
from tokenloom.quantizer.original import FloatModel

TokenWindows: TypeAlias = npt.NDArray[np.int64]  # [samples, length]
StepProgress: TypeAlias = Callable[[int, int], None]  # takes the steps done, and their total

_CHARACTERS_PER_TOKEN = 16  # more than any ordinary text has
_HELD_OUT = 8  # windows
_FIELDS = {"text": str, "prompt": str, "messages": list, "content": str}
_parsed = partial(json_or_none, lenient=True)


class Record(NamedTuple):
    place: str  # such as "line 3"
    content: str | list[Any]


def _field(fields: object) -> str | None:
    if not isinstance(fields, dict):
        return None
    return next((name for name, kind in _FIELDS.items() if isinstance(fields.get(name), kind)), None)


def _record(fields: Any, subject: str, place: str) -> Record:
    if (name := _field(fields)) is None:
        found = f". This one has {reprlib.repr(list(fields))}" if isinstance(fields, dict) else ""
        raise ArgumentError(
            f"{subject}, {place}: each record must be a JSON object with a string as 'text', 'prompt' or 'content', "
            f"or a list as 'messages'{found}"
        )
    if name != "prompt" or (completion := fields.get("completion")) is None:
        return Record(place, fields[name])
    if not isinstance(completion, str):
        raise ArgumentError(f"{subject}, {place}: 'completion' must be a string, as 'prompt' is")
    return Record(place, fields[name] + completion)


def _read_records(text: str, name: str, subject: str) -> list[Record] | None:
    """Parses a file's records, or returns None for plain text. `name` is the file's, and `subject` starts an error."""
    name, first = name.lower(), _parsed(text.lstrip().partition("\n")[0])
    if isinstance(whole := _parsed(text), list):
        return [_record(item, subject, f"item {number}") for number, item in enumerate(whole, 1)]
    if isinstance(whole, dict):
        return [_record(whole, subject, "line 1")]
    known = name.endswith((".jsonl", ".ndjson")) or _field(first) is not None
    if not known and not isinstance(first, dict):
        if name.endswith(".json"):
            raise ArgumentError(f"{subject} is not a valid JSON array or JSON Lines. If it is plain text, name it .txt")
        return None
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if known or name.endswith(".json") or all(isinstance(_parsed(line), dict) for _, line in lines):
        return [_record(_parsed(line), subject, f"line {number}") for number, line in lines]
    return None


def _excerpts(records: list[Record], edges: list[int], count: int, characters: int) -> Iterator[Record]:
    """Takes evenly spaced excerpts of records laid end to end at `edges`, to save tokenising all. No chat is cut."""
    parts: dict[int, list[slice]] = {}
    for start in (index * edges[-1] // count for index in range(count)):
        for at in range(bisect_right(edges, start) - 1, bisect_left(edges, start + characters)):
            parts.setdefault(at, []).append(slice(max(0, start - edges[at]), start + characters - edges[at]))
    for at, spans in parts.items():
        place, content = records[at]
        yield Record(place, "\n".join(content[span] for span in spans) if isinstance(content, str) else content)


def _chat_ids(original: FloatModel, messages: list[Any]) -> list[int]:
    if not all(isinstance(message, dict) for message in messages):
        raise ArgumentError("each message must be an object with a role and content")
    ending = {"add_generation_prompt": messages[-1].get("role") != "assistant"}
    return original.tokenizer.encode(messages, template_args=ending)


def _joined_ids(original: FloatModel, records: Iterable[Record], subject: str) -> list[int]:
    encode = original.tokenizer.encode
    ids, end = [], sorted(id for id in original.codec.end_ids if id < original.model.vocab_size)[:1]
    for place, content in records:
        with errors_within(f"{subject}, {place}"):
            ids += encode(content) + end if isinstance(content, str) else _chat_ids(original, content)
    return ids


def _record_ids(original: FloatModel, records: list[Record], subject: str, samples: int, length: int) -> list[int]:
    """Encodes excerpts of the records. A chat's size is a guess, so they grow until they fill the windows."""
    records = [record for record in records if record.content]
    edges = [0, *accumulate(len(str(record.content)) for record in records)]
    characters = length * _CHARACTERS_PER_TOKEN
    while samples * characters < edges[-1]:
        ids = _joined_ids(original, _excerpts(records, edges, samples, characters), subject)
        if len(ids) >= samples * length:
            return ids
        characters *= 4
    return _joined_ids(original, records, subject)


def _opening_ids(original: FloatModel) -> list[int]:
    """Returns the ids that the tokenizer puts before every text."""
    plain, whole = original.tokenizer.encode("a", add_special_tokens=False), original.tokenizer.encode("a")
    return whole[: whole.index(plain[0])] if plain and plain[0] in whole else []


def read_windows(
    original: FloatModel,
    path: Source,
    samples: int,
    length: int,
    seed: int,
    encoding: str | None = None,
    spare: int = 0,
) -> TokenWindows:
    """Takes a window from each of `samples` equal stretches of a file. None overlap, and each starts like a text.

    It takes up to `spare` more if the file holds them.
    """
    needed, samples = samples, samples + spare
    text = read_user_text(path, "calibration file", encoding)
    subject = f"The calibration file {os.fspath(path)}"
    if (records := _read_records(text, os.fsdecode(path), subject)) is not None:
        ids = _record_ids(original, records, subject, samples, length)
    else:
        if len(text) > samples * (characters := length * _CHARACTERS_PER_TOKEN):
            text = str(next(_excerpts([Record("", text)], [0, len(text)], samples, characters)).content)
        ids = original.tokenizer.encode(text, add_special_tokens=False)
    count = min(samples, len(ids) // length)
    if not count:
        raise ArgumentError(
            f"{subject} is too short: it has {len(ids)} tokens, and one window takes {length}. "
            "Give more text, or lower <opt:sample_length>"
        )
    if count < needed:
        warnings.warn(
            f"{subject} fills only {count} of the {needed} windows of {length} tokens. More text would be better",
            stacklevel=5,
        )
    opening, stretch = _opening_ids(original), len(ids) // count
    starts = np.arange(count) * len(ids) // count + np.random.default_rng(seed).integers(0, stretch - length + 1, count)
    windows = [ids[start : start + length] for start in starts]
    return np.array([w if w[: len(opening)] == opening else (opening + w)[:length] for w in windows], np.int64)


def spread(count: int, total: int) -> npt.NDArray[np.intp]:
    """Returns so many evenly spaced indices."""
    return (2 * np.arange(count) + 1) * total // max(1, 2 * count)


class Windows(NamedTuple):
    """The windows that a run has, by what they are for. Those that are `held_out` judge the result."""

    rounding: TokenWindows
    held_out: TokenWindows

    @staticmethod
    def spare(samples: int) -> int:
        """Returns how many windows a run can use, besides those for rounding."""
        return min(_HELD_OUT, samples)

    @classmethod
    def divide(cls, windows: TokenWindows, samples: int) -> "Windows":
        """Spreads each kind over the whole text. A short one goes mostly to rounding."""
        places = spread(min(cls.spare(samples), max(len(windows) - samples, len(windows) // 9)), len(windows))
        return cls(np.delete(windows, places, 0), windows[places])

    def some(self, tokens: int) -> TokenWindows:
        """Returns windows for rounding that hold about so many tokens, or all of them."""
        count, length = self.rounding.shape
        return self.rounding[spread(min(count, -(-tokens // length)), count)]
