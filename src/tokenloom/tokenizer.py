"""A model's tokenizer on its own."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from tokenloom import checks
from tokenloom.options import Prompt
from tokenloom.text.codec import Codec
from tokenloom.text.messages import has_calls
from tokenloom.tools import Tool, check_tools


class Tokenizer:
    """Turns prompts into token ids and back. Get one from `load_tokenizer`; a Model is one too."""

    def __init__(self, codec: Codec, vocab_size: int) -> None:
        self._codec = codec
        self._vocab_size = vocab_size

    def encode(
        self,
        prompt: Prompt,
        *,
        add_special_tokens: bool | None = None,
        template_args: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        **unknown: NoReturn,
    ) -> list[int]:
        """The ids that the model would be given. Messages go through the chat template."""
        checks.known_names(unknown, ["add_special_tokens", "template_args", "tools"])
        if add_special_tokens is not None:
            checks.boolean("add_special_tokens", add_special_tokens)
        variables = None if template_args is None else checks.variables("template_args", template_args)
        offered = () if tools is None else check_tools("tools", tools)
        return self._encode(prompt, add_special_tokens, variables, offered, None)

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        """The text of a whole sequence."""
        return self._codec.decode(checks.token_ids("token_ids", token_ids, self._vocab_size), skip_special_tokens)

    def _encode(
        self,
        prompt: object,
        add_special_tokens: bool | None,
        template_args: Mapping[str, Any] | None,
        tools: Sequence[Tool],
        max_characters: int | None,
    ) -> list[int]:
        if tools or has_calls(prompt):
            from tokenloom.replies.prompt import fit_prompt

            prompt, template_args = fit_prompt(self._codec, prompt, tools, template_args)
        return self._codec.encode(prompt, add_special_tokens, template_args, self._vocab_size, max_characters)
