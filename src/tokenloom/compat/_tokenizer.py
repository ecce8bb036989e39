"""A tokenizer with Transformers' calls."""

from collections.abc import Mapping
from typing import Any, NoReturn, Self

from tokenloom.chat.conversation import CONTINUE, NEW_TURN, is_chat, read_conversation
from tokenloom.chat.tools import check_tools
from tokenloom.checkpoint.config import Config
from tokenloom.checkpoint.folder import TOKENIZER_CONFIG
from tokenloom.compat._arrays import plain, to_tensors
from tokenloom.compat._devices import check_device
from tokenloom.compat._records import AttrDict
from tokenloom.errors import ArgumentError
from tokenloom.inputs import checks
from tokenloom.loading.loader import load_tokenizer
from tokenloom.loading.sources import Source, resolve
from tokenloom.text.codec import Codec
from tokenloom.tokenizer import codec_of

_ID_LIMIT = 2**31  # a model's vocabulary is often padded past its tokenizer's. Such ids have no text
_SIDES = ("left", "right")
_SETTINGS = ("padding_side", "truncation_side", "model_max_length", "pad_token")
_SHAPING = ("padding", "truncation", "max_length", "padding_side", "return_tensors", "return_attention_mask")
_PADDINGS = ("longest", "max_length", "do_not_pad")
_CUTS = ("longest_first", "only_first", "do_not_truncate")
_NO_LIMIT = int(1e30)


def _named(strategy: object, on: str, off: str) -> object:
    return on if strategy is True else strategy or off


class BatchEncoding(AttrDict):
    """What calling the tokenizer returns: `input_ids` and `attention_mask`."""

    def to(self, device: object) -> "BatchEncoding":
        check_device(device)
        return BatchEncoding({name: ids if isinstance(ids, list) else ids.to(device) for name, ids in self.items()})


