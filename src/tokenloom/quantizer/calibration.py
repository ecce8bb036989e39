"""Calibration windows from a user's file."""

import json
import os
import warnings
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from tokenloom.errors import ArgumentError, TokenloomError
from tokenloom.quantizer.original import Original
from tokenloom.sources import Source
from tokenloom.text_files import read_user_text

Windows: TypeAlias = npt.NDArray[np.int64]  # [samples, length]

_FIELDS = {"text": str, "prompt": str, "messages": list}
_CHARACTERS_PER_TOKEN = 16  # more than any ordinary text has


def encode(original: Original, prompt: object, special_tokens: bool | None = None) -> list[int]:
    return original.codec.encode(prompt, special_tokens, None, original.model.vocab_size, None)


def _record(line: str) -> Any:
    """A line's text or messages, or None if it has neither."""
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError):
        return None
    if not isinstance(fields, dict):
        return None
    return next((fields[name] for name, kind in _FIELDS.items() if isinstance(fields.get(name), kind)), None)


def _is_json_lines(text: str, name: str) -> bool:
    return name.lower().endswith((".jsonl", ".ndjson")) or _record(text.lstrip().partition("\n")[0]) is not None


def _excerpts(text: str, count: int, characters: int) -> str:
    """Parts from all over a text, so that a long one need not be tokenised whole."""
    if len(text) <= count * characters:
        return text
    return "\n".join(text[index * len(text) // count :][:characters] for index in range(count))


def _record_ids(original: Original, text: str, subject: str, samples: int, length: int) -> list[int]:
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    for number, line in lines:
        if _record(line) is None:
            raise ArgumentError(
                f"{subject}, line {number}: each line must be a JSON object with a string as 'text' or 'prompt', "
                "or a list as 'messages'"
            )
    characters = length * _CHARACTERS_PER_TOKEN
    chosen = lines[:: max(1, min(len(text) // (samples * characters), len(lines) // samples))]
    ids, end = [], sorted(id for id in original.codec.end_ids if id < original.model.vocab_size)[:1]
    for number, line in chosen:
        try:
            if isinstance(record := _record(line), str):
                ids += (
                    encode(original, _excerpts(record, -(-samples // len(chosen)), characters)) + end if record else []
                )
            elif all(isinstance(message, dict) for message in record):
                ids += encode(original, record)
            else:
                raise ArgumentError("each message must be an object with a role and content")
        except TokenloomError as error:
            raise ArgumentError(f"{subject}, line {number}: {error}") from None
    return ids


def _opening_ids(original: Original) -> list[int]:
    """What the tokenizer puts before every text."""
    plain, whole = encode(original, "a", False), encode(original, "a")
    return whole[: whole.index(plain[0])] if plain and plain[0] in whole else []


def read_windows(original: Original, path: Source, samples: int, length: int, seed: int) -> Windows:
    """One from each of `samples` equal stretches of the file. None overlap, and each starts as a text would."""
    text = read_user_text(path, "calibration file")
    subject = f"The calibration file {os.fspath(path)}"
    if _is_json_lines(text, os.fsdecode(path)):
        ids = _record_ids(original, text, subject, samples, length)
    else:
        ids = encode(original, _excerpts(text, samples, length * _CHARACTERS_PER_TOKEN), False)
    count = min(samples, len(ids) // length)
    if not count:
        raise ArgumentError(
            f"{subject} is too short: it has {len(ids)} tokens, and one window takes {length}. "
            "Give more text, or lower sample_length"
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
