"""The GGUF types whose codes stand for several weights each, as the planes that docs/weights.md describes."""

from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from tokenloom.checkpoint import codebooks
from tokenloom.checkpoint.bit_fields import SIGN, Bits, Value, half, runs
from tokenloom.checkpoint.matrix import Blocks, Encoding


def _field(byte: int, bit: int, width: int) -> Value:
    """Locates `width` bits that start `bit` bits after `byte`, and may cross into the next."""
    return tuple(Bits(byte + at // 8, at % 8, 1) for at in range(bit, bit + width))


def _table(positive: Sequence[int], negative: Sequence[int] | None = None) -> bytes:
    halves = positive, [-value for value in positive] if negative is None else negative
    return b"".join(array("b", each).tobytes().ljust(8, b"\0") for each in halves)


def _encoding(bits: int, sub_block: int, coding: str, book: list[int], table: bytes, factor: float) -> Encoding:
    plain = Encoding("float16", bits, 256, "centre", 4, sub_block, table, factor=factor)
    return replace(plain, coding=coding, codebook=array("I", book).tobytes() or None)


def _high_planes(highs: Sequence[Value]) -> list[Value]:
    """Each byte collects the high bits of the indices whose low bytes are at its place in several planes."""
    per_plane = 32 // sum(bits.width for bits in highs[0])
    return [
        sum(highs[first + byte : first + per_plane : 4], ())
        for first in range(0, len(highs), per_plane)
        for byte in range(4)
    ]


def _sign_planes(signs: Sequence[Value]) -> list[Value]:
    """Byte c of a block's word has the sign of column c of each even quad, and then of each odd one."""
    return [
        sum((signs[first + 4 * quad + column] for quad in (0, 2, 4, 6, 1, 3, 5, 7)), ())
        for first in range(0, 256, 32)
        for column in range(4)
    ]


def _seven_signs(places: Iterable[tuple[int, int]]) -> list[Value]:
    """Locates the signs of octets that leave out their last one, from the byte and bit where each starts."""
    missing = Bits(None, width=1)
    return _sign_planes([(each,) for byte, bit in places for each in (*_field(byte, bit, 7), missing)])


def _signs_and_scales(starts: range) -> tuple[list[Value], list[Value]]:
    """Takes apart the words that hold a block's 28 signs and then its sub-scale."""
    signs = _seven_signs((start, 7 * octet) for start in starts for octet in range(4))
    return signs, [_field(start, 28, 4) for start in starts]


def _iq1(sub_block: int) -> Encoding:
    """A weight is a trit plus or minus an eighth. An index's twelfth bit chooses minus."""
    book = codebooks.octets("IQ1_S")
    book += [entry | 0x88888888 for entry in book]
    return _encoding(1, sub_block, "octets", book, _table([-7, 1, 9], [-9, -1, 7]), 1 / 8)


def _iq2(name: str, sub_block: int) -> Encoding:
    return _encoding(2, sub_block, "octets", codebooks.octets(name), _table([8, 25, 43]), 1 / 8)


def _iq1_s() -> Blocks:
    starts = range(34, 50, 2)
    highs = [_field(start, 3 * octet, 3) + _field(start, 15, 1) for start in starts for octet in range(4)]
    sub_scales = [_field(start, 12, 3) for start in starts]
    return Blocks.of(256, 50, _iq1(32), words=runs(2, 34) + _high_planes(highs), scales=half(0), sub_scales=sub_scales)


def _iq1_m() -> Blocks:
    scales = [_field(start, 12, 4) + _field(start + 2, 12, 4) for start in (48, 52)]
    sub_scales = [_field(start, 3 * index, 3) for start in range(48, 56, 2) for index in range(4)]
    words = runs(0, 32) + _high_planes(runs(32, 48, 4))
    return Blocks.of(256, 56, _iq1(16), words=words, scales=scales, sub_scales=sub_scales)


def _iq2_xxs() -> Blocks:
    signs, sub_scales = _signs_and_scales(range(6, 66, 8))
    words = [low for start in range(2, 66, 8) for low in runs(start, start + 4)] + signs
    blocks = Blocks.of(256, 66, _iq2("IQ2_XXS", 32), words=words, scales=half(0), sub_scales=sub_scales)
    return blocks._replace(parity=True)


def _iq2_xs() -> Blocks:
    seconds = range(3, 66, 2)
    highs, signs = [_field(at, 0, 1) for at in seconds], _seven_signs((at, 1) for at in seconds)
    words = runs(2, 66)[::2] + _high_planes(highs) + signs
    blocks = Blocks.of(256, 74, _iq2("IQ2_XS", 16), words=words, scales=half(0), sub_scales=runs(66, 74, 4))
    return blocks._replace(parity=True)


def _iq2_s() -> Blocks:
    words = runs(2, 34) + _high_planes(runs(66, 74, 2)) + _sign_planes(runs(34, 66, 1))
    return Blocks.of(256, 82, _iq2("IQ2_S", 16), words=words, scales=half(0), sub_scales=runs(74, 82, 4))


def _iq3_xxs() -> Blocks:
    encoding = _encoding(3, 32, "quads", codebooks.quads("IQ3_XXS"), _table([2, 6, 10, 14, 18, 22, 26, 31]), 1 / 2)
    signs, sub_scales = _signs_and_scales(range(66, 98, 4))
    blocks = Blocks.of(256, 98, encoding, words=runs(2, 66) + signs, scales=half(0), sub_scales=sub_scales)
    return blocks._replace(parity=True)


def _iq3_s() -> Blocks:
    encoding = _encoding(3, 32, "quads", codebooks.quads("IQ3_S"), _table(range(1, 16, 2)), 1.0)
    words = runs(2, 66) + _high_planes(runs(66, 74, 1)) + _sign_planes(runs(74, 106, 1))
    return Blocks.of(256, 110, encoding, words=words, scales=half(0), sub_scales=runs(106, 110, 4))


def _tq1_0() -> Blocks:
    encoding, zeros = _encoding(1, 32, "trits", [], _table([-1, 0, 1]), 1.0), [(Bits(0, width=0),)] * 8
    return Blocks.of(256, 54, encoding, words=runs(0, 52, flip=SIGN), scales=half(52), sub_scales=zeros)


BLOCKS: dict[str, Callable[[], Blocks]] = {
    "IQ1_S": _iq1_s,
    "IQ1_M": _iq1_m,
    "IQ2_XXS": _iq2_xxs,
    "IQ2_XS": _iq2_xs,
    "IQ2_S": _iq2_s,
    "IQ3_XXS": _iq3_xxs,
    "IQ3_S": _iq3_s,
    "TQ1_0": _tq1_0,
}
