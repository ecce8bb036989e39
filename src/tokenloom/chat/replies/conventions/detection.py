"""Tells which convention a chat template teaches its model."""

from tokenloom.chat.dialect import ID, KEY, NAME, VALUE, Dialect
from tokenloom.chat.replies.conventions import CONVENTIONS
from tokenloom.chat.replies.conventions.base import Convention
from tokenloom.chat.replies.conventions.hermes import Hermes


def convention_of(dialect: Dialect) -> Convention | None:
    """By how the template writes a call, or else by how it tells the model to. None if it is not a known one."""
    if not dialect.shows_tools:  # they are then described in Hermes's way
        return Hermes()
    call = "".join(dialect.sample_call.split())
    for word, placeholder in ((NAME, "NAME"), (KEY, "KEY"), (VALUE, "VALUE"), (ID, "ID")):
        call = call.replace(word, placeholder)
    if call:
        return next((convention for convention in CONVENTIONS if convention.sample in call), None)
    return Hermes() if '<tool_call>{"name":' in "".join(dialect.offer.split()) else None
