"""Gathers bit fields out of fixed-size blocks, a byte for each.

Nothing here loops over blocks. A plane is the same byte, or the same eight, of every block; slicing, `translate` and
long integers work on a whole plane at once. On such short runs that is about as fast as NumPy, and saves its import.
"""

from array import array
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeAlias

_PIECE_BYTES = 2**17  # with its result, stays in a core's cache
_PLANE_BYTES = 2**15


class Bits(NamedTuple):
    """`width` bits from bit `shift` of a block's byte."""

    byte: int
    shift: int = 0
    width: int = 8
    flip: int = 0  # bits to invert, in a field that has no other parts


Value: TypeAlias = tuple[Bits, ...]  # lowest bits first


def runs(start: int, end: int, bits: int = 8, run: int = 1, flip: int = 0) -> list[Value]:
    """Each run of bytes gives the lowest fields of them all, then the next lowest, and so on."""
    return [
        (Bits(first + byte, shift, bits, flip),)
        for first in range(start, end, run)
        for shift in range(0, 8, bits)
        for byte in range(run)
    ]


def joined(low: Sequence[Value], high: Sequence[Value]) -> list[Value]:
    return [a + b for a, b in zip(low, high, strict=True)]


@cache
def _table(shift: int, width: int, flip: int) -> bytes:
    return bytes(byte >> shift & (1 << width) - 1 ^ flip for byte in range(256))


def _in_eights(values: Sequence[Value]) -> bool:
    """Whether every eight values lie alike in eight neighbouring bytes, all at one alignment."""
    return len(values) % 8 == 0 and all(
        value == tuple(part._replace(byte=part.byte + i % 8) for part in values[i - i % 8])
        and all((part.byte - i - values[0][0].byte) % 8 == 0 for part in value)
        for i, value in enumerate(values)
    )


@cache
def _mask(width: int, place: int) -> int:
    return int.from_bytes(bytes([(1 << width) - 1 << place]) * _PLANE_BYTES, "little")


def _units(raw: bytearray, unit: int) -> Any:
    return raw if unit == 1 else array("Q", raw)


class _Gatherer:
    """For one field. A plane has `unit` bytes of each block."""

    def __init__(self, block_bytes: int, values: Sequence[Value]) -> None:
        self.unit = 8 if _in_eights(values) else 1
        self.values = values[:: self.unit]
        self.block_bytes = block_bytes
        first = values[0][0]
        self.before = first.byte % self.unit
        self.after = (block_bytes - self.before) % self.unit
        self.bytes = {part.byte for value in self.values for part in value}
        self.in_place = list(values) == [(first._replace(byte=at),) for at in range(self.before, block_bytes)]

    def __call__(self, data: bytearray) -> memoryview:
        size, unit, blocks = self.block_bytes, self.unit, len(data) // self.block_bytes
        data = data.copy() if self.before or self.after else data
        for index in [0] * self.before + [-1] * self.after:  # leaves whole, aligned units
            del data[index % size :: size]
            size -= 1
        if self.in_place:
            return memoryview(data.translate(_table(*self.values[0][0][1:])))

        source, out = _units(data, unit), _units(bytearray(blocks * len(self.values) * unit), unit)
        planes = {byte: bytearray(source[byte // unit :: size // unit]) for byte in self.bytes}
        numbers: dict[int, int] = {}
        for index, value in enumerate(self.values):
            if len(value) == 1:
                raw = planes[value[0].byte].translate(_table(*value[0][1:]))
            else:
                total = place = 0
                for byte, shift, width, _ in value:
                    number = numbers.get(byte) or numbers.setdefault(byte, int.from_bytes(planes[byte], "little"))
                    total |= (number >> shift - place if shift >= place else number << place - shift) & _mask(
                        width, place
                    )
                    place += width
                raw = bytearray(total.to_bytes(blocks * unit, "little"))
            out[index :: len(self.values)] = _units(raw, unit)
        return memoryview(out).cast("B")


_gatherer = cache(_Gatherer)


def gather(data: memoryview, block_bytes: int, fields: Mapping[str, Sequence[Value]]) -> dict[str, memoryview]:
    """Each field as [blocks, values]."""
    gatherers = {name: _gatherer(block_bytes, tuple(values)) for name, values in fields.items()}
    blocks = len(data) // block_bytes
    out = {name: memoryview(bytearray(blocks * len(values))) for name, values in fields.items()}
    step = min(_PLANE_BYTES // 8, _PIECE_BYTES // block_bytes)
    for first in range(0, blocks, step):
        piece = bytearray(data[first * block_bytes : (first + step) * block_bytes])
        for name, gatherer in gatherers.items():
            result = gatherer(piece)
            out[name][first * len(fields[name]) :][: len(result)] = result
    return out
