"""POST /page/reply: one reply as the page shows it, with every token's candidates."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from tokenloom.api.errors import ApiError
from tokenloom.api.fields import Fields, a_list
from tokenloom.api.interface import SSE_COMMENT, Reply, ServedModel, sse_event
from tokenloom.api.openai.errors import error_body
from tokenloom.api.openai.logprobs import own_entries
from tokenloom.api.sampling import read_sampling
from tokenloom.chat.history import PLAIN_STOPS, ChatHistory, plain_prompt, prompt_limit
from tokenloom.chat.saved import read_history
from tokenloom.errors import ArgumentError
from tokenloom.inputs import checks
from tokenloom.pipeline.generation import Generation
from tokenloom.pipeline.pipeline import Pipeline
from tokenloom.results import Piece
from tokenloom.server.page_api.transcriber import Transcriber

CANDIDATES = 8


class PageReply(Reply):
    """Streams the reply to `messages`, which are in a saved chat's form, or the continuation of a `prompt`.

    The reply starts with the tokens in `kept`. The first event has their text and thinking, the seed, and how many of
    the oldest turns were left out. Each later one adds a token, and the last says how the reply ended.
    """

    id_prefix = "page-"

    def __init__(self, served: ServedModel, fields: Fields) -> None:
        super().__init__(served, fields)
        pipeline, self.stream, self._dropped = served.pipeline, True, 0
        pipeline.abilities.check_generates()
        options = read_sampling(fields) | {"logprobs": CANDIDATES, "split_reasoning": False}
        pipeline.options.check(options)
        kept = _read_kept(fields, pipeline)
        prompt: object = fields.get("prompt", checks.text)
        if prompt is None:
            history = read_history(fields.need("messages"), "the request")
            if history.unanswered is None:
                fields.refuse("messages", "must end with one from the user")
            with _advice_on_pictures():
                self._dropped = _turns_to_drop(pipeline, history, options, len(kept))
                prompt = _prompt_of(pipeline, history.messages(self._dropped))
            options |= {"stop": PLAIN_STOPS, "parse_special_tokens": False} if isinstance(prompt, str) else {}
            options["split_reasoning"] = not isinstance(prompt, str)
        fields.finish()

        with _advice_on_pictures():
            (job,) = served.prepare(prompt, options, streamed=True)
        self._transcriber = Transcriber(pipeline.codec, job.options, job.prompt)
        self._begun = self._transcriber.read(kept)
        self.jobs = [self._continuing(job, options, kept) if kept else job]

    def _continuing(self, fresh: Generation, options: Mapping[str, Any], kept: Sequence[int]) -> Generation:
        """Makes a job like `fresh`, with its pictures and its end tokens, whose prompt goes on with `kept`."""
        ends = [*fresh.options.stop_ids, *self._transcriber.end_ids]
        own = {"split_reasoning": False, "parse_special_tokens": None, "stop_ids": ends}
        (job,) = self.served.prepare([*fresh.prompt, *kept], {**options, **own}, streamed=True)
        job.insets, job.blocks, job.reusable_prefix = fresh.insets, fresh.blocks, fresh.reusable_prefix
        return job

    def opening(self) -> str:
        start = {"seed": self.jobs[0].options.seed, "dropped": self._dropped}
        return sse_event({"start": start, "text": self._begun.text, "thinking": self._begun.thinking})

    def add(self, index: int, piece: Piece) -> str:
        done = piece.completion
        has_end_token = done is not None and isinstance(done.stopped_by, int)
        read = self._transcriber.read([] if has_end_token else piece.token_ids, done)
        tokens = own_entries(piece.tokens or ())
        for token in tokens:
            token["special"] = has_end_token or token["id"] in self.served.pipeline.codec.special_ids
            token["thought"] = read.in_thinking
        event: dict[str, Any] = {"tokens": tokens, "text": read.text, "thinking": read.thinking}
        if done:
            event["end"] = {"ending": done.finish_reason, "cutBy": done.cut_by, "timings": self.timings()}
        return sse_event(event)

    def heartbeat(self) -> str:
        return SSE_COMMENT

    def closing(self) -> str:
        return "data: [DONE]\n\n"

    def failure(self, error: ApiError) -> str:
        return sse_event(error_body(error))

    def whole(self) -> dict[str, Any]:
        raise AssertionError("it is always streamed")


@contextmanager
def _advice_on_pictures() -> Iterator[None]:
    """Says how to go on, since the picture that a model refuses may be many turns back."""
    try:
        yield
    except ArgumentError as error:
        if error.code != "no_pictures":
            raise
        advice = "To go on, choose a model that reads pictures, use Edit to remove those in this chat, or press New"
        raise ArgumentError(f"{error.marked}. {advice}", code=error.code) from error


def _read_kept(fields: Fields, pipeline: Pipeline) -> list[int]:
    """Reads tokens that some model wrote earlier. Their bytes show whether the ids mean the same to this one."""
    ids = []
    for token in fields.each("kept"):
        ids.append(id := token.need("id", checks.integer, 0))
        if id >= pipeline.info.vocab_size or list(pipeline.codec.bytes[id]) != token.need("bytes", a_list):
            message = "Another model wrote this reply, in tokens that the present one lacks. Retry gives a new reply"
            raise ApiError(409, message, code="other_tokens")
    return ids


def _prompt_of(pipeline: Pipeline, messages: list[dict[str, Any]]) -> object:
    if pipeline.info.has_chat_template:
        return messages
    if not all(isinstance(message["content"], str) for message in messages):
        raise ArgumentError("Pictures need a chat template, and this model has none", code="no_pictures")
    return plain_prompt(messages)


def _turns_to_drop(pipeline: Pipeline, history: ChatHistory, options: Mapping[str, Any], kept: int) -> int:
    """Counts the oldest turns to leave out. A reply with `kept` tokens keeps its prompt while another token fits."""
    window, encoder = pipeline.info.usable_context_length, pipeline.encoder

    def count(messages: list[dict[str, Any]]) -> float:
        try:
            return kept + len(encoder.encode(encoder.check(_prompt_of(pipeline, messages)), None, False, window))
        except ArgumentError as error:
            if error.code != "context_length_exceeded":
                raise
            return math.inf

    if not history.turns or (kept and count(history.messages()) < window):
        return 0
    return history.turns_to_drop(count, prompt_limit(window, options))
