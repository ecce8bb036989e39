"""A model's tokenizer on its own."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, TypeAlias

from tokenloom import checks
from tokenloom.chat.conversation import Conversation, is_chat, read_conversation
from tokenloom.errors import ArgumentError
from tokenloom.options import Prompt
from tokenloom.text.codec import Codec
from tokenloom.tools import Tool, check_tools

ReadPrompt: TypeAlias = str | list[int] | Conversation  # a prompt that has been checked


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
        parse_special_tokens: bool | None = None,
        template_args: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        **unknown: NoReturn,
    ) -> list[int]:
        """The ids that the model would be given. Messages go through the chat template.

        With `add_special_tokens=True`, a string also gets the end token that its tokenizer puts after a whole text.
        """
        checks.known_names(unknown, ["add_special_tokens", "parse_special_tokens", "template_args", "tools"])
        for name, flag in (("add_special_tokens", add_special_tokens), ("parse_special_tokens", parse_special_tokens)):
            if flag is not None:
                checks.boolean(name, flag)
        variables = None if template_args is None else checks.variables("template_args", template_args)
        read = self._read(prompt, () if tools is None else check_tools("tools", tools), variables)
        ids = self._encode(read, add_special_tokens, parse_special_tokens, None)
        return ids + self._codec.closing_ids if add_special_tokens and isinstance(read, str) else ids

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        """The text of a whole sequence."""
        return self._codec.decode(checks.token_ids("token_ids", token_ids, self._vocab_size), skip_special_tokens)

    def _read(self, prompt: object, tools: Sequence[Tool], template_args: Mapping[str, Any] | None) -> ReadPrompt:
        if is_chat(prompt):
            return read_conversation(prompt, tools, template_args)
        if tools or template_args:
            raise ArgumentError(f"{'tools' if tools else 'template_args'} needs a list of messages as the prompt")
        if isinstance(prompt, str):
            return checks.text("the prompt", prompt)
        if not isinstance(prompt, list | tuple | range) and not hasattr(prompt, "tolist"):
            checks.refuse("the prompt", prompt, "a string, a list of token ids or a list of messages")
        return checks.token_ids("the prompt", prompt, self._vocab_size)

    def _encode(
        self, prompt: ReadPrompt, add_special_tokens: bool | None, parse_special_tokens: bool | None, limit: int | None
    ) -> list[int]:
        """A string gets BOS and may spell special tokens. A conversation has neither, unless the caller says so."""
        if isinstance(prompt, Conversation):
            from tokenloom.chat.format import chat_format

            return chat_format(self._codec, prompt.has_tools).encode(
                prompt, self._vocab_size, bool(add_special_tokens), bool(parse_special_tokens), limit
            )
        if isinstance(prompt, str):
            quoted = range(len(prompt)) if parse_special_tokens is False else None
            add_bos = add_special_tokens is not False
            return self._codec.encode(prompt, self._vocab_size, add_bos=add_bos, quoted=quoted, limit=limit)
        if add_special_tokens:
            raise ArgumentError("add_special_tokens needs a text prompt: token ids are used as they are")
        return prompt
