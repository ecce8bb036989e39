"""How a model's conversations become prompts: the one way from messages to text and token ids."""

import re
from dataclasses import replace
from functools import cached_property, partial
from weakref import WeakKeyDictionary, proxy

from tokenloom.chat.conversation import Conversation, Ending, Message
from tokenloom.chat.dialect import Dialect
from tokenloom.chat.fitting import Fitter
from tokenloom.chat.opening import with_opening
from tokenloom.chat.pictures import PictureWriter, render_with_pictures, written
from tokenloom.chat.prefill import render_open
from tokenloom.chat.quoting import Quoter, unquote
from tokenloom.chat.template import ChatTemplate
from tokenloom.errors import ArgumentError
from tokenloom.inputs import checks
from tokenloom.text.codec import Codec
from tokenloom.text.control_tokens import COMMON_MARKERS, THINKING, THINKING_MARKERS, looks_special
from tokenloom.text.long_text import PIECE, past_the_window

_TAG = re.compile(r"<[^\s<>'\"]{1,60}>|\[/?[A-Z_ ]{1,60}\]")
# Transformers takes these beside the variables, for itself.
_NOT_VARIABLES = ("chat_template", "max_length", "padding", "return_dict", "return_tensors", "tokenize", "truncation")
_INSTEAD = {"tools": "Give them as the option tools", "documents": "Put them in a message"}
_MANY_MESSAGES = 1024
_TOKEN_CHARACTERS = 8  # more than ordinary text has for a token
_MESSAGE_TOKENS = 32  # more than any template spends on a message


def _sure_to_be_shown(message: Message) -> list[str]:
    """Returns a message's texts, without the thinking that a template may drop."""
    content = message.content
    for _, closer in THINKING if message.role == "assistant" else ():
        content = content.rpartition(closer)[2]
    return [content, *(call.text for call in message.calls)]


class ChatFormat:
    """One of a model's chat templates, with the cached results of probing it and fitting conversations to it."""

    def __init__(self, source: str, codec: Codec) -> None:
        self._codec: Codec = proxy(codec)  # or the table of formats would keep it alive
        self.template = ChatTemplate(source, codec.special_tokens)
        self.dialect = Dialect(self.template)
        self._fitter = Fitter(self.dialect)

    @cached_property
    def _quoter(self) -> Quoter:
        """The quoter for this template. System and assistant messages may spell markers of thinking and calls only."""
        codec, turns = self._codec, self.dialect.turns
        barred = {
            token
            for id, token in codec.control_tokens.items()
            if id in codec.special_ids or looks_special(token) or (token in turns and token not in THINKING_MARKERS)
        }
        markers = {*COMMON_MARKERS, *_TAG.findall(self.template.source), *codec.control_tokens.values()} - barred
        allowed = [marker for marker in markers if not any(token.startswith(marker) for token in barred)]
        return Quoter(codec.control_tokens.values(), sorted(allowed))

    def text(
        self, conversation: Conversation, parse_special_tokens: bool = False, writer: PictureWriter | None = None
    ) -> tuple[str, set[int]]:
        """Returns the prompt, and the positions at which the conversation's own text could start a control token."""
        for name, value in conversation.variables.items():
            if name in _NOT_VARIABLES and not self.template.mentions(name):
                raise ArgumentError(
                    f"<opt:template_args> holds the template's variables, and {name!r} is not one of them"
                )
            if name in _INSTEAD and value and not self.template.mentions(name):
                raise ArgumentError(
                    f"The chat template would leave out the {name} in <opt:template_args>. {_INSTEAD[name]}"
                )
        if not self.template.mentions("function_call") and any(
            each.fields.get("function_call") for each in conversation.messages
        ):
            raise ArgumentError(
                "A message has a function_call, which the chat template leaves out. Give it in tool_calls"
            )
        if self._codec.opening:
            conversation = with_opening(conversation, self._codec.opening)
        quoter = Quoter(None) if parse_special_tokens else self._quoter
        marked, source = quoter.quote(conversation, self._codec.special_tokens), self.template.source
        render = partial(self._render, writer)
        text = render_open(marked, render, source) if marked.is_open else render(marked)
        text, quoted = unquote(written(text, conversation.pictures, writer) if writer else text)
        return checks.text("the prompt", text), quoted

    def encode(
        self,
        conversation: Conversation,
        vocab_size: int,
        add_bos: bool,
        parse_special_tokens: bool,
        limit: int | None,
        writer: PictureWriter | None = None,
    ) -> list[int]:
        """Returns a conversation's token ids. Far past `limit` tokens, it is refused."""
        if limit is not None:
            self._refuse_early(conversation, vocab_size, limit)
        text, quoted = self.text(conversation, parse_special_tokens, writer)
        return self._codec.encode(
            text, vocab_size, add_bos=add_bos, quoted=None if parse_special_tokens else quoted, limit=limit
        )

    def _refuse_early(self, conversation: Conversation, vocab_size: int, limit: int) -> None:
        """Encodes parts of a conversation that looks too long, so that refusing it costs in proportion to `limit`."""
        messages = conversation.messages
        texts = [text for message in messages for text in _sure_to_be_shown(message)]
        if sum(map(len, texts)) > max(PIECE, _TOKEN_CHARACTERS * limit):
            self._codec.encode("".join(texts), vocab_size=self._codec.size, add_bos=False, limit=limit)
        if len(messages) > max(_MANY_MESSAGES, limit // _MESSAGE_TOKENS):
            # Some templates take time that grows with the square of the messages.
            half = tuple(replace(message, reasoning=None, pictures=()) for message in messages[: len(messages) // 2])
            start = replace(conversation, messages=half, ending=Ending.NEW_TURN)
            if (tokens := len(self.encode(start, vocab_size, False, True, limit))) > limit:
                raise past_the_window(f"at least {tokens}", limit)

    def _render(self, writer: PictureWriter | None, conversation: Conversation) -> str:
        fitted = self._fitter.fit(conversation)
        return render_with_pictures(self.dialect, fitted, writer.marker) if writer else self.dialect.render(fitted)


_formats: WeakKeyDictionary[Codec, dict[str, ChatFormat]] = WeakKeyDictionary()


def chat_format(codec: Codec, with_tools: bool = False, template: str | None = None) -> ChatFormat:
    if (source := template or (codec.tool_template if with_tools else codec.template)) is None:
        raise ArgumentError("This model has no chat template. Send a string, or load it with <opt:chat_template>")
    formats = _formats.setdefault(codec, {})
    return formats.get(source) or formats.setdefault(source, ChatFormat(source, codec))
