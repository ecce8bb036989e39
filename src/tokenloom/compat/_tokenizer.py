"""A tokenizer with Transformers' calls."""

from typing import Any, NoReturn, Self

from tokenloom.compat._arrays import plain, to_tensors
from tokenloom.compat._devices import check_device
from tokenloom.compat._records import AttrDict
from tokenloom.inputs import checks
from tokenloom.loading.loader import load_tokenizer
from tokenloom.loading.sources import Source
from tokenloom.text.codec import Codec
from tokenloom.tokenizer import codec_of

_ID_LIMIT = 2**31  # a model's vocabulary is often padded past its tokenizer's. Such ids have no text


class BatchEncoding(AttrDict):
    """What calling the tokenizer returns: `input_ids` and `attention_mask`."""

    def to(self, device: object) -> "BatchEncoding":
        check_device(device)
        return BatchEncoding({name: ids if isinstance(ids, list) else ids.to(device) for name, ids in self.items()})


class AutoTokenizer:
    """Stands in for Transformers' tokenizers. Get one from `from_pretrained`."""

    def __init__(self, codec: Codec, add_bos_token: bool | None = None) -> None:
        self._codec = codec
        self._add_bos_token = add_bos_token
        self.bos_token, self.bos_token_id = self._special("bos_token")
        self.eos_token, self.eos_token_id = self._special("eos_token")
        self.pad_token, self.pad_token_id = self._special("pad_token")
        self.unk_token, self.unk_token_id = self._special("unk_token")

    @classmethod
    def from_pretrained(
        cls, source: Source, *, use_fast: bool = True, add_bos_token: bool | None = None, **unknown: NoReturn
    ) -> Self:
        """Loads a model's tokenizer. `use_fast` has no effect."""
        checks.known_names(unknown, ("use_fast", "add_bos_token"))
        if add_bos_token is not None:
            checks.boolean("add_bos_token", add_bos_token)
        return cls(codec_of(load_tokenizer(source)), add_bos_token)

    def __len__(self) -> int:
        return self._codec.size

    def __call__(
        self, text: str, *, add_special_tokens: bool = True, return_tensors: str | None = None, **unknown: NoReturn
    ) -> BatchEncoding:
        ids = self.encode(text, add_special_tokens, **unknown)
        return BatchEncoding(
            input_ids=to_tensors(ids, return_tensors), attention_mask=to_tensors([1] * len(ids), return_tensors)
        )

    def encode(
        self, text: str, add_special_tokens: bool = True, *, return_tensors: str | None = None, **unknown: NoReturn
    ) -> Any:
        """Returns a list of ids, or with `return_tensors` an array shaped [1, n]."""
        checks.known_names(unknown, ("add_special_tokens", "return_tensors"))
        checks.boolean("add_special_tokens", add_special_tokens)
        specials = add_special_tokens and self._add_bos_token is not False
        ids = self._codec.encode(checks.text("text", text), _ID_LIMIT, add_bos=specials)
        ids += self._codec.closing_ids if specials else []
        if specials and self._add_bos_token and self.bos_token_id is not None and ids[:1] != [self.bos_token_id]:
            ids.insert(0, self.bos_token_id)
        return to_tensors(ids, return_tensors)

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

    def _special(self, name: str) -> tuple[str | None, int | None]:
        token = self._codec.special_tokens.get(name)
        return token, None if token is None else self._codec.token_to_id(token)
