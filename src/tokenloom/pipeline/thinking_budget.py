"""Closes a reply's thinking once it has used its tokens."""

import codecs

from tokenloom.chat.replies.reader import ReplyReader
from tokenloom.text.codec import Codec


class ThinkingBudget:
    """Follows a reply's tokens. `imposed` is the one that must come next, while the thinking is being closed."""

    def __init__(self, tokens: int, reader: ReplyReader, codec: Codec, vocab_size: int) -> None:
        self._left = tokens
        self._reader, self._codec, self._vocab_size = reader, codec, vocab_size
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._closing = b""
        self._look_ahead()

    def take(self, token: int) -> None:
        """Call it after the reader has had the token."""
        data = self._codec.bytes[token]
        self._left -= self._thinking
        self._characters.decode(data)
        self._closing = self._closing[len(data) :] if self._closing.startswith(data) else b""  # a grammar comes first
        self._look_ahead()

    def _look_ahead(self) -> None:
        closer, is_whole = self._reader.closer, not self._characters.getstate()[0]
        self._thinking = bool(closer)
        if self._left <= 0 and is_whole and not self._closing:
            self._closing = closer.encode()
        rest = self._closing.decode(errors="ignore")
        self.imposed = self._codec.encode_continuation(rest, self._vocab_size)[0] if rest else None
