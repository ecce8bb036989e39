"""Refuses a GGUF model from the headers of its parts, so that its weights need not be downloaded."""

from contextlib import suppress

from tokenloom.checkpoint.checkpoint import DraftHeadError
from tokenloom.checkpoint.gguf_choice import ASSISTANT
from tokenloom.checkpoint.gguf_file import GgufFile
from tokenloom.models import GGUF_FAMILIES


def check_tokenizer(parts: list[GgufFile]) -> None:
    from tokenloom.text.gguf import parts_from_gguf

    parts_from_gguf(parts[0].metadata)


def check_model(parts: list[GgufFile]) -> None:
    """Checks the architecture, the metadata, the types and the tokenizer. A drafting head is left to its model."""
    from tokenloom.checkpoint import gguf

    with suppress(DraftHeadError):
        gguf.check_header(gguf.joined(parts, GGUF_FAMILIES, heads=[ASSISTANT]), GGUF_FAMILIES)
        check_tokenizer(parts)
