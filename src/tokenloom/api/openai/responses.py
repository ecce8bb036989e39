"""/v1/responses."""

from collections.abc import Iterable, Iterator
from typing import Any

from tokenloom.api.errors import ApiError
from tokenloom.api.fields import Fields
from tokenloom.api.interface import SSE_COMMENT, Reply, ServedModel, sse_event, to_json
from tokenloom.api.openai.choices import cut_by
from tokenloom.api.openai.logprobs import chat_entries
from tokenloom.api.openai.response_history import History
from tokenloom.api.openai.response_input import read_response
from tokenloom.api.openai.response_items import (
    CustomCallItem,
    FunctionCallItem,
    MessageItem,
    OutputItem,
    ReasoningItem,
    ResponseEvent,
)
from tokenloom.api.openai.response_store import ResponseStores, StoredResponse
from tokenloom.api.openai.tools import callee_of, is_cut_short
from tokenloom.inputs import checks
from tokenloom.results import Piece, Token

_ECHOED: dict[str, Any] = {
    **dict.fromkeys(("instructions", "max_output_tokens", "metadata", "reasoning", "temperature", "text", "top_p")),
    **{"parallel_tool_calls": True, "tool_choice": "auto", "tools": (), "truncation": "disabled", "store": True},
    "previous_response_id": None,
}


class ResponseReply(Reply):
    """A response is built from pieces even when it is not streamed, since only they say which tokens were reasoning."""

    id_prefix = "resp_"

    def __init__(self, stores: ResponseStores, served: ServedModel, fields: Fields) -> None:
        super().__init__(served, fields)
        self._store = stores.of(served.tenant)
        history = History(fields, self._store)
        [messages], options = read_response(fields, served.pipeline.codec, history)
        is_stored = fields.get("store", checks.boolean) is not False
        fields.finish()
        self.jobs = served.prepare(messages, options, streamed=True)
        self._previous, self._input = history.previous, history.listed() if is_stored else None
        self._packs_thinking = "reasoning.encrypted_content" in (fields.get("include") or ())
        self._status = "in_progress"
        self._echoed = {name: usual if (own := fields.get(name)) is None else own for name, usual in _ECHOED.items()}
        self._items: list[OutputItem] = []
        self._calls: dict[int, FunctionCallItem] = {}
        self._unlisted: list[Token] = []  # tokens whose text is still held back
        self._events = self._events_at_heartbeat = self._tokens = self._reasoning_tokens = 0

    def opening(self) -> str:
        response = {"response": self._response("in_progress")}
        return self._encode([("created", response), ("in_progress", response)])

    def heartbeat(self) -> str:
        """It is an event, since Codex's idle timeout does not count comments."""
        is_silent = self._events == self._events_at_heartbeat
        events = self._encode([("in_progress", {"response": self._response("in_progress")})]) if is_silent else ""
        self._events_at_heartbeat = self._events
        return events or SSE_COMMENT

    def add(self, index: int, piece: Piece) -> str:
        return self._encode(list(self._take(piece)))

    def closing(self) -> str:
        response = self.whole()
        return self._encode([(response["status"], {"response": response})])

    def failure(self, error: ApiError) -> str:
        response = self._response("failed") | {"error": {"code": "server_error", "message": str(error)}}
        return self._encode([("failed", {"response": response})])

    def whole(self) -> dict[str, Any]:
        """Also stores the response, which a client may use as soon as it has seen its end."""
        usage, status = self.usage(), self._status
        counts = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        details = {"reason": "max_output_tokens"} if status == "incomplete" else None
        ending = {"incomplete_details": details, **cut_by(self.completions()[0])}
        response = self._response(status) | ending | {"usage": counts, "timings": self.timings()}
        if self._input:
            self._keep(response, *self._input)
        return response

    def _keep(self, response: dict[str, Any], input: list[str], named: dict[str, str]) -> None:
        output = {item["id"]: to_json(item) for item in response["output"]}
        rest = to_json(response | {"output": None})
        self._store.put(StoredResponse(self.id, self._previous, input, [*output.values()], rest, named | output))

    def _response(self, status: str) -> dict[str, Any]:
        return {
            **{"id": self.id, "object": "response", "created_at": self.created, "model": self.served.name},
            **{"status": status, "error": None, "incomplete_details": None, "usage": None},
            **self._echoed,
            "output": [item.as_json() for item in self._items],
        }

    def _encode(self, events: Iterable[ResponseEvent]) -> str:
        encoded = []
        for name, fields in events if self.stream else ():
            data = {"type": f"response.{name}", "sequence_number": self._events, **fields}
            encoded.append(f"event: response.{name}\n{sse_event(data)}")
            self._events += 1
        return "".join(encoded)

    def _take(self, piece: Piece) -> Iterator[ResponseEvent]:
        self._tokens += len(piece.token_ids)
        self._unlisted += piece.tokens or ()
        if piece.reasoning:
            if not self._last_is(ReasoningItem):
                yield from self._begin(ReasoningItem(len(self._items), self._packs_thinking))
            yield self._items[-1].add(piece.reasoning)
            self._reasoning_tokens, self._unlisted = self._tokens, []
        if piece.text or (piece.completion and not (self._items or piece.tool_calls)):
            yield from self._add_text(piece.text)
        elif piece.completion and self._last_is(MessageItem) and not piece.tool_calls:  # the tokens of a stop string
            yield from self._add_text("")
        for call in piece.tool_calls:
            if call.index not in self._calls:
                callee = callee_of(self.jobs[0].options.tools, call.name or "")
                item = CustomCallItem if callee.input else FunctionCallItem
                self._calls[call.index] = item(len(self._items), call.id or "", callee)
                yield from self._begin(self._calls[call.index])
            yield from self._calls[call.index].add_arguments(call.arguments)
            self._unlisted = []
        if piece.completion:
            self._status = "incomplete" if is_cut_short(self.jobs[0].options.tools, piece.completion) else "completed"
            yield from self._items[-1].close(self._status)

    def _add_text(self, text: str) -> Iterator[ResponseEvent]:
        if not self._last_is(MessageItem):
            yield from self._begin(MessageItem(len(self._items)))
        message, listed, self._unlisted = self._items[-1], chat_entries(self._unlisted), []
        assert isinstance(message, MessageItem)
        message.logprobs += listed
        if text:
            yield message.add(text, logprobs=listed)

    def _last_is(self, kind: type[OutputItem]) -> bool:
        return bool(self._items) and isinstance(self._items[-1], kind)

    def _begin(self, item: OutputItem) -> Iterator[ResponseEvent]:
        if self._items:
            yield from self._items[-1].close("completed")
        self._items.append(item)
        yield from item.open()
