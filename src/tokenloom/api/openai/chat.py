"""/v1/chat/completions."""

from typing import Any

from tokenloom.api.fields import Fields
from tokenloom.api.interface import ServedModel
from tokenloom.api.openai import options as shared
from tokenloom.api.openai.choices import ChoicesReply
from tokenloom.api.openai.custom_tools import InputDecoder
from tokenloom.api.openai.logprobs import MAX_LOGPROBS, chat_entries
from tokenloom.api.openai.messages import read_messages
from tokenloom.api.openai.tools import callee_of, read_tools
from tokenloom.inputs import checks
from tokenloom.results import Completion, Piece, Token, ToolCall, ToolCallDelta
from tokenloom.text.codec import Codec


def read_chat(fields: Fields, codec: Codec | None = None) -> shared.ParsedBody:
    options, messages = shared.read_options(fields), read_messages(fields)
    options |= {
        "split_reasoning": True,
        "logprobs": _read_logprobs(fields),
        **shared.read_template_options(fields, codec),
        **read_tools(fields),
    }
    shared.read_format(fields.inner("response_format"), options)
    fields.labels("store")
    fields.unsupported("modalities", ["text"], why="replies are text")
    fields.unsupported("audio", why="replies are text")
    fields.unsupported("functions", [], why="use tools")
    fields.unsupported("function_call", "none", why="use tool_choice")
    for name in ("prompt", "input", "instructions", "system", "previous_response_id"):
        fields.unsupported(name, "", why="the conversation goes in messages")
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
        self._inputs: dict[int, InputDecoder | None] = {}  # for each choice's latest call, if it is free-form

    def opening(self) -> str:
        return "".join(self.chunk(index, {"delta": {"role": "assistant", "content": ""}}) for index in range(self.n))

    def add(self, index: int, piece: Piece) -> str:
        delta: dict[str, Any] = {"content": piece.text} if piece.text else {}
        if piece.reasoning:
            delta["reasoning_content"] = piece.reasoning
        if piece.tool_calls:
            delta["tool_calls"] = [self._call_delta(index, call) for call in piece.tool_calls]
        events = self.chunk(index, {"delta": delta, **_logprobs(piece.tokens)}) if delta or piece.tokens else ""
        return events + self.chunk(index, {"delta": {}}, piece.completion) if piece.completion else events

    def choice(self, index: int, completion: Completion) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": completion.text, "refusal": None}
        if completion.reasoning:
            message["reasoning_content"] = completion.reasoning
        if completion.tool_calls:
            message["content"] = completion.text or None
            message["tool_calls"] = [self._call(index, call) for call in completion.tool_calls]
        return {"message": message, **_logprobs(completion.tokens)}

    def _call(self, index: int, call: ToolCall) -> dict[str, Any]:
        whole = self._call_delta(index, ToolCallDelta(0, call.id, call.name, call.arguments))
        return {name: value for name, value in whole.items() if name != "index"}

    def _call_delta(self, index: int, call: ToolCallDelta) -> dict[str, Any]:
        named, tools = {}, self.jobs[index].options.tools
        if call.name:
            callee = callee_of(tools, call.name)
            named = {"name": callee.name} | ({"namespace": callee.namespace} if callee.namespace else {})
            self._inputs[index] = InputDecoder() if callee.input else None
        if decoder := self._inputs[index]:
            kind, more = "custom", {"input": decoder.feed(call.arguments)}
        else:
            kind, more = "function", {"arguments": call.arguments}
        return {"index": call.index, **({"id": call.id, "type": kind} if call.id else {}), kind: named | more}


def _logprobs(tokens: list[Token] | None) -> dict[str, Any]:
    return {} if tokens is None else {"logprobs": {"content": chat_entries(tokens), "refusal": None}}
