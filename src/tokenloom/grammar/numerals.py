"""Lark for the numbers that a schema allows, in any of JSON's spellings, with runs of digits bounded."""

import json
import math
import sys
from collections.abc import Mapping
from decimal import Decimal
from fractions import Fraction
from typing import Any

from tokenloom.grammar.errors import UnenforceableError
from tokenloom.grammar.lark import Lark
from tokenloom.grammar.ranges import clipped, digits_regex, either

MOST_DIGITS = 24  # in a row: more than a float or a 64-bit integer holds. Small models get lost in a longer run
_EXACT = 2**53  # llguidance reads a multiple's bounds as floats
# The largest multipleOf, in units of its last decimal place, that llguidance takes between any bounds, between a
# schema's own, and with one bound. Past them it fails or all but hangs.
_FINE, _COARSE_CLOSED, _COARSE_OPEN = 2000, 10**6, 10**7
_LISTED = 5000  # fewer multiples than this can be written out instead
_TOO_LONG = "its multipleOf or its bounds have too many digits to enforce"
# A number with both a bound and an exponent starts like 0.1, 1, 10 or 100: no regex can add up any two magnitudes.
_MAGNITUDES = range(-1, 3)
_ZERO = rf"/0(\.0{{1,{MOST_DIGITS}}})?([eE][+-]?[0-9]{{1,3}})?/"


def exact(value: float) -> Fraction:
    """Returns a number as it was written: 0.1 is exactly a tenth."""
    return Fraction(repr(value))


def limits(case: Mapping[str, Any]) -> tuple[Fraction | None, Fraction | None]:
    """Returns the least and the greatest value of a case of type integer or number."""
    low, high = _least(case, "Minimum", 1), _least(case, "Maximum", -1)
    return low, None if high is None else -high


def step(case: Mapping[str, Any]) -> Fraction | None:
    """Returns the number of which all a case's values are multiples, if there is one."""
    steps = [*map(exact, case.get("multiples", ())), *[Fraction(1)] * (case["type"] == "integer")]
    if not steps:
        return None
    return Fraction(math.lcm(*(each.numerator for each in steps)), math.gcd(*(each.denominator for each in steps)))


