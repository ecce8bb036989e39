"""Turns new tokens into text that is safe to show."""

import codecs
from collections.abc import Iterable, Sequence

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class _StopFinder:
    """Searches a growing text for stop strings, and keeps only the ending that may be the start of one.

    Each character has a place: where the shown text would be cut if a stop string began there, or None if none may.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._text = ""
        self.places: list[int | None] = []

    def add(self, text: str, places: Iterable[int | None]) -> list[tuple[int, int, str]]:
        """Appends text, and returns the place, length and text of each stop string that ends in it."""
        seen, text, found = len(self._text), self._text + text, []
        self.places += places
        for stop in self._stops:
            at = max(-1, seen - len(stop))
            while (at := text.find(stop, at + 1)) >= 0:
                if (place := self.places[at]) is not None:
                    found.append((place, len(stop), stop))
                    break
        open_starts = (
            at
            for at, place in enumerate(self.places)
            if place is not None and any(len(text) - at < len(s) and s.startswith(text[at:]) for s in self._stops)
        )
        start = next(open_starts, len(text))
        self._text, self.places = text[start:], self.places[start:]
        return found


class Detokenizer:
    """Holds back an unfinished character, and text that may turn out to be the start of a stop string.

    A stop string is looked for in the shown text, and also in the text with hidden special tokens spelt out, where it
    may begin at such a token but not inside it.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self._decoder = _Utf8Decoder("replace")
        self._finders = (_StopFinder(stops), _StopFinder(stops)) if stops else None
        self._held = ""
        self._given = 0  # characters that came before those held

    def feed(self, data: bytes, *, may_stop: bool = True, hidden: bool = False) -> tuple[str, str | None]:
        """Returns the text to show now, and the stop string that ends it, if one does. The earliest to start wins.

        `hidden` says that the data spells a special token that is not to be shown.
        """
        text = "" if hidden else self._decoder.decode(data)
        if not self._finders:
            return text, None
        shown, spelt = self._finders
        end = self._given + len(self._held)
        self._held += text
        if hidden:
            spelling = data.decode(errors="replace")
            found = spelt.add(spelling, (None if at else end for at in range(len(spelling))))
        else:
            places = range(end, end + len(text))
            found = shown.add(text, places) + spelt.add(text, places)
        if found and may_stop:
            place, _, stop = min(found)
            return self.flush() if hidden and place == end else self._give(place), stop
        starts = [place for place in shown.places[:1] + spelt.places[:1] if place is not None]
        return self._give(min(starts, default=end + len(text))), None

    def flush(self) -> str:
        """Returns the text held back. A character that the text ends in the middle of becomes U+FFFD."""
        return self._held + self._decoder.decode(b"", final=True)

    def _give(self, place: int) -> str:
        count, self._given = place - self._given, place
        text, self._held = self._held[:count], self._held[count:]
        return text
