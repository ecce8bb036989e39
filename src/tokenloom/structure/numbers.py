"""Ends a JSON number whose digits run on. No schema can bound a fraction's length, and small models get lost in one."""

from collections.abc import Sequence
from functools import cached_property

MOST_DIGITS = 24  # in a row: more than a float or a 64-bit integer holds
_QUOTE, _BACKSLASH, _DIGITS = ord('"'), ord("\\"), range(ord("0"), ord("9") + 1)


class Spellings:
    """Each token's bytes."""

    def __init__(self, tokens: Sequence[bytes]) -> None:
        self.tokens = tokens

    @cached_property
    def digits(self) -> int:
        """A bit for each token that starts with one."""
        return sum(1 << id for id, data in enumerate(self.tokens) if data[:1].isdigit())


class Numbers:
    """Follows a JSON text. Digits in strings do not count."""

    def __init__(self, spellings: Spellings) -> None:
        self._spellings = spellings
        self._in_string = self._escaped = False
        self._run = 0

    def take(self, token: int) -> None:
        for byte in self._spellings.tokens[token]:
            self._in_string ^= byte == _QUOTE and not self._escaped
            self._escaped = byte == _BACKSLASH and not self._escaped
            self._run = self._run + 1 if byte in _DIGITS and not self._in_string else 0

    def narrowed(self, mask: bytes) -> bytes:
        """Unchanged where the schema allows only more digits."""
        if self._run < MOST_DIGITS:
            return mask
        others = int.from_bytes(mask, "little") & ~self._spellings.digits
        return others.to_bytes(len(mask), "little") if others else mask
