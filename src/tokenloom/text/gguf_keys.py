"""Checked reads of the tokenizer's keys in a GGUF file's metadata."""

from typing import Any

from tokenloom.checkpoint.config import Config

KEY = "tokenizer.ggml."


def listed(metadata: Config, name: str, types: set[type], wanted: str, default: list[Any] | None = None) -> list[Any]:
    """Reads a list of values of these types. With a default, it must be at least as long, and is cut to that length."""
    values = metadata.values.get(KEY + name, default)
    if not isinstance(values, list) or not set(map(type, values)) <= types or len(values) < len(default or ()):
        metadata.refuse(KEY + name, wanted)
    return values[: len(default)] if default else list(values)


def token_id(metadata: Config, name: str, size: int, default: int | None) -> int | None:
    """Reads a special token's id. Converters write one past the vocabulary for a token that is not there."""
    key = f"{KEY}{name}_token_id"
    if metadata.get(key) is not None and type(metadata.get(key)) is not int:
        metadata.refuse(key, "a token id")
    return next((id for id in (metadata.get(key), default) if id is not None and 0 <= id < size), None)
