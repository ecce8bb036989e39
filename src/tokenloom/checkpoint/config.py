"""Typed access to a JSON configuration file."""

import reprlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NoReturn, Self

from tokenloom.checkpoint.files import parse_object, read_text
from tokenloom.errors import CheckpointError

_MAX_COUNT = 2**31 - 1


class Config:
    """A JSON object with checked getters, which take a field's alternative names. Null counts as absent."""

    def __init__(self, path: Path, values: Mapping[str, Any]) -> None:
        self.path = path
        self.values = values

    @classmethod
    def read(cls, path: Path, *, optional: bool = False) -> Self:
        return cls(path, {} if optional and not path.exists() else parse_object(read_text(path), path))

    def get(self, name: str) -> Any:
        return self.values.get(name)

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Config":
        """Fills in the fields that are absent. As in Transformers, one that is null stays so."""
        return Config(self.path, {**defaults, **self.values})

    def refuse(self, name: str, wanted: str) -> NoReturn:
        found = "missing" if self.get(name) is None else reprlib.repr(self.get(name))
        raise CheckpointError(f"{self.path}: {name} is {found}, but must be {wanted}")

    def _first(self, names: tuple[str, ...], default: object) -> tuple[str, Any]:
        return next(((name, self.get(name)) for name in names if self.get(name) is not None), (names[0], default))

    def count(self, *names: str, default: int | None = None, low: int = 1) -> int:
        name, value = self._first(names, default)
        if type(value) not in (int, float) or not low <= value <= _MAX_COUNT or value != int(value):
            self.refuse(name, "a positive integer" if low else "zero or a positive integer")
        return int(value)

    def number(self, *names: str, default: float | None = None, low: float = 0, high: float = 1e30) -> float:
        name, value = self._first(names, default)
        if type(value) not in (int, float) or not low <= value <= high:  # NaN too
            self.refuse(name, f"a number from {low:g} to {high:g}")
        return float(value)

    def numbers(self, name: str, length: int | None = None, low: float = 0) -> tuple[float, ...]:
        values = self.get(name)
        if not isinstance(values, list) or length not in (None, len(values)):
            self.refuse(name, f"a list of {length} numbers" if length else "a list of numbers")
        return tuple(Config(self.path, {name: value}).number(name, low=low) for value in values)

    def flag(self, *names: str, default: bool) -> bool:
        name, value = self._first(names, default)
        if value not in (True, False):
            self.refuse(name, "true or false")
        return bool(value)

    def choice(self, *names: str, among: Collection[str], default: str | None = None) -> str:
        name, value = self._first(names, default)
        if not isinstance(value, str) or value not in among:
            self.refuse(name, f"one that Tokenloom supports: {', '.join(among)}")
        return value

    def section(self, *names: str) -> "Config":
        name, value = self._first(names, {})
        if not isinstance(value, dict):
            self.refuse(name, "an object")
        return Config(self.path, value)

    def token_ids(self, name: str) -> list[int]:
        value = self._first((name,), [])[1]
        ids = value if isinstance(value, list) else [value]
        if not all(type(item) is int for item in ids):
            self.refuse(name, "a token id or a list of them")
        return ids
