"""Which added tokens mark the parts of a prompt, and so must never come from the text that it quotes."""

import re
from collections.abc import Iterable

from tokenloom.text.vocabulary import AddedTokens

THINKING = (  # openers and closers
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<|channel>", "<channel|>"),
    ("<seed:think>", "</seed:think>"),
    ("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),  # Apriel's
)
THINKING_LABELS = {"<|channel>": "thought"}  # ordinary text that follows the opener
THINKING_MARKERS = tuple(marker for pair in THINKING for marker in pair)
# Models know these even where their template does not write them.
COMMON_MARKERS = (*THINKING_MARKERS, "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")
# Many a tokenizer.json forgets to call these special, as DeepSeek's does its roles and Phi-3's its `</s>`.
_LOOKS_SPECIAL = re.compile("<([|\uff5c].+[|\uff5c]|/?s|bos|eos|pad|unk)>")
_LOOKS_LIKE_A_TAG = re.compile(r"[^\w\s].*\w.*[^\w\s]")


def looks_special(token: str) -> bool:
    return _LOOKS_SPECIAL.fullmatch(token) is not None


def has_channels(template: str | None) -> bool:
    """Whether a template has channels, as gpt-oss's, Gemma 4's and Functionary's do. Its replies must be split."""
    return template is not None and any(marker in template for marker in ("<|channel|>", "<|channel>", ">>>all"))


def marker_ids(added: AddedTokens, templates: Iterable[str]) -> set[int]:
    """Returns the added tokens that are markers. The others, such as Gemma's `<table>` and runs of spaces, are text."""
    source = "\n".join(templates)
    return {
        id
        for token, id in added.ids.items()
        if token in COMMON_MARKERS or looks_special(token) or (_LOOKS_LIKE_A_TAG.fullmatch(token) and token in source)
    }
