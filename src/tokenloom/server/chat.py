"""/v1/chat/completions."""

from typing import Any

from tokenloom import checks
from tokenloom.results import Completion, Piece, Token, ToolCallDelta
from tokenloom.server.config import MAX_LOGPROBS
from tokenloom.server.fields import Fields
from tokenloom.server.logprobs import chat_entries
from tokenloom.server.messages import read_chat_tools, read_messages, tool_call, tool_options
from tokenloom.server.options import read_effort, read_format, read_hosting_fields, read_max_tokens, read_template_args
from tokenloom.server.reply import ChoicesReply
from tokenloom.server.service import Service


def _read_logprobs(fields: Fields) -> int | None:
    top = fields.get("top_logprobs", checks.integer, 0, MAX_LOGPROBS)
    if fields.flag("logprobs"):
        return top or 0
    if top:
        fields.refuse("top_logprobs", "needs logprobs to be true")
    return None


def _refuse_unsupported(fields: Fields) -> None:
    fields.unsupported("modalities", ["text"], why="replies are text")
    fields.unsupported("audio", why="replies are text")
    fields.unsupported("functions", [], why="use tools")
    fields.unsupported("function_call", "none", why="use tool_choice")
    fields.unsupported("verbosity", "medium")
    fields.unsupported("prediction")
    fields.unsupported("web_search_options")


class ChatReply(ChoicesReply):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, service: Service, fields: Fields) -> None:
        super().__init__(service, fields)
        messages = read_messages(fields)
        self.options |= {
            "split_reasoning": True,
            "logprobs": _read_logprobs(fields),
            **read_max_tokens(fields, "max_completion_tokens", "max_tokens"),
            **read_template_args(fields, read_effort(fields, "reasoning_effort")),
            **read_format(fields.inner("response_format"), self.options, nested=True),
            **tool_options(fields, read_chat_tools(fields), fields.get("tool_choice")),
        }
        read_hosting_fields(fields)
        _refuse_unsupported(fields)
        fields.finish()
        self.prepare([messages], self.stream)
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
            message["tool_calls"] = [tool_call(call.id, call.name, call.arguments) for call in completion.tool_calls]
        return {"message": message, **_listed(completion.tokens)}


def _listed(tokens: list[Token] | None) -> dict[str, Any]:
    return {} if tokens is None else {"logprobs": {"content": chat_entries(tokens), "refusal": None}}


def _call_delta(call: ToolCallDelta) -> dict[str, Any]:
    named = {"name": call.name} if call.name else {}
    opening = {"id": call.id, "type": "function"} if call.id else {}
    return {"index": call.index, **opening, "function": {**named, "arguments": call.arguments}}
