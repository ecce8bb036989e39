"""/v1/messages: a reply as content blocks, and the events that build them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from tokenloom.api.anthropic.errors import error_body
from tokenloom.api.anthropic.request import read_request
from tokenloom.api.anthropic.signatures import sign
from tokenloom.api.errors import ApiError
from tokenloom.api.fields import Fields
from tokenloom.api.interface import Reply, ServedModel, sse_event
from tokenloom.api.tool_objects import arguments_of
from tokenloom.results import Piece, ToolCall

Event: TypeAlias = dict[str, Any]

_PING = {"type": "ping"}
_DELTAS = {  # the type of a block's deltas, and their field
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "tool_use": ("input_json_delta", "partial_json"),
}


@dataclass
class _Block:
    index: int
    kind: str
    hidden: bool = False  # thinking that only its signature carries
    id: str = ""
    name: str = ""
    parts: list[str] = field(default_factory=list)

    def start(self) -> Event:
        content = self.as_json() | ({"signature": ""} if self.kind == "thinking" else {})
        return {"type": "content_block_start", "index": self.index, "content_block": content}

    def add(self, text: str) -> Iterator[Event]:
        self.parts.append(text)
        if text and not self.hidden:
            kind, name = _DELTAS[self.kind]
            yield self._delta({"type": kind, name: text})

    def stop(self) -> Iterator[Event]:
        if self.kind == "thinking":
            yield self._delta({"type": "signature_delta", "signature": self.as_json()["signature"]})
        yield {"type": "content_block_stop", "index": self.index}

    def as_json(self) -> dict[str, Any]:
        text = "".join(self.parts)
        if self.kind == "text":
            return {"type": "text", "text": text}
        if self.kind == "thinking":
            shown, omitted = ("", text) if self.hidden else (text, "")
            return {"type": "thinking", "thinking": shown, "signature": sign(omitted)}
        arguments = arguments_of(ToolCall(self.id, self.name, text))
        return {"type": "tool_use", "id": self.id, "name": self.name, "input": arguments or {}}

    def _delta(self, delta: dict[str, str]) -> Event:
        return {"type": "content_block_delta", "index": self.index, "delta": delta}


class MessageReply(Reply):
    """It is built from pieces even when it is not streamed, since only they give the order of text and calls."""

    id_prefix = "msg_"

    def __init__(self, served: ServedModel, fields: Fields) -> None:
        super().__init__(served, fields)
        messages, options, self._omits_thinking = read_request(fields, served.pipeline.codec)
        self.jobs = served.prepare(messages, options, streamed=True)
        self._stops = options.get("stop", ())
        self._blocks: list[_Block] = []
        self._calls: dict[int, _Block] = {}
        self._started = False
        self._tokens = self._thinking_tokens = 0

    def opening(self) -> str:
        return ""  # `message_start` waits, since it says how much of the prompt was cached

    def heartbeat(self) -> str:
        return self._encode([*self._start()] or [_PING])

    def add(self, index: int, piece: Piece) -> str:
        return self._encode([*self._start(), *self._take(piece)])

    def closing(self) -> str:
        ending = {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        return self._encode([ending, {"type": "message_stop"}])

    def failure(self, error: ApiError) -> str:
        return self._encode([error_body(error)])

    def whole(self) -> dict[str, Any]:
        return self._message() | self._ending()

    def _encode(self, events: Iterable[Event]) -> str:
        return "".join(f"event: {event['type']}\n{sse_event(event)}" for event in events) if self.stream else ""

    def _start(self) -> Iterator[Event]:
        if not self._started:
            self._started = True
            yield {"type": "message_start", "message": self._message()}
            yield _PING

    def _message(self) -> dict[str, Any]:
        return {
            **{"id": self.id, "type": "message", "role": "assistant", "model": self.served.name},
            "content": [block.as_json() for block in self._blocks],
            **{"stop_reason": None, "stop_sequence": None, "usage": self._usage()},
        }

    def _usage(self) -> dict[str, Any]:
        """Counts tokens as Anthropic does: `input_tokens` leaves out those that were read from the cache."""
        job = self.jobs[0]
        cached = job.cached_tokens or 0
        return {
            "input_tokens": job.prompt_tokens - cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached,
            "output_tokens": self._tokens,
            "output_tokens_details": {"thinking_tokens": self._thinking_tokens},
        }

    def _ending(self) -> dict[str, Any]:
        [completion], matched = self.completions(), None
        if completion.cut_by not in (None, "max_tokens"):
            reason = "model_context_window_exceeded"
        elif completion.finish_reason == "length" or None in map(arguments_of, completion.tool_calls):
            reason = "max_tokens"
        elif completion.tool_calls:
            reason = "tool_use"
        elif completion.stopped_by in self._stops:  # and not one of the checkpoint's own
            reason, matched = "stop_sequence", completion.stopped_by
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": matched}

    def _take(self, piece: Piece) -> Iterator[Event]:
        self._tokens += len(piece.token_ids)
        for call in piece.tool_calls:
            if call.index in self._calls:  # the rest of a call comes before any text in its piece
                yield from self._calls[call.index].add(call.arguments)
        if piece.reasoning:
            self._thinking_tokens = self._tokens
            yield from self._extend("thinking", piece.reasoning)
        if piece.text or (piece.completion and not (self._blocks or piece.tool_calls)):
            yield from self._extend("text", piece.text)
        for call in piece.tool_calls:
            if call.index not in self._calls:
                block = _Block(len(self._blocks), "tool_use", id=call.id or "", name=call.name or "")
                self._calls[call.index] = block
                yield from self._begin(block)
                yield from block.add(call.arguments)
        if piece.completion:
            yield from self._blocks[-1].stop()

    def _extend(self, kind: str, text: str) -> Iterator[Event]:
        if not self._blocks or self._blocks[-1].kind != kind:
            yield from self._begin(_Block(len(self._blocks), kind, kind == "thinking" and self._omits_thinking))
        yield from self._blocks[-1].add(text)

    def _begin(self, block: _Block) -> Iterator[Event]:
        if self._blocks:
            yield from self._blocks[-1].stop()
        self._blocks.append(block)
        yield block.start()
