"""Checks a prompt as the caller gave it (a string, token ids or messages), and encodes it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from tokenloom.chat.conversation import Conversation, is_chat, read_conversation
from tokenloom.chat.tools import Tool
from tokenloom.engine.insets import Inset
from tokenloom.errors import ArgumentError
from tokenloom.inputs import checks
from tokenloom.pipeline.pictures import PromptPictures, Vision
from tokenloom.text.codec import Codec

CheckedPrompt: TypeAlias = str | list[int] | Conversation


class FilledText(str):
    """A string prompt with data in it. By default, a special token's spelling that starts in `data` is text."""

    data: "Spans"


@dataclass(frozen=True)
class Spans:
    spans: list[range]

    def __contains__(self, position: object) -> bool:
        return any(position in span for span in self.spans)


@dataclass(frozen=True)
class PromptEncoder:
    """A tokenizer and its chat template, for a model with `vocab_size` tokens."""

    codec: Codec
    vocab_size: int
    vision: Vision | None = None

    def check(
        self, prompt: object, tools: Sequence[Tool] = (), template_args: Mapping[str, Any] | None = None
    ) -> CheckedPrompt:
        if is_chat(prompt):
            return read_conversation(prompt, tools, template_args)
        if tools or template_args:
            raise ArgumentError(f"<opt:{'tools' if tools else 'template_args'}> needs a list of messages as the prompt")
        if isinstance(prompt, str):
            return checks.text("the prompt", prompt)
        if not isinstance(prompt, list | tuple | range) and not hasattr(prompt, "tolist"):
            checks.refuse("the prompt", prompt, "a string, a list of token ids or a list of messages")
        return checks.token_ids("the prompt", prompt, self.vocab_size)

    def encode(
        self, prompt: CheckedPrompt, add_special: bool | None, parse_special: bool | None, limit: int | None = None
    ) -> list[int]:
        return self.encode_with_insets(prompt, add_special, parse_special, limit)[0]

    def pictures_of(self, conversation: Conversation, limit: int | None) -> PromptPictures | None:
        if not conversation.pictures:
            return None
        if not self.vision:
            raise ArgumentError(
                "Pictures need a model that is loaded on the native or the torch back end",
                code="no_pictures",
            )
        return PromptPictures(self.vision, self.codec, limit)

    def encode_with_insets(
        self, prompt: CheckedPrompt, add_special: bool | None, parse_special: bool | None, limit: int | None
    ) -> tuple[list[int], list[Inset]]:
        """Returns a prompt's ids, or refuses it if there would be far more than `limit`.

        By default a string gets BOS and may spell special tokens, and a conversation has neither.
        """
        if isinstance(prompt, Conversation):
            from tokenloom.chat.format import chat_format

            pictures, format = self.pictures_of(prompt, limit), chat_format(self.codec, prompt.has_tools)
            ids = format.encode(prompt, self.vocab_size, bool(add_special), bool(parse_special), limit, pictures)
            return ids, pictures.insets(ids) if pictures else []
        if isinstance(prompt, str):
            data = prompt.data if isinstance(prompt, FilledText) and parse_special is None else None
            quoted, add_bos = range(len(prompt)) if parse_special is False else data, add_special is not False
            return self.codec.encode(prompt, self.vocab_size, add_bos=add_bos, quoted=quoted, limit=limit), []
        if add_special:
            raise ArgumentError("<opt:add_special_tokens> needs a text prompt: token ids are used as they are")
        return prompt, []
