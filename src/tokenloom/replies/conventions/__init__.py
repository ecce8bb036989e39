"""The ways that models write calls. To add one, write a module as `hermes.py` does and list it here."""

from tokenloom.replies.conventions.base import Convention
from tokenloom.replies.conventions.gemma4 import Gemma4
from tokenloom.replies.conventions.harmony import Harmony
from tokenloom.replies.conventions.hermes import Hermes
from tokenloom.replies.conventions.llama3 import Llama3
from tokenloom.replies.conventions.mistral import MistralArgs, MistralArgsWithId, MistralList
from tokenloom.replies.conventions.qwen_xml import QwenXml

CONVENTIONS: tuple[Convention, ...] = (
    *(Hermes(), QwenXml(), Gemma4(), Harmony()),
    *(MistralList(), MistralArgs(), MistralArgsWithId(), Llama3()),
)
