"""Describes where fixed-size blocks keep their bit fields, so that a back end can gather them."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

SIGN = 0x80  # inverting it adds 128 to a signed byte, or negates a float


class Bits(NamedTuple):
    """A field of `width` bits from bit `shift` of a block's `byte`, or zeros if that is None."""

    byte: int | None
    shift: int = 0
    width: int = 8
    flip: int = 0  # bits to invert


Value: TypeAlias = tuple[Bits, ...]  # lowest bits first


def runs(start: int, end: int, bits: int = 8, run: int = 1, flip: int = 0) -> list[Value]:
    """Lists the fields in some bytes. Each `run` of bytes gives all its lowest fields, then the next, and so on."""
    return [
        (Bits(first + byte, shift, bits, flip),)
        for first in range(start, end, run)
        for shift in range(0, 8, bits)
        for byte in range(run)
    ]


def half(at: int, flip: int = 0) -> list[Value]:
    """Locates a 16-bit float. `flip` applies to its high byte."""
    return [(Bits(at),), (Bits(at + 1, flip=flip),)]


def joined(low: Sequence[Value], high: Sequence[Value]) -> list[Value]:
    return [a + b for a, b in zip(low, high, strict=True)]


class Gather(NamedTuple):
    """The moves that make `words` 32-bit words from each block.

    A move is four integers: a word, a bit of the block, a mask and bits to invert. It takes the 32 bits from there,
    masks and inverts them, and ors them into the word. The bit can be negative, where the mask hides it.
    """

    words: int
    moves: "array[int]"

    @classmethod
    def of(cls, values: Sequence[Value], per_word: int) -> "Gather":
        """Builds the moves that put each value in a byte, `per_word` to a word."""
        merged: dict[tuple[int, int], tuple[int, int]] = {}
        for index, value in enumerate(values):
            place = 8 * (index % per_word)
            for byte, shift, width, flip in value:
                if byte is not None:
                    key = index // per_word, 8 * byte + shift - place
                    mask, flips = merged.get(key, (0, 0))
                    merged[key] = mask | (1 << width) - 1 << place, flips | flip << place
                place += width
        numbers = [number % 2**32 for key, bits in merged.items() for number in (*key, *bits)]
        return cls(len(values) // per_word, array("I", numbers))
