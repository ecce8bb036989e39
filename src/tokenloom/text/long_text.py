"""Tokenises a long text a piece at a time. Whole, the tokenizers library takes 150 bytes for each character."""

import re
from collections.abc import Callable
from typing import TypeAlias

from tokenloom.errors import ArgumentError

Encode: TypeAlias = Callable[[int, int], list[int]]  # the ids of text[start:end]

PIECE = 2**16  # characters
_CONTEXT = 256  # characters on each side of a cut
_CUT_TOKENS = 32  # more than a cut inside a word adds
_WORD_END = re.compile(r"(?<=[^\W\d_]) ")


def past_the_window(tokens: int | str, window: int, remark: str = "") -> ArgumentError:
    return ArgumentError(
        f"The prompt has {tokens} tokens and the context window is {window}{remark}. "
        "Shorten it, or raise <opt:context_length> if the model allows",
        code="context_length_exceeded",
    )


def _next_cut(encode: Encode, text: str, start: int) -> int:
    """Finds where the next piece ends: at the end of a word, where the tokenizer is seen to end a token."""
    while match := _WORD_END.search(text, start + PIECE):
        start = match.start()
        before = encode(start - _CONTEXT, start)
        if encode(start - _CONTEXT, start + _CONTEXT)[: len(before)] == before:
            return start
    return len(text)


def encode_in_pieces(encode: Encode, text: str, limit: int | None) -> list[int]:
    """Returns the ids of the whole text, or refuses it rather than read far past a context window of `limit`."""
    ids: list[int] = []
    start = 0
    while start < len(text):
        if limit is not None and len(ids) > limit:
            raise past_the_window(f"at least {len(ids)}", limit)
        end = _next_cut(encode, text, start)
        if limit is not None and end - start > 2 * PIECE:  # no word ends here, so count it roughly first
            count = len(ids)
            for at in range(start, end, PIECE):
                if (count := count + len(encode(at, min(at + PIECE, end))) - _CUT_TOKENS) > limit:
                    raise past_the_window(f"at least {count}", limit)
        ids += encode(start - _CONTEXT, end)[len(encode(start - _CONTEXT, start)) :] if start else encode(0, end)
        start = end
    return ids
