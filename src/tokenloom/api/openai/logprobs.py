"""Renders tokens and their log-probabilities in each endpoint's shape."""

import codecs
from collections.abc import Iterable, Sequence, Set
from typing import Any

from tokenloom.results import Token

MAX_LOGPROBS = 20
_LOWEST = -9999.0  # JSON has no minus infinity


def _spelling(token: Token) -> str:
    """A token's text. Part of a character is spelled as bytes, as OpenAI does, so that such tokens differ."""
    try:
        return token.bytes.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.bytes)


def _entry(token: Token) -> dict[str, Any]:
    return {"token": _spelling(token), "logprob": max(token.logprob, _LOWEST), "bytes": list(token.bytes)}


def chat_entries(tokens: Iterable[Token]) -> list[dict[str, Any]]:
    return [{**_entry(token), "top_logprobs": [_entry(each) for each in token.top]} for token in tokens]


def own_entries(tokens: Iterable[Token], unscored: bool = False) -> list[dict[str, Any]]:
    """Renders Tokens with the library's own fields. If the first is `unscored`, its log-probability is null."""
    return [
        {
            "id": token.id,
            "text": token.text,
            "bytes": list(token.bytes),
            "logprob": None if unscored and not index else max(token.logprob, _LOWEST),
            "top": own_entries(token.top),
            "sampled_from": own_entries(token.sampled_from),
        }
        for index, token in enumerate(tokens)
    ]


def completion_columns(tokens: Sequence[Token], offsets: list[int], unscored: bool) -> dict[str, list[Any]]:
    columns: dict[str, list[Any]] = {
        "tokens": [_spelling(token) for token in tokens],
        "token_logprobs": [max(token.logprob, _LOWEST) for token in tokens],
        "top_logprobs": [_likeliest(token) for token in tokens],
        "text_offset": offsets,
    }
    if unscored:
        columns["token_logprobs"][0] = columns["top_logprobs"][0] = None
    return columns


def _likeliest(token: Token) -> dict[str, float]:
    """Maps the top candidates and the token itself to log-probabilities. Of two spelled alike, the likelier stays."""
    listed: dict[str, float] = {}
    for each in (*token.top, token):
        listed.setdefault(_spelling(each), max(each.logprob, _LOWEST))
    return listed


class Offsets:
    """Counts the characters that come before each token of a text. `hidden` tokens have none."""

    def __init__(self, start: int = 0, hidden: Set[int] = frozenset()) -> None:
        self._next = start
        self._hidden = hidden
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def of(self, tokens: Iterable[Token]) -> list[int]:
        offsets = []
        for token in tokens:
            offsets.append(self._next)
            if token.id not in self._hidden:
                self._next += len(self._decoder.decode(token.bytes))
        return offsets


def prompt_offsets(tokens: Sequence[Token], text: str) -> list[int]:
    """Where each token starts in `text`, allowing for a BOS token and a space that the tokenizer put before it."""
    added = max(0, b"".join(token.bytes for token in tokens).decode(errors="replace").rfind(text))
    return [min(max(offset, 0), len(text)) for offset in Offsets(-added).of(tokens)]
