"""/v1/chat/completions."""

from typing import Any

from tokenloom.api.fields import Fields
from tokenloom.api.interface import ServedModel
from tokenloom.api.openai import options as shared
from tokenloom.api.openai.choices import ChoicesReply
from tokenloom.api.openai.logprobs import MAX_LOGPROBS, chat_entries
from tokenloom.api.openai.messages import read_chat_choice, read_chat_tools, read_messages, tool_options
from tokenloom.inputs import checks
from tokenloom.results import Completion, Piece, Token, ToolCall, ToolCallDelta
from tokenloom.text.codec import Codec


def read_chat(fields: Fields, codec: Codec | None = None) -> shared.ParsedBody:
    options, messages = shared.read_options(fields), read_messages(fields)
    options |= {
        "split_reasoning": True,
        "logprobs": _read_logprobs(fields),
        **shared.read_template_options(fields, codec),
        **tool_options(fields, read_chat_tools(fields), read_chat_choice(fields)),
    }
    shared.read_format(fields.inner("response_format"), options)
    fields.labels("store")
    fields.unsupported("modalities", ["text"], why="replies are text")
    fields.unsupported("audio", why="replies are text")
    fields.unsupported("functions", [], why="use tools")
    fields.unsupported("function_call", "none", why="use tool_choice")
    return [messages], options


def _read_logprobs(fields: Fields) -> int | None:
    top = fields.get("top_logprobs", checks.integer, 0, MAX_LOGPROBS)
    if fields.flag("logprobs"):
        return top or 0
    if top:
        fields.refuse("top_logprobs", "needs logprobs to be true")
    return None


class ChatReply(ChoicesReply):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, served: ServedModel, fields: Fields) -> None:
        super().__init__(served, fields)
        prompts, options = read_chat(fields, served.pipeline.codec)
        fields.finish()
        self.prepare(prompts, options)

    def opening(self) -> str:
        return "".join(self.chunk(index, {"delta": {"role": "assistant", "content": ""}}) for index in range(self.n))

    def add(self, index: int, piece: Piece) -> str:
        delta: dict[str, Any] = {"content": piece.text} if piece.text else {}
        if piece.reasoning:
            delta["reasoning_content"] = piece.reasoning
        if piece.tool_calls:
            delta["tool_calls"] = [_call_delta(call) for call in piece.tool_calls]
        events = self.chunk(index, {"delta": delta, **_logprobs(piece.tokens)}) if delta or piece.tokens else ""
        return events + self.chunk(index, {"delta": {}}, piece.completion) if piece.completion else events

    def choice(self, index: int, completion: Completion) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": completion.text, "refusal": None}
        if completion.reasoning:
            message["reasoning_content"] = completion.reasoning
        if completion.tool_calls:
            message["content"] = completion.text or None
            message["tool_calls"] = [_call(call) for call in completion.tool_calls]
        return {"message": message, **_logprobs(completion.tokens)}


def _logprobs(tokens: list[Token] | None) -> dict[str, Any]:
    return {} if tokens is None else {"logprobs": {"content": chat_entries(tokens), "refusal": None}}


def _call(call: ToolCall) -> dict[str, Any]:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _call_delta(call: ToolCallDelta) -> dict[str, Any]:
    named = {"name": call.name} if call.name else {}
    opening = {"id": call.id, "type": "function"} if call.id else {}
    return {"index": call.index, **opening, "function": {**named, "arguments": call.arguments}}
