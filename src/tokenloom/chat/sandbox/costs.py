"""Upper bounds, known beforehand, for the operations whose result or work can far outgrow their arguments.

Each takes the budget and then the operation's own arguments, under their own names, and pays or refuses. The other
operations of this kind have no use in a chat, and templates do without them.
"""

import re
from collections.abc import Callable, Sized
from typing import Any

from tokenloom.chat.sandbox.budget import CHARACTERS_PER_STEP, ITEM, MAX_BITS, Budget
from tokenloom.chat.sandbox.errors import exceeded

Cost = Callable[..., None]

MISSING_FILTERS = ("batch", "center", "pprint", "random", "striptags", "urlize", "wordwrap")
MISSING_METHODS = {"center", "encode", "expandtabs", "format_map", "ljust", "maketrans", "rjust", "translate", "zfill"}

_PERCENT_FIELD = re.compile(r"%(%|0?\d?(\.\d)?[dfrs])")
_BRACE_FIELD = re.compile(r"\{\{|\{\w*(![rs])?(:0?\d?(\.\d)?[dfs]?)?\}")


def _count(value: object) -> int:
    """Returns a value's length, or the size of an integer that stands for a length."""
    return abs(value) if isinstance(value, int) else len(value) if isinstance(value, Sized) else 0


def _indent(budget: Budget, s: object, width: object = 4, *_: object, **__: object) -> None:
    budget.allow((1 + len(str(s).splitlines())) * _count(width))


def _replace(budget: Budget, s: object, old: object, new: object, count: object = None) -> None:
    found = str(s).count(str(old))
    budget.allow((min(found, count) if isinstance(count, int) and count >= 0 else found) * len(str(new)))


def _join(budget: Budget, value: object, d: object = "", attribute: object = None) -> None:
    budget.allow(_count(value) * len(str(d)))


def _round(budget: Budget, value: object, precision: object = 0, method: object = None) -> None:
    if _count(precision) > MAX_BITS:
        exceeded(f"it rounds to more than {MAX_BITS} digits")


def _sum(budget: Budget, iterable: object, attribute: object = None, start: object = 0) -> None:
    if not isinstance(start, int | float):
        budget.spend(_count(iterable) * (budget.size(iterable) + budget.size(start)) // CHARACTERS_PER_STEP)


def _search(budget: Budget, text: object, /, *args: object, **kwargs: object) -> None:
    """Pays for stripping or for searching from the right, which may read the whole argument for every character."""
    longest = max((len(arg) for arg in (*args, *kwargs.values()) if isinstance(arg, str)), default=0)
    budget.spend(budget.size(text) * longest // CHARACTERS_PER_STEP**2)


def _to_json(
    budget: Budget, value: object, ensure_ascii: object = 0, indent: object = None, separators: object = (), **_: object
) -> None:
    if indent is not None or separators:
        size, depth = budget.measure(value)
        budget.spend(size // ITEM * depth // 4)
        budget.allow(size // ITEM * (depth * _count(indent) + len(str(separators))))


def _percent(budget: Budget, text: object, *_: object, **__: object) -> None:
    """Allows only plain `%` fields. Each takes one argument, so the result is about as large as the arguments."""
    budget.spend(str(text).count("%"))
    if "%" in _PERCENT_FIELD.sub("", str(text)):
        exceeded("it formats with more than plain fields such as %s or %02d")


def format_method(budget: Budget, text: str, /, *args: object, **kwargs: object) -> None:
    budget.spend(text.count("{"))
    budget.allow(len(text) + text.count("{") * max(map(budget.size, (*args, *kwargs.values())), default=0))
    if "{" in _BRACE_FIELD.sub("", text):
        exceeded("it formats with more than plain fields such as {} or {name:02d}")


def operator(budget: Budget, symbol: str, left: Any, right: Any) -> None:
    if symbol == "*":
        for repeated, times in ((left, right), (right, left)):
            if isinstance(times, int) and isinstance(repeated, Sized):
                budget.allow((budget.size(repeated) - ITEM) * max(times, 0))
    elif symbol == "**" and isinstance(left, int) and isinstance(right, int) and abs(left) > 1 and right > MAX_BITS:
        exceeded(f"it uses an integer of more than {MAX_BITS} bits")
    elif symbol == "%" and isinstance(left, str):
        _percent(budget, left)


FILTERS: dict[str, Cost] = {
    "format": _percent,
    "indent": _indent,
    "join": _join,
    "replace": _replace,
    "round": _round,
    "sum": _sum,
    "tojson": _to_json,
    "trim": _search,
}
# These are Python's `%` underneath, which formats if it is given a string.
TESTS: dict[str, Cost] = dict.fromkeys(("divisibleby", "even", "odd"), _percent)
STRING_METHODS: dict[str, Cost] = {
    "join": lambda budget, text, items: _join(budget, items, text),
    "replace": _replace,
    **dict.fromkeys(("strip", "lstrip", "rstrip", "rfind", "rindex", "rpartition", "rsplit"), _search),
}
