"""/v1/responses, without stored state."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from tokenloom.api.errors import ApiError
from tokenloom.api.fields import Fields, a_list
from tokenloom.api.interface import Reply, ServedModel, sse_event
from tokenloom.api.openai import options as shared
from tokenloom.api.openai.choices import cut_by
from tokenloom.api.openai.logprobs import MAX_LOGPROBS, chat_entries
from tokenloom.api.openai.messages import read_function, read_text, tool_options
from tokenloom.api.openai.response_items import FunctionCallItem, MessageItem, OutputItem, ReasoningItem, ResponseEvent
from tokenloom.chat.conversation import Call, Message
from tokenloom.inputs import checks
from tokenloom.results import Piece, Token
from tokenloom.text.codec import Codec

_LOGPROBS = "message.output_text.logprobs"
_TEXTS = ("input_text", "output_text", "refusal")
_ECHOED: dict[str, Any] = {
    **dict.fromkeys(("instructions", "max_output_tokens", "metadata", "reasoning", "temperature", "text", "top_p")),
    **{"parallel_tool_calls": True, "tool_choice": "auto", "tools": (), "truncation": "disabled", "store": False},
}


def read_response(fields: Fields, codec: Codec | None = None) -> shared.ParsedBody:
    options, messages, text = shared.read_options(fields), _read_input(fields), fields.inner("text")
    options |= {
        "split_reasoning": True,
        "logprobs": _read_logprobs(fields),
        **shared.read_template_options(fields, codec),
        **tool_options(fields, _read_tools(fields), _read_tool_choice(fields)),
    }
    shared.read_format(text.inner("format"), options)
    text.labels("verbosity")
    fields.labels("store", "truncation", "context_management", "max_tool_calls", "image", "stream_options")
    for name in ("previous_response_id", "conversation", "prompt"):
        fields.unsupported(name, why="the server keeps nothing between requests")
    fields.unsupported("background", False)
    return [messages], options


def _read_input(fields: Fields) -> list[Message]:
    instructions = fields.get("instructions", checks.text)
    messages = [Message("system", instructions)] if instructions else []
    given: object = fields.need("input")
    if not isinstance(given, list):
        messages.append(Message("user", fields.need("input", checks.text)))
    else:
        for item in fields.each("input"):
            _append_item(messages, _read_item(item))
    return messages if given else fields.refuse("input", "is empty")


def _read_item(item: Fields) -> Message:
    kind = item.kind(("message", "reasoning", "function_call", "function_call_output"), "message")
    item.labels("id", "status")
    if kind == "message":
        item.labels("phase")
        role = item.need("role", checks.one_of, ("system", "developer", "user", "assistant"))
        return Message(role, read_text(item, "content", _TEXTS))
    if kind == "reasoning":
        item.labels("encrypted_content")
        summary = read_text(item, "summary", ("summary_text",)) if item.get("summary") else ""
        thought = read_text(item, "content", ("reasoning_text",)) if item.get("content") else summary
        return Message("assistant", reasoning=thought)
    item.unsupported("caller", {"type": "direct"})
    call_id = item.need("call_id", checks.text)
    if kind == "function_call_output":
        item.labels("name")
        return Message("tool", read_text(item, "output", ("input_text",)), call_id=call_id)
    item.get("parsed_arguments")
    call = Call.from_text(item.need("name", checks.text), item.need("arguments", checks.text), call_id)
    return Message("assistant", calls=(call,))


def _append_item(messages: list[Message], new: Message) -> None:
    """Appends a message, joining the reasoning, text and calls of one assistant turn, which come as separate items."""
    last = messages[-1] if messages else Message("system")
    same_turn = last.role == new.role == "assistant" and new.reasoning is None
    if not same_turn or (last.content and new.content and not last.calls):
        messages.append(new)
    else:
        messages[-1] = replace(last, content=last.content + new.content, calls=last.calls + new.calls)


def _read_tools(fields: Fields) -> list[dict[str, Any]]:
    tools = []
    for tool in fields.each("tools"):
        tool.kind(("function",))
        tool.unsupported("allowed_callers", ["direct"])
        tool.unsupported("async", False)
        tool.unsupported("defer_loading", False)
        tool.unsupported("output_schema")
        tools.append(read_function(tool))
    return tools


def _read_tool_choice(fields: Fields) -> object:
    if not isinstance(fields.get("tool_choice"), dict):
        return fields.get("tool_choice", checks.one_of, ("none", "auto", "required"))
    choice = fields.inner("tool_choice")
    return {"type": choice.kind(("function",)), "function": {"name": choice.need("name", checks.text)}}


def _read_logprobs(fields: Fields) -> int | None:
    included = fields.get("include", a_list) or []
    return fields.get("top_logprobs", checks.integer, 0, MAX_LOGPROBS) or (0 if _LOGPROBS in included else None)


class ResponseReply(Reply):
    """A response is built from pieces even when it is not streamed, since only they say which tokens were reasoning."""

    id_prefix = "resp_"

    def __init__(self, served: ServedModel, fields: Fields) -> None:
        super().__init__(served, fields)
        [messages], options = read_response(fields, served.pipeline.codec)
        fields.finish()
        self.jobs = served.prepare(messages, options, streamed=True)
        self._echoed = {name: usual if (own := fields.get(name)) is None else own for name, usual in _ECHOED.items()}
        self._items: list[OutputItem] = []
        self._calls: dict[int, FunctionCallItem] = {}
        self._unlisted: list[Token] = []  # tokens whose text is still held back
        self._events = self._tokens = self._reasoning_tokens = 0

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
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        details = {"reason": "max_output_tokens"} if status == "incomplete" else None
        ending = {"incomplete_details": details, **cut_by(self.completions()[0])}
        return self._response(status) | ending | {"usage": counts, "timings": self.timings()}

    def _status(self) -> str:
        return "incomplete" if self.completions()[0].finish_reason == "length" else "completed"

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
                yield from self._begin(ReasoningItem(len(self._items)))
            yield self._items[-1].add(piece.reasoning)
            self._reasoning_tokens, self._unlisted = self._tokens, []
        if piece.text or (piece.completion and not (self._items or piece.tool_calls)):
            yield from self._add_text(piece.text)
        elif piece.completion and self._last_is(MessageItem) and not piece.tool_calls:  # the tokens of a stop string
            yield from self._add_text("")
        for call in piece.tool_calls:
            if call.index not in self._calls:
                self._calls[call.index] = FunctionCallItem(len(self._items), call.id or "", call.name or "")
                yield from self._begin(self._calls[call.index])
            if call.arguments:
                yield self._calls[call.index].add(call.arguments)
            self._unlisted = []
        if piece.completion:
            yield from self._items[-1].close(self._status())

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
