"""Takes a reply apart as it is written."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tokenloom.chat.ids import call_id
from tokenloom.chat.json_text import parse_json
from tokenloom.chat.replies.conventions.base import Convention
from tokenloom.chat.replies.scanner import Feed, Kind, Reading, Scanner
from tokenloom.chat.replies.stray_calls import StrayCalls
from tokenloom.chat.replies.thinking import Thinking
from tokenloom.chat.tools import Tool
from tokenloom.results import Completion, Piece, ToolCall, ToolCallDelta
from tokenloom.text.detokenizer import Detokenizer


class Stops(NamedTuple):
    """Stop strings that count only in the answer's text, and those that count wherever the model writes them."""

    in_text: Sequence[str]
    anywhere: Sequence[str]


class Start(NamedTuple):
    """What a continued message holds: the text of its answer, and after that the start of a call."""

    text: str = ""
    call: str = ""


class ReplyReader:
    """Stands in for a Detokenizer, and gives only the answer's text. Call ids follow from `origin`."""

    def __init__(
        self,
        thinking: Thinking | None,
        convention: Convention | None,
        tools: Sequence[Tool],
        strays: StrayCalls | None,
        start: Start,
        stops: Stops,
        origin: object,
    ) -> None:
        self.markers = (
            *((thinking.opener, thinking.closer) if thinking else ()),
            *(convention.markers if convention else ()),
        )
        self.ends = convention.ends if convention else ()
        self._feed = Feed(start.call)
        self._scan = Scanner({tool.name: tool.schema for tool in tools}, self._feed)
        self._scan.said, self._scan.given = start.text, len(start.call)
        self._parser = _read(self._scan, thinking, convention, strays)
        self._characters, self._answer = Detokenizer(stops.anywhere), Detokenizer(stops.in_text)
        self._stops, self._origin = stops.in_text, origin
        self._may_stop = True
        self._thoughts: list[str] = []
        self._thoughts_taken = 0
        self._calls: list[tuple[str, str, list[str]]] = []
        self._deltas: list[ToolCallDelta] = []

    def feed(self, data: bytes, *, may_stop: bool = True, hidden: bool = False) -> tuple[str, str | None]:
        self._may_stop = may_stop
        characters, stop = self._characters.feed(data, may_stop=may_stop, hidden=hidden)
        if stop is None:
            return self._advance(characters)
        text, earlier = self._finish(characters, cut=False)
        return text, earlier or stop

    def flush(self, *, cut: bool = False) -> str:
        """`cut` says that a limit ended the reply, and not the model."""
        return self._finish(self._characters.flush(), cut)[0]

    def _finish(self, characters: str, cut: bool) -> tuple[str, str | None]:
        self._feed.ended, self._feed.cut = True, cut
        text, stop = self._advance(characters)
        return text if stop else text + self._answer.flush(), stop

    def add_news(self, piece: Piece) -> Piece:
        """With the thinking and the calls since the last piece."""
        thoughts, self._thoughts_taken = self._thoughts[self._thoughts_taken :], len(self._thoughts)
        deltas, self._deltas = self._deltas, []
        return replace(piece, reasoning="".join(thoughts), tool_calls=deltas)

    def add_to(self, completion: Completion) -> Completion:
        """The finish reason "tool_calls" promises that every call's arguments parse."""
        calls = [ToolCall(id, name, "".join(arguments)) for id, name, arguments in self._calls]
        reason = completion.finish_reason
        if calls and reason == "stop":
            reason = "tool_calls" if all(parse_json(call.arguments) is not None for call in calls) else "length"
        return replace(completion, finish_reason=reason, reasoning="".join(self._thoughts), tool_calls=calls)

    def _advance(self, characters: str) -> tuple[str, str | None]:
        self._feed.text += characters
        next(self._parser, None)
        found, self._scan.found = self._scan.found, []
        shown = ""
        for kind, text in found:
            more, stop = self._record(kind, text)
            shown += more
            if stop is not None:
                return shown, stop
        return shown, None

    def _record(self, kind: Kind, text: str) -> tuple[str, str | None]:
        if kind == "text":
            return self._answer.feed(text.encode(), may_stop=self._may_stop)
        if kind == "reasoning":
            self._thoughts.append(text)
        elif kind == "arguments":
            self._add_arguments(text)
        else:
            id = call_id(self._origin, len(self._calls))
            self._deltas.append(ToolCallDelta(len(self._calls), id, text, ""))
            self._calls.append((id, text, []))
            held, self._answer = self._answer.flush(), Detokenizer(self._stops)
            return held, None
        return "", None

    def _add_arguments(self, text: str) -> None:
        """A piece has one delta for each call that it adds to."""
        self._calls[-1][2].append(text)
        last = self._deltas.pop() if self._deltas else ToolCallDelta(len(self._calls) - 1, None, None, "")
        self._deltas.append(ToolCallDelta(last.index, last.id, last.name, last.arguments + text))


def _read(
    scan: Scanner, thinking: Thinking | None, convention: Convention | None, strays: StrayCalls | None
) -> Reading[None]:
    if thinking:
        yield from thinking.read(scan, strays)
    yield from convention.read_answer(scan, strays) if convention else scan.copy_rest()
