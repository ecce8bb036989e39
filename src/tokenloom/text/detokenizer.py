"""Turns new tokens into text that is safe to show."""

import codecs
from collections.abc import Sequence

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    """Holds back an unfinished character, and text that may turn out to be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._decoder = _Utf8Decoder("replace")
        self._held = ""

    def feed(self, data: bytes, *, may_stop: bool = True) -> tuple[str, str | None]:
        """The text to show now, and the stop string that ends it, if one does. The earliest to start wins."""
        text = self._held + self._decoder.decode(data)
        if not self._stops:
            return text, None
        if may_stop:
            found = [
                (text.find(stop, max(0, len(self._held) - len(stop) + 1)), len(stop), stop) for stop in self._stops
            ]
            if matches := [match for match in found if match[0] >= 0]:
                start, _, stop = min(matches)
                return text[:start], stop
        start = next(
            (
                i
                for i in range(len(text))
                if any(len(text) - i < len(s) and s.startswith(text[i:]) for s in self._stops)
            ),
            len(text),
        )
        self._held = text[start:]
        return text[:start], None

    def flush(self) -> str:
        """What was held back. A character that the text ends in the middle of becomes U+FFFD."""
        return self._held + self._decoder.decode(b"", final=True)
