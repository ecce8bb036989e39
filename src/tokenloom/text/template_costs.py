"""Upper bounds, known beforehand, for the filters and methods whose result or work can far outgrow their arguments.

Each takes the budget and then the operation's own arguments, under their own names, and pays or refuses.
"""

import re
import string
from collections.abc import Callable, Sized
from typing import Any

from tokenloom.text.template_budget import CHARACTERS_PER_STEP, ITEM, MAX_BITS, Budget, exceeded

Cost = Callable[..., None]

_PERCENT_WIDTHS = re.compile(r"[%)][-#0 +]*([\d*]*)(?:\.([\d*]+))?")
_MOST_DIGITS = 400  # more than any float has


def _count(value: object) -> int:
    """The length of a text, or a number that stands for one."""
    return abs(value) if isinstance(value, int) else len(value) if isinstance(value, Sized) else 0


def _pad(budget: Budget, value: object, width: object = 0, *_: object, **__: object) -> None:
    budget.allow(_count(width))


def _indent(budget: Budget, s: object, width: object = 4, *_: object, **__: object) -> None:
    budget.allow((1 + len(str(s).splitlines())) * _count(width))


def _replace(budget: Budget, s: object, old: object, new: object, count: object = None) -> None:
    found = str(s).count(str(old))
    budget.allow((min(found, count) if isinstance(count, int) and count >= 0 else found) * len(str(new)))


def _join(budget: Budget, value: object, d: object = "", attribute: object = None) -> None:
    budget.allow(_count(value) * len(str(d)))


def _batch(budget: Budget, value: object, linecount: object, fill_with: object = None) -> None:
    budget.allow(0 if fill_with is None else _count(linecount) * ITEM)


def _round(budget: Budget, value: object, precision: object = 0, method: object = None) -> None:
    if _count(precision) > _MOST_DIGITS:
        exceeded(f"it rounds to more than {_MOST_DIGITS} digits")


def _quadratic(budget: Budget, *args: object, **kwargs: object) -> None:
    budget.spend(sum(map(budget.size, (*args, *kwargs.values()))) ** 2 // CHARACTERS_PER_STEP)


def _sum(budget: Budget, iterable: object, attribute: object = None, start: object = 0) -> None:
    if not isinstance(start, int | float):
        budget.spend(_count(iterable) * (budget.size(iterable) + budget.size(start)) // CHARACTERS_PER_STEP)


def _search(budget: Budget, text: object, /, *args: object, **kwargs: object) -> None:
    """Stripping, and searching from the right, may read the whole argument for every character."""
    longest = max((len(arg) for arg in (*args, *kwargs.values()) if isinstance(arg, str)), default=0)
    budget.spend(budget.size(text) * longest // CHARACTERS_PER_STEP**2)


def _to_json(
    budget: Budget,
    value: object,
    ensure_ascii: object = False,
    indent: object = None,
    separators: object = None,
    sort_keys: object = False,
) -> None:
    def lines_and_levels(part: object, level: int) -> tuple[int, int]:
        parts = part.values() if isinstance(part, dict) else part if isinstance(part, list | tuple) else ()
        inner = [lines_and_levels(item, level + 1) for item in parts]
        return 1 + sum(count for count, _ in inner), 2 * level + 1 + sum(levels for _, levels in inner)

    if indent is not None or separators is not None:
        lines, levels = lines_and_levels(value, 0)
        budget.spend(lines + levels)
        budget.allow(levels * _count(indent) + lines * budget.size(separators))


def _percent(budget: Budget, text: object, values: object) -> None:
    widths = [width for pair in _PERCENT_WIDTHS.findall(str(text)) for width in pair if width]
    budget.spend(str(text).count("%") + str(text).count(")"))
    size = sum(int(width) for width in widths if width.isdecimal())
    if any("*" in width for width in widths) and isinstance(values, tuple):
        size += sum(abs(value) for value in values if isinstance(value, int))
    repeats = 1 if isinstance(values, tuple) else str(text).count("%")
    budget.allow(size + repeats * budget.size(values))


def _format_filter(budget: Budget, value: object, *args: object, **kwargs: object) -> None:
    _percent(budget, value, kwargs or args)


def format_method(budget: Budget, text: str, /, *args: object, **kwargs: object) -> None:
    largest = max(map(budget.size, (*args, *kwargs.values())), default=0)
    size = 0
    for _, field, spec, _ in string.Formatter().parse(text):
        budget.spend(1)
        if field is not None:
            if "{" in (spec or "") or "." in field:
                exceeded("it formats with a nested width or an attribute, whose size is not known beforehand")
            size += largest + sum(int(width) for width in re.findall(r"\d+", spec or ""))
    budget.allow(size)


def operator(budget: Budget, symbol: str, left: Any, right: Any) -> None:
    if symbol == "*":
        for repeated, times in ((left, right), (right, left)):
            if isinstance(times, int) and isinstance(repeated, Sized):
                budget.allow((budget.size(repeated) - ITEM) * max(times, 0))
    elif symbol == "**" and isinstance(left, int) and isinstance(right, int) and abs(left) > 1 and right > MAX_BITS:
        exceeded(f"it uses an integer of more than {MAX_BITS} bits")
    elif symbol == "%" and isinstance(left, str):
        _percent(budget, left, right)


FILTERS: dict[str, Cost] = {
    "batch": _batch,
    "center": _pad,
    "format": _format_filter,
    "indent": _indent,
    "join": _join,
    "replace": _replace,
    "round": _round,
    "sum": _sum,
    "tojson": _to_json,
    "trim": _search,
    **dict.fromkeys(("pprint", "striptags", "wordwrap"), _quadratic),
}
# These are Python's `%` underneath, which formats if it is given a string.
TESTS: dict[str, Cost] = {
    "divisibleby": lambda budget, value, num: operator(budget, "%", value, num),
    **dict.fromkeys(("odd", "even"), lambda budget, value: operator(budget, "%", value, 2)),
}
STRING_METHODS: dict[str, Cost] = {
    "join": lambda budget, text, items: _join(budget, items, text),
    "replace": _replace,
    **dict.fromkeys(("center", "ljust", "rjust", "zfill"), _pad),
    **dict.fromkeys(("strip", "lstrip", "rstrip", "rfind", "rindex", "rpartition", "rsplit"), _search),
}
