"""What /v1/chat/completions and /v1/completions share."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from tokenloom.api.errors import ApiError
from tokenloom.api.fields import Fields
from tokenloom.api.interface import SSE_COMMENT, Reply, ServedModel, sse_event
from tokenloom.api.openai.errors import error_body
from tokenloom.api.openai.tools import is_cut_short
from tokenloom.errors import ArgumentError, CheckpointError
from tokenloom.inputs import checks
from tokenloom.results import Completion

MAX_CHOICES = 128
MAX_LISTED_TOKENS = 2**20


class ChoicesReply(Reply):
    """A list of choices, `n` for each prompt, streamed as chunks of the same shape."""

    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, served: ServedModel, fields: Fields) -> None:
        super().__init__(served, fields)
        self.n = fields.get("n", checks.integer, 1, MAX_CHOICES) or 1
        stream_options = fields.inner("stream_options")
        stream_options.labels("include_obfuscation", "continuous_usage_stats")
        self._include_usage = stream_options.flag("include_usage")
        self._head = {"id": self.id, "object": self.chunk_object, "created": self.created, "model": served.name}

    def prepare(self, prompts: Sequence[object], options: dict[str, Any], echo: bool = False) -> None:
        if (count := len(prompts) * self.n) > MAX_CHOICES:
            raise ApiError(400, f"n times the number of prompts is {count}, and the limit is {MAX_CHOICES}", field="n")
        for index, prompt in enumerate(prompts):
            try:
                self.jobs += self.served.prepare(prompt, options, self.stream, self.n)
            except (ArgumentError, CheckpointError) as error:
                if len(prompts) == 1:
                    raise
                raise type(error)(f"{error.marked} (prompt {index})", code=error.code, option=error.option) from None
        if options["logprobs"] is not None and count > 1:
            self._limit_logprobs(options, echo)

    def _limit_logprobs(self, options: dict[str, Any], echo: bool) -> None:
        """Refuses a request for too many log-probabilities, which are all held in memory until the reply ends."""
        window = self.served.pipeline.info.usable_context_length
        prompts = [len(job.prompt) for job in self.jobs]
        new = sum(min(options.get("max_tokens", window), window - prompt) for prompt in prompts)
        if (listed := (new + echo * sum(prompts)) * (1 + options["logprobs"])) > MAX_LISTED_TOKENS:
            raise ApiError(
                400,
                f"The reply could list {listed:,} log-probabilities, and the limit is {MAX_LISTED_TOKENS:,}. "
                "Lower max_tokens, logprobs, n or the number of prompts",
                field="logprobs",
            )

    @abstractmethod
    def choice(self, index: int, completion: Completion) -> dict[str, Any]:
        """Renders the fields of a finished choice that are the endpoint's own."""

    def chunk(self, index: int, content: dict[str, Any], completion: Completion | None = None) -> str:
        choices = [self._choice(index, content, completion)]
        return sse_event({**self._head, "choices": choices, **({"usage": None} if self._include_usage else {})})

    def heartbeat(self) -> str:
        return SSE_COMMENT

    def closing(self) -> str:
        counts = sse_event({**self._head, "choices": [], **self._counts()}) if self._include_usage else ""
        return counts + "data: [DONE]\n\n"

    def failure(self, error: ApiError) -> str:
        return sse_event(error_body(error))

    def whole(self) -> dict[str, Any]:
        choices = [self._choice(i, self.choice(i, each), each) for i, each in enumerate(self.completions())]
        return {**self._head, "object": self.whole_object, "choices": choices, **self._counts()}

    def _counts(self) -> dict[str, Any]:
        usage = self.usage()
        counts = {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }
        return {"usage": counts, "timings": self.timings()}

    def _choice(self, index: int, content: dict[str, Any], completion: Completion | None) -> dict[str, Any]:
        ending: dict[str, Any] = {}
        if completion:
            is_cut = is_cut_short(self.jobs[index].options.tools, completion)
            ending = {"finish_reason": "length" if is_cut else completion.finish_reason, "seed": completion.seed}
        return {"index": index, "logprobs": None, "finish_reason": None, **content, **ending, **cut_by(completion)}


def cut_by(completion: Completion | None) -> dict[str, str]:
    """Names the limit that cut a reply short, which OpenAI's own fields do not tell apart."""
    return {"cut_by": completion.cut_by} if completion and completion.cut_by else {}
