"""The tokens that a drafter's head scores. The head is a third of a small model, and most of its rows are rare."""

from collections.abc import Iterable, Sequence

# A tokenizer's trainer numbers its tokens from the most frequent down. With half of SmolLM2's 49,152, and the text's
# own, as many drafts are accepted as with all of them.
_MOST_FREQUENT = 32768
_PROMPT_TOKENS = 2048  # only a prompt's last count, or a long one would list nearly everything
_MOST_OUTSIDE = 0.15
_OUTSIDE_GAIN = 1 / 32


def frequent_tokens(vocab_size: int) -> int:
    """Returns how many of the lowest ids every shortlist has."""
    return min(vocab_size // 2, _MOST_FREQUENT)


class Shortlist:
    """For one job: the frequent tokens, the special ones, and those that its text has used, each with its neighbours.

    While the text keeps falling outside the list, as one in another script does, the whole head is used.
    """

    def __init__(self, vocab_size: int, special_ids: Iterable[int]) -> None:
        frequent = b"\xff" * (frequent_tokens(vocab_size) // 8)
        self._bits = bytearray(frequent.ljust(4 * -(-vocab_size // 32), b"\0"))
        for id in special_ids:
            if id < vocab_size:
                self._bits[id >> 3] = 0xFF
        self._seen = 0
        self._outside = 0.0  # the share of the latest tokens that it lacked

    def follow(self, tokens: Sequence[int]) -> bytearray | None:
        """Takes in a growing text, and returns the `Work.shortlist` for what comes next."""
        bits = self._bits
        for token in tokens[max(self._seen, len(tokens) - _PROMPT_TOKENS) :]:
            self._outside += ((not bits[token >> 3]) - self._outside) * _OUTSIDE_GAIN
            bits[token >> 3] = 0xFF
        self._seen = len(tokens)
        return bits if self._outside < _MOST_OUTSIDE else None
