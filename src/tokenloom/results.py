"""What a model returns."""

import builtins
import json
import os
from collections.abc import Callable
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, TypeAlias

Progress: TypeAlias = Callable[[str, int, int], object]  # is told a task, and how much of its total is done


@dataclass(frozen=True, slots=True)
class Token:
    """A token and its natural-log probability.

    `logprob` is the model's own, before any bias, penalty, temperature or filter. `top` lists the model's likeliest
    tokens at this position, and `sampled_from` the likeliest of those that the sampler left, each with the
    log-probability it was really drawn with. `text` shows part of a character as U+FFFD; `bytes` is exact.
    """

    id: int
    text: str
    bytes: builtins.bytes
    logprob: float
    top: list["Token"] = field(default_factory=list)
    sampled_from: list["Token"] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Usage:
    """Token counts. `cached_tokens` are the prompt tokens that did not have to be computed."""

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


@dataclass(frozen=True, slots=True)
class Timings:
    """Seconds since the request was made, and rates in tokens a second.

    The rates count only the steps that served this request, so neither queueing nor a slow reader lowers them.
    A rate is 0 when there was nothing to measure.
    """

    first_token_seconds: float
    total_seconds: float
    prefill_rate: float
    decode_rate: float


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A call that the model asks for. `arguments` is JSON text, with values in the types of the tool's schema."""

    id: str
    name: str
    arguments: str


@dataclass(frozen=True, slots=True)
class ToolCallDelta:
    """More of the call at `index`. Its first delta has the `id` and `name`; `arguments` is text to append."""

    index: int
    id: str | None
    name: str | None
    arguments: str


@dataclass(frozen=True, slots=True)
class Completion:
    """A finished generation.

    `text` leaves out the end token or stop string; `token_ids` has every new token. `stopped_by` is the stop string or
    token id that ended it. `seed` repeats this completion. `tokens` is set when `logprobs` was given. What goes into
    `reasoning` and `tool_calls` is left out of `text`. `cut_by` names the limit that ended it, if one did:
    "max_tokens", "context_length" or "cache_bytes".
    """

    text: str
    token_ids: list[int]
    finish_reason: str
    stopped_by: str | int | None
    seed: int
    usage: Usage
    timings: Timings
    tokens: list[Token] | None
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    cut_by: str | None = None


@dataclass(frozen=True, slots=True)
class Piece:
    """One step of a stream. `text` is empty while a character or a possible stop string is incomplete."""

    text: str
    token_ids: list[int]
    tokens: list[Token] | None
    completion: Completion | None
    reasoning: str = ""
    tool_calls: list[ToolCallDelta] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class ModelInfo:
    """What was loaded and how it runs.

    `bits` is the width of the layers' weights, float or quantised. `decode_bytes` are the weights that each step reads.
    `cache_bytes` is the most that the cache may grow to, and `usable_context_length` is as much of the context window
    as that holds. A split model joins the names in `backend`, `device` and `kernels` with "+". `device_map` says where
    each part went, in the form that `load` takes. `adapters` are the names that `adapter_name` takes.
    """

    family: str
    parameters: int
    vocab_size: int
    context_length: int
    usable_context_length: int
    has_chat_template: bool
    bits: int
    group_size: int | None
    weight_bytes: int
    decode_bytes: int
    cache_bytes: int
    cache_bits: int
    precision: str
    backend: str
    device: str
    kernels: str
    threads: int
    device_map: dict[str, str] = field(hash=False)
    adapters: tuple[str, ...] = ()
    capabilities: tuple[str, ...] = ("completion",)  # or "embedding", "rerank" and "vision"


def _plain(value: Any) -> object:
    if is_dataclass(value):
        return {each.name: getattr(value, each.name) for each in fields(value)}
    if isinstance(value, Exception):
        return {"error": str(value), "code": getattr(value, "code", None)}
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, bytes) or hasattr(value, "tolist"):
        return list(value) if isinstance(value, bytes) else value.tolist()
    raise TypeError(f"to_json takes Tokenloom's results and JSON's own types, not {type(value).__name__}")


def to_json(result: object, indent: int | None = None) -> str:
    """Returns JSON for any result, or lists and dicts of them. Bytes become numbers, and what is not finite null."""
    finite = json.loads(json.dumps(result, default=_plain), parse_constant=lambda _: None)
    return json.dumps(finite, indent=indent)
