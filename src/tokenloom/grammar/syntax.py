"""The syntax tree's nodes that regular expressions and GBNF share, and their quantifiers."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from tokenloom.grammar.ranges import Ranges

QUANTIFIERS = {"*": (0, None), "+": (1, None), "?": (0, 1)}

T = TypeVar("T")


@dataclass(frozen=True)
class CharacterSet:
    ranges: Ranges


@dataclass(frozen=True)
class Alternation(Generic[T]):
    items: tuple[T, ...]


@dataclass(frozen=True)
class Repeat(Generic[T]):
    item: T
    least: int
    most: int | None


def repeated(item: T, quantifier: str) -> Repeat[T] | None:
    """Applies a quantifier such as `*`, `+?` or `{2,5}`. Returns None if its bounds run backwards."""
    if quantifier[0] in QUANTIFIERS:
        return Repeat(item, *QUANTIFIERS[quantifier[0]])
    ends = [int(each) if each.strip() else None for each in quantifier.strip("{}?").split(",")]
    least, most = ends[0] or 0, ends[-1]
    return Repeat(item, least, most) if most is None or least <= most else None
