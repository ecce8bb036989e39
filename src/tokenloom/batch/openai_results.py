"""Results in the format of OpenAI's Batch API. The bodies are the server's, without what differs between runs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from tokenloom.api.fields import Fields
from tokenloom.api.interface import Reply, ServedModel
from tokenloom.api.openai.chat import ChatReply
from tokenloom.api.openai.completions import CompletionReply
from tokenloom.api.openai.response_store import ResponseStores
from tokenloom.api.openai.responses import ResponseReply
from tokenloom.batch.records import Row, RowResult
from tokenloom.model import Model
from tokenloom.pipeline.generation import Generation

_REPLIES: dict[str, Callable[[ServedModel, Fields], Reply]] = {
    "/v1/chat/completions": ChatReply,
    "/v1/completions": CompletionReply,
    "/v1/responses": partial(ResponseReply, ResponseStores()),
}


@dataclass(frozen=True, kw_only=True)
class _Answered(ServedModel):
    """Gives a reply the job that has already run."""

    job: Generation

    def prepare(self, prompt: object, options: Mapping[str, Any], streamed: bool, n: int = 1) -> list[Generation]:
        return [self.job]


def _record(row: Row, status: int, body: dict[str, Any], error: dict[str, Any] | None, tokens: int = 0) -> RowResult:
    response = {"status_code": status, "request_id": f"req_{row.checksum}", "body": body}
    head = {"id": f"batch_req_{row.checksum}", "custom_id": str(row.id)}
    return RowResult.of(head | {"response": response, "error": error} | row.place, tokens)


def failed(row: Row, message: str) -> RowResult:
    """Some readers look for a status and some for an `error`, so it has both."""
    error = {"code": "invalid_request", "message": message.encode(errors="backslashreplace").decode()}
    return _record(row, 400, {"error": error | {"type": "invalid_request_error", "param": None}}, error)


def finished(row: Row, job: Generation, problem: str | None, model: Model, name: str, created: int) -> RowResult:
    assert row.request
    assert job.completion
    url = row.request["url"]
    asked = row.request["body"] | ({"store": False} if url == "/v1/responses" else {})
    fields = Fields(asked)
    fields.labels("model")
    reply = _REPLIES[url](_Answered(model, name, job=job), fields)
    for piece in job.pieces:
        reply.add(0, piece)
    body = reply.whole()
    del body["timings"]
    body |= {"id": f"{reply.id_prefix}{row.checksum}", "created" if "created" in body else "created_at": created}
    for index, item in enumerate(body.get("output", ())):
        item["id"] = f"{item['id'].partition('_')[0]}_{row.checksum}{index}"
    usage = body["usage"]
    (usage.get("prompt_tokens_details") or usage["input_tokens_details"])["cached_tokens"] = 0
    error = {"code": "incomplete", "message": problem} if problem else None
    return _record(row, 200, body, error, job.completion.usage.completion_tokens)
