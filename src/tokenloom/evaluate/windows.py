"""From a text to the windows that are scored."""

from collections.abc import Sequence
from dataclasses import dataclass

from tokenloom.errors import ArgumentError
from tokenloom.inputs import checks
from tokenloom.model import Model

_SETTLED_TOKENS = 256  # cutting a text can change its last tokens, so this many more are made and dropped
_CHARACTERS_PER_TOKEN = 5


@dataclass(frozen=True)
class Windows:
    """Each span is (start, first scored, end) in `ids`. `opening` is written over the start of every window."""

    ids: list[int]
    spans: Sequence[tuple[int, int, int]]
    opening: Sequence[int] = ()

    def tokens(self, start: int, end: int) -> list[int]:
        return [*self.opening, *self.ids[start + len(self.opening) : end]]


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


def sliding(ids: list[int], length: int, stride: int) -> Windows:
    """Each window scores the tokens that the one before did not reach, but never its own first."""
    if len(ids) < 2:
        raise ArgumentError("The text is too short: perplexity needs at least 2 tokens. Give a longer one")
    spans, reached = [], 0
    for start in range(0, len(ids), stride):
        first, end = max(reached, start + 1), min(start + length, len(ids))
        if first < end:
            spans.append((start, first, end))
        reached = end
    return Windows(ids, spans)


def halves(ids: list[int], length: int, opening: Sequence[int]) -> Windows:
    """As llama.cpp: whole windows side by side, each scored on the predictions made from its middle on."""
    if len(ids) < length:
        raise ArgumentError(
            f"The text is too short: <opt:second_halves> scores whole windows of {length} tokens, and there are only "
            f"{len(ids)}. Give more text, raise <opt:max_tokens> or lower <opt:context_length>"
        )
    starts = range(0, len(ids) - length + 1, length)
    return Windows(ids, [(start, start + length // 2 + 1, start + length) for start in starts], opening)


def start_token(model: Model) -> list[int]:
    """The token that the tokenizer puts before a text, if it puts one."""
    bare, whole = model.encode("a", add_special_tokens=False), model.encode("a")
    return [] if whole[: len(bare)] == bare else whole[:1]
