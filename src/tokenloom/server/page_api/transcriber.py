"""Turns a reply's tokens into its text and thinking, from its first token on, however many requests drew them."""

from collections.abc import Sequence
from typing import NamedTuple

from tokenloom.chat.replies.reader import ReplyReader
from tokenloom.options import ResolvedOptions
from tokenloom.results import Completion, Piece
from tokenloom.text.codec import Codec
from tokenloom.text.detokenizer import Detokenizer


class Transcribed(NamedTuple):
    text: str
    thinking: str
    in_thinking: bool  # whether the tokens were part of the thinking, its markers included


class Transcriber:
    """Reads the reply to `prompt` as a job with these `options` does. `end_ids` end it, besides the model's own."""

    def __init__(self, codec: Codec, options: ResolvedOptions, prompt: Sequence[int]) -> None:
        self._codec, self._hidden = codec, codec.special_ids
        self._reader: ReplyReader | None = None
        self.end_ids: list[int] = []
        if options.split_reasoning:
            from tokenloom.pipeline.reply_plan import plan_reply

            self._reader = reader = plan_reply(codec, options, True, prompt)[0](options.seed)
            self._hidden = self._hidden.difference(map(codec.token_to_id, reader.markers))
            self.end_ids = [id for id in map(codec.token_to_id, reader.ends) if id is not None]
        self._detokenizer = self._reader or Detokenizer(options.stop)

    def read(self, ids: Sequence[int], done: Completion | None = None) -> Transcribed:
        """Takes the next tokens, without an end token. Once the reply is `done`, what was held back comes too."""
        reader, detokenizer = self._reader, self._detokenizer
        was_thinking = bool(reader and reader.closer)
        fed = [detokenizer.feed(self._codec.bytes[id], hidden=id in self._hidden) for id in ids]
        text = "".join(shown for shown, _ in fed)
        if done and not any(stop for _, stop in fed):
            text += reader.flush(cut=done.cut_by is not None) if reader else detokenizer.flush()
        if not reader:
            return Transcribed(text, "", False)
        thinking = reader.add_to_piece(Piece(text, [], None, None)).reasoning
        return Transcribed(text, thinking, was_thinking or bool(thinking or reader.closer))
