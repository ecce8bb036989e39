"""Compares the starts of sequences of ids."""

from collections.abc import Iterable
from itertools import takewhile
from operator import eq


def common_length(one: Iterable[int], other: Iterable[int]) -> int:
    """Counts the ids that both start with."""
    return sum(takewhile(bool, map(eq, one, other)))
