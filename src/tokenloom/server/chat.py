"""/v1/chat/completions."""

from typing import Any

from tokenloom.api.openai.bodies import read_chat
from tokenloom.api.openai.fields import Fields
from tokenloom.api.openai.logprobs import chat_entries
from tokenloom.results import Completion, Piece, Token, ToolCall, ToolCallDelta
from tokenloom.server.reply import ChoicesReply
from tokenloom.server.service import Service


class ChatReply(ChoicesReply):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, service: Service, fields: Fields) -> None:
        super().__init__(service, fields)
        prompts, self.options = read_chat(fields)
        fields.finish()
        self.prepare(prompts, self.stream)
        self.limit_listing(with_prompts=False)

    def opening(self) -> str:
        return "".join(self.chunk(index, {"delta": {"role": "assistant", "content": ""}}) for index in range(self.n))

    def add(self, index: int, piece: Piece) -> str:
        delta: dict[str, Any] = {"content": piece.text} if piece.text else {}
        if piece.reasoning:
            delta["reasoning_content"] = piece.reasoning
        if piece.tool_calls:
            delta["tool_calls"] = [_call_delta(call) for call in piece.tool_calls]
        events = self.chunk(index, {"delta": delta, **_listed(piece.tokens)}) if delta or piece.tokens else ""
        return events + self.chunk(index, {"delta": {}}, piece.completion) if piece.completion else events

    def choice(self, index: int, completion: Completion) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": completion.text, "refusal": None}
        if completion.reasoning:
            message["reasoning_content"] = completion.reasoning
        if completion.tool_calls:
            message["content"] = completion.text or None
            message["tool_calls"] = [_call(call) for call in completion.tool_calls]
        return {"message": message, **_listed(completion.tokens)}


def _listed(tokens: list[Token] | None) -> dict[str, Any]:
    return {} if tokens is None else {"logprobs": {"content": chat_entries(tokens), "refusal": None}}


def _call(call: ToolCall) -> dict[str, Any]:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _call_delta(call: ToolCallDelta) -> dict[str, Any]:
    named = {"name": call.name} if call.name else {}
    opening = {"id": call.id, "type": "function"} if call.id else {}
    return {"index": call.index, **opening, "function": {**named, "arguments": call.arguments}}
