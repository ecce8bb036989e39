"""The small files beside a tokenizer: its config, its special and added tokens, and its chat template."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.files import read_text
from tokenloom.text.vocabulary import MAX_TOKENS, AddedToken, ListedVocabulary, Segmenter

CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"
CHAT_TEMPLATE = "chat_template.jinja"

_FLAGS = ("special", "lstrip", "rstrip", "single_word", "normalized")
_UNNAMED = ("additional_special_tokens", "extra_special_tokens")


def _token(entry: object) -> AddedToken | None:
    """A token is written as its text, or as an object with flags."""
    fields = entry if isinstance(entry, dict) else {"content": entry}
    content = fields.get("content")
    if not isinstance(content, str) or content.encode(errors="replace").decode() != content:
        return None
    return AddedToken(content, **{flag: bool(fields[flag]) for flag in _FLAGS if flag in fields})


def read_ids(file: Config) -> Mapping[str, int]:
    """A JSON object that maps tokens to ids."""
    for token, id in file.values.items():
        if type(id) is not int or not 0 <= id < MAX_TOKENS or not (token.isascii() or _token(token)):
            file.refuse(token, f"the id of a token, below {MAX_TOKENS}")
    return file.values


class Settings:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.config = Config.read(folder / CONFIG, optional=True)
        self._named: dict[str, AddedToken] = {}
        self._unnamed: list[AddedToken] = []
        for config in (Config.read(folder / SPECIAL_TOKENS, optional=True), self.config):
            for name, value in config.values.items():
                if name.endswith("_token") and (token := _token(value)):
                    self._named[name] = token
                elif name in _UNNAMED and isinstance(value, list):
                    self._unnamed += filter(None, map(_token, value))
        self.listed: dict[int, AddedToken] = {}
        for key, entry in self.config.section("added_tokens_decoder").values.items():
            token = _token(entry)
            if token is None or not (key.isdecimal() and len(key) < 10 and int(key) < MAX_TOKENS):
                self.config.refuse("added_tokens_decoder", f"an object that maps ids below {MAX_TOKENS} to tokens")
            self.listed[int(key)] = token

    def special_tokens(self, defaults: Mapping[str, str]) -> dict[str, str]:
        """Early Llama conversions wrote empty names, which give way to the defaults."""
        stated = {name: token.content for name, token in self._named.items() if token.content or name not in defaults}
        return {**defaults, **stated}

    def template(self) -> str | None:
        if (self._folder / CHAT_TEMPLATE).exists():
            return read_text(self._folder / CHAT_TEMPLATE)
        stored = self.config.get("chat_template")
        if isinstance(stored, list):
            entries = (entry for entry in stored if isinstance(entry, dict) and entry.get("name") == "default")
            stored = next(entries, {}).get("template")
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
        """A tokenizer file's tokens with those that these files add. `add_bos` holds unless the config states it."""
        added = {id: AddedToken(text, special=True) for id, text in specials.items()}
        for text, id in read_ids(Config.read(self._folder / ADDED_TOKENS, optional=True)).items():
            added[id] = AddedToken(text, special=specials.get(id) == text)
        added |= self.listed
        ids = {text: id for id, text in tokens.items() if id not in added}
        ids |= {token.content: id for id, token in added.items()}
        for token in (*map(AddedToken, named.values()), *self._unnamed, *self._named.values()):
            if (found := ids.get(token.content)) is not None:
                added[found] = replace(self.listed.get(found, token), special=True)

        def around(name: str, default: bool) -> list[int]:
            id = ids.get(named.get(name, ""))
            if not self.config.flag(f"add_{name}", default=default and id is not None):
                return []
            if id is None:
                self.config.refuse(name, f"in the vocabulary, since add_{name} is set")
            return [id]

        return ListedVocabulary(
            tokens, added, segmenter, before=around("bos_token", add_bos), after=around("eos_token", False)
        )
