"""What /api/chat and /api/generate share: their options, and replies as lines of JSON."""

import time
from abc import abstractmethod
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from tokenloom.api.errors import ApiError
from tokenloom.api.fields import Fields, an_object
from tokenloom.api.interface import Reply, ServedModel, to_json
from tokenloom.api.openai.logprobs import MAX_LOGPROBS, chat_entries
from tokenloom.api.pictures import base64_pictures
from tokenloom.api.sampling import constrain, read_sampling
from tokenloom.api.thinking import EFFORTS, thinking_variables
from tokenloom.inputs import checks
from tokenloom.inputs.pictures import Picture
from tokenloom.results import Completion, Piece, Token
from tokenloom.text.codec import Codec

_LOAD_OPTIONS = (  # the server's flags decide these
    *("num_ctx", "num_batch", "num_gpu", "main_gpu", "num_thread", "num_keep", "draft_num_predict", "numa"),
    *("use_mmap", "use_mlock", "low_vram", "f16_kv", "logits_all", "vocab_only", "embedding_only"),
)


def error_body(error: ApiError) -> dict[str, Any]:
    # The shape has no code, so clients look for these words.
    return {"error": f"model not found: {error}" if error.code == "model_not_found" else str(error)}


def envelope(name: str, content: dict[str, Any], done_reason: str | None = None) -> dict[str, Any]:
    ending = {"done": True, "done_reason": done_reason} if done_reason else {"done": False}
    return {"model": name, "created_at": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"), **content, **ending}


def read_pictures(holder: Fields) -> list[Picture]:
    return holder.get("images", base64_pictures) or []


def _whole_numbers(name: str, value: object) -> dict[str, Any]:
    """Checks `options`, in which Ollama takes 40.0 for 40."""
    items = an_object(name, value).items()
    return {key: int(item) if isinstance(item, float) and item.is_integer() else item for key, item in items}


def _format(name: str, value: object) -> object:
    if not (isinstance(value, dict) or value in ("", "json")):
        checks.refuse(name, value, '"json" or a JSON schema')
    return None if value == "" else {"type": "object"} if value == "json" else value


def _think(name: str, value: object) -> bool | str:
    return value if isinstance(value, bool) else checks.one_of(name, value, EFFORTS)


def read_options(fields: Fields, codec: Codec) -> dict[str, Any]:
    """Reads the generation options, with the template's variables as `template_args`."""
    given = Fields(fields.get("options", _whole_numbers) or {}, "options")
    given.labels(*_LOAD_OPTIONS)
    given.unsupported("adapter_name", why="name the adapter as the model")
    options = read_sampling(given)
    variables = thinking_variables(fields.get("think", _think), codec) | (given.get("template_args", an_object) or {})
    given.finish()
    constrain(options, "json_schema", fields.get("format", _format), fields, "format")
    top = fields.get("top_logprobs", checks.integer, 0, MAX_LOGPROBS) or 0
    fields.labels("keep_alive", "truncate", "shift")  # a prompt that does not fit is refused, and never cut
    fields.unsupported("_debug_render_only", False, why="use /tokenize and /detokenize")
    return options | {"template_args": variables or None, "logprobs": top if fields.flag("logprobs") else None}


def _nanoseconds(seconds: float) -> int:
    return max(round(seconds * 1e9), 1)  # clients divide by it


class LinesReply(Reply):
    """A stream of JSON lines, unless the request turns that off. The last line has the counts."""

    id_prefix = ""
    stream_type = "application/x-ndjson"

    def __init__(self, served: ServedModel, fields: Fields) -> None:
        super().__init__(served, fields)
        self.stream = fields.get("stream", checks.boolean) is not False
        self._name = fields.get("model", checks.text) or served.name
        self._begun = time.perf_counter() - served.load_seconds

    @staticmethod
    @abstractmethod
    def content(text: str = "", thinking: str = "", calls: Sequence[dict[str, Any]] = ()) -> dict[str, Any]:
        """Renders the fields of a line that hold what the model said."""

    def calls(self, completion: Completion) -> list[dict[str, Any]]:
        """Renders the calls that are whole. They are sent together when the reply ends."""
        return []

    def opening(self) -> str:
        return ""

    def heartbeat(self) -> str:
        return self._line(self.content())

    def add(self, index: int, piece: Piece) -> str:
        calls = self.calls(piece.completion) if piece.completion else []
        if not (self.stream and (piece.text or piece.reasoning or piece.tokens or calls)):
            return ""
        return self._line(self.content(piece.text, piece.reasoning, calls) | _logprobs(piece.tokens))

    def closing(self) -> str:
        return f"{to_json(self.last(self.content()))}\n"

    def failure(self, error: ApiError) -> str:
        return f"{to_json(error_body(error))}\n"

    def whole(self) -> dict[str, Any]:
        [completion] = self.completions()
        content = self.content(completion.text, completion.reasoning, self.calls(completion))
        return self.last(content | _logprobs(completion.tokens))

    def last(self, content: dict[str, Any]) -> dict[str, Any]:
        [job], [completion] = self.jobs, self.completions()
        is_cut = completion.finish_reason == "length" or len(self.calls(completion)) < len(completion.tool_calls)
        return envelope(self._name, content, "length" if is_cut else "stop") | {
            "total_duration": _nanoseconds(time.perf_counter() - self._begun),
            "load_duration": _nanoseconds(self.served.load_seconds),
            "prompt_eval_count": completion.usage.prompt_tokens,
            "prompt_eval_duration": _nanoseconds(job.prefill_seconds),
            "eval_count": completion.usage.completion_tokens,
            "eval_duration": _nanoseconds(job.decode_seconds),
        }

    def _line(self, content: dict[str, Any]) -> str:
        return f"{to_json(envelope(self._name, content))}\n"


def _logprobs(tokens: list[Token] | None) -> dict[str, Any]:
    return {"logprobs": chat_entries(tokens)} if tokens else {}
