"""Tokens that may not come next because of those before them: repeated n-grams, and the ends of banned words."""

from array import array
from collections.abc import Collection, Iterable, Sequence


class Bans:
    """Turns `no_repeat_ngram_size` and `bad_words_ids` into masks for the sampler, with a bit for each allowed token.

    A mask depends only on the tokens before its position, prompt included, so a drafted row gets the same one as a row
    that is decoded alone.
    """

    def __init__(self, ngram_size: int, words: Iterable[Sequence[int]], vocab_size: int) -> None:
        self._ngram_size = ngram_size
        self._endings: dict[tuple[int, ...], list[int]] = {}
        for *start, last in words:
            self._endings.setdefault(tuple(start), []).append(last)
        self._start_lengths = {len(start) for start in self._endings}
        self._everything = b"\xff" * (4 * -(-vocab_size // 32))

    def mask(self, tokens: "array[int]", position: int, grammar: bytes | None) -> bytes:
        """Returns the mask for `position`, within a grammar's. A repeat is allowed if the grammar has no other way."""
        endings = [
            last
            for length in self._start_lengths
            if length <= position
            for last in self._endings.get(tuple(tokens[position - length : position]), ())
        ]
        allowed = _without(grammar or self._everything, endings)
        unrepeated = _without(allowed, _repeats(tokens, position, self._ngram_size))
        return allowed if grammar and unrepeated == bytes(len(grammar)) else unrepeated


def _repeats(tokens: "array[int]", position: int, size: int) -> set[int]:
    """Returns the tokens that followed each earlier occurrence of the `size` - 1 tokens before `position`."""
    if not 0 < size <= position:
        return set()
    if size == 1:
        return set(tokens[:position])
    text, ending = tokens[: position - 1].tobytes(), tokens[position - size + 1 : position].tobytes()
    found, at = set(), -1
    while (at := text.find(ending, at + 1)) >= 0:
        if at % tokens.itemsize == 0:
            found.add(tokens[at // tokens.itemsize + size - 1])
    return found


def _without(mask: bytes, ids: Collection[int]) -> bytes:
    if not ids:
        return mask
    bits = bytearray(mask)
    for id in ids:
        bits[id // 8] &= ~(1 << id % 8)
    return bytes(bits)
