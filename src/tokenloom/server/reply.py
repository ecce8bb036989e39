"""What the three generating endpoints have in common."""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, ClassVar

from tokenloom.api.openai.errors import ApiError
from tokenloom.api.openai.fields import Fields
from tokenloom.inputs import checks
from tokenloom.options import offset_seed
from tokenloom.pipeline.generation import Generation
from tokenloom.pipeline.scoring import ScoreJob
from tokenloom.results import Completion, Piece, Usage
from tokenloom.server.config import MAX_CHOICES, MAX_LISTED_TOKENS
from tokenloom.server.service import Service
from tokenloom.server.wire import event


def new_id(prefix: str) -> str:
    return prefix + os.urandom(12).hex()


class Reply(ABC):
    """Making one checks the request and prepares its jobs, which can be slow. Methods that return text give events."""

    id_prefix: ClassVar[str]

    def __init__(self, service: Service, fields: Fields) -> None:
        self.service = service
        self.id = new_id(self.id_prefix)
        self.created = int(time.time())
        self.stream = fields.flag("stream")
        self.options: dict[str, Any] = {}
        self.n = 1
        self.jobs: list[Generation] = []  # `n` for each prompt
        self.scores: list[ScoreJob] = []  # these run before `opening`

    def prepare(self, prompts: Sequence[object], streamed: bool) -> None:
        if (count := len(prompts) * self.n) > MAX_CHOICES:
            raise ApiError(400, f"n times the number of prompts is {count}, and the limit is {MAX_CHOICES}", param="n")
        for index, prompt in enumerate(prompts):
            try:
                for choice in range(self.n):
                    self.jobs.append(self.service.pipeline.prepare(prompt, self._options_of(choice), streamed))
            except ValueError as error:
                if len(prompts) > 1:
                    error.args = (f"{error} (prompt {index})",)
                raise

    def _options_of(self, choice: int) -> dict[str, Any]:
        if not choice or "seed" not in self.options:
            return self.options
        return self.options | {"seed": offset_seed(self.options["seed"], choice)}

    def limit_listing(self, with_prompts: bool) -> None:
        """Log-probabilities are held in memory until the reply is over."""
        if self.options.get("logprobs") is None or len(self.jobs) == 1:
            return
        window = self.service.model.info.usable_context_length
        prompts = [len(job.prompt) for job in self.jobs]
        new = sum(min(self.options.get("max_tokens", window), window - prompt) for prompt in prompts)
        if (listed := (new + with_prompts * sum(prompts)) * (1 + self.options["logprobs"])) > MAX_LISTED_TOKENS:
            raise ApiError(
                400,
                f"The reply could list {listed:,} log-probabilities, and the limit is {MAX_LISTED_TOKENS:,}. "
                "Lower max_tokens, logprobs, n or the number of prompts",
                param="logprobs",
            )

    def completions(self) -> list[Completion]:
        return [job.completion for job in self.jobs if job.completion]

    def usage(self) -> Usage:
        """A prompt counts once, however many choices it has. One that was scored was computed in full."""
        usages = [completion.usage for completion in self.completions()]
        return Usage(
            prompt_tokens=sum(usage.prompt_tokens for usage in usages[:: self.n]),
            completion_tokens=sum(usage.completion_tokens for usage in usages),
            cached_tokens=0 if self.scores else sum(usage.cached_tokens for usage in usages[:: self.n]),
        )

    def timings(self) -> dict[str, float]:
        return asdict(self.completions()[0].timings)

    @abstractmethod
    def opening(self) -> str: ...

    @abstractmethod
    def add(self, index: int, piece: Piece) -> str: ...

    @abstractmethod
    def closing(self) -> str: ...

    @abstractmethod
    def failure(self, error: ApiError) -> str: ...

    @abstractmethod
    def whole(self) -> dict[str, Any]: ...


class ChoicesReply(Reply):
    """Chats and plain completions: a list of choices, streamed as chunks of the same shape."""

    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, service: Service, fields: Fields) -> None:
        super().__init__(service, fields)
        self.n = fields.get("n", checks.integer, 1, MAX_CHOICES) or 1
        stream_options = fields.inner("stream_options")
        stream_options.unsupported("include_obfuscation", False)
        self._include_usage = stream_options.flag("include_usage")
        self._head = {"id": self.id, "object": self.chunk_object, "created": self.created, "model": service.name}

    @abstractmethod
    def choice(self, index: int, completion: Completion) -> dict[str, Any]:
        """The endpoint's own fields of a finished choice."""

    def chunk(self, index: int, content: dict[str, Any], completion: Completion | None = None) -> str:
        choices = [_choice(index, content, completion)]
        return event({**self._head, "choices": choices, **({"usage": None} if self._include_usage else {})})

    def closing(self) -> str:
        counts = event({**self._head, "choices": [], **self._counts()}) if self._include_usage else ""
        return counts + "data: [DONE]\n\n"

    def failure(self, error: ApiError) -> str:
        return event(error.body())

    def whole(self) -> dict[str, Any]:
        choices = [_choice(index, self.choice(index, each), each) for index, each in enumerate(self.completions())]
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


def _choice(index: int, content: dict[str, Any], completion: Completion | None) -> dict[str, Any]:
    ending = {"finish_reason": completion.finish_reason, "seed": completion.seed} if completion else {}
    return {"index": index, "logprobs": None, "finish_reason": None, **content, **ending, **cut_by(completion)}


def cut_by(completion: Completion | None) -> dict[str, str]:
    """The limit that cut a reply short. OpenAI's own fields call them all the same."""
    return {"cut_by": completion.cut_by} if completion and completion.cut_by else {}
