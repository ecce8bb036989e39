"""Reads a folder's tokenizer files."""

from pathlib import Path

import tokenizers

from tokenloom.checkpoint import folder as names
from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.files import FETCH_AGAIN, read_text
from tokenloom.errors import CheckpointError
from tokenloom.text.codec import Codec

_ADDED_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def _special_tokens(*configs: Config) -> dict[str, str]:
    found = {}
    for config in configs:
        for name, value in config.values.items():
            content = value.get("content") if isinstance(value, dict) else value
            if name.endswith("_token") and isinstance(content, str):
                found[name] = content
    return found


def _stored_template(folder: Path, config: Config) -> str | None:
    if (folder / names.CHAT_TEMPLATE).exists():
        return read_text(folder / names.CHAT_TEMPLATE)
    stored = config.get("chat_template")
    if isinstance(stored, list):
        stored = next((t.get("template") for t in stored if isinstance(t, dict) and t.get("name") == "default"), None)
    return stored if isinstance(stored, str) else None


def _add_listed_tokens(inner: tokenizers.Tokenizer, config: Config) -> None:
    """A fine-tune sometimes lists its new tokens in the config alone."""
    listed = config.section("added_tokens_decoder").values
    for key in sorted(listed, key=lambda key: (len(key), key)):
        entry = listed[key]
        if not isinstance(entry, dict) or not isinstance(entry.get("content"), str):
            config.refuse("added_tokens_decoder", "an object that maps ids to tokens")
        if inner.token_to_id(entry["content"]) is None:
            flags = {flag: bool(entry[flag]) for flag in _ADDED_TOKEN_FLAGS if flag in entry}
            inner.add_tokens([tokenizers.AddedToken(entry["content"], **flags)])


def read_codec(folder: Path, template: str | None = None) -> Codec:
    path = folder / names.TOKENIZER
    if not path.exists():
        raise CheckpointError(f"{folder} has no {names.TOKENIZER}. Copy it from the model that this one was made from")
    text = read_text(path)
    try:
        inner = tokenizers.Tokenizer.from_str(text)
    except BaseException as error:  # a damaged file can also make the library panic, which is no Exception
        if isinstance(error, KeyboardInterrupt | SystemExit):
            raise
        raise CheckpointError(f"{path} is cut off or damaged ({error}). {FETCH_AGAIN}") from None
    config = Config.read(folder / names.TOKENIZER_CONFIG, optional=True)
    _add_listed_tokens(inner, config)
    special_tokens = _special_tokens(Config.read(folder / names.SPECIAL_TOKENS, optional=True), config)
    return Codec(inner, special_tokens, template or _stored_template(folder, config))
