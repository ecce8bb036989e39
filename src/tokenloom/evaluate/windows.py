"""Tokenises a text, and divides it into the windows that are scored."""

from typing import TypeAlias

from tokenloom.errors import ArgumentError
from tokenloom.inputs import checks
from tokenloom.model import Model

WindowSpan: TypeAlias = tuple[int, int, int]  # its start, its first scored token and its end

_SETTLED_TOKENS = 256  # cutting a text can change its last tokens, so this many more are made and dropped
_CHARACTERS_PER_TOKEN = 5


def first_tokens(model: Model, text: object, most: int | None) -> list[int]:
    """Tokenises no more of a long text than `most` tokens need. A special token's spelling in it stays text."""
    if not isinstance(text, str):
        if not isinstance(text, list | tuple | range) and not hasattr(text, "tolist"):
            checks.refuse("text", text, "a string (the text itself) or a list of token ids")
        return checks.token_ids("text", text, model.info.vocab_size)[:most]
    length = len(text) if most is None else (most + _SETTLED_TOKENS) * _CHARACTERS_PER_TOKEN
    while True:
        ids = model.encode(checks.text("text", text[:length]), parse_special_tokens=False)
        if most is None or length >= len(text) or len(ids) >= most + _SETTLED_TOKENS:
            return ids[:most]
        length *= 2


def sliding(ids: list[int], length: int, stride: int) -> list[WindowSpan]:
    """Lays windows `stride` apart. Each scores the tokens that the one before did not reach, except its own first."""
    if len(ids) < 2:
        raise ArgumentError("The text is too short: perplexity needs at least 2 tokens. Give a longer one")
    spans, reached = [], 0
    for start in range(0, len(ids), stride):
        first, end = max(reached, start + 1), min(start + length, len(ids))
        if first < end:
            spans.append((start, first, end))
        reached = end
    return spans


def halves(ids: list[int], length: int) -> list[WindowSpan]:
    """Lays whole windows side by side, as llama.cpp does. Each scores the predictions made from its middle on."""
    if len(ids) < length:
        raise ArgumentError(
            f"The text is too short: <opt:second_halves> scores whole windows of {length} tokens, and there are only "
            f"{len(ids)}. Give more text, raise <opt:max_tokens> or lower <opt:context_length>"
        )
    starts = range(0, len(ids) - length + 1, length)
    return [(start, start + length // 2 + 1, start + length) for start in starts]


def start_token(model: Model) -> list[int]:
    """The token that the tokenizer puts before a text, if it puts one."""
    bare, whole = model.encode("a", add_special_tokens=False), model.encode("a")
    return [] if whole[: len(bare)] == bare else whole[:1]
