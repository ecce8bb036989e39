"""Splits a reply into thinking, text and tool calls as its tokens arrive."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from tokenloom.chat.call_text import call_id
from tokenloom.chat.replies.conventions.base import Convention
from tokenloom.chat.replies.scanner import CopyText, Parser, ReplyBuffer, Scanner
from tokenloom.chat.replies.thinking import ThinkingSection
from tokenloom.chat.tools import Tool
from tokenloom.inputs.strict_json import json_or_none
from tokenloom.results import Completion, Piece, ToolCall, ToolCallDelta
from tokenloom.text.codec import Codec
from tokenloom.text.detokenizer import Detokenizer


class Prefill(NamedTuple):
    """The content of a message that the reply continues: the answer's text, and after that the start of a call."""

    text: str = ""
    call: str = ""


def _stops_anywhere(codec: Codec, stops: Sequence[str], markers: Sequence[str]) -> list[str]:
    """Returns the stop strings that count in thinking and calls too: those with a special token, but for markers."""
    joined = "".join(stops).encode()
    special = [data for id in (codec.special_ids if stops else ()) if (data := codec.bytes[id]) and data in joined]
    return [stop for stop in stops if stop.strip() not in markers and any(data in stop.encode() for data in special)]


def _with_tokens(codec: Codec, markers: Sequence[str]) -> tuple[str, ...]:
    """Adds the control tokens that are parts of the markers, as in DeepSeek's DSML, or that end in whitespace too."""
    joined = "\0".join(markers)
    return *markers, *(token for token in codec.control_tokens.values() if token.strip() and token.strip() in joined)


class ReplyReader:
    """A Detokenizer that returns only the answer's text, and collects thinking and calls. `origin` seeds call ids."""

    def __init__(
        self,
        codec: Codec,
        thinking: ThinkingSection | None,
        convention: Convention | None,
        tools: Sequence[Tool],
        copy_text: CopyText,
        prefill: Prefill,
        stops: Sequence[str],
        origin: object,
    ) -> None:
        self.markers = _with_tokens(codec, convention.markers) if convention else ()
        self.markers += (thinking.opener, thinking.closer) if thinking else ()
        self.ends = convention.ends if convention else ()
        self._buffer = ReplyBuffer(prefill.call)
        self._scan = Scanner({tool.name: tool.schema for tool in tools}, self._buffer)
        self._scan.said, self._scan.given = prefill.text, len(prefill.call)
        self._parser = _read(self._scan, thinking, convention, copy_text)
        anywhere = _stops_anywhere(codec, stops, self.markers)
        self._stops = [stop for stop in stops if stop not in anywhere]  # these count only in the answer's text
        self._characters, self._answer = Detokenizer(anywhere), Detokenizer(self._stops)
        self._origin = origin
        self._may_stop = True
        self._thoughts: list[str] = []
        self._thoughts_taken = 0
        self._calls: list[tuple[str, str, list[str]]] = []
        self._calls_taken = self._arguments_taken = 0  # by pieces. The latter counts parts of the last call taken

    @property
    def closer(self) -> str:
        """While the reply is in its thinking, the text that would end that."""
        if not self._buffer.text:
            next(self._parser, None)  # the prompt may have opened it
        return self._scan.closer

    def feed(self, data: bytes, *, may_stop: bool = True, hidden: bool = False) -> tuple[str, str | None]:
        self._may_stop = may_stop
        characters, stop = self._characters.feed(data, may_stop=may_stop, hidden=hidden)
        if stop is None:
            return self._advance(characters)
        text, earlier = self._finish(characters, cut=False)
        return text, earlier or stop

    def flush(self, *, cut: bool = False) -> str:
        """Ends the reply, and returns the text held back. `cut` says that a limit ended it, and not the model."""
        return self._finish(self._characters.flush(), cut)[0]

    def _finish(self, characters: str, cut: bool) -> tuple[str, str | None]:
        self._buffer.ended, self._buffer.cut = True, cut
        text, stop = self._advance(characters)
        return text if stop else text + self._answer.flush(), stop

    def add_to_piece(self, piece: Piece) -> Piece:
        """Returns the piece with the thinking and the calls' deltas that came since the last piece."""
        thoughts, self._thoughts_taken = self._thoughts[self._thoughts_taken :], len(self._thoughts)
        return replace(piece, reasoning="".join(thoughts), tool_calls=self._take_deltas())

    def _take_deltas(self) -> list[ToolCallDelta]:
        """Returns one delta for each call that has begun or grown since the last piece."""
        deltas = []
        for index in range(max(self._calls_taken - 1, 0), len(self._calls)):
            id, name, parts = self._calls[index]
            if index == self._calls_taken:
                deltas.append(ToolCallDelta(index, id, name, "".join(parts)))
            elif more := parts[self._arguments_taken :]:
                deltas.append(ToolCallDelta(index, None, None, "".join(more)))
            self._calls_taken, self._arguments_taken = index + 1, len(parts)
        return deltas

    def add_to_completion(self, completion: Completion) -> Completion:
        """Adds thinking and calls to a completion. Its finish reason is "tool_calls" only if all arguments parse."""
        calls = [ToolCall(id, name, "".join(arguments)) for id, name, arguments in self._calls]
        reason = completion.finish_reason
        if calls and reason == "stop":
            reason = "tool_calls" if all(json_or_none(call.arguments) is not None for call in calls) else "length"
        return replace(completion, finish_reason=reason, reasoning="".join(self._thoughts), tool_calls=calls)

    def _advance(self, characters: str) -> tuple[str, str | None]:
        self._buffer.append(characters)
        next(self._parser, None)
        found, self._scan.found = self._scan.found, []
        shown = ""
        for kind, text in found:
            if kind == "text":
                more, stop = self._answer.feed(text.encode(), may_stop=self._may_stop)
                shown += more
                if stop is not None:
                    return shown, stop
            elif kind == "reasoning":
                self._thoughts.append(text)
            elif kind == "arguments":
                self._calls[-1][2].append(text)
            else:
                self._calls.append((call_id(self._origin, len(self._calls)), text, []))
                shown, self._answer = shown + self._answer.flush(), Detokenizer(self._stops)
        return shown, None


def _read(
    scan: Scanner, thinking: ThinkingSection | None, convention: Convention | None, copy_text: CopyText
) -> Parser[None]:
    if thinking:
        yield from thinking.read(scan, copy_text)
    yield from convention.read_answer(scan, copy_text) if convention else scan.copy_rest()
