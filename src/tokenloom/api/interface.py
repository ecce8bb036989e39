"""The interface between the server and an API: the model that an API is handed, its replies and its routes."""

import json
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, TypeAlias

from tokenloom.api.errors import ApiError
from tokenloom.api.fields import Fields
from tokenloom.model import Model, pipeline_of
from tokenloom.pipeline.generation import Generation
from tokenloom.pipeline.scoring import ScoreJob
from tokenloom.results import Completion, Piece, Usage

to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False, allow_nan=False).encode


def sse_event(data: object) -> str:
    return f"data: {to_json(data)}\n\n"


def new_id(prefix: str) -> str:
    return prefix + os.urandom(12).hex()


class ServedModel:
    def __init__(self, model: Model, name: str) -> None:
        self.model = model
        self.pipeline = pipeline_of(model)
        self.name = name
        self.created = int(time.time())

    def check_name(self, name: str) -> None:
        if name != self.name:
            message = f"There is no model {name!r:.200} here. This server has {self.name!r}"
            raise ApiError(404, message, code="model_not_found", field="model")


class Reply(ABC):
    """One request's jobs, and how their results are rendered. The constructor parses the body, and can be slow.

    The server runs the jobs. It streams the text of `opening`, of `add` for each piece of job `index`, and of `closing`
    or `failure`. Without `stream`, it drops that text and sends `whole`.
    """

    id_prefix: ClassVar[str]
    stream_type: ClassVar[str] = "text/event-stream; charset=utf-8"

    def __init__(self, served: ServedModel, fields: Fields) -> None:
        self.served = served
        self.id = new_id(self.id_prefix)
        self.created = int(time.time())
        self.stream = fields.flag("stream")
        self.n = 1
        self.jobs: list[Generation] = []  # `n` for each prompt
        self.scores: list[ScoreJob] = []  # these run before `opening`

    def completions(self) -> list[Completion]:
        return [job.completion for job in self.jobs if job.completion]

    def usage(self) -> Usage:
        """Counts each prompt once, however many choices it has. A scored prompt counts as not cached."""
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


PostEndpoint: TypeAlias = Callable[[ServedModel, Fields], Reply | dict[str, Any]]  # gives jobs to run, or the answer
GetEndpoint: TypeAlias = Callable[..., dict[str, Any]]  # takes the ServedModel, and the path's parameters by name


@dataclass(frozen=True)
class Api:
    """All that the server knows of an API: its endpoints by path, and how it words an error."""

    posts: Mapping[str, PostEndpoint]
    gets: Mapping[str, GetEndpoint]
    unsupported: Mapping[str, str]  # why each path prefix is not served
    error_body: Callable[[ApiError], dict[str, Any]]
