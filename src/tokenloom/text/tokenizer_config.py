"""The small files beside a tokenizer: its config, its special and added tokens, and its chat template."""

import reprlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from tokenloom.checkpoint import folder as names
from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.files import read_text
from tokenloom.errors import CheckpointError
from tokenloom.text.vocabulary import MAX_TOKENS, NOT_UNICODE, AddedToken, ListedVocabulary, Segmenter, Vocabulary

_FLAGS = ("special", "lstrip", "rstrip", "single_word", "normalized")
_LISTS = ("additional_special_tokens", "extra_special_tokens")
# The order in which transformers gives ids to named tokens that have none.
_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")


def _unicode(text: str, path: Path) -> str:
    if NOT_UNICODE.search(text):
        raise CheckpointError(f"{path}: the token {reprlib.repr(text)} is not valid Unicode: it has a lone surrogate")
    return text


def _token(entry: object, path: Path) -> AddedToken | None:
    """Reads a token that is written as its text, or as an object with flags."""
    fields = entry if isinstance(entry, dict) else {"content": entry}
    if not isinstance(content := fields.get("content"), str):
        return None
    return AddedToken(_unicode(content, path), **{flag: bool(fields[flag]) for flag in _FLAGS if flag in fields})


def read_ids(file: Config) -> Mapping[str, int]:
    """Checks a JSON object that maps tokens to ids, and returns it."""
    for token, id in file.values.items():
        _unicode(token, file.path)
        if type(id) is not int or not 0 <= id < MAX_TOKENS:
            raise CheckpointError(f"{file.path}: the id of {reprlib.repr(token)} must be from 0 to {MAX_TOKENS - 1}")
    return file.values


class TokenizerConfig:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.file = Config.read(folder / names.TOKENIZER_CONFIG, optional=True)
        self._named: dict[str, AddedToken | None] = {}  # None says that the model has no such token
        self._unnamed: list[AddedToken] = []
        self.end_tokens: set[str] = set()
        files = [self.file, Config.read(folder / names.SPECIAL_TOKENS, optional=True)]
        # The last wins. As in transformers, a config that lists its added tokens is the newer of the two.
        for file in files[::-1] if "added_tokens_decoder" in self.file.values else files:
            self._read_special_tokens(file)
        self.listed = self._read_added_tokens()

    def _read_special_tokens(self, file: Config) -> None:
        extras = file.get("extra_special_tokens")
        for name, value in {**file.values, **(extras if isinstance(extras, dict) else {})}.items():
            if name in _LISTS and isinstance(value, list):
                self._unnamed += filter(None, (_token(entry, file.path) for entry in value))
            elif name.endswith("_token"):
                token = _token(value, file.path)
                if token is None and value is not None and name in _ROLES:
                    file.refuse(name, "a token's text")
                if token is None:
                    self._named.setdefault(name, None)
                elif token.content:  # early Llama conversions wrote empty ones
                    self._named[name] = token
        if end := self._named.get("eos_token"):
            self.end_tokens.add(end.content)

    def _read_added_tokens(self) -> dict[int, AddedToken]:
        older = read_ids(Config.read(self._folder / names.ADDED_TOKENS, optional=True))
        listed = {}
        for key, entry in self.file.section("added_tokens_decoder").values.items():
            token = _token(entry, self.file.path)
            if token is None or not (key.isdecimal() and len(key) < 10 and int(key) < MAX_TOKENS):
                self.file.refuse("added_tokens_decoder", f"an object that maps ids below {MAX_TOKENS} to tokens")
            listed[int(key)] = token
        return listed or {id: AddedToken(text) for text, id in older.items()}

    def is_class(self, prefix: str | tuple[str, ...]) -> bool:
        return str(self.file.get("tokenizer_class")).startswith(prefix)

    def model_type(self) -> object:
        return Config.read(self._folder / names.CONFIG, optional=True).get("model_type")

    def special_tokens(self, defaults: Mapping[str, str]) -> dict[str, str]:
        stated = {name: token.content for name, token in self._named.items() if token}
        return {name: text for name, text in defaults.items() if name not in self._named} | stated

    def tokens_from_model_config(self, vocabulary: Vocabulary) -> dict[str, str]:
        """Finds BOS and EOS by the ids in config.json. Those are often left at a default, so must be special."""
        if {"bos_token", "eos_token"} <= self._named.keys():
            return {}
        config = Config.read(self._folder / names.CONFIG, optional=True)
        return {
            name: token
            for name in ("bos_token", "eos_token")
            for id in config.token_ids(f"{name}_id")[:1]
            if id in vocabulary.special_ids and (token := vocabulary.id_to_token(id))
        }

    def all_special(self) -> list[AddedToken]:
        """Returns every token that these files call special, in the order in which new ones take ids."""
        named = dict.fromkeys(_ROLES) | self._named
        return [replace(token, special=True) for token in (*named.values(), *self._unnamed) if token and token.content]

    def templates(self) -> tuple[str | None, str | None]:
        """Returns the default chat template, and the one for requests with tools."""
        return self._template("default", names.CHAT_TEMPLATE), self._template("tool_use", names.TOOL_TEMPLATE)

    def _template(self, name: str, file: str) -> str | None:
        if (self._folder / file).exists():
            return read_text(self._folder / file)
        if (self._folder / names.CHAT_TEMPLATE).exists():  # files replace all that the config holds
            return None
        stored = self.file.get("chat_template")
        if stored is None:
            stored = Config.read(self._folder / names.PROCESSOR_TEMPLATE, optional=True).get("chat_template")
        if isinstance(stored, list):
            entries = (entry for entry in stored if isinstance(entry, dict) and entry.get("name") == name)
            stored = next(entries, {}).get("template")
        elif name != "default":
            return None
        return stored if isinstance(stored, str) else None

    def assemble(
        self,
        tokens: Mapping[int, str],
        specials: Mapping[int, str],
        segmenter: Segmenter,
        named: Mapping[str, str],
        *,
        add_bos: bool,
    ) -> ListedVocabulary:
        """Joins a tokenizer file's tokens to those that these files add. The config may overrule `add_bos`."""
        added = {id: AddedToken(text, special=True) for id, text in specials.items()}
        for id, token in self.listed.items():
            added[id] = replace(token, special=token.special or specials.get(id) == token.content)
        ids = {text: id for id, text in tokens.items() if id not in added}
        ids |= {token.content: id for id, token in added.items()}
        size = max(ids.values(), default=-1) + 1
        for token in self.all_special():
            id = ids.setdefault(token.content, size)
            added[id], size = replace(self.listed.get(id, token), special=True), max(size, id + 1)

        def around(name: str, default: bool) -> list[int]:
            id = ids.get(named[name]) if name in named else None
            if not self.file.flag(f"add_{name}", default=default and id is not None):
                return []
            if id is None:
                self.file.refuse(name, f"in the vocabulary, since add_{name} is set")
            return [id]

        return ListedVocabulary(tokens, added, segmenter, (around("bos_token", add_bos), around("eos_token", False)))
