"""A model's tokenizer on its own."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from tokenloom.chat.tools import check_tools
from tokenloom.inputs import checks
from tokenloom.inputs.pictures import with_paths
from tokenloom.options import Prompt
from tokenloom.pipeline.prompts import PromptEncoder
from tokenloom.text.codec import Codec


class Tokenizer:
    """Turns prompts into token ids and back. Get one from `load_tokenizer`; a Model is one too."""

    def __init__(self, encoder: PromptEncoder) -> None:
        self._encoder = encoder

    def encode(
        self,
        prompt: Prompt,
        *,
        add_special_tokens: bool | None = None,
        parse_special_tokens: bool | None = None,
        template_args: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        **unknown: NoReturn,
    ) -> list[int]:
        """Returns the ids that the model would be given. Messages go through the chat template.

        With `add_special_tokens=True`, a string also gets the end token that its tokenizer puts after a whole text.
        """
        checks.known_names(unknown, ["add_special_tokens", "parse_special_tokens", "template_args", "tools"])
        for name, flag in (("add_special_tokens", add_special_tokens), ("parse_special_tokens", parse_special_tokens)):
            if flag is not None:
                checks.boolean(name, flag)
        variables = None if template_args is None else checks.variables("template_args", template_args)
        checked = self._encoder.check(
            with_paths(prompt), () if tools is None else check_tools("tools", tools), variables
        )
        ids = self._encoder.encode(checked, add_special_tokens, parse_special_tokens)
        return ids + self._encoder.codec.closing_ids if add_special_tokens and isinstance(checked, str) else ids

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        """Returns the text of a whole sequence."""
        ids = checks.token_ids("token_ids", token_ids, self._encoder.vocab_size)
        return self._encoder.codec.decode(ids, skip_special_tokens)


def codec_of(tokenizer: Tokenizer) -> Codec:
    """Returns the vocabulary and templates behind a Tokenizer or a Model."""
    return tokenizer._encoder.codec
