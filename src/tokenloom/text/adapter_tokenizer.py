"""The tokenizer files that an adapter was trained with, laid over those of its model."""

from pathlib import Path
from typing import NoReturn

from tokenloom.checkpoint import folder as names
from tokenloom.errors import CheckpointError
from tokenloom.text.codec import TokenizerParts
from tokenloom.text.reader import read_parts
from tokenloom.text.tokenizer_config import TokenizerConfig
from tokenloom.text.vocabulary import Vocabulary

_COMPARED_TOKENS = 256


def _refuse(folder: Path, problem: str) -> NoReturn:
    raise CheckpointError(f"The adapter {folder} {problem}. Load it with the model that it was trained on")


def _with_vocabulary(model: Vocabulary, folder: Path) -> TokenizerParts:
    """Reads an adapter's own tokenizer. Training may rename reserved tokens, but most must be the model's."""
    own = read_parts(folder)
    size = min(model.size, own.vocabulary.size)
    ids = range(0, size, max(size // _COMPARED_TOKENS, 1))
    if sum(model.token_bytes(id) != own.vocabulary.token_bytes(id) for id in ids) > len(ids) // 2:
        _refuse(folder, "has the tokenizer of another model")
    return own


def _with_config(model: Vocabulary, folder: Path) -> TokenizerParts:
    """Reads the tokenizer config of an adapter with no vocabulary, which can name only the model's tokens."""
    config = TokenizerConfig(folder)
    for id, token in config.listed.items():
        if id < model.size and model.token_to_id(token.content) != id:
            _refuse(
                folder, f"gives {token.content[:80]!r} the id {id}, unlike this model, and has no {names.TOKENIZER}"
            )
    ends = set()
    for end in config.end_tokens:
        if (found := model.token_to_id(end)) is None:
            _refuse(folder, f"ends a text with {end[:80]!r}, which is not one of this model's tokens")
        ends.add(found)
    return TokenizerParts(model, config.special_tokens({}), frozenset(ends), config.templates())


def with_adapter(model: TokenizerParts, folder: Path) -> TokenizerParts:
    """Lays an adapter's tokenizer files over its model's. The model's end tokens still end a reply."""
    has_vocabulary = any((folder / name).exists() for name in (names.TOKENIZER, names.TOKENIZER_MODEL, names.VOCAB))
    own = (_with_vocabulary if has_vocabulary else _with_config)(model.vocabulary, folder)
    return TokenizerParts(
        own.vocabulary,
        {**model.special_tokens, **own.special_tokens},
        model.end_ids | own.end_ids,
        own.templates if own.templates[0] else (model.templates[0], own.templates[1] or model.templates[1]),
    )
