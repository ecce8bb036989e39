"""Tells which convention a chat template teaches its model."""

from tokenloom.chat.dialect import ID, KEY, NAME, VALUE, Dialect
from tokenloom.chat.replies.conventions.base import Convention
from tokenloom.chat.replies.conventions.gemma4 import Gemma4Calls
from tokenloom.chat.replies.conventions.harmony import Harmony
from tokenloom.chat.replies.conventions.hermes import HermesCalls
from tokenloom.chat.replies.conventions.llama3 import Llama3Calls
from tokenloom.chat.replies.conventions.mistral import MistralArgsCalls, MistralArgsWithIdCalls, MistralListCalls
from tokenloom.chat.replies.conventions.qwen_xml import QwenXmlCalls
from tokenloom.errors import ArgumentError

_CONVENTIONS = (
    *(HermesCalls(), QwenXmlCalls(), Gemma4Calls(), Harmony()),
    *(MistralListCalls(), MistralArgsCalls(), MistralArgsWithIdCalls(), Llama3Calls()),
)


def convention_of(dialect: Dialect) -> Convention:
    """Finds the convention by how the template writes a call, or else by how it tells the model to."""
    if not dialect.shows_tools:  # they are then described in Hermes's way
        return HermesCalls()
    call = "".join(dialect.sample_call.split())
    for word, placeholder in ((NAME, "NAME"), (KEY, "KEY"), (VALUE, "VALUE"), (ID, "ID")):
        call = call.replace(word, placeholder)
    for convention in _CONVENTIONS:
        if convention.sample in call:
            return convention
    if not call and '<tool_call>{"name":' in "".join(dialect.offer.split()):
        return HermesCalls()
    raise ArgumentError(
        "This model's chat template writes calls in a way that tools cannot read: it knows Hermes's, Qwen's, "
        "Gemma 4's, gpt-oss's, Llama 3's and Mistral's. Give the tools in <opt:template_args> and read the calls "
        "from the text, or load the model with another <opt:chat_template>"
    )
