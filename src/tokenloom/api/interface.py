"""The interface between the server and an API: what an API is handed, its replies and its routes."""

import json
import os
import time
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar, Protocol, TypeAlias

from tokenloom.api.errors import ApiError
from tokenloom.api.fields import Fields
from tokenloom.model import Model, pipeline_of
from tokenloom.pipeline.generation import Generation
from tokenloom.pipeline.pipeline import Pipeline
from tokenloom.pipeline.pooling import PooledRequest
from tokenloom.pipeline.scoring import ScoreJob
from tokenloom.results import Completion, Piece, Usage
from tokenloom.text.codec import Codec

to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False, allow_nan=False).encode


def sse_event(data: object) -> str:
    return f"data: {to_json(data)}\n\n"


SSE_COMMENT = ": keep-alive\n\n"


def new_id(prefix: str) -> str:
    return prefix + os.urandom(12).hex()


@dataclass(frozen=True)
class ModelCard:
    """What is known of a served model without loading it. A named adapter has a card of its own."""

    name: str
    modified: int  # when its files last were, in seconds since 1970
    file_bytes: int
    format: str  # "gguf", "safetensors" and so on
    family: str
    parameters: int
    bits: int
    context_length: int
    read_codec: Callable[[], Codec]  # slow the first time, unless the model is loaded
    capabilities: tuple[str, ...] = ("completion",)  # or "embedding", "rerank" and "vision", much as Ollama names them
    parent: str | None = None  # the model that an adapter applies to
    loaded: Pipeline | None = None  # to describe, not to run: it may be unloaded at any moment


class Catalog(Protocol):
    """The models that were named when the server started. Its calls may read files."""

    def cards(self) -> list[ModelCard]: ...

    def card(self, name: str) -> ModelCard:
        """Finds a model as a request's `model` field would, or raises a 404."""


@dataclass(frozen=True)
class Caller:
    """What a request that loads no model is handed. `tenant` keeps apart what different API keys may see."""

    models: Catalog
    tenant: str | None = None
    query: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class ServedModel:
    """The model that one request named. It stays loaded until that request ends."""

    model: Model
    name: str
    tenant: str | None = None
    adapter_name: str | None = None  # if `name` is an adapter's
    load_seconds: float = 0.0  # that the request waited for it

    @property
    def pipeline(self) -> Pipeline:
        return pipeline_of(self.model).with_adapter(self.adapter_name)

    def prepare(self, prompt: object, options: Mapping[str, Any], streamed: bool, n: int = 1) -> list[Generation]:
        """Returns `n` jobs for one prompt."""
        return self.pipeline.prepare_choices(prompt, options, n, streamed)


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

    def heartbeat(self) -> str:
        """Returns what is streamed every few seconds, so that no client or proxy gives up during a long prompt."""
        return ""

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


Results: TypeAlias = "Sequence[array[float]]"


@dataclass(frozen=True)
class PooledReply:
    """Texts to embed or to score, and how their results are rendered."""

    request: PooledRequest
    render: Callable[[Results], dict[str, Any]]


PostEndpoint: TypeAlias = Callable[[ServedModel, Fields], Reply | PooledReply | dict[str, Any]]  # jobs, or the answer
Lookup: TypeAlias = Callable[..., dict[str, Any]]  # takes a Caller, a POST's Fields, and the path's parameters by name


@dataclass(frozen=True)
class Api:
    """All that the server knows of an API. A server makes its own, so an API may hold state."""

    claims: Callable[[str, Mapping[str, str]], bool]  # whether a path with these headers is this API's to answer
    posts: Mapping[str, PostEndpoint]  # by path. They load the model that the body names
    lookups: Mapping[str, Lookup]  # by method and path, such as "GET /v1/models". They run off the event loop
    unsupported: Mapping[str, str]  # why each path prefix is not served
    error_body: Callable[[ApiError], dict[str, Any]]
    any_content_type: bool = False  # whether its clients send JSON without saying so
    # By the path of a post. Each may answer before the model is loaded, or give None. They run on the event loop.
    shortcuts: Mapping[str, Callable[[Caller, Fields], dict[str, Any] | None]] = field(default_factory=dict)
