"""/v1/responses, without stored state."""

from collections.abc import Iterable, Iterator
from typing import Any

from tokenloom.api.openai.bodies import read_response
from tokenloom.api.openai.errors import ApiError
from tokenloom.api.openai.fields import Fields
from tokenloom.api.openai.logprobs import chat_entries
from tokenloom.results import Piece, Token
from tokenloom.server.reply import Reply, cut_by
from tokenloom.server.response_items import Call, Event, Item, Message, Thinking
from tokenloom.server.service import Service
from tokenloom.server.wire import event

_ECHOED: dict[str, Any] = {
    **dict.fromkeys(("instructions", "max_output_tokens", "metadata", "reasoning", "temperature", "text", "top_p")),
    **{"parallel_tool_calls": True, "tool_choice": "auto", "tools": (), "truncation": "disabled", "store": False},
}


class ResponseReply(Reply):
    """Built from pieces whether it is streamed or not, since only they say which tokens were thinking."""

    id_prefix = "resp_"

    def __init__(self, service: Service, fields: Fields) -> None:
        super().__init__(service, fields)
        prompts, self.options = read_response(fields)
        fields.finish()
        self.prepare(prompts, streamed=True)
        self._echoed = {name: usual if (own := fields.get(name)) is None else own for name, usual in _ECHOED.items()}
        self._items: list[Item] = []
        self._calls: dict[int, Call] = {}
        self._unlisted: list[Token] = []  # tokens whose text is still held back
        self._events = self._tokens = self._thinking_tokens = 0

    def opening(self) -> str:
        response = {"response": self._response("in_progress")}
        return self._encode([("created", response), ("in_progress", response)])

    def add(self, index: int, piece: Piece) -> str:
        return self._encode(list(self._take(piece)))

    def closing(self) -> str:
        response = self.whole()
        return self._encode([(response["status"], {"response": response})])

    def failure(self, error: ApiError) -> str:
        response = self._response("failed") | {"error": {"code": "server_error", "message": str(error)}}
        return self._encode([("failed", {"response": response})])

    def whole(self) -> dict[str, Any]:
        usage, status = self.usage(), self._status()
        counts = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self._thinking_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        details = {"reason": "max_output_tokens"} if status == "incomplete" else None
        ending = {"incomplete_details": details, **cut_by(self.completions()[0])}
        return self._response(status) | ending | {"usage": counts, "timings": self.timings()}

    def _status(self) -> str:
        return "incomplete" if self.completions()[0].finish_reason == "length" else "completed"

    def _response(self, status: str) -> dict[str, Any]:
        return {
            **{"id": self.id, "object": "response", "created_at": self.created, "model": self.service.name},
            **{"status": status, "error": None, "incomplete_details": None, "usage": None},
            **self._echoed,
            "output": [item.as_json() for item in self._items],
        }

    def _encode(self, events: Iterable[Event]) -> str:
        encoded = []
        for name, fields in events if self.stream else ():
            data = {"type": f"response.{name}", "sequence_number": self._events, **fields}
            encoded.append(f"event: response.{name}\n{event(data)}")
            self._events += 1
        return "".join(encoded)

    def _take(self, piece: Piece) -> Iterator[Event]:
        self._tokens += len(piece.token_ids)
        self._unlisted += piece.tokens or ()
        if piece.reasoning:
            if not self._in(Thinking):
                yield from self._begin(Thinking(len(self._items)))
            yield self._items[-1].add(piece.reasoning)
            self._thinking_tokens, self._unlisted = self._tokens, []
        if piece.text or (piece.completion and not (self._items or piece.tool_calls)):
            yield from self._say(piece.text)
        elif piece.completion and self._in(Message) and not piece.tool_calls:  # the tokens of a stop string
            yield from self._say("")
        for call in piece.tool_calls:
            if call.index not in self._calls:
                self._calls[call.index] = Call(len(self._items), call.id or "", call.name or "")
                yield from self._begin(self._calls[call.index])
            if call.arguments:
                yield self._calls[call.index].add(call.arguments)
            self._unlisted = []
        if piece.completion:
            yield from self._items[-1].close(self._status())

    def _say(self, text: str) -> Iterator[Event]:
        if not self._in(Message):
            yield from self._begin(Message(len(self._items)))
        message, listed, self._unlisted = self._items[-1], chat_entries(self._unlisted), []
        assert isinstance(message, Message)
        message.logprobs += listed
        if text:
            yield message.add(text, logprobs=listed)

    def _in(self, kind: type[Item]) -> bool:
        return bool(self._items) and isinstance(self._items[-1], kind)

    def _begin(self, item: Item) -> Iterator[Event]:
        if self._items:
            yield from self._items[-1].close("completed")
        self._items.append(item)
        yield from item.open()
