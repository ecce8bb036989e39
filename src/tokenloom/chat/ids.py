"""Reproducible ids for tool calls."""

import string

_DIGITS = string.ascii_letters + string.digits
_LENGTH = 9  # Mistral's templates take no other


def call_id(*sources: object) -> str:
    import hashlib

    digest = hashlib.sha256(ascii(sources).encode()).digest()
    return "".join(_DIGITS[byte % len(_DIGITS)] for byte in digest[:_LENGTH])


def short_id(id: str) -> str:
    return id if len(id) == _LENGTH and id.isascii() and id.isalnum() else call_id(id)
