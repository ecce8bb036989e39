"""/api/generate: one turn of a chat, raw text, or a gap to fill."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from tokenloom.api.fields import Fields
from tokenloom.api.interface import ServedModel
from tokenloom.api.ollama.reply import LinesReply, read_options, read_pictures
from tokenloom.chat.conversation import Message
from tokenloom.engine.prefixes import common_length
from tokenloom.inputs import checks
from tokenloom.pipeline.pipeline import Pipeline
from tokenloom.results import Completion

_BARE_TEMPLATE = re.compile(r"\{\{-? *\.Prompt *-?\}\}")


def _read_rawness(fields: Fields) -> bool:
    """Whether the prompt is to reach the model as it is. Clients also ask for that with an empty template."""
    template = fields.get("template", checks.text) or ""
    if not (bare := bool(_BARE_TEMPLATE.fullmatch(template))):
        fields.unsupported("template", "", why="the server takes one when it starts, and raw sends a prompt as it is")
    return fields.flag("raw") or bare


def _either_way(
    pipeline: Pipeline, chat: Callable[[str], list[Message]], template_args: dict[str, Any] | None
) -> list[list[int]]:
    """Encodes two chats that differ only in the text that `chat` is given."""
    return [pipeline.prompt_ids(pipeline.encoder.check(chat(text), (), template_args)) for text in "12"]


def _next_turn(pipeline: Pipeline, prompt: str, template_args: dict[str, Any] | None) -> list[int]:
    """Returns the ids that follow an earlier reply: the end of its turn, the user's `prompt` and the next opening.

    They are the shared end of two chats that differ only in that reply.
    """
    first, last = Message("user", "Hi"), Message("user", prompt)
    one, other = _either_way(pipeline, lambda reply: [first, Message("assistant", reply), last], template_args)
    shared = common_length(reversed(one), reversed(other))
    return one[len(one) - shared :]


def _starts_with(pipeline: Pipeline, context: list[int], system: str, template_args: dict[str, Any] | None) -> bool:
    """Whether `context` is of a chat with this system message."""
    one, other = _either_way(pipeline, lambda text: [Message("system", system), Message("user", text)], template_args)
    shared = common_length(one, other) - 1  # the last may join the user's first word
    return context[:shared] == one[:shared]


def _reply_ids(pipeline: Pipeline, completion: Completion) -> list[int]:
    """Returns a reply's ids, without the end token or stop string that ended it."""
    ids, stop, codec = list(completion.token_ids), completion.stopped_by, pipeline.codec
    if not isinstance(stop, str):
        return ids if stop is None else ids[:-1]
    dropped = b""
    while ids and stop.encode() not in dropped:
        dropped = codec.bytes[ids.pop()] + dropped
    if stop.encode() not in dropped:  # a hidden token lies inside it
        return completion.token_ids
    before = dropped.partition(stop.encode())[0].decode(errors="ignore")
    return ids + codec.encode_continuation(before, pipeline.info.vocab_size) if before else ids


class GenerateReply(LinesReply):
    def __init__(self, served: ServedModel, fields: Fields) -> None:
        super().__init__(served, fields)
        pipeline = served.pipeline
        options = read_options(fields, pipeline.codec)
        text, system, suffix = (fields.get(name, checks.text) or "" for name in ("prompt", "system", "suffix"))
        context = fields.get("context", checks.token_ids, pipeline.info.vocab_size) or []
        self._has_context = not (_read_rawness(fields) or suffix)
        pictures = read_pictures(fields)
        fields.finish()
        is_chat = self._has_context and pipeline.info.has_chat_template
        if context and not self._has_context:
            fields.refuse("context", "cannot be used with raw or suffix")
        if system and not is_chat:
            fields.refuse("system", "needs a chat template, and cannot be used with raw or suffix")
        if pictures and (context or not is_chat):
            fields.refuse("images", "needs a chat template, and cannot be used with raw, suffix or context")
        self._has_context &= not pictures  # its ids would not hold them

        prompt: object = text
        variables = options.pop("template_args")
        if is_chat and context:
            if system and not _starts_with(
                pipeline, context, system, variables
            ):  # clients send it again with each turn
                text = f"{system}\n\n{text}"
            prompt = context + _next_turn(pipeline, text, variables)
        elif is_chat:
            prompt = [*[Message("system", system)] * bool(system), Message.of("user", [*pictures, text])]
            options["template_args"] = variables
        elif context:
            info = pipeline.info
            prompt = context + pipeline.codec.encode_continuation(text, info.vocab_size, info.context_length)
        options |= {"split_reasoning": is_chat} | ({"suffix": suffix} if suffix else {})
        self.jobs = served.prepare(prompt, options, self.stream)

    @staticmethod
    def content(text: str = "", thinking: str = "", calls: Sequence[dict[str, Any]] = ()) -> dict[str, Any]:
        return {"response": text, **({"thinking": thinking} if thinking else {})}

    def last(self, content: dict[str, Any]) -> dict[str, Any]:
        last = super().last(content)
        if self._has_context:
            last["context"] = [*self.jobs[0].prompt, *_reply_ids(self.served.pipeline, self.completions()[0])]
        return last