def _least(case: Mapping[str, Any], keyword: str, sign: int) -> Fraction | None:
    """Returns a case's least value. With "Maximum" and the sign -1, it returns minus the greatest."""
    unit, lows = step(case), []
    if (low := case.get(keyword.lower())) is not None:
        lows.append(math.ceil(exact(sign * low) / unit) * unit if unit else exact(sign * low))
    if (low := case.get(f"exclusive{keyword}")) is not None:  # a value must still be past it when read as a float
        following = math.nextafter(sign * low, math.inf)
        if unit or math.isinf(following):
            lows.append((exact(sign * low) // (unit or 1) + 1) * (unit or Fraction(1)))
        else:
            lows.append(exact(following))
    return max(lows, default=None)


def allows(case: Mapping[str, Any], value: float | None = None) -> bool:
    """Whether a case of type integer or number allows this value or, given none, any value."""
    low, high = limits(case)
    if value is None:
        return low is None or high is None or low <= high
    number, unit = exact(value), step(case)
    return (low is None or low <= number) and (high is None or number <= high) and not (unit and number % unit)


def number_terminal(lark: Lark, case: Mapping[str, Any]) -> str:
    """Returns a terminal's expression for the numbers of a case with no `multipleOf`."""
    low, high = (exact(case["const"]),) * 2 if "const" in case else limits(case)
    whole = case["type"] == "integer"
    if low is not None and low == high:
        sign = '"-" ' if low < 0 else "" if low else '"-"? '
        return sign + _equal(abs(low), whole)
    ways = []
    if high is None or high >= 0:
        ways.append(_between(lark, max(low or Fraction(0), Fraction(0)), high, whole))
    if low is None or low <= 0:
        ways.append(
            f'"-" {_between(lark, max(-(high or Fraction(0)), Fraction(0)), None if low is None else -low, whole)}'
        )
    return lark.terminal(" | ".join(ways))


def multiple_rule(lark: Lark, case: Mapping[str, Any]) -> str:
    """Returns Lark for the numbers of a case with a `multipleOf`, which only llguidance's `%json` can express."""
    unit, (low, high) = step(case), limits(case)
    assert unit
    digits, power = _significant(unit)
    places = max(len(digits) - 1 - power, 0)
    most, size = Fraction(_EXACT // 10 ** (places + bool(places))), unit * 10**places
    first, last = -most if low is None else max(low, -most), most if high is None else min(high, most)
    if first > last or not most:
        raise UnenforceableError(_TOO_LONG)
    if size <= _FINE:
        rule = _multiples(lark, unit, first, last)
    else:
        rule = _coarse_multiples(lark, unit, size, low if first == low else None, high if last == high else None)
    return rf"({rule}) /\.0{{1,{MOST_DIGITS}}}/?" if unit.denominator == 1 and case["type"] == "number" else rule


def _multiples(lark: Lark, unit: Fraction, low: Fraction | None, high: Fraction | None) -> str:
    kind, convert = ("integer", int) if unit.denominator == 1 else ("number", float)
    given = {"minimum": low, "maximum": high, "multipleOf": unit}
    schema = {"type": kind, **{key: convert(value) for key, value in given.items() if value is not None}}
    return lark.rule(f"%json {json.dumps({'x-guidance': {'whitespace_flexible': False}} | schema)}")


def _coarse_multiples(lark: Lark, unit: Fraction, size: Fraction, low: Fraction | None, high: Fraction | None) -> str:
    """Matches large multiples by sign: llguidance's search is quick only on one side of zero, with an open end."""
    ways = []
    for start, end in (low, min(-unit, -unit if high is None else high)), (max(unit, low or unit), high):
        if start is not None and end is not None and (end - start) / unit < _LISTED:
            values = (count * unit for count in range(start // unit, end // unit + 1))
            listed = " | ".join('"-" ' * (each < 0) + _equal(abs(each), unit.denominator == 1) for each in values)
            ways += [lark.terminal(listed)] if listed else []
        elif size > (_COARSE_OPEN if start is None or end is None else _COARSE_CLOSED):
            raise UnenforceableError(_TOO_LONG)
        else:
            ways.append(_multiples(lark, unit, start, end))
    return " | ".join(ways + [_equal(Fraction(0), unit.denominator == 1)] * ((low or 0) <= 0 <= (high or 0)))


def _decimal(value: Fraction) -> Decimal:
    return Decimal(value.numerator if value.denominator == 1 else repr(float(value)))


def _significant(value: Fraction) -> tuple[str, int]:
    """Returns a positive number's digits without zeros at either end, and the power of ten of the first."""
    decimal = _decimal(value)
    return "".join(map(str, decimal.as_tuple().digits)).strip("0"), decimal.adjusted()


def _equal(value: Fraction, whole: bool) -> str:
    if whole or not value:
        return f'"{value}"' if whole else _ZERO
    digits, power = _significant(value)

    def padded(text: str) -> str:
        before, _, after = text.partition(".")
        return before + (rf"\.{after}0{{0,{MOST_DIGITS}}}" if after else rf"(\.0{{1,{MOST_DIGITS}}})?")

    plain, scientific = padded(f"{_decimal(value):f}"), padded(f"{digits[0]}.{digits[1:]}")
    return f"/{plain}|{scientific}{_exponent(power, power)}/"


def _exponent(low: int, high: int) -> str:
    ways = []
    for sign, ends in ((r"\+?", (max(low, 0), high)), ("-", (max(-high, 0), -low))):
        widths = [digits_regex(part, width, 10) for width in (1, 2, 3) if (part := clipped([ends], 0, 10**width))]
        ways += [sign + either(widths)] if widths else []
    return f"[eE]{either(ways)}"


def _magnitude(power: int) -> str:
    """Matches the numbers with no exponent whose first nonzero digit stands for this power of ten."""
    return rf"[1-9][0-9]{{{power}}}(\.[0-9]+)?" if power >= 0 else rf"0\.0{{{-power - 1}}}[1-9][0-9]*"


def _past(lark: Lark, bound: Fraction, inclusive: bool, whole: bool) -> str:
    """Matches the unsigned numbers above a positive bound: by their magnitude, or else by their digits."""
    digits, power = _significant(bound)
    greater = "[0-9.]*" if inclusive else "[0-9.]*[1-9][0-9.]*"
    for digit in map(int, reversed(digits)):
        greater = either([rf"{digit}\.?{greater}", *[f"[{digit + 1}-9][0-9.]*"] * (digit < 9)])
    larger = [
        rf"[1-9][0-9]{{{max(power + 1, 0)},}}(\.[0-9]+)?",
        *[rf"0\.0{{0,{-power - 2}}}[1-9][0-9]*"] * (power < -1),
    ]
    same = [_magnitude(power)]
    for shift in () if whole else _MAGNITUDES:
        larger.append(_magnitude(shift) + _exponent(power - shift + 1, 999))
        same.append(_magnitude(shift) + _exponent(power - shift, power - shift))
    return lark.terminal(f"/{'|'.join(larger)}/ | /{'|'.join(same)}/ & /[0.]*{greater}([eE].*)?/")


def _between(lark: Lark, low: Fraction, high: Fraction | None, whole: bool) -> str:
    """Matches the unsigned numbers between bounds. A run of digits is overlong only where a bound needs that."""
    if high == 0:
        return _equal(high, whole)
    most = max(MOST_DIGITS, *(len(str(int(each))) for each in (low, high or 0) if whole or each < 1e100), 1)
    plain = f"(0|[1-9][0-9]{{0,{most - 1}}})" + ("" if whole else rf"(\.[0-9]{{1,{MOST_DIGITS}}})?")
    parts = [f"/{plain}/" if whole else f"/{plain}([eE][+-]?[0-9]{{1,3}})?/"]
    if not whole:
        if high is None and not low:
            parts.append(rf"/[0-9.]+({_exponent(-999, 280)})?|[0-9](\.[0-9]+)?{_exponent(281, 307)}/")
        else:
            parts.append(f"/[0-9.]+|({'|'.join(map(_magnitude, _MAGNITUDES))}|0(\\.0+)?)[eE].*/")
            high = exact(sys.float_info.max) if high is None else high
    if low:
        parts.append(_past(lark, low, True, whole))
    if high is not None:
        parts.append(f"~{_past(lark, high, False, whole)}")
    return lark.terminal(" & ".join(parts))
