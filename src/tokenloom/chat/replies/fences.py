"""Tells whether an answer so far ends inside a Markdown code block, without keeping all of it."""

import re

_FENCE = re.compile(r"^ {0,3}(?:```|~~~)|```\w*$", re.MULTILINE)
_WORD = re.compile(r"\w+")
_EDGE = 8  # once each word is one letter, a fence lies within so many characters of an end of its line
_LONGEST_KEPT = 128


def is_in_code(text: str) -> bool:
    return len(_FENCE.findall(text)) % 2 == 1


def abridged(text: str) -> str:
    """Returns a short text that ends in the same character, and is in code just when `text` is, whatever follows."""
    if len(text) <= _LONGEST_KEPT:
        return text
    before, newline, line = text.rpartition("\n")
    if len(line := _WORD.sub(lambda word: word[0][-1], line)) > 2 * _EDGE:
        line = f"{line[:_EDGE]} {line[-_EDGE:]}"
    return "```" * is_in_code(before) + newline + line
