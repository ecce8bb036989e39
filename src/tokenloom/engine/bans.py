"""Tokens that may not come next because of those before them: repeated n-grams, and the ends of banned words."""

from array import array
from collections.abc import Collection, Iterable, Sequence

from tokenloom.backends.history import settled, starts_with

_LONGEST_INDEXED = 32  # an index of longer n-grams would take too much memory, and a search for one skips far


class Bans:
    """Turns `no_repeat_ngram_size` and `bad_words_ids` into masks for the sampler, with a bit for each allowed token.

    A mask depends only on the tokens before its position, prompt included, so a drafted row gets the same one as a row
    that is decoded alone.
    """

    def __init__(self, ngram_size: int, words: Iterable[Sequence[int]], vocab_size: int) -> None:
        self._endings: dict[tuple[int, ...], list[int]] = {}
        for *start, last in words:
            self._endings.setdefault(tuple(start), []).append(last)
        self._start_lengths = {len(start) for start in self._endings}
        self._everything = b"\xff" * (4 * -(-vocab_size // 32))
        self._ngrams = _Ngrams(ngram_size, self._everything) if ngram_size else None

    def mask(self, tokens: "array[int]", position: int, grammar: bytes | None) -> bytes:
        """Returns the mask for `position`, within a grammar's. A repeat is allowed if the grammar has no other way."""
        endings = [
            last
            for length in self._start_lengths
            if length <= position
            for last in self._endings.get(tuple(tokens[position - length : position]), ())
        ]
        allowed = _without(grammar or self._everything, endings)
        unrepeated = self._ngrams.without_repeats(allowed, tokens, position) if self._ngrams else allowed
        return allowed if grammar and unrepeated == bytes(len(grammar)) else unrepeated


class _Ngrams:
    """Finds the tokens that would repeat an n-gram: in an index of the settled tokens, and by a search of the rest."""

    def __init__(self, size: int, everything: bytes) -> None:
        self._size, self._everything = size, everything
        self._covered: bytes | None = None  # the indexed tokens. None while the index is not whole
        self._followers: dict[bytes, tuple[int, ...]] = {}  # by the tokens before them
        self._unseen = everything  # a mask, which stands in for the followers if the size is 1

    def without_repeats(self, mask: bytes, tokens: "array[int]", position: int) -> bytes:
        if (size := self._size) > position:
            return mask
        indexed = self._update(tokens, position) if size <= _LONGEST_INDEXED else 0
        repeats = _repeats(tokens[max(indexed - size + 1, 0) : position], size)
        if indexed and size == 1:
            both = int.from_bytes(mask, "little") & int.from_bytes(self._unseen, "little")
            mask = both.to_bytes(len(mask), "little")
        elif indexed:
            repeats.update(self._followers.get(tokens[position - size + 1 : position].tobytes(), ()))
        return _without(mask, repeats)

    def _update(self, tokens: "array[int]", position: int) -> int:
        """Brings the index up to date, and returns how many tokens it covers."""
        if self._covered is None or not starts_with(tokens, position, self._covered):
            self._covered = None
            self._followers, self._unseen = {}, self._everything
            self._covered = b""
        if (start := len(self._covered) // tokens.itemsize) >= (end := settled(position)):
            return start
        self._covered = None
        if self._size == 1:
            self._unseen = _without(self._unseen, tokens[start:end])
        else:
            for at in range(max(start, self._size - 1), end):
                before = tokens[at - self._size + 1 : at].tobytes()
                if tokens[at] not in (followers := self._followers.get(before, ())):
                    self._followers[before] = (*followers, tokens[at])
        self._covered = tokens[:end].tobytes()
        return end


def _repeats(tokens: "array[int]", size: int) -> set[int]:
    """Returns the tokens that followed each earlier occurrence of the last `size` - 1 tokens."""
    if size == 1:
        return set(tokens)
    text, ending = tokens[:-1].tobytes(), tokens[1 - size :].tobytes()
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
