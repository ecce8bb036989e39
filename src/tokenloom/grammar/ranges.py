"""Sets of characters or integers, as sorted ranges, and regexes for them."""

from collections.abc import Iterable
from typing import TypeAlias

Range: TypeAlias = tuple[int, int]  # with both ends
Ranges: TypeAlias = tuple[Range, ...]

SURROGATES, LAST = (0xD800, 0xDFFF), 0x10FFFF


def outside(ranges: Iterable[Range]) -> list[Range]:
    """Returns the code points in none of the ranges."""
    gaps, start = [], 0
    for low, high in [*sorted(ranges), (LAST + 1, LAST + 1)]:
        if start < low:
            gaps.append((start, low - 1))
        start = max(start, high + 1)
    return gaps


def characters(ranges: Iterable[Range], without: Iterable[Range] = ()) -> Ranges:
    """Sorts and joins ranges of code points, and leaves out the surrogates."""
    return tuple(outside([*outside(ranges), *without, SURROGATES]))


def clipped(ranges: Iterable[Range], start: int, size: int) -> Ranges:
    """Returns the ranges' members among the `size` integers from `start`, counted from `start`."""
    last = start + size - 1
    return tuple((max(a, start) - start, min(b, last) - start) for a, b in ranges if a <= last and start <= b >= a)


def either(regexes: Iterable[str]) -> str:
    listed = list(regexes)
    return listed[0] if len(listed) == 1 else f"({'|'.join(listed)})"


def literal_regex(text: str) -> str:
    return "".join(
        each if (each.isascii() and each.isalnum()) or each == "_" else rf"\x{{{ord(each):x}}}" for each in text
    )


def class_regex(ranges: Ranges) -> str:
    """Matches one of the characters."""
    if len(ranges) == 1 and ranges[0][0] == ranges[0][1]:
        return literal_regex(chr(ranges[0][0]))
    return f"[{''.join('-'.join(literal_regex(chr(end)) for end in sorted(set(each))) for each in ranges)}]"


def digits_regex(ranges: Ranges, width: int, base: int) -> str:
    """Matches one of the integers, padded with zeros to `width` digits. Hexadecimal digits may have either case."""
    if not width:
        return ""
    if ranges == ((0, base**width - 1),):
        return ("[0-9]" if base == 10 else "[0-9a-fA-F]") + f"{{{width}}}" * (width > 1)
    size, firsts = base ** (width - 1), dict[Ranges, str]()
    for digit in range(base):
        if rest := clipped(ranges, digit * size, size):
            firsts[rest] = firsts.get(rest, "") + (str(digit) if digit < 10 else f"{digit:x}{digit:X}")
    return either(
        (f"[{first}]" if first[1:] else first) + digits_regex(rest, width - 1, base) for rest, first in firsts.items()
    )
