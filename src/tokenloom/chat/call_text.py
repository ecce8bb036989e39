"""Tool calls as text: their JSON as models read and write it, and reproducible ids."""

import json
import string

from tokenloom.inputs.strict_json import json_or_none
from tokenloom.text.vocabulary import NOT_UNICODE

_DIGITS = string.ascii_letters + string.digits
_ID_LENGTH = 9  # Mistral's templates take no other


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def parse_string(text: str) -> str | None:
    """Returns the string that JSON text spells, or None for any other value and for one with a lone surrogate."""
    return value if isinstance(value := json_or_none(text), str) and not NOT_UNICODE.search(value) else None


def call_id(*sources: object) -> str:
    import hashlib

    digest = hashlib.sha256(ascii(sources).encode()).digest()
    return "".join(_DIGITS[byte % len(_DIGITS)] for byte in digest[:_ID_LENGTH])


def short_id(id: str) -> str:
    return id if len(id) == _ID_LENGTH and id.isascii() and id.isalnum() else call_id(id)
