"""The ways that models write calls. To add one, write a module as `hermes.py` does and list it here."""

from tokenloom.chat.replies.conventions.base import Convention
from tokenloom.chat.replies.conventions.gemma4 import Gemma4
from tokenloom.chat.replies.conventions.harmony import Harmony
from tokenloom.chat.replies.conventions.hermes import Hermes
from tokenloom.chat.replies.conventions.llama3 import Llama3
from tokenloom.chat.replies.conventions.mistral import MistralArgs, MistralArgsWithId, MistralList
from tokenloom.chat.replies.conventions.qwen_xml import QwenXml

CONVENTIONS: tuple[Convention, ...] = (
    *(Hermes(), QwenXml(), Gemma4(), Harmony()),
    *(MistralList(), MistralArgs(), MistralArgsWithId(), Llama3()),
)