class AutoTokenizer:
    """Stands in for Transformers' tokenizers. Get one from `from_pretrained`."""

    def __init__(
        self, codec: Codec, source: Source, add_bos_token: bool | None = None, revision: str | None = None
    ) -> None:
        self._codec, self._add_bos_token = codec, add_bos_token
        self.chat_template = codec.template
        self.bos_token, self.bos_token_id = self._special("bos_token")
        self.eos_token, self.eos_token_id = self._special("eos_token")
        self.unk_token, self.unk_token_id = self._special("unk_token")
        self.pad_token_id = self._special("pad_token")[1]
        folder = resolve(source, revision, weights=False).folder
        stored = Config.read(folder / TOKENIZER_CONFIG, optional=True)
        self.padding_side, self.truncation_side = (stored.get(name) or "right" for name in _SETTINGS[:2])
        self.model_max_length = stored.get("model_max_length") or _NO_LIMIT

    @classmethod
    def from_pretrained(
        cls, source: Source, *, add_bos_token: bool | None = None, revision: str | None = None, **keywords: Any
    ) -> Self:
        """Loads a model's tokenizer. `use_fast` and `trust_remote_code` have no effect."""
        checks.known_names(keywords, ("use_fast", "trust_remote_code", "add_bos_token", "revision", *_SETTINGS))
        if add_bos_token is not None:
            checks.boolean("add_bos_token", add_bos_token)
        tokenizer = cls(codec_of(load_tokenizer(source, revision=revision)), source, add_bos_token, revision)
        for name in keywords.keys() & _SETTINGS:
            setattr(tokenizer, name, keywords[name])
        return tokenizer

    @property
    def pad_token(self) -> str | None:
        return None if self.pad_token_id is None else self._codec.id_to_token(self.pad_token_id)

    @pad_token.setter
    def pad_token(self, token: str | None) -> None:
        if token is not None and self._codec.token_to_id(checks.text("pad_token", token)) is None:
            checks.refuse("pad_token", token, "a token of the vocabulary, such as eos_token")
        self.pad_token_id = None if token is None else self._codec.token_to_id(token)

    def __len__(self) -> int:
        return self._codec.size

    def __call__(self, text: Any, *, add_special_tokens: bool = True, **keywords: Any) -> BatchEncoding:
        """Encodes a text, or a list of them."""
        checks.known_names(keywords, ("add_special_tokens", "return_token_type_ids", *_SHAPING))
        if keywords.pop("return_token_type_ids", None):
            checks.refuse("return_token_type_ids", True, "False: a causal model has none")
        specials = checks.boolean("add_special_tokens", add_special_tokens) and self._add_bos_token is not False
        is_batch = isinstance(text, list | tuple)
        rows = [
            self._codec.encode(checks.text("text", each), _ID_LIMIT, add_bos=False)
            for each in (text if is_batch else [text])
        ]
        asked = [self.bos_token_id] if self._add_bos_token and self.bos_token_id is not None else []
        before = self._codec.opening_ids or asked
        rows = [row[len(before) :] if specials and row[: len(before)] == before else row for row in rows]
        return self._shaped(rows, (before, self._codec.closing_ids) if specials else ([], []), is_batch, keywords)

    def encode(self, text: str, add_special_tokens: bool = True, **keywords: Any) -> Any:
        """Returns a list of ids, or with `return_tensors` an array shaped [1, n]."""
        return self(checks.text("text", text), add_special_tokens=add_special_tokens, **keywords).input_ids

    def apply_chat_template(
        self,
        conversation: Any,
        tools: Any = None,
        *,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        return_dict: bool = True,
        chat_template: str | None = None,
        **keywords: Any,
    ) -> Any:
        """Renders a conversation, or a list of them, as Tokenloom does. Other keywords are the template's variables."""
        from tokenloom.chat.format import chat_format

        is_batch = isinstance(conversation, list | tuple) and any(map(is_chat, conversation[:1]))
        shaping = {name: keywords.pop(name) for name in _SHAPING if name in keywords}
        variables = {name: value for name, value in keywords.items() if value is not None}
        variables |= {NEW_TURN: add_generation_prompt, CONTINUE: continue_final_message}
        own, texts = chat_template or self.chat_template, []
        for messages in conversation if is_batch else [conversation]:
            if not is_chat(messages):
                checks.refuse("conversation", messages, 'a list such as [{"role": "user", "content": "Hi"}]')
            read = read_conversation(messages, check_tools("tools", tools or ()), variables)
            if read.pictures:
                raise ArgumentError("A tokenizer reads no pictures. Give the messages to the model's `native`")
            texts.append(
                chat_format(self._codec, read.has_tools, None if own == self._codec.template else own).text(read)
            )
        if not tokenize:
            return [text for text, _ in texts] if is_batch else texts[0][0]
        rows = [self._codec.encode(text, _ID_LIMIT, add_bos=False, quoted=quoted) for text, quoted in texts]
        encoding = self._shaped(rows, ([], []), is_batch, shaping)
        return encoding if return_dict else encoding.input_ids

    def _shaped(
        self, rows: list[list[int]], around: tuple[list[int], list[int]], is_batch: bool, keywords: Mapping[str, Any]
    ) -> BatchEncoding:
        """Truncates the rows, puts the special tokens `around` each, and pads them."""
        (before, after), stated = around, keywords.get("max_length")
        most = self.model_max_length if stated is None else checks.integer("max_length", stated, 1)
        padding = checks.one_of("padding", _named(keywords.get("padding"), "longest", "do_not_pad"), _PADDINGS)
        cuts = keywords.get("truncation", stated is not None and padding == "do_not_pad")
        if checks.one_of("truncation", _named(cuts, "longest_first", "do_not_truncate"), _CUTS) != "do_not_truncate":
            room, side = (
                max(most - len(before) - len(after), 0),
                checks.one_of("truncation_side", self.truncation_side, _SIDES),
            )
            rows = [row[max(len(row) - room, 0) :] if side == "left" else row[:room] for row in rows]
        rows = [before + row + after for row in rows]
        fields = {"input_ids": rows, "attention_mask": [[1] * len(row) for row in rows]}
        if padding != "do_not_pad":
            if self.pad_token_id is None:
                raise ArgumentError(
                    "This tokenizer has no padding token. Set tokenizer.pad_token = tokenizer.eos_token"
                )
            width = (
                max(map(len, rows), default=0) if padding == "longest" else checks.integer("max_length", most, 1, 2**24)
            )
            side = checks.one_of("padding_side", keywords.get("padding_side") or self.padding_side, _SIDES)
            for filler, field in zip((self.pad_token_id, 0), fields.values(), strict=True):
                for row in field:
                    at = 0 if side == "left" else len(row)
                    row[at:at] = [filler] * (width - len(row))
        if keywords.get("return_attention_mask") is False:
            del fields["attention_mask"]
        kind = keywords.get("return_tensors")
        return BatchEncoding(
            {name: to_tensors(each, kind) if kind else each if is_batch else each[0] for name, each in fields.items()}
        )

    def decode(
        self,
        token_ids: Any,
        skip_special_tokens: bool = False,
        clean_up_tokenization_spaces: bool | None = None,
        *,
        spaces_between_special_tokens: bool | None = None,
        **unknown: NoReturn,
    ) -> str:
        """Decodes one id or a row of them. Spaces are never added or removed, whatever the arguments say."""
        known = ("skip_special_tokens", "clean_up_tokenization_spaces", "spaces_between_special_tokens")
        checks.known_names(unknown, known)
        ids = plain(token_ids)
        ids = checks.token_ids("token_ids", [ids] if isinstance(ids, int) else ids, _ID_LIMIT)
        return self._codec.decode(ids, skip_special_tokens)

    def batch_decode(self, sequences: Any, *args: Any, **kwargs: Any) -> list[str]:
        return [self.decode(row, *args, **kwargs) for row in sequences]

    def convert_tokens_to_ids(self, tokens: Any) -> Any:
        if not isinstance(tokens, str):
            return [*map(self.convert_tokens_to_ids, tokens)]
        return self.unk_token_id if (id := self._codec.token_to_id(tokens)) is None else id

    def _special(self, name: str) -> tuple[str | None, int | None]:
        token = self._codec.special_tokens.get(name)
        return token, None if token is None else self._codec.token_to_id(token)
