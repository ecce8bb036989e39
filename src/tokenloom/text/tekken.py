"""Mistral's Tekken vocabulary. Some of its tokenizer.json files were published with another model's split pattern."""

from typing import Any

import tokenizers
from tokenizers import pre_tokenizers

from tokenloom.text.settings import Settings
from tokenloom.text.splits import SPLITS

_CONTROL_TOKENS = 1000
_FAMILIES = ("mistral", "mistral3", "ministral", "ministral3", "pixtral", "voxtral")


def _is_tekken(inner: tokenizers.Tokenizer) -> bool:
    """Its bytes come in their own order, after a thousand control tokens."""
    return all(inner.id_to_token(_CONTROL_TOKENS + byte) == chr(byte) for byte in range(ord("!"), ord("~") + 1))


def _needs_repair(inner: tokenizers.Tokenizer, settings: Settings) -> bool:
    """Transformers once advised the flag for any model, so other families' files have it too, and it is void there."""
    if _is_tekken(inner):
        return settings.config.flag("fix_mistral_regex", default=True)
    return settings.config.flag("fix_mistral_regex", default=False) and settings.model_type() in _FAMILIES


def repair_split(inner: tokenizers.Tokenizer, settings: Settings) -> None:
    """Puts Tekken's own pattern in place of the first stage of a byte-level pre-tokenizer."""
    if not _needs_repair(inner, settings):
        return
    whole: Any = inner.pre_tokenizer
    is_sequence = isinstance(whole, pre_tokenizers.Sequence)
    stages = list(whole) if is_sequence else [whole]
    if any(isinstance(stage, pre_tokenizers.ByteLevel) for stage in stages):
        split = pre_tokenizers.Split(tokenizers.Regex(SPLITS["tekken"].patterns[0]), "isolated")
        kept = stages if isinstance(stages[0], pre_tokenizers.ByteLevel) else stages[1:]
        inner.pre_tokenizer = pre_tokenizers.Sequence([split, *kept])
